"""Place one scheduler node in a row space: which row and column does each of its iterations handle?"""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import sympy
from torch._inductor import ir
from torch._inductor.loop_body import LoopBody, MemoryUsageType
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.utils import sympy_product
from torch._inductor.virtualized import V

from .axes import Axes
from .digits import Digit, RowSpace, Terms, is_mixed_radix

_BLOCKS = (8, 16, 32, 64, 128, 256, 512)  # a tile holds whole blocks. Inductor unrolls a reduction over fewer columns


class Role(enum.Enum):
    POINTWISE = enum.auto()  # one value for each element, or for each row
    ROW_REDUCTION = enum.auto()
    PER_GROUP = enum.auto()  # one value for each group of rows. Each of its rows computes it, and the first stores it
    GROUP_REDUCTION = enum.auto()  # over all elements of a group
    SUM_OF_ROWS = enum.auto()  # over one value for each row of a group
    PER_BLOCK = enum.auto()  # one value for each block of neighbouring columns in a row, such as a scale
    BLOCK_REDUCTION = enum.auto()
    COLUMN_SUM = enum.auto()
    AFTER_COLUMN_SUM = enum.auto()  # a cast or a scale of the finished sum


@dataclass(frozen=True)
class Access:
    buffer: str  # the allocation's name: a mutated buffer keeps it
    index: sympy.Expr
    is_store: bool
    is_scatter: bool  # through a loaded index, or atomic: the index does not identify an element
    is_paired: bool = dataclasses.field(default=False, compare=False)  # `index` is that of the whole pair


@dataclass(frozen=True)
class LoopNest:
    """The loop nest of a node. A sum that Inductor split in two nodes is one loop again."""

    nodes: tuple[SchedulerNode, ...]
    body: LoopBody

    @classmethod
    def of(cls, node: SchedulerNode, reordered: bool = True) -> LoopNest | None:
        """Unless `reordered`, its loops follow the dimensions of its tensor, whatever their strides."""
        buffer = node.node
        if not isinstance(buffer, ir.ComputedBuffer):
            return None
        if buffer._split_size is None:
            return cls((node,), node._body if reordered else buffer.get_default_sizes_body()[1])
        users = [user.node for user in node.get_outputs()[0].users]
        if len(users) != 1 or type(users[0]) is not SchedulerNode or users[0].node._split_size is not None:
            return None
        final = users[0].node
        whole = dataclasses.replace(
            final.data,
            inner_fn=buffer._original_inner_fn,
            ranges=buffer._original_ranges,
            reduction_ranges=buffer._original_reduction_ranges,
        )
        unsplit = ir.ComputedBuffer(name=final.name, layout=final.layout, data=whole)
        return cls((node, users[0]), unsplit.get_default_sizes_body()[1])

    @functools.cached_property
    def sizes(self) -> list[sympy.Expr]:
        return [V.graph.sizevars.simplify(size) for size in self.body.var_ranges.values()]

    @property
    def kept(self) -> int:
        """How many of `sizes` are not reduced."""
        return sum(variable in self.body.var_ranges for variable in self.body.iter_vars)

    @property
    def reduction_type(self) -> str | None:
        return self.nodes[-1].node.get_reduction_type()

    @functools.cached_property
    def iterations(self) -> tuple[RowSpace, dict[sympy.Symbol, sympy.Expr]]:
        """A space with one row for each iteration, and the loop's variables as digits of that row."""
        space = RowSpace(sympy_product(self.sizes), sympy.S.One)
        return space, {
            variable: space.symbol(Digit(Axes.ROW, sympy_product(self.sizes[position + 1 :]), self.sizes[position]))
            for position, variable in enumerate(self.body.var_ranges)
        }

    @functools.cached_property
    def accesses(self) -> list[Access]:
        real_name = V.graph.scheduler.mutation_real_name
        accesses = []
        for usage in (MemoryUsageType.LOAD, MemoryUsageType.STORE, MemoryUsageType.STORE_REDUCTION):
            for entry in self.body.memory_usage[usage]:
                index = V.graph.sizevars.simplify(self.body.indexing_exprs[entry.index_name])
                is_scatter = bool(entry.mode or index.free_symbols & set(self.body.indirect_vars))
                name = real_name.get(entry.buffer_name, entry.buffer_name)
                accesses.append(Access(name, index, usage is not MemoryUsageType.LOAD, is_scatter))
        return accesses


@dataclass(frozen=True)
class Placement:
    """A loop whose iterations map one to one onto the elements, rows or columns of a row space."""

    loop: LoopNest
    coordinates: tuple[sympy.Expr, ...]  # its loop variables, in digits
    role: Role
    axes: Axes  # what its results vary with
    segment: Digit | None  # the part of the row number that a column sum keeps
    accesses: tuple[Access, ...]  # in digits
    block: int = 1  # the columns that share one of its results

    @property
    def mutates(self) -> bool:
        return any(output.get_mutations() for node in self.loop.nodes for output in node.get_outputs())

    @property
    def order(self) -> int:
        return self.loop.nodes[-1].min_order


def possible_placements(loop: LoopNest, space: RowSpace, known: Iterable[Access]) -> Iterator[Placement]:
    """The ways to run `loop` in `space`: in its natural order, or in step with one of the `known` accesses."""
    kept, reduced = loop.sizes[: loop.kept], loop.sizes[loop.kept :]
    tried: list[Sequence[sympy.Expr] | None] = [None]

    def candidates() -> Iterator[Sequence[sympy.Expr] | None]:
        is_grouped = space.group_rows > 1
        if not reduced:
            for flat in (
                space.row * space.width + space.column,
                space.row,
                space.group if is_grouped else space.column,
            ):
                yield space.unflatten(flat, kept)
        else:
            in_groups = (space.group, space.member * space.width + space.column), (space.group, space.member)
            splits = [(space.row, space.column), *(in_groups if is_grouped else [(space.column, space.row)])]
            if (block := sympy_product(reduced)) in _BLOCKS:
                splits += filter(None, [space.divmod(space.row * space.width + space.column, block)])
            for outer, inner in splits:
                first, second = space.unflatten(outer, kept), space.unflatten(inner, reduced)
                yield None if first is None or second is None else first + second
        for theirs in known:
            for ours in loop.accesses:
                if ours.buffer == theirs.buffer and not (ours.is_scatter or theirs.is_scatter):
                    yield _in_step_with(loop, ours.index, theirs.index, space)

    for coordinates in candidates():
        if coordinates not in tried:
            tried.append(coordinates)
            assert coordinates is not None
            if placement := _placement(loop, coordinates, space):
                yield placement


def _in_step_with(loop: LoopNest, index: sympy.Expr, target: sympy.Expr, space: RowSpace) -> list[sympy.Expr] | None:
    """Solve `index(loop variables) == target`. This only proposes coordinates; `_placement` proves them."""
    own, variables = loop.iterations
    solved = _solve(own.normalize(index.xreplace(variables)), target, own, space)
    # Variables that the access broadcasts over can only be the columns of a per-row value.
    broadcast = [d for v, value in variables.items() if v not in index.free_symbols for d in own.digits(value)]
    columns = space.unflatten(space.column, [digit.length for digit in broadcast]) if broadcast else []
    if solved is None or columns is None:
        return None
    solved.update(zip(broadcast, columns, strict=True))
    return space.unflatten(sympy.Add(*(digit.divisor * value for digit, value in solved.items())), loop.sizes)


def _solve(index: sympy.Expr, target: sympy.Expr, own: RowSpace, space: RowSpace) -> Terms | None:
    """The value of each of `index`'s digits, by dividing `target` by each stride, the largest first."""
    if (linear := own.terms(index)) is None:
        return None
    strides, offset = linear
    rest, solved = target - offset, {}
    for digit in sorted(strides, key=lambda each: -V.graph.sizevars.optimization_hint(strides[each])):
        if (divided := space.divmod(rest, strides[digit])) is None:
            return None
        solved[digit], rest = divided
    for roll in dict.fromkeys(digit.roll for digit in strides if digit.roll):
        rolled = sympy.Add(*(digit.divisor * solved.pop(digit) for digit in strides if digit.roll == roll))
        position = space.rotate(rolled, -roll.shift, roll.length)
        if position is None or (unrolled := _solve(roll.position, position, own, space)) is None:
            return None
        solved |= unrolled
    return solved if rest == 0 else None


def _placement(loop: LoopNest, coordinates: Sequence[sympy.Expr], space: RowSpace) -> Placement | None:
    if not all(space.counts_to(*each) for each in zip(coordinates, loop.sizes, strict=True)):
        return None
    kept, reduced = (
        space.unrotated([digit for coordinate in part for digit in space.digits(coordinate)])
        for part in (coordinates[: loop.kept], coordinates[loop.kept :])
    )
    if kept is None or reduced is None:
        return None

    def on(axis: Axes, digits: list[Digit]) -> list[Digit]:
        return [digit for digit in digits if digit.axis is axis]

    def covers(axis: Axes, digits: list[Digit]) -> bool:
        return is_mixed_radix([(digit.divisor, digit.length) for digit in on(axis, digits)], space.size(axis))

    all_rows, all_columns = covers(Axes.ROW, kept + reduced), covers(Axes.COLUMN, kept + reduced)
    if bool(reduced) != bool(loop.reduction_type):
        return None
    segment = _joined(on(Axes.ROW, kept))
    steps = [(digit.divisor / space.group_rows, digit.length) for digit in kept if digit.axis is Axes.ROW]
    is_per_group = (
        space.group_rows > 1 and len(steps) == len(kept) and is_mixed_radix(steps, space.rows / space.group_rows)
    )
    is_per_column = (
        space.group_rows == 1 and covers(Axes.COLUMN, kept) and (segment is not None or not on(Axes.ROW, kept))
    )
    block = _block(on(Axes.COLUMN, kept), space) if covers(Axes.ROW, kept) else 1
    if block > 1 and not reduced:
        role, axes, segment = Role.PER_BLOCK, Axes.ELEMENT, None
    elif block > 1 and all_rows and all_columns and loop.reduction_type in ("sum", "max", "min"):
        role, axes, segment = Role.BLOCK_REDUCTION, Axes.ELEMENT, None
    elif block > 1:
        return None
    elif not reduced and all_rows and (all_columns or not on(Axes.COLUMN, kept)):
        role, axes, segment = Role.POINTWISE, Axes.ELEMENT if all_columns else Axes.ROW, None
    elif all_rows and all_columns and covers(Axes.COLUMN, reduced) and not on(Axes.ROW, reduced):
        role, axes, segment = Role.ROW_REDUCTION, Axes.ROW, None
    elif is_per_group and not reduced:
        role, axes, segment = Role.PER_GROUP, Axes.ROW, None
    elif is_per_group and all_rows and all_columns and loop.reduction_type in ("sum", "welford_reduce"):
        role, axes, segment = Role.GROUP_REDUCTION, Axes.ROW, None
    elif is_per_group and all_rows and not on(Axes.COLUMN, reduced) and loop.reduction_type == "sum":
        role, axes, segment = Role.SUM_OF_ROWS, Axes.ROW, None
    elif all_rows and all_columns and is_per_column and loop.reduction_type == "sum":
        role, axes = Role.COLUMN_SUM, Axes.COLUMN
    elif not reduced and is_per_column:
        role, axes = Role.AFTER_COLUMN_SUM, Axes.COLUMN
    else:
        return None
    if axes is Axes.COLUMN and any(d.roll for each in coordinates[: loop.kept] for d in space.digits(each)):
        return None  # the finishing kernel knows its segment, but no row to rotate
    if space.group_rows > 1 and any(digit.roll for each in coordinates for digit in space.digits(each)):
        return None  # a rolled row may belong to another group
    values = dict(zip(loop.body.var_ranges, coordinates, strict=True))
    accesses = [dataclasses.replace(a, index=space.normalize(a.index.xreplace(values))) for a in loop.accesses]
    for number, access in enumerate(accesses):
        if not access.is_store and (pair := paired(space, access.buffer, access.index)):
            accesses[number] = dataclasses.replace(access, index=pair[0], is_paired=True)
    return Placement(loop, tuple(coordinates), role, axes, segment, tuple(accesses), block)


def paired(space: RowSpace, buffer: str, index: sympy.Expr) -> tuple[sympy.Expr, int] | None:
    """A load of one column of each pair, as in a rotary embedding, is a load of both and a choice in registers."""
    if not any(digit.axis is Axes.COLUMN and digit.divisor == 2 for digit in space.digits(index)):
        return None
    stored = V.graph.try_get_buffer(buffer)
    layout = stored.get_output_spec() if stored is not None else None
    return space.whole_pair(index, layout.storage_size()) if isinstance(layout, ir.Layout) else None


def _block(columns: list[Digit], space: RowSpace) -> int:
    """The size of the blocks that `columns` count, or 1."""
    whole = _joined(columns)
    is_block = whole and whole.divisor in _BLOCKS and whole.divisor * whole.length == space.width
    return int(whole.divisor) if whole and is_block else 1


def _joined(digits: list[Digit]) -> Digit | None:
    """The one digit that adjacent `digits` amount to."""
    length = sympy_product(digit.length for digit in digits)
    for lowest in digits:
        if is_mixed_radix([(digit.divisor / lowest.divisor, digit.length) for digit in digits], length):
            return lowest._replace(length=length)
    return None
