"""Compile a model in both directions to see what the plugin decides, without running what was compiled."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch._functorch.config
import torch._inductor
from torch import nn
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import counters
from torch.fx import GraphModule

from ...harmless import module_of
from .. import decisions
from ..match.patterns import module_ids
from .backend import offline_backend
from .fake_device import as_on_the_cpu


class Missed(NamedTuple):
    """A call of a norm module in which nothing was matched."""

    path: str
    kind: str
    reason: str


@dataclasses.dataclass
class DryRun:
    decisions: list[decisions.Decision]
    paths: dict[int, str] = dataclasses.field(default_factory=dict)  # of each norm's module, by the norm's number
    calls: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    missed: list[Missed] = dataclasses.field(default_factory=list)


def dry_run(model: Callable[..., Any], inputs: Sequence[Any], keywords: dict[str, Any], device: str | None) -> DryRun:
    """The forward runs once, in eager, because the code after a graph break needs real values."""
    model = getattr(model, "_orig_mod", model)
    torch._dynamo.reset()  # code that Dynamo has cached would not reach us
    counters["graph_break"].clear()
    try:
        with (
            decisions.uncached(),
            decisions.recording() as made,
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        ):
            watcher = _Watcher(model, device, DryRun(made))
            with watcher.watching_eager_calls():
                torch.compile(model, backend=watcher.backend, dynamic=False)(*inputs, **keywords)
    finally:
        torch._dynamo.reset()
    return watcher.outcome


def _is_norm(module: nn.Module) -> bool:
    """Libraries share no base class, but they agree on the name. A wrapper counts as the norms within it."""
    is_named = any("Norm" in each.__name__ for each in type(module).__mro__)
    return is_named and not any(map(_is_norm, [*module.modules()][1:]))


class _Watcher:
    def __init__(self, model: Any, device: str | None, outcome: DryRun) -> None:
        self.outcome, self._is_offline, self._graphs_run = outcome, bool(device), 0
        self._compile = offline_backend(device, execute=False) if device else torch._inductor.compile
        named = [*module_of(model).named_modules()]
        self._paths = {id(module): path for path, module in named}
        self._norms = {id(module): module for _, module in named if _is_norm(module)}

    def backend(self, module: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        eager = GraphModule(module, module.graph).forward  # compiling may rewrite `module`
        frame = id(InstructionTranslator.current_tx().f_locals.get("self"))
        traced = dict.fromkeys([frame, *(each for node in module.graph.nodes for each in module_ids(node))])
        known = len(self.outcome.decisions)
        self._compile(*(as_on_the_cpu(module, example_inputs) if self._is_offline else (module, example_inputs)))
        norms = [each.norm for each in self.outcome.decisions[known:] if isinstance(each, decisions.Matched)]
        for norm in norms:
            self.outcome.paths[norm.number] = self._paths.get((frame, *norm.module_ids)[-1], norm.module)
            traced = {each: None for each in traced if each not in (frame, *norm.module_ids)}

        def run(*arguments: Any) -> Any:  # one graph may serve many layers
            self._graphs_run += 1
            self.outcome.calls.update(norm.number for norm in norms)
            for key in filter(self._norms.__contains__, traced):
                is_frozen = getattr(self._norms[key], "track_running_stats", False) and not self._norms[key].training
                self._miss(key, "in eval mode it is pointwise" if is_frozen else "no norm was recognized in its code")
            return eager(*arguments)

        return run

    @contextlib.contextmanager
    def watching_eager_calls(self) -> Iterator[None]:
        """Traced into a graph, these hooks do nothing. Called from eager code, they see if any graph runs between."""
        graphs_before = []

        def before(module: nn.Module, _: Any) -> None:
            if not torch.compiler.is_dynamo_compiling():
                graphs_before.append(self._graphs_run)

        def after(module: nn.Module, *_: Any) -> None:
            if not torch.compiler.is_dynamo_compiling() and graphs_before.pop() == self._graphs_run:
                cause = next(reversed(counters["graph_break"]), "").strip().partition("\n")[0]
                self._miss(id(module), "Dynamo did not compile it" + f', after the graph break "{cause}"' * bool(cause))

        for function in (before, after, self._miss):
            skip_code(function.__code__)
        with contextlib.ExitStack() as hooks:
            for module in self._norms.values():
                hooks.enter_context(module.register_forward_pre_hook(before))
                hooks.enter_context(module.register_forward_hook(after))
            yield

    def _miss(self, key: int, reason: str) -> None:
        self.outcome.missed.append(Missed(self._paths[key], type(self._norms[key]).__name__, reason))
