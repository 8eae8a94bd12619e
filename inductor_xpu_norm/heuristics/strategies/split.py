"""Rows that several programs share. Each pass over them is a launch."""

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
from ..registers import programs_per_core
from ..schedules import Extent, Kernel, Schedule
from ..work import Steps, Traffic, finishing, streaming
from . import column_sums
from .looped import Looped

_LAST_STEPS = (1, 4, 16)
_FEW_ROWS = 256
_FINISHING_LANES = 128  # with more, a tile's sums take longer to cross warps than a launch does


def _growth(problem: Problem) -> int:
    """With a symbolic number of rows, fewer of them get up to this many times the chunks."""
    return 4 if problem.dynamic_rows and problem.over_positions else 1


def _has_few_rows(problem: Problem) -> bool:
    return problem.rows <= _FEW_ROWS and problem.segments == 1 and not (problem.dynamic_rows or problem.dynamic_width)


def _partials_for_a_lane(profile: DeviceProfile, draft: Plan) -> int:
    return min(8, column_sums.elements_for_a_lane(profile, draft.warp_size))


class Split(Looped):
    name = label = "split"
    summary = "several programs share a row, and each pass over the rows is a launch"
    template = "split_rows"
    holds_groups = False
    launches_each_pass = True
    least_steps = 4  # or the partials outweigh the rows

    def obstacle(self, profile: DeviceProfile, problem: Problem) -> str | None:
        return self.why_not_to_stream(problem)

    def allows(self, problem: Problem, draft: Plan, config: LaunchConfig) -> bool:
        is_tall = problem.column_sums and _has_few_rows(problem) and not draft.strided and draft.tile_width >= 64
        is_full = config.num_warps * draft.warp_size == _FINISHING_LANES and 8 <= elements_per_lane(draft, config) <= 16
        return bool(is_tall and is_full) or super().allows(problem, draft, config)

    def grids(self, profile: DeviceProfile, problem: Problem, draft: Plan) -> Iterator[Plan]:
        config = draft.configs[0]
        if problem.column_sums:
            steps = math.ceil(self.row_blocks(problem, config) / self.least_steps)
            programs = rules.grid_size(profile, problem, draft.registers, config, steps, draft.tiles)
            assert programs is not None
            drafts = [self.in_two_stages(profile, problem, draft, programs, draft.tiles)]
            if _has_few_rows(problem) and config.num_warps * draft.warp_size <= _FINISHING_LANES:
                # One program takes them all, so its sums are final.
                whole = FinishConfig(config.rows, config.num_warps, draft.tile_width)
                registers = column_sums.roomiest(profile, draft, math.ceil(draft.tiles / profile.cores))
                drafts += [replace(draft, programs=1, sum_stages=1, finishing=whole, registers=registers)]
        else:
            lengths = [
                each
                for each in _LAST_STEPS[: 2 + (draft.stages > 1)]
                if each < 2 * draft.steps and not problem.ends_in_reduction
            ]
            drafts = [replace(draft, last_steps=each) for each in lengths or [1]]
        # About one wave of programs reduces. A symbolic width may grow, so it does not bound the chunks.
        wave = profile.cores * programs_per_core(draft.registers, config) / math.ceil(problem.rows / config.rows)
        most = math.inf if problem.dynamic_width and problem.over_positions else draft.steps
        lanes = min(32 * draft.warp_size, profile.max_group_size)  # one program combines all of a group's partials
        partials = lanes * _partials_for_a_lane(profile, draft) // next_power_of_2(problem.group_rows)
        most = min(most, partials // _growth(problem))
        for chunks in dict.fromkeys(
            int(max(1, min(most, wave * share)))
            for share in (1, 1 / 2, 1 / 4)[: 3 - (problem.bytes > profile.cache_bytes)]
        ):
            for combining, folds in self.ways_to_combine(profile, problem, draft, chunks):
                yield from (replace(each, chunks=chunks, combining=combining, folds_combining=folds) for each in drafts)

    def ways_to_combine(
        self, profile: DeviceProfile, problem: Problem, draft: Plan, chunks: int
    ) -> Iterator[tuple[FinishConfig | None, bool]]:
        """Each is a config, and whether the later passes run it themselves."""
        if chunks == problem.group_rows == 1:
            yield None, False
            return
        config, slots = draft.configs[0], next_power_of_2(problem.group_rows)
        columns, per_lane = next_power_of_2(chunks * _growth(problem)), _partials_for_a_lane(profile, draft)
        together = min(8, 1024 // columns) if draft.strided else 1  # rows whose partials share a sector
        rows = max(slots, min(next_power_of_2(problem.rows), max(together, draft.warp_size // columns)))
        warps = next_power_of_2(rows * columns / (draft.warp_size * min(4, per_lane)))
        warps = min(warps, 32, profile.max_group_size // draft.warp_size)
        if rows * columns <= warps * draft.warp_size * per_lane:
            # No fewer columns than the lanes can share, or Triton may have every lane load every partial.
            yield FinishConfig(rows, warps, max(columns, warps * draft.warp_size // rows)), False
        rows, lanes = slots if config.rows == 1 else config.rows, config.num_warps * draft.warp_size
        holds_groups = 1 in (config.rows, problem.group_rows) or (
            config.rows in (slots * each for each in (1, 2, 4, 8)) and slots == problem.group_rows
        )
        if draft.strided and draft.stages > 1:
            return  # staged loads would take on the layout of the partials
        if problem.column_sums and rows > 1 and not draft.strided:
            per_lane = 2  # every tile's program would read the partials of all of its rows
        if holds_groups and rows * columns <= lanes * per_lane and not problem.ends_in_reduction:
            yield FinishConfig(rows, config.num_warps, max(columns, lanes // rows)), True

    def shares_code(self, plan: Plan, config: LaunchConfig) -> bool:
        first = plan.configs[0]
        return config.rows == first.rows and (config.num_warps >= first.num_warps or not plan.folds_combining)

    def work(self, profile: DeviceProfile, problem: Problem, plan: Plan, config: LaunchConfig) -> list[Work]:
        row_blocks, chunks = math.ceil(problem.rows / config.rows), min(plan.chunks, plan.steps)
        elements, results = problem.rows * problem.width, max(problem.row_reductions)
        read = elements * sum(problem.loads)
        crossings = problem.row_reductions[: max(1, len(problem.row_reductions) // problem.phases)]
        combined = crossings + (1,) * 2 * (problem.group_rows > 1)
        prologue = problem.row_values * layout(problem, plan, config).rows
        workers, works = self.workers(problem, plan, Extent.of(problem)), []
        for number in range(problem.passes):
            is_last, reduces = number == problem.passes - 1, number < problem.phases
            tensors = len(problem.loads) + len(problem.stores) * is_last
            traffic = Traffic(read * (not number) + elements * sum(problem.stores) * is_last, read * bool(number), read)
            if reduces:
                trips = math.ceil(plan.steps / chunks)
                steps = Steps(row_blocks * chunks, row_blocks * chunks, trips, trips * plan.unroll, tensors, crossings)
                traffic = traffic._replace(partials=problem.rows * chunks * results * (4 if plan.strided else 32))
            elif problem.column_sums:
                programs = workers * problem.segments * plan.tiles
                steps = Steps(programs, row_blocks * plan.tiles, 1, 1, tensors, (), has_sums=True)
                traffic = traffic._replace(partials=problem.partial_bytes(workers) * (plan.sum_stages == 2))
            else:
                programs, trips = row_blocks * math.ceil(plan.steps / plan.last_steps), min(plan.steps, plan.last_steps)
                steps = Steps(programs, programs, trips, trips * plan.unroll, tensors, ())
            if number and plan.combining and plan.folds_combining:
                partials = results * plan.combining.rows * plan.combining.columns / (config.num_warps * plan.warp_size)
                steps = steps._replace(crossings=steps.crossings + combined, prologue_messages=partials)
            elif number and not steps.has_sums:
                steps = steps._replace(prologue_messages=prologue)
            works.append(streaming(profile, problem, plan, config, steps, traffic))
            if reduces and plan.combining and (is_last or not plan.folds_combining):
                programs = self._combining_programs(problem, plan.combining, Extent.of(problem))
                works.append(finishing(profile, plan.combining, programs, 1, results, len(combined)))
        return works + column_sums.finishing_work(profile, problem, plan, workers)

    def schedule(self, problem: Problem, plan: Plan, extent: Extent) -> Schedule:
        workers, row_blocks = self.workers(problem, plan, extent), extent.ceil_div(extent.rows, plan.configs[0].rows)
        tiles, chunks = extent.ceil_div(extent.width, plan.step_width), 1
        if plan.combining:
            planned = plan.chunks * math.ceil(problem.rows / plan.configs[0].rows)
            wave = extent.ceil_div(planned, extent.clamp(row_blocks, planned))
            chunks = extent.clamp(wave, plan.combining.columns, tiles)
        kernels = []
        for number in range(problem.passes):
            is_last, reduces = number == problem.passes - 1, number < problem.phases
            has_sums = is_last and bool(problem.column_sums)
            pieces = chunks if reduces else extent.ceil_div(extent.width, plan.step_width * plan.last_steps)
            programs = workers * extent.segments * tiles if has_sums else row_blocks * pieces
            kernels.append(Kernel(self.template, programs, None, number, has_sums, holds_groups=False))
            if reduces and plan.combining and (is_last or not plan.folds_combining):
                programs = self._combining_programs(problem, plan.combining, extent)
                kernels.append(Kernel("combine_rows", programs, plan.combining, number, has_sums=False))
        workspaces = {
            "row_partials": extent.row_results * extent.rows * chunks * int(bool(plan.combining)),
            "row_values": extent.row_values * extent.rows * int(not plan.folds_combining),
        }
        return column_sums.finished(Schedule(tuple(kernels), workspaces, workers, chunks), plan, extent)

    @staticmethod
    def _combining_programs(problem: Problem, config: FinishConfig, extent: Extent) -> int:
        return extent.ceil_div(extent.rows, problem.group_rows * (config.rows // next_power_of_2(problem.group_rows)))
