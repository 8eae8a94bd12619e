"""`explain`: what happens to each norm of a model, and why."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from . import config
from .autoload import install
from .heuristics import described
from .lowering import decisions
from .printing import format_table


@dataclass(frozen=True)
class KernelReport:
    summary: str
    plan: dict[str, Any]  # as `inductor-xpu-norm plan --json` gives it, with the reasons
    neighbours: tuple[str, ...]  # the ATen ops in the kernel
    source: str  # Triton, for every launch


@dataclass(frozen=True)
class NormReport:
    module: str
    source_line: str
    op: str
    shape: tuple[str, ...]
    forward: KernelReport | None
    backward: KernelReport | None
    left_to_stock: str | None  # why, if either direction was


@dataclass(frozen=True)
class Report:
    norms: tuple[NormReport, ...]

    @classmethod
    def of(cls, made: list[decisions.Decision]) -> Report:
        kernels: dict[tuple[int, bool], KernelReport] = {}
        reasons: dict[int, str | None] = {}
        for each in made:
            if not isinstance(each, decisions.Templated):
                reasons[each.norm.number] = each.declined
                continue
            source = "\n".join(launch.source for launch in each.rendering.launches)
            kernel = KernelReport(str(each.plan), described(*each.planning), each.neighbours, source)
            kernels.update({(norm.number, each.is_backward): kernel for norm in each.norms})
        norms = [each.norm for each in made if isinstance(each, decisions.Matched)]
        return cls(
            tuple(
                NormReport(
                    norm.module,
                    norm.source,
                    norm.kind,
                    norm.shape,
                    kernels.get((norm.number, False)),
                    kernels.get((norm.number, True)),
                    reasons[norm.number],
                )
                for norm in norms
            )
        )

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1)

    def __str__(self) -> str:
        def cell(norm: NormReport, kernel: KernelReport | None) -> str:
            if kernel is None:
                return f"stock: {norm.left_to_stock}" if norm.left_to_stock else "-"
            return f"{kernel.summary}\n[{', '.join(kernel.neighbours)}]"

        if not self.norms:
            return "No norm was found in the compiled graphs."
        rows = [
            (
                f"{norm.module}\n{os.path.basename(norm.source_line)}".strip(),
                f"{norm.op}\n{'x'.join(norm.shape)}",
                cell(norm, norm.forward),
                cell(norm, norm.backward),
            )
            for norm in self.norms
        ]
        return format_table(("where", "norm", "forward [fused ops]", "backward [fused ops]"), rows)

    __repr__ = __str__


def explain(model: Callable[..., Any], *inputs: Any, device: str | None = None, **keywords: Any) -> Report:
    """Compile `model(*inputs, **keywords)` in both directions, and report on each norm.

    With `device`, such as "arc-b580", CPU tensors are compiled for that GPU, which need not be there.
    Like `torch._dynamo.explain`, it clears Dynamo's cache.
    """
    if not install():
        raise RuntimeError("the plugin does not support this torch; `inductor-xpu-norm doctor` says more")
    from .lowering.offline.dry_run import dry_run

    inputs, keywords = tree_map_only(torch.Tensor, _own_copy, (inputs, keywords))
    with config.patch(enabled=True), torch.random.fork_rng(), _keeping_buffers(model):
        return Report.of(dry_run(model, inputs, keywords, device))


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


@contextlib.contextmanager
def _keeping_buffers(model: Callable[..., Any]) -> Iterator[None]:
    """A forward in training mode updates running statistics."""
    buffers = [(each, each.clone()) for each in model.buffers()] if isinstance(model, torch.nn.Module) else []
    try:
        yield
    finally:
        for buffer, before in buffers:
            buffer.data.copy_(before)
