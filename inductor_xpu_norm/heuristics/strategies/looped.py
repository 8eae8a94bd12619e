"""Rows that stream through one program, a tile at a time."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from ..cost import Work
from ..devices import DeviceProfile
from ..lanes import elements_per_lane
from ..plans import LaunchConfig, Plan, next_power_of_2
from ..problems import Problem
from ..registers import Footprint
from ..work import Steps, Traffic, streaming
from .base import SHORT_ROW, Strategy, straddles_sectors

_MANY_ROWS = 8192


class Looped(Strategy):
    name = label = "looped"
    summary = "one program goes through a row once for each phase, the later times from the cache if it can"
    template = "looped_rows"
    streams = True

    def obstacle(self, profile: DeviceProfile, problem: Problem) -> str | None:
        if problem.column_sums:
            return "its column sums would have to go through memory for each row"
        if problem.over_positions and problem.dynamic_width and problem.rows < 8 * profile.cores * problem.group_rows:
            return "a few groups would leave the device idle on a large image"
        return self.why_not_to_stream(problem)

    @staticmethod
    def why_not_to_stream(problem: Problem) -> str | None:
        is_short = problem.width <= SHORT_ROW and problem.group_rows == 1 and not problem.dynamic_width
        return "the rows are short" if is_short else None

    def tile_widths(self, problem: Problem) -> list[int]:
        widest = min(16384, max(64 if problem.dynamic_width else 8, next_power_of_2(problem.width)))
        return [2**bits for bits in range(3, widest.bit_length())]

    def allows(self, problem: Problem, draft: Plan, config: LaunchConfig) -> bool:
        lanes, in_tile = config.num_warps * draft.warp_size, elements_per_lane(draft, config)
        is_small = problem.rows * problem.width < 2**14
        if not (is_small or (lanes >= 128 and min(4, problem.vector * 2) <= in_tile <= 32)):
            return False
        if draft.strided:
            # With a row for each lane, Triton passes each value of the rows through shared memory on its own.
            tallest = min(lanes // 2, max(128, problem.group_rows * 2))
            if draft.tile_width < min(32, problem.width / 8):  # the work on its rows would outweigh a narrower tile
                return False
            if self.holds_groups and not problem.over_positions and problem.rows >= _MANY_ROWS:
                # Wider tiles leave a core too few programs, and shorter steps waste the sectors at their ends.
                return 32 * straddles_sectors(problem) <= config.rows <= tallest and draft.tile_width <= 64
            if self.holds_groups:
                return config.rows <= max(tallest, next_power_of_2(problem.group_rows))
            return min(32, problem.rows / 2) <= config.rows <= tallest and lanes <= 256
        # Contiguous rows are better off with a longer tile than with company.
        is_fewest = config.rows == (next_power_of_2(problem.group_rows) if self.holds_groups else 1)
        if problem.block > 1:  # IGC 2.40 crashes on a loop over the blocks of two rows
            return is_fewest
        return is_fewest or (draft.tile_width >= min(512, problem.width / 3) and problem.width <= 8192)

    def variants(self, profile: DeviceProfile, problem: Problem, draft: Plan) -> list[Plan]:
        """Ways to keep more bytes in flight than one tile has."""
        if problem.column_sums:
            return [draft]
        draft = replace(draft, evicts_stores=problem.bytes > profile.cache_bytes / 2)
        ways: list[dict[str, Any]] = [{}, {"prefetch": True}]
        if elements_per_lane(draft, draft.configs[0]) <= problem.vector * 2:
            # Of early loads in two layouts, Triton may compute all that follows in both.
            has_two_layouts = problem.is_transposing and len(problem.loads) > 1
            ways += [{"unroll": 4}, *({"unroll": each, "prefetch": True} for each in (2, 4) if not has_two_layouts)]
        stays_aligned = problem.is_aligned and (draft.strided or not problem.dynamic_width)
        has_conflicts = problem.is_transposing and draft.tile_width > 64  # in the banks of shared memory
        if profile.copies_asynchronously and stays_aligned and self.launches_each_pass and not has_conflicts:
            ways += [{"stages": 3}]
        plans = [replace(draft, **way) for way in ways]
        return [each for each in plans if each is plans[0] or draft.tiles > each.unroll * (1 + each.overlaps) // 2 + 1]

    def footprint(self, profile: DeviceProfile, problem: Problem, plan: Plan) -> Footprint:
        compiler, early_tiles = profile.compiler, plan.unroll * (1 + plan.prefetch) - 1
        has_many_addresses = problem.dynamic_width or problem.vector == 1  # one for each element
        early_load = compiler.early_load * (2.5 if has_many_addresses else 1)
        # A pass that both stores and reduces has every tile of a step in both layouts.
        second_layouts = problem.dynamic_width + (plan.unroll if problem.ends_in_reduction else 1)
        kept = (
            max(*problem.row_reductions, problem.column_sums)
            + problem.column_values
            + early_tiles
            * sum(size / 4 + early_load for size in problem.loads + problem.loads[:1] * problem.sample_values)
            + problem.is_transposing * compiler.second_layout * second_layouts
        )
        in_flight, scalars = (
            1 if problem.column_sums else compiler.streamed,
            compiler.hoisted * (not self.launches_each_pass) * (1 + plan.unroll) / 2,  # each tile has its own
        )
        # A pass needs its accumulators or all of a row's values, seldom both.
        return Footprint(in_flight, kept, 0.5, scalars)

    def work(self, profile: DeviceProfile, problem: Problem, plan: Plan, config: LaunchConfig) -> list[Work]:
        blocks, trips = self.row_blocks(problem, config), plan.steps * problem.passes
        programs = min(blocks, plan.programs or blocks)
        tensors = len(problem.loads) + len(problem.stores) / problem.passes
        crossings = problem.row_reductions + (1,) * 2 * (problem.group_rows > 1)
        read = problem.rows * problem.width * sum(problem.loads)
        # Rounded up, since the compiler may take fewer registers than estimated
        on_a_core = math.ceil(plan.registers.warps_per_core / config.num_warps)
        in_flight = min(1, min(programs, profile.cores * on_a_core) / blocks)
        traffic = Traffic(problem.bytes, read * (problem.passes - 1), read * in_flight)
        return [
            streaming(
                profile,
                problem,
                plan,
                config,
                Steps(programs, blocks, trips, trips * plan.unroll, tensors, crossings),
                traffic,
            )
        ]
