"""`explain`: what happens to each norm of a model, and why."""

from __future__ import annotations

import json
import os
import re
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from . import config
from .autoload import install
from .harmless import keeping_state, own_copies
from .heuristics import described
from .lowering import decisions

if TYPE_CHECKING:
    from .lowering.offline.dry_run import DryRun

_COLUMNS = 120


@dataclass(frozen=True)
class KernelReport:
    summary: str
    plan: dict[str, Any]  # as `inductor-xpu-norm plan --json` gives it, with the reasons
    neighbours: tuple[str, ...]  # the ATen ops in the kernel
    source: str  # Triton, for every launch
    stores_only_statistics: bool  # a stock kernel reads the input again to apply them


@dataclass(frozen=True)
class NormReport:
    module: str
    source_line: str
    op: str
    shape: tuple[str, ...]
    forward: KernelReport | None
    backward: KernelReport | None
    left_to_stock: str | None  # why, if either direction was
    calls: int = 1  # one graph may serve many layers

    @property
    def is_ours(self) -> bool:
        return bool(self.forward or self.backward) and not self.left_to_stock

    @property
    def likeness(self) -> tuple[Any, ...]:
        """What the same norm of every layer has in common."""
        kernels = (each and (each.summary, each.stores_only_statistics) for each in (self.forward, self.backward))
        return _without_numbers(self.module), self.source_line, self.op, self.shape, self.left_to_stock, *kernels


def _without_numbers(path: str) -> str:
    return re.sub(r"\b\d+\b", "*", path)


def _entry(alike: list[NormReport]) -> Iterator[str]:
    norm, calls = alike[0], sum(each.calls for each in alike)
    path = _without_numbers(norm.module) if len(alike) > 1 else norm.module
    what = filter(None, [f"{norm.op} {'x'.join(norm.shape)}".strip(), os.path.basename(norm.source_line)])
    yield ""
    yield f"{path}: " * bool(path) + ", ".join(what) + f" ({calls} times)" * (calls > 1)
    for direction in ("forward", "backward"):
        if kernel := getattr(norm, direction):
            yield f"  {direction}: {kernel.summary}"
            yield f"    ops: {', '.join(sorted({op for each in alike for op in getattr(each, direction).neighbours}))}"
        if kernel and kernel.stores_only_statistics:
            yield "    It stores only statistics. A stock kernel reads the input again to apply them."
    if norm.left_to_stock:
        yield f"  left to stock: {norm.left_to_stock}"


@dataclass(frozen=True)
class Report:
    norms: tuple[NormReport, ...]

    @classmethod
    def of(cls, run: DryRun) -> Report:
        kernels: dict[tuple[int, bool], KernelReport] = {}
        reasons: dict[int, str | None] = {}
        for each in run.decisions:
            if not isinstance(each, decisions.Templated):
                reasons[each.norm.number] = each.declined
                continue
            source = "\n".join(launch.source for launch in each.rendering.launches)
            plan = str(each.plan), described(*each.planning)
            kernel = KernelReport(*plan, each.neighbours, source, each.stores_only_statistics)
            kernels.update({(norm.number, each.is_backward): kernel for norm in each.norms})
        matched = [
            NormReport(
                run.paths.get(norm.number, norm.module),
                norm.source,
                norm.kind,
                norm.shape,
                kernels.get((norm.number, False)),
                kernels.get((norm.number, True)),
                reasons[norm.number],
                run.calls.get(norm.number, 1),
            )
            for norm in (each.norm for each in run.decisions if isinstance(each, decisions.Matched))
        ]
        missed = (NormReport(each.path, "", each.kind, (), None, None, each.reason) for each in run.missed)
        return cls((*matched, *missed))

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1)

    def __str__(self) -> str:
        if not self.norms:
            return "No norm was found in the compiled graphs."
        alike: dict[tuple[Any, ...], list[NormReport]] = {}
        for norm in self.norms:
            alike.setdefault(norm.likeness, []).append(norm)
        ours, total = sum(norm.calls for norm in self.norms if norm.is_ours), sum(norm.calls for norm in self.norms)
        text = [
            f"{ours} of {total} norms run as our kernels.",
            *(line for each in alike.values() for line in _entry(each)),
        ]
        return "\n".join(textwrap.fill(line, _COLUMNS, subsequent_indent=" " * 6) for line in text)

    __repr__ = __str__


def explain(model: Callable[..., Any], *inputs: Any, device: str | None = None, **keywords: Any) -> Report:
    """Compile `model(*inputs, **keywords)` in both directions, and report on each norm.

    With `device`, such as "arc-b580", CPU or meta tensors are compiled for that GPU, which need not be there.
    Like `torch._dynamo.explain`, it clears Dynamo's cache.
    """
    if not install():
        raise RuntimeError("the plugin does not support this torch; `inductor-xpu-norm doctor` says more")
    from .lowering.offline.dry_run import dry_run

    inputs, keywords = own_copies((inputs, keywords))
    with config.patch(enabled=True), keeping_state(model):
        return Report.of(dry_run(model, inputs, keywords, device))
