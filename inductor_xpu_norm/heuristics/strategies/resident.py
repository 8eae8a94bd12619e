"""Strategies that unroll a row into equal tiles."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from .. import rules
from ..cost import Work
from ..devices import DeviceProfile
from ..lanes import elements_per_lane, layout
from ..plans import FinishConfig, LaunchConfig, Plan, next_power_of_2
from ..problems import Problem
from ..registers import Footprint, fits, programs_per_core, register_modes
from ..schedules import Extent, Kernel, Schedule
from ..work import Steps, Traffic, streaming
from . import column_sums
from .base import SHORT_ROW, Strategy, pays_for_idle_launches, straddles_sectors

_MAX_NARROW_TILES = 16
_TRIPS_OF_A_WAVE = 5  # what a program takes from its start to its end, in trips to memory
_MANY_WEIGHT_TILES = 8


def _is_forward_by_warps(problem: Problem, draft: Plan, config: LaunchConfig) -> bool:
    """Whether each warp has a row of its own, and there are no column sums."""
    is_one_warp = config.rows == config.num_warps and draft.tile_width == draft.warp_size * problem.vector
    return is_one_warp and not problem.column_sums


class Resident(Strategy):
    name = label = "resident"
    summary = "a row stays in registers and is read once"
    template = "resident_rows"

    def obstacle(self, profile: DeviceProfile, problem: Problem) -> str | None:
        if problem.dynamic_width and problem.over_positions:
            return "the image's size is symbolic, and may grow"
        if problem.dynamic_width and not pays_for_idle_launches(profile, problem):
            return "the width is symbolic, and so small a problem gains nothing from a second plan"
        is_across = problem.transposed_bytes and not (problem.is_transposing or problem.over_positions)
        if is_across and straddles_sectors(problem) and problem.width > SHORT_ROW:
            return "too few of these rows fit in registers to fill the sectors that they straddle"
        return None

    def tile_widths(self, problem: Problem) -> list[int]:
        widths = [each for _, each in rules.column_tilings(problem.width)]
        # A warp that loads single elements covers few columns, and only more tiles keep a short row within it.
        of_a_warp = 32 * problem.vector
        needs_more = problem.vector <= 2 and rules.MAX_TILES < problem.width / of_a_warp <= _MAX_NARROW_TILES
        return widths + [of_a_warp] * (needs_more and not problem.transposed_bytes)

    def allows(self, problem: Problem, draft: Plan, config: LaunchConfig) -> bool:
        """Halving a tile keeps the padding and doubles the code. It pays where it keeps a row in fewer lanes.

        Triton spreads a tile's columns over all warps before it gives each a row of its own.
        """
        if draft.tiles % 2 or draft.strided or not problem.is_aligned:
            return True
        return _is_forward_by_warps(problem, draft, config) or (draft.tiles == 2 and draft.tile_width <= 128)

    def variants(self, profile: DeviceProfile, problem: Problem, draft: Plan) -> list[Plan]:
        # A warp that takes one row and ends would pay for so many early weights with its neighbours' room.
        is_one_row = not profile.waves and _is_forward_by_warps(problem, draft, draft.configs[0])
        are_many = problem.is_aligned and draft.tiles * problem.column_values >= _MANY_WEIGHT_TILES
        hoists = (True, False) if problem.column_values and not (is_one_row and are_many) else (False,)
        # Prefetching serves the steps of a long loop, which only column sums call for.
        prefetches = (True, False) if draft.sum_stages == 2 else (False,)
        return [replace(draft, hoist=hoist, prefetch=prefetch) for hoist in hoists for prefetch in prefetches]

    def footprint(self, profile: DeviceProfile, problem: Problem, plan: Plan) -> Footprint:
        if plan.sum_stages == 2 or profile.waves:
            kept = problem.column_sums * (plan.sum_stages == 2) + problem.column_values * (1 if plan.hoist else 0.4)
        else:  # in a single step, early weights stay packed, and the compiler loads late ones early anyway
            kept = 0.25 + len(problem.row_reductions) / 4 + (plan.hoist + 1) * problem.column_values / 8
        kept += max(0, sum(problem.loads) / 4 - problem.live_values - 1)  # all loads go first, a pooling's too
        kept += problem.over_positions * problem.sample_values * profile.compiler.gather
        # Elements that are loaded one by one each take a whole register, and an address.
        early = sum(problem.loads) / 4 if problem.vector > 1 else len(problem.loads) * (1 + profile.compiler.address)
        return Footprint(plan.tiles, plan.tiles * (kept + plan.prefetch * early))

    def grids(self, profile: DeviceProfile, problem: Problem, draft: Plan) -> Iterator[Plan]:
        (full,) = super().grids(profile, problem, draft)
        yield full
        resident = programs_per_core(draft.registers, draft.configs[0])
        for on_a_core in (resident // 2, resident // 4) if problem.column_sums else ():  # fewer leave fewer partials
            programs = profile.cores * on_a_core // problem.segments
            if 0 < programs < (full.programs or 0):
                yield self.in_two_stages(profile, problem, draft, programs)

    def work(self, profile: DeviceProfile, problem: Problem, plan: Plan, config: LaunchConfig) -> list[Work]:
        blocks = problem.segments * self.row_blocks(problem, config)
        programs = min(blocks, plan.programs * problem.segments) if plan.programs else blocks
        tensors = len(problem.loads) * (1 + self.rereads) + len(problem.stores)
        crossings = problem.row_reductions + (1,) * 2 * (problem.group_rows > 1)
        steps = Steps(programs, blocks, 1, plan.tiles, tensors, crossings, plan.sum_stages == 2)
        workers = self.workers(problem, plan, Extent.of(problem))
        traffic = Traffic(problem.bytes, partials=problem.partial_bytes(workers) * steps.has_sums)
        if self.rereads:
            read = problem.width * sum(problem.loads)
            steps = steps._replace(trips=1 + plan.tiles / 2)
            traffic = traffic._replace(repeated=problem.rows * read, distance=programs * read)
        rows = streaming(profile, problem, plan, config, steps, traffic)
        return [rows, *column_sums.finishing_work(profile, problem, plan, workers)]


class OneStage(Resident):
    name = "one_stage"
    summary = "a row stays in registers, and other programs of the same launch make the column sums"
    template = "one_stage"

    def obstacle(self, profile: DeviceProfile, problem: Problem) -> str | None:
        if not problem.column_sums:
            return "there are no column sums"
        return "the rows are not contiguous" if problem.transposed_bytes else rules.why_two_stages(profile, problem)

    def draft(self, problem: Problem, tile_width: int, warp_size: int) -> Plan:
        return replace(super().draft(problem, tile_width, warp_size), sum_stages=1)

    def grids(self, profile: DeviceProfile, problem: Problem, draft: Plan) -> Iterator[Plan]:
        # Wide enough that all programs run at once, and as tall as the registers allow that the rows get anyway.
        config = draft.configs[0]
        lanes, per_lane = config.num_warps * draft.warp_size, max(1, int(elements_per_lane(draft, config)))
        per_lane *= next_power_of_2(draft.tiles + 1) // 4 or 1
        slots = profile.cores * programs_per_core(draft.registers, config)
        spare = max(profile.cores, slots - self.row_blocks(problem, config))
        columns = min(lanes * per_lane, max(16, next_power_of_2(problem.width / spare)))
        rows = min(next_power_of_2(problem.rows), max(1, lanes * per_lane // columns))
        finishing = FinishConfig(rows, config.num_warps, max(columns, lanes // rows))
        programs = self.row_blocks(problem, config)
        on_a_core = math.ceil((programs + finishing.blocks(problem.width)) / profile.cores)
        registers = column_sums.roomiest(profile, draft, on_a_core)
        yield replace(draft, programs=programs, finishing=finishing, registers=registers)

    def shares_code(self, plan: Plan, config: LaunchConfig) -> bool:
        return config.num_warps == plan.configs[0].num_warps

    def work(self, profile: DeviceProfile, problem: Problem, plan: Plan, config: LaunchConfig) -> list[Work]:
        (rows,), summing = super().work(profile, problem, plan, config), plan.finishing_of(False)
        trips, programs = math.ceil(problem.rows / summing.rows), summing.blocks(problem.width)
        slots = profile.cores * programs_per_core(plan.registers, config)
        later_waves = math.ceil((programs + (plan.programs or 0)) / slots) - 1
        summed = trips * summing.rows * summing.columns / (config.num_warps * plan.warp_size)
        return [
            rows._replace(
                trips=max(rows.trips, trips) + later_waves * _TRIPS_OF_A_WAVE,
                repeated=rows.memory * sum(problem.loads) / max(1, problem.element_bytes),
                serial_ops=max(rows.serial_ops, summed * 10 * (1 + problem.column_sums)),
                waiting_warps=rows.waiting_warps + config.num_warps * problem.column_sums,
                programs=rows.programs + programs / profile.cores,
                shared_rows=math.log2(layout(problem, plan, config).warps),
            )
        ]

    def schedule(self, problem: Problem, plan: Plan, extent: Extent) -> Schedule:
        programs = (plan.programs or 0) + plan.finishing_of(False).blocks(problem.width)
        return Schedule((Kernel(self.template, programs),), workers=plan.programs)


class Reread(Resident):
    name = label = "reread"
    summary = "only the column sums stay in registers, and a row is read again from the cache"
    rereads = True

    def obstacle(self, profile: DeviceProfile, problem: Problem) -> str | None:
        if not problem.column_sums:
            return "there are no column sums"
        if problem.phases > 1 or problem.transposed_bytes:
            return "the rows have several phases, or are not contiguous"
        if not problem.is_aligned:
            return "the rows are not aligned, and so many narrow loads would spill"
        return super().obstacle(profile, problem)

    def allows(self, problem: Problem, draft: Plan, config: LaunchConfig) -> bool:
        return config.rows == 1 and draft.tiles > 1

    def variants(self, profile: DeviceProfile, problem: Problem, draft: Plan) -> list[Plan]:
        return [draft]

    def footprint(self, profile: DeviceProfile, problem: Problem, plan: Plan) -> Footprint:
        kept = plan.tiles * problem.column_sums + sum(problem.loads) / 4
        return Footprint(1, kept, scalars=profile.compiler.hoisted)

    def grids(self, profile: DeviceProfile, problem: Problem, draft: Plan) -> Iterator[Plan]:
        # Compilers pull the loads of later tiles forward, far enough to spill with anything but the most registers.
        roomiest = register_modes(profile, draft.warp_size)[-1]
        if draft.warp_size == min(profile.warp_sizes) and fits(roomiest, draft.configs[0], 0):
            yield from super().grids(profile, problem, replace(draft, registers=roomiest))
