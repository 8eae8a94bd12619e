"""Run a user's model, and leave it and its arguments as they were."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map


def module_of(model: Callable[..., Any]) -> torch.nn.Module:
    """`model`, or the owner of a bound method such as a VAE's `decode`. For a plain function, an empty module."""
    owner = getattr(model, "__self__", model)
    return owner if isinstance(owner, torch.nn.Module) else torch.nn.Module()


class _CopyingAnyTensor(TorchFunctionMode):
    """`deepcopy` refuses a tensor that has a history."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__deepcopy__:
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        return function(*args, **kwargs or {})


def own_copies(arguments: Any) -> Any:
    """A forward may write to its tensors, and to those within an object such as a cache."""

    def own(argument: Any) -> Any:
        try:
            return argument if isinstance(argument, torch.nn.Module) else copy.deepcopy(argument, copied)
        except TypeError:  # it cannot be copied, like a stream or a process group
            return argument

    copied: dict[int, Any] = {}
    with _CopyingAnyTensor():
        return tree_map(own, arguments)


@contextlib.contextmanager
def keeping_state(model: Callable[..., Any]) -> Iterator[None]:
    """A forward in training mode updates running statistics, and draws random numbers."""
    buffers = [(each, each.clone()) for each in module_of(model).buffers()]
    try:
        with torch.random.fork_rng():
            yield
    finally:
        for buffer, before in buffers:
            buffer.data.copy_(before)
