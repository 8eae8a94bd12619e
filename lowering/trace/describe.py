"""Describe a traced row group to the heuristics, which know nothing of Inductor."""

from __future__ import annotations

import collections
import math

import sympy
from torch._inductor.virtualized import V

from ...heuristics import Problem
from .. import compat
from ..fuse.axes import Axes
from ..fuse.groups import RowGroup
from ..fuse.placements import Access
from .ops import Compute, Load
from .program import RowProgram
from .reductions import Reduction

_COSTLY = {
    "exp",
    "erf",
    "tanh",
    "sigmoid",
    "log",
    "log1p",
    "sin",
    "cos",
    "pow",
    "sqrt",
    "truediv",
    "reciprocal",
    "rand",
}


def problem_of(group: RowGroup, program: RowProgram, removed: set[str]) -> Problem:
    space, hint = group.space, V.graph.sizevars.optimization_hint
    accesses = dict.fromkeys(access for placement in group.placements for access in placement.accesses)
    written = {access.buffer for access in accesses if access.is_store}

    def is_per_block(access: Access) -> bool:
        return all(hint(digit.divisor) >= 8 for digit in space.digits(access.index) if digit.axis is Axes.COLUMN)

    in_memory = [
        access
        for access in accesses
        if (space.is_per_element(access.index) and not is_per_block(access)) or access.is_scatter
        if (access.buffer not in removed if access.is_store else access.buffer not in written)
    ]

    def is_broadcast(access: Access) -> bool:
        """Like a sample's scale: many rows read the same values, so they come from the cache."""
        distinct = math.prod(hint(digit.length) for digit in space.digits(access.index) if digit.axis is Axes.ROW)
        return not access.is_scatter and distinct * 4 <= hint(space.rows)

    moved = [access for access in in_memory if not is_broadcast(access)]
    cached = [access for access in in_memory if is_broadcast(access) and not access.is_store]
    if group.over_positions:  # where a row is a whole group, its channels' weights are gathered for each element
        cached = [a for a in accesses if space.is_per_element(a.index) and is_per_block(a) and not a.is_store] or cached
    per_row = [a for a in in_memory if is_broadcast(a) and group.segment not in space.digits(a.index)]
    sizes = {access: V.graph.get_dtype(access.buffer).itemsize for access in moved}
    transposed = {access: size for access, size in sizes.items() if space.is_transposed(access.index)}
    summed = program.needed_for(total.value for total in program.sums)
    used = program.needed_for(program.roots)
    runs = [space.run(access.index, axis) for access in moved for axis in (Axes.ROW, Axes.COLUMN)]
    return Problem(
        rows=max(1, hint(space.rows)),
        width=max(1, hint(space.width)),
        loads=tuple(sorted(size for access, size in sizes.items() if not access.is_store)),
        stores=tuple(sorted(size for access, size in sizes.items() if access.is_store)),
        transposed_bytes=sum(transposed.values()),
        transposed_stores=sum(size for access, size in transposed.items() if access.is_store),
        live_values=_live_values(program),
        column_values=_weights(program) + len(per_row),
        sample_values=len(cached),
        row_reductions=tuple(count for phase in program.phases for count in _crossings(phase)),
        phases=len(program.phases),
        column_sums=len(program.sums),
        sums_need_row_pass=any(op.is_result for op in summed) or not program.may_store_early or program.block > 1,
        segments=max(1, hint(group.segment.length)) if group.segment else 1,
        dynamic_rows=not isinstance(space.rows, sympy.Integer),
        dynamic_width=not isinstance(space.width, sympy.Integer),
        group_rows=program.group_rows,
        block=program.block,
        over_positions=group.over_positions,
        row_values=len(program.row_values),
        costly_ops=sum(isinstance(op, Compute) and op.kind in _COSTLY and op.axes is Axes.ELEMENT for op in used),
        ends_in_reduction=program.passes == len(program.phases),
        alignment=math.gcd(16, *(hint(run) for run in runs if run is not None)),
        batch_invariant=compat.is_batch_invariant(),
    )


def _weights(program: RowProgram) -> int:
    """Row invariants that take registers. A compiler folds what only tells the two columns of a pair apart."""
    behind = (program.needed_for([name]) for name in program.row_invariants)
    return sum(
        any(isinstance(op, Load) or op.is_fp32 for op in ops)
        and not any(isinstance(op, Compute) and op.kind == "of_pair" for op in ops)
        for ops in behind
    )


def _crossings(phase: tuple[Reduction, ...]) -> list[int]:
    kinds = collections.Counter(type(each) for each in phase)
    return [each for kind, count in kinds.items() for each in kind.crossings(count)]


def _live_values(program: RowProgram) -> int:
    """The most values for each element that wait in registers for a row reduction."""
    elements = {op.name for op in program.ops.values() if op.axes is Axes.ELEMENT}
    loads = set(program.direct_loads)
    # Values are computed when first needed, so a late one that only needs loads keeps those alive instead.
    waiting = []
    for number in range(len(program.phases)):
        early = [each.value for phase in program.phases[: number + 1] for each in phase]
        early += [total.value for total in program.sums if program.ops[total.value].phase <= number]
        computed = loads | {op.name for op in program.needed_for(early)}
        late = [name for name in program.roots if program.ops[name].phase > number]
        used = {*late, *(name for op in program.needed_for(late, computed) if not op.is_result for name in op.inputs)}
        waiting.append(len(used & computed & elements))
    return max(1, *waiting)
