"""Grow a norm's reduction into a row group: every neighbour that provably fits in the same pass."""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import sympy
import torch
from torch._inductor import ir
from torch._inductor.dependencies import MemoryDep, WeakDep
from torch._inductor.scheduler import BaseSchedulerNode, Scheduler, SchedulerNode
from torch._inductor.utils import sympy_product
from torch._inductor.virtualized import V

from ...heuristics.plans import next_power_of_2
from .. import compat
from ..match.matching import COMPUTED_IN_FP32
from ..match.tags import TAG, Norm, Reduces
from .axes import Axes
from .cycles import CycleChecker
from .digits import Digit, RowSpace, exact_quotient
from .placements import Access, LoopNest, Placement, Role, possible_placements

MAX_PLACEMENTS = 64  # Inductor's own `max_fusion_size`
MAX_COLUMN_SUMS = 6  # each takes a register for every element of the tile
MIN_SEGMENT_ROWS = 32  # with fewer, each segment's partials are a large part of the traffic
STENCIL = 4  # a pooling reads one tensor this often, and would do so again in each pass over an image
FEW_POSITIONS = 256  # the work on so short a channel's statistics rivals that on its elements
MAX_TRANSPOSED_WIDTH = 1024  # beyond it too few rows are resident to fill a cache line, and a backward reads twice


def norm_of(node: BaseSchedulerNode) -> Norm | None:
    """The norm whose row reduction `node` is. Its origins include inlined producers; the last is its own."""
    if type(node) is not SchedulerNode or not isinstance(node.node, ir.ComputedBuffer) or not node.is_reduction():
        return None
    origins = node.node.data.origins
    return max(origins).meta.get(TAG) if origins else None


class FusionContext:
    """Who reads and writes each buffer of a graph, among the nodes that a row group could take in."""

    def __init__(self, scheduler: Scheduler, nodes: list[BaseSchedulerNode]) -> None:
        self.scheduler = scheduler
        self.cycles = CycleChecker(scheduler, nodes)
        self.free = {node for node in nodes if type(node) is SchedulerNode and not node.is_template()}
        self.space = functools.cache(RowSpace)  # groups of one shape share what it has worked out
        self.loop = functools.cache(LoopNest.of)
        self._touching: dict[str, list[SchedulerNode]] = defaultdict(list)
        for node in nodes:
            if node in self.free and not V.graph.no_fuse_buffer_names & node.get_buffer_names():
                for name in {dep.name for dep in node.read_writes.reads_and_writes()}:
                    self._touching[scheduler.mutation_real_name.get(name, name)].append(node)

    def touching(self, buffer: str) -> list[SchedulerNode]:
        return [node for node in self._touching[buffer] if node in self.free]


class RowGroup:
    """Loops that one kernel can run row by row, with the same result as running them one after another."""

    def __init__(self, node: SchedulerNode, norm: Norm, context: FusionContext) -> None:
        """`node` is one of the reductions over the elements of `norm`."""
        seed = context.loop(node, norm.group_rows == 1)
        assert seed is not None, "norms are never split by Inductor"
        rows, width = map(sympy_product, (seed.sizes[: seed.kept], seed.sizes[seed.kept :]))
        if norm.reduces is Reduces.GROUP:
            rows, width = rows * norm.group_rows, sympy.cancel(width / norm.group_rows)
        self.space, self.over_positions = context.space(rows, width, norm.group_rows), norm.over_positions
        self.is_backward = V.graph.is_backward or norm.is_backward
        self.device = seed.nodes[0].get_device()
        self.placements: list[Placement] = []
        self.nodes: list[SchedulerNode] = []
        self.segment: Digit | None = None
        self.block = 1
        self._context = context
        self._accesses: dict[str, list[tuple[Placement, Access]]] = defaultdict(list)
        self._add(next(possible_placements(seed, self.space, [])))

    def grow(self) -> None:
        # What follows a column sum joins last, when it is known which of its operands the group computes.
        for roles in (set(Role) - {Role.AFTER_COLUMN_SUM}, {Role.AFTER_COLUMN_SUM}):
            # A node can become admissible once the nodes between it and the group have joined.
            while any([self._admit(node, roles) for node in self._neighbours()]):  # noqa: C419
                pass

    def wastes_lanes_on_channels(self) -> bool:
        """A GroupNorm's forward whose contiguous groups are short channels, padded to a power of two."""
        is_short = self.space.width.is_Integer and self.space.width <= FEW_POSITIONS
        is_padded = next_power_of_2(int(self.space.group_rows)) != self.space.group_rows
        return bool(is_short and is_padded) and not (self.is_backward or any(map(self._transposes, self.placements)))

    def packing_left_out(self) -> int | None:
        """The columns that a neighbour joins into one value, as in a 4-bit quantization, if there is such a one."""
        for loop in filter(None, map(self._context.loop, self._neighbours())):
            packed = exact_quotient(self.space.rows * self.space.width, sympy_product(loop.sizes))
            shared = (access.index for access in loop.accesses if access.buffer in self._accesses)
            if packed in (2, 4) and any(
                index.coeff(next(reversed(loop.body.var_ranges))) == packed for index in shared
            ):
                return int(packed)
        return None

    def _add(self, placement: Placement) -> None:
        self.placements = sorted([*self.placements, placement], key=lambda each: each.order)
        self.nodes = sorted([*self.nodes, *placement.loop.nodes], key=lambda node: node.min_order)
        self.segment, self.block = self.segment or placement.segment, max(self.block, placement.block)
        for access in placement.accesses:
            self._accesses[access.buffer].append((placement, access))

    def _is_worth_sharing(self, access: Access) -> bool:
        """Not weights, which many unrelated kernels read."""
        return access.is_store or self.space.is_per_element(access.index)

    def _neighbours(self) -> list[SchedulerNode]:
        found = set()
        for buffer, accesses in self._accesses.items():
            shared = any(self._is_worth_sharing(access) for _, access in accesses)
            per_row = any(self.space.axes(access.index) is Axes.ROW for _, access in accesses)
            for node in self._context.touching(buffer):
                if shared or (per_row and buffer in node.get_buffer_names()):
                    found.add(node)
        return sorted(found - set(self.nodes), key=lambda node: node.min_order)

    def _admit(self, node: SchedulerNode, roles: set[Role]) -> bool:
        if node in self.nodes or len(self.placements) >= MAX_PLACEMENTS or node.get_device() != self.device:
            return False
        loop = self._context.loop(node)
        if loop is None or not compat.share_stream(self._context.scheduler, node, self.nodes[0]):
            return False
        known = [access for own in loop.accesses for _, access in self._accesses.get(own.buffer, [])]
        for placement in possible_placements(loop, self.space, dict.fromkeys(known)):
            if (
                placement.role in roles
                and self._pays(placement)
                and self._fits_sums(placement)
                and self._fits_blocks(placement)
                and self._is_hazard_free(placement)
            ):
                if self._context.cycles.would_cycle([*self.nodes, *loop.nodes]):
                    return False
                self._add(placement)
                return True
        return False

    def _meetings(self, placement: Placement) -> Iterator[tuple[Access, Placement, Access]]:
        for ours in placement.accesses:
            for other, theirs in self._accesses.get(ours.buffer, []):
                yield ours, other, theirs

    def _pays(self, placement: Placement) -> bool:
        loads = Counter(access.buffer for access in set(placement.accesses) if not access.is_store)
        if self.over_positions and not norm_of(placement.loop.nodes[0]) and max(loads.values(), default=0) >= STENCIL:
            return False
        if self.is_backward and self._is_too_wide_to_transpose(placement):
            return False
        return any(
            ours.index == theirs.index and (self._is_worth_sharing(ours) or theirs.is_store)
            for ours, _, theirs in self._meetings(placement)
        )

    def _is_too_wide_to_transpose(self, placement: Placement) -> bool:
        is_new = self._transposes(placement) and not (self.over_positions or self._transposes(self.placements[0]))
        is_wide = V.graph.sizevars.optimization_hint(self.space.width) > MAX_TRANSPOSED_WIDTH
        return is_new and is_wide

    def _transposes(self, placement: Placement) -> bool:
        return any(self.space.is_transposed(access.index) for access in placement.accesses)

    def _fits_sums(self, placement: Placement) -> bool:
        if placement.role is Role.COLUMN_SUM:
            sums = sum(each.role is Role.COLUMN_SUM for each in self.placements)
            if placement.segment is None or placement.segment == self.segment:
                return sums < MAX_COLUMN_SUMS
            rows, segments = map(V.graph.sizevars.optimization_hint, (self.space.rows, placement.segment.length))
            return sums < MAX_COLUMN_SUMS and self.segment is None and rows >= MIN_SEGMENT_ROWS * segments
        if placement.role is Role.SUM_OF_ROWS:  # it runs where a group's rows meet, which is after a reduction
            return norm_of(placement.loop.nodes[0]) is not None
        if placement.role is Role.AFTER_COLUMN_SUM:
            # It runs where its one sum is finished, after the rows are gone.
            sources = {other for _, other, theirs in self._meetings(placement) if theirs.is_store}
            return (
                len(sources) == 1
                and all(s.axes is Axes.COLUMN and s.segment == placement.segment for s in sources)
                and all(source.order < placement.order for source in sources)
            )
        return True

    def _fits_blocks(self, placement: Placement) -> bool:
        if placement.block == 1:
            return True
        # Several warps may load a block's value, and they do not wait for the one that would overwrite it.
        is_plain = not (placement.mutates or self.over_positions or self._transposes(self.placements[0]))
        source = getattr(placement.loop.nodes[-1].node.data, "src_dtype", torch.float32)
        return is_plain and self.block in (1, placement.block) and source in COMPUTED_IN_FP32

    def _is_hazard_free(self, placement: Placement) -> bool:
        """A buffer that the group writes may only be touched by the iteration that writes that element."""
        is_running_statistic = self.over_positions and placement.role is Role.POINTWISE  # the tracer checks the rest
        if placement.mutates and placement.axes is not Axes.ELEMENT and not is_running_statistic:
            return False  # per-row values are loaded by several warps, which do not wait for each other
        own = [(a, placement, b) for a, b in itertools.combinations(placement.accesses, 2) if a.buffer == b.buffer]
        for ours, other, theirs in (*self._meetings(placement), *own):
            if not (ours.is_store or theirs.is_store):
                continue
            if ours.is_scatter or theirs.is_scatter or ours.index != theirs.index:
                return False
            if other is not placement:
                first, second = sorted((placement, other), key=lambda each: each.order)
                if (first.axes is Axes.COLUMN) != (second.role is Role.AFTER_COLUMN_SUM):
                    return False
        return all(_has_only_visible_order(*pair) for o in self.placements for pair in ((placement, o), (o, placement)))


def grown(seed: SchedulerNode, norm: Norm, context: FusionContext) -> RowGroup:
    group = RowGroup(seed, norm, context)
    group.grow()
    if norm.reduces is Reduces.GROUP and group.wastes_lanes_on_channels():  # a whole group makes a better row
        whole = grown(seed, replace(norm, group_rows=1, reduces=Reduces.ROW), context)
        return whole if whole.nodes == group.nodes else group
    return group


def _has_only_visible_order(later: Placement, earlier: Placement) -> bool:
    """False if Inductor orders the two for a reason that their loads and stores do not show: an alias."""
    scheduler = V.graph.scheduler
    outputs = {name for node in earlier.loop.nodes for name in node.get_buffer_names()}
    shared = {a.buffer for a in later.accesses} & {a.buffer for a in earlier.accesses}
    for node in later.loop.nodes:
        for dep in node.unmet_dependencies:
            if dep.name not in outputs:
                continue
            name = dep.mutating_buf if isinstance(dep, WeakDep) else dep.name
            if scheduler.mutation_real_name.get(name, name) not in shared:
                return False
            touched = (scheduler.name_to_buf.get(a.buffer) for a in (*earlier.accesses, *later.accesses))
            if not isinstance(dep, MemoryDep) and any(buffer and buffer.get_aliases() for buffer in touched):
                return False
    return True
