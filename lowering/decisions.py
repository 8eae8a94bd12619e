"""What the plugin decided about each norm: logged, and handed to whoever is listening."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch._functorch.config
import torch._inductor.config

from .. import heuristics

if TYPE_CHECKING:
    from ..heuristics import DeviceProfile, Plan, Problem
    from .codegen.launches import Rendering
    from .match.tags import Norm
    from .trace.program import RowProgram
    from .trace.signature import KernelEnvironment

log = logging.getLogger("inductor_xpu_norm")  # TORCH_LOGS=inductor_xpu_norm turns it on


def _place(norm: Norm) -> str:
    return f"{norm.kind} [{', '.join(norm.shape)}] at {norm.module or norm.source or 'an unknown line'}"


@dataclass(frozen=True)
class Matched:
    norm: Norm
    declined: str | None

    def __str__(self) -> str:
        return f"{_place(self.norm)}: {f'left to stock because {self.declined}' if self.declined else 'matched'}"


@dataclass(frozen=True)
class HandedBack:
    """A matched norm that stock Inductor schedules, in one direction."""

    norm: Norm
    declined: str

    def __str__(self) -> str:
        direction = "backward" if self.norm.is_backward else "forward"
        return f"{_place(self.norm)}: {direction} left to stock because {self.declined}"


@dataclass(frozen=True)
class Templated:
    norms: tuple[Norm, ...]
    direction: str  # of the graph: a checkpointed forward runs again in the backward
    neighbours: tuple[str, ...]
    profile: DeviceProfile
    problem: Problem
    plan: Plan
    program: RowProgram
    environment: KernelEnvironment
    rendering: Rendering
    buffer_sizes: dict[str, int]  # elements behind each pointer argument, so a kernel can run on its own
    size_hints: dict[object, int]

    @property
    def is_backward(self) -> bool:
        return self.direction == "backward"

    @property
    def stores_only_statistics(self) -> bool:
        """Then another kernel reads the input again to apply them."""
        program = self.program
        return not program.sums and not any(map(program.phase_of, program.column_statements))

    @property
    def planning(self) -> tuple[DeviceProfile, Problem, Plan]:
        return self.profile, self.problem, self.plan

    def __str__(self) -> str:
        reasons = "".join(f"\n  {choice}: {reason}" for choice, reason in heuristics.reasons(*self.planning).items())
        return f"{' and '.join(map(_place, self.norms))}: {self.plan}, fused with {self.neighbours}{reasons}"


Decision = Matched | HandedBack | Templated
_listeners: list[list[Decision]] = []


def record(decision: Decision) -> None:
    log.info("%s", decision)
    for decisions in _listeners:
        decisions.append(decision)


@contextlib.contextmanager
def recording() -> Iterator[list[Decision]]:
    """Collect decisions from every thread: autograd compiles the backward on one of its own."""
    decisions: list[Decision] = []
    _listeners.append(decisions)
    try:
        yield decisions
    finally:
        _listeners[:] = [each for each in _listeners if each is not decisions]


@contextlib.contextmanager
def uncached() -> Iterator[None]:
    """A graph that comes from Inductor's caches is not decided on again."""
    with (
        torch._inductor.config.patch(fx_graph_cache=False, fx_graph_remote_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
    ):
        yield
