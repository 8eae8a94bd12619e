"""Splice a row group's pointwise code into a template: each value once, and once for each column tile."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from ..fuse.axes import Axes
from ..trace.ops import BoundsCheck, Compute, Load, Op, Statement, Store
from ..trace.program import COLUMN_OPERANDS, ColumnSum, RowProgram
from ..trace.reductions import Reduction

Tile = int


def _values(statements: Iterable[Statement], summed: Iterable[ColumnSum | Reduction]) -> list[str]:
    return [*(name for statement in statements for name in statement.inputs), *(each.value for each in summed)]


class Splicer:
    """Templates call this as `fused`. It remembers what the kernel has computed so far."""

    def __init__(self, program: RowProgram) -> None:
        self._program = program
        self._written: set[tuple[str | Statement, Tile | None]] = set()
        self._eviction: str | None = None
        self._evicts_stores = False
        self._per_tile = {*COLUMN_OPERANDS, *(op.name for op in program.ops.values() if op.axes & Axes.COLUMN)}

    def name(self, value: str, tile: Tile | None) -> str:
        return f"{value}_{tile}" if value in self._per_tile else value

    def compute(self, values: Iterable[str], tiles: Sequence[Tile]) -> str:
        """The lines that make `values` available in each of `tiles`."""
        values, lines = list(values), []
        for tile in tiles:
            known = [name for name in self._program.ops if self._key(name, tile) in self._written]
            for op in self._program.needed_for(values, known):
                if not op.is_result:
                    self._written.add(self._key(op.name, tile))
                    lines.append(f"{self.name(op.name, tile)} = {self._code(op, tile)}")
                    lines += self._checks_of(op, tile)
        return "\n".join(lines)

    def compute_per_row(self, statements: Iterable[Statement], reductions: Iterable[Reduction]) -> str:
        """What no column changes of the values behind them, ahead of a loop over columns."""
        values = _values(statements, reductions)
        return self.compute([op.name for op in self._program.needed_for(values) if not op.axes & Axes.COLUMN], [0])

    def run(self, statements: Iterable[Statement], tiles: Sequence[Tile]) -> str:
        """The statements that have not run yet. Without tiles, those that no column changes."""
        statements, lines = list(statements), []
        for tile in (None, *tiles):
            for statement in statements:
                if bool(statement.axes & Axes.COLUMN) == (tile is not None):
                    lines.append(self.compute(statement.inputs, [0 if tile is None else tile]))
                    lines += self._once(statement, tile)
        return "\n".join(lines)

    def forget(self, tiles: Sequence[Tile] | None = None) -> str:
        """Let go of the values of `tiles`, or of all. They are computed again if they are needed again."""
        self._written = {key for key in self._written if tiles is not None and key[1] not in tiles}
        return ""

    def keep_only(self, values: Iterable[str]) -> str:
        self._written = {self._key(name, None) for name in values}
        return ""

    def evict(self, policy: str | None, stores: bool = False) -> str:
        """Tell the cache whether the rows loaded from here on will be read again."""
        self._eviction, self._evicts_stores = policy, stores
        return ""

    def ready_in(self, phase: int, sums: Iterable[ColumnSum]) -> list[ColumnSum]:
        return [total for total in sums if self._program.ops[total.value].phase == phase]

    def stores_ready_in(self, phase: int) -> list[Statement]:
        """Stores of elements that need no later reduction. Early, they free their registers."""
        if not self._program.may_store_early:
            return []
        return [
            statement
            for statement in self._program.statements
            if statement.axes is Axes.ELEMENT and all(self._program.ops[n].phase <= phase for n in statement.inputs)
        ]

    def loads_for(self, statements: Iterable[Statement], summed: Iterable[ColumnSum | Reduction] = ()) -> list[str]:
        """The direct loads behind them. Loads cannot move past a store, so they all go first.

        Triton computes in the layout of the first load. Where that is not the stores', it may compute in both.
        """
        statements = list(statements)
        layouts = {
            each.address.is_transposed for each in statements if isinstance(each, Store) and each.axes is Axes.ELEMENT
        }
        needed = self._program.needed_for(_values(statements, summed))
        loads = [op for op in needed if isinstance(op, Load) and not op.inputs]
        return [
            op.name
            for op in sorted(
                loads,
                key=lambda op: op.axes is Axes.ELEMENT and op.address.is_transposed not in layouts and bool(layouts),
            )
        ]

    def load(self, loads: Sequence[str], tiles: Sequence[Tile]) -> str:
        """In the order given."""
        return "\n".join(self.compute([name], [tile]) for tile in tiles for name in loads)

    def weight_loads(self) -> list[str]:
        needed = self._program.needed_for(self._program.row_invariants)
        return [op.name for op in needed if isinstance(op, Load) and not op.inputs]

    def of_elements(self, values: Iterable[str]) -> list[str]:
        return [name for name in values if self._program.ops[name].axes is Axes.ELEMENT]

    def load_ahead(self, loads: Sequence[str], tiles: Sequence[Tile]) -> str:
        return "\n".join(f"next_{self.name(op.name, t)} = {self._code(op, t)}" for op, t in self._ahead(loads, tiles))

    def take_loaded(self, loads: Sequence[str], tiles: Sequence[Tile]) -> str:
        self._written.update(self._key(op.name, tile) for op, tile in self._ahead(loads, tiles))
        names = [self.name(op.name, tile) for op, tile in self._ahead(loads, tiles)]
        return "\n".join(f"{name} = next_{name}" for name in names)

    def _ahead(self, loads: Sequence[str], tiles: Sequence[Tile]) -> list[tuple[Op, Tile]]:
        ops = [self._program.ops[name] for name in loads]
        return [(op, tile) for tile in tiles for op in ops if op.axes is Axes.ELEMENT or tile == tiles[0]]

    def _key(self, name: str, tile: Tile | None) -> tuple[str, Tile | None]:
        return name, tile if name in self._per_tile else None

    def _code(self, op: Op, tile: Tile) -> str:
        name_of = functools.partial(self.name, tile=tile)
        if isinstance(op, Compute):
            return op.code.print(name_of)
        assert isinstance(op, Load)
        # Every row reads the weights again, so they are never evicted first. Spelled differently in the last
        # pass, their loads are not merged with the first pass's, which would keep them in registers.
        has_policy = self._eviction and (op.axes is Axes.ELEMENT or self._eviction == "evict_last")
        policy = f', eviction_policy="{self._eviction}"' if has_policy else ""
        return f"tl.load({op.address.print(name_of)}{policy})"

    def _once(self, statement: Statement, tile: Tile | None) -> list[str]:
        key = (statement, tile if statement.axes & Axes.COLUMN else None)
        if key in self._written:
            return []
        self._written.add(key)
        name_of = functools.partial(self.name, tile=tile)
        if isinstance(statement, Store) and self._evicts_stores:
            return [statement.print(name_of, ', eviction_policy="evict_first"')]
        return [statement.print(name_of)]

    def _checks_of(self, op: Op, tile: Tile) -> list[str]:
        """Bounds checks run as soon as their index exists, which is before the load that uses it."""
        return [
            line
            for check in self._program.statements
            if isinstance(check, BoundsCheck)
            and op.name in check.inputs
            and not check.axes & ~op.axes
            and all(self._key(name, tile) in self._written for name in check.inputs)
            for line in self._once(check, tile)
        ]
