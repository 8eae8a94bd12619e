"""A fused row group as plain data: ops in dependency order, without any loop or tile.

Their code names the row as `xindex` (masked by `xmask`) and the column as `rindex` (`rmask`).
Templates decide what shapes those have, and how often each expression is evaluated.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..fuse.axes import Axes
from .ops import Load, Op, Statement


@dataclass(frozen=True)
class RowReduction:
    kind: str  # "sum", "max", "min", or "moments": the mean and the sum of squared deviations
    value: str
    results: tuple[str, ...]


@dataclass(frozen=True)
class ColumnSum:
    value: str
    result: str
    per_segment: bool  # one sum for each segment of rows (a sample, a head), not one over all rows
    stores: tuple[Statement, ...]


@dataclass(frozen=True)
class Argument:
    name: str
    type: str  # as in a Triton signature
    aligned: bool  # divisible by 16
    value: Any  # a buffer's name, or a size

    @property
    def is_pointer(self) -> bool:
        return self.type.startswith("*")


@dataclass(frozen=True)
class Segments:
    """Rows fall into `count` segments of `rows` each, and take turns in runs of `run`."""

    count: str
    rows: str
    run: str
    size: Any  # `count`, as an expression of the graph


@dataclass(frozen=True)
class RowProgram:
    rows: str  # as code in the kernel
    width: str
    width_arguments: tuple[str, ...]  # the sizes that a symbolic width is computed from
    rows_size: Any  # as expressions of the graph
    width_size: Any
    may_store_early: bool  # it overwrites nothing that it reads
    index_type: str
    segments: Segments | None
    ops: dict[str, Op]
    phases: tuple[tuple[RowReduction, ...], ...]  # reductions of one phase are independent of each other
    statements: tuple[Statement, ...]
    sums: tuple[ColumnSum, ...]
    arguments: tuple[Argument, ...]

    def needed_for(self, names: Iterable[str], known: Iterable[str] = ()) -> list[Op]:
        """The ops behind `names` in dependency order, as far back as reduction results and `known` values."""
        seen, pending, needed = set(known), list(names), set()
        while pending:
            if (name := pending.pop()) not in seen:
                seen.add(name)
                needed.add(name)
                if not self.ops[name].is_result:
                    pending += self.ops[name].inputs
        return [op for op in self.ops.values() if op.name in needed]

    @functools.cached_property
    def roots(self) -> list[str]:
        """Every value that a reduction, a store or a column sum consumes."""
        return [
            *(reduction.value for phase in self.phases for reduction in phase),
            *(name for statement in self.statements for name in statement.inputs),
            *(total.value for total in self.sums),
        ]

    @functools.cached_property
    def row_results(self) -> list[str]:
        return [name for phase in self.phases for reduction in phase for name in reduction.results]

    @functools.cached_property
    def row_invariants(self) -> list[str]:
        """Values such as the weight, which every row uses unchanged."""
        varying = [op for op in self.needed_for(self.roots) if op.axes & Axes.ROW and not op.is_result]
        used = {*self.roots, *(name for op in varying for name in op.inputs)}
        return [op.name for op in self.ops.values() if op.name in used and op.axes is Axes.COLUMN]

    @functools.cached_property
    def direct_loads(self) -> list[str]:
        """Loads of the row's data whose address depends on no other value."""
        ops = self.needed_for(self.roots)
        return [op.name for op in ops if isinstance(op, Load) and op.axes & Axes.ROW and not op.inputs]
