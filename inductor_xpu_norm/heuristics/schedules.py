"""The launches of a plan. Sizes may be numbers, or the symbolic expressions of a graph."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from .plans import LaunchConfig
from .problems import Problem

Size = Any


@dataclass(frozen=True)
class Extent:
    """The true sizes of a problem, with the arithmetic that they take."""

    rows: Size
    width: Size
    segments: Size
    segment_rows: Size
    per_segment: tuple[bool, ...]  # for each column sum
    row_results: int = 0
    row_values: int = 0

    @classmethod
    def of(cls, problem: Problem) -> Extent:
        per_segment = (problem.segments > 1,) * problem.column_sums
        return cls(problem.rows, problem.width, problem.segments, problem.rows // problem.segments, per_segment)

    @staticmethod
    def ceil_div(dividend: Size, divisor: Size) -> Size:
        return -(-dividend // divisor)

    @staticmethod
    def clamp(size: Size, *limits: Size) -> Size:
        """The least of them, but no less than 1."""
        return max(1, min(size, *limits))


@dataclass(frozen=True)
class Kernel:
    template: str
    programs: Size | None  # None: one for each block of rows, which depends on the config
    config: LaunchConfig | None = None  # in place of the plan's, for a kernel that only finishes partial results
    phase: int | None = None  # where each pass is a launch
    has_sums: bool = True
    holds_groups: bool = True  # a step has all the rows of its groups


@dataclass(frozen=True)
class Schedule:
    kernels: tuple[Kernel, ...]
    workspaces: dict[str, Size] = field(default_factory=dict)  # fp32 elements
    workers: Size = 0  # programs that share the rows of a segment
    chunks: Size = 1  # programs that share a row
