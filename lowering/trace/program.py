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
from .reductions import Reduction

COLUMN_OPERANDS = ("rindex", "rmask", "rblock", "rblockmask")  # templates define them for each tile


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
    group_rows: int  # neighbouring rows that share a statistic: the channels of a GroupNorm's group
    block: int  # neighbouring columns that share a value, such as the scale of a quantization
    rows_size: Any  # as expressions of the graph
    width_size: Any
    may_store_early: bool  # it overwrites nothing that it reads
    index_type: str
    segments: Segments | None
    ops: dict[str, Op]
    phases: tuple[tuple[Reduction, ...], ...]  # reductions of one phase are independent of each other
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

    def phase_of(self, statement: Statement) -> int:
        return max((self.ops[name].phase for name in statement.inputs), default=0)

    @functools.cached_property
    def row_statements(self) -> list[Statement]:
        return [statement for statement in self.statements if not statement.axes & Axes.COLUMN]

    @functools.cached_property
    def column_statements(self) -> list[Statement]:
        return [statement for statement in self.statements if statement.axes & Axes.COLUMN]

    @functools.cached_property
    def passes(self) -> int:
        """Over a row that is not held in registers: one for each phase, and one for what needs the last results."""
        is_late = any(self.phase_of(statement) == len(self.phases) for statement in self.column_statements)
        return len(self.phases) + (is_late or bool(self.sums))

    @functools.cached_property
    def column_roots(self) -> list[str]:
        """Every value that a reduction, a store of elements or a column sum consumes."""
        return [
            *(reduction.value for phase in self.phases for reduction in phase),
            *(name for statement in self.column_statements for name in statement.inputs),
            *(total.value for total in self.sums),
        ]

    @functools.cached_property
    def roots(self) -> list[str]:
        return [*self.column_roots, *(name for statement in self.row_statements for name in statement.inputs)]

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
    def row_values(self) -> list[str]:
        """The fp32 values, such as the mean, that each column of a row uses unchanged."""
        varying = [op for op in self.needed_for(self.roots) if op.axes & Axes.COLUMN and not op.is_result]
        used = {*self.column_roots, *(name for op in varying for name in op.inputs)}
        for op in reversed(self.ops.values()):
            if op.name in used and op.axes is Axes.ROW and not op.is_fp32:
                used.update(op.inputs)
        return [op.name for op in self.ops.values() if op.name in used and op.axes is Axes.ROW and op.is_fp32]

    @functools.cached_property
    def direct_loads(self) -> list[str]:
        """Loads of the row's data whose address depends on no other value."""
        ops = self.needed_for(self.roots)
        return [op.name for op in ops if isinstance(op, Load) and op.axes & Axes.ROW and not op.inputs]
