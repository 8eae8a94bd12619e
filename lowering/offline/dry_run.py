"""Compile a model in both directions to see what the plugin decides, without running what was compiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._functorch.config
import torch._inductor
from torch.fx import GraphModule

from .. import decisions
from .backend import offline_backend


def dry_run(
    model: Callable[..., Any], inputs: Sequence[Any], keywords: dict[str, Any], device: str | None
) -> list[decisions.Decision]:
    """The forward runs once, in eager, because the code after a graph break needs real values."""
    compile_graph = offline_backend(device, execute=False) if device else torch._inductor.compile

    def backend(module: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        eager = GraphModule(module, module.graph).forward  # compiling may rewrite `module`
        compile_graph(module, example_inputs)
        return eager

    torch._dynamo.reset()  # code that Dynamo has cached would not reach us
    try:
        with (
            decisions.uncached(),
            decisions.recording() as made,
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        ):
            torch.compile(getattr(model, "_orig_mod", model), backend=backend, dynamic=False)(*inputs, **keywords)
    finally:
        torch._dynamo.reset()
    return made
