"""What a strategy must say about itself, and what all of them share."""

from __future__ import annotations

import abc
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from .. import rules
from ..cost import Work
from ..devices import DeviceProfile
from ..plans import LaunchConfig, Plan, next_power_of_2
from ..problems import Problem
from ..registers import Footprint, shared_bytes_needed
from ..schedules import Extent, Kernel, Schedule, Size
from ..work import SECTOR_BYTES
from . import column_sums

SHORT_ROW = 512  # any device holds this many columns in registers
_MANY = 2**20  # steps; each launch cuts the grid down to those that there are


def pays_for_idle_launches(profile: DeviceProfile, problem: Problem) -> bool:
    """A launch on an empty grid takes time on the host, and a problem that stays in the cache is bound by that."""
    return problem.bytes >= profile.cache_bytes / 4


def straddles_sectors(problem: Problem) -> bool:
    return problem.alignment * min(problem.loads, default=4) < SECTOR_BYTES


def _has_few_groups(problem: Problem, draft: Plan, config: LaunchConfig) -> bool:
    """Summing over groups takes a tile with a column for each. It should be no wider than the data."""
    return config.rows // next_power_of_2(problem.group_rows) <= max(4, draft.tile_width)


class Strategy(abc.ABC):
    """A way to get through the rows."""

    name: ClassVar[str]
    label: ClassVar[str]  # in the names of kernels
    summary: ClassVar[str]
    template: ClassVar[str]
    holds_groups: ClassVar[bool] = True  # a step has all the rows of its groups
    rereads: ClassVar[bool] = False  # it unrolls a row's tiles, but does not keep them
    streams: ClassVar[bool] = False  # it loops over a row's tiles
    launches_each_pass: ClassVar[bool] = False
    least_steps: ClassVar[int] = 1  # for a program with column sums

    @abc.abstractmethod
    def obstacle(self, profile: DeviceProfile, problem: Problem) -> str | None:
        """Why it does not apply."""

    @abc.abstractmethod
    def tile_widths(self, problem: Problem) -> list[int]: ...

    @abc.abstractmethod
    def footprint(self, profile: DeviceProfile, problem: Problem, plan: Plan) -> Footprint: ...

    @abc.abstractmethod
    def work(self, profile: DeviceProfile, problem: Problem, plan: Plan, config: LaunchConfig) -> list[Work]:
        """Of each launch."""

    def allows(self, problem: Problem, draft: Plan, config: LaunchConfig) -> bool:
        """Whether a step of this shape is worth a look."""
        return True

    def variants(self, profile: DeviceProfile, problem: Problem, draft: Plan) -> list[Plan]:
        """The choices that cost registers."""
        return [draft]

    def grids(self, profile: DeviceProfile, problem: Problem, draft: Plan) -> Iterator[Plan]:
        config = draft.configs[0]
        steps = _MANY if problem.dynamic_rows else self.row_blocks(problem, config)
        programs = rules.grid_size(profile, problem, draft.registers, config, steps)
        if problem.column_sums:
            assert programs is not None
            yield self.in_two_stages(profile, problem, draft, programs)
        else:  # Inductor's own grid knows nothing of the slots that pad a group
            is_padded = next_power_of_2(problem.group_rows) != problem.group_rows
            yield replace(draft, programs=programs or (steps if is_padded else None))

    def in_two_stages(
        self, profile: DeviceProfile, problem: Problem, draft: Plan, programs: int, sharing: int = 1
    ) -> Plan:
        """`draft` on a grid of `programs` for each segment, times the `sharing` ones that split a row."""
        plan = replace(draft, programs=programs)
        first = replace(problem, rows=problem.first_rows or problem.rows)
        return column_sums.with_finishing(profile, problem, plan, self.workers(first, plan, Extent.of(first)), sharing)

    def schedule(self, problem: Problem, plan: Plan, extent: Extent) -> Schedule:
        workers = self.workers(problem, plan, extent)
        kernel = Kernel(self.template, workers * extent.segments if plan.programs else None)
        return column_sums.finished(Schedule((kernel,), workers=workers), plan, extent)

    def candidates(self, profile: DeviceProfile, problem: Problem) -> Iterator[Plan]:
        """Every plan that fits the device, each with one config."""
        tile_widths = (each for each in self.tile_widths(problem) if each >= problem.block)
        for tile_width, warp_size in itertools.product(tile_widths, profile.warp_sizes):
            blank = self.draft(problem, tile_width, warp_size)
            for config in self.configs(profile, problem, blank):
                for variant in self.variants(profile, problem, replace(blank, configs=(config,))):
                    if mode := rules.smallest_register_mode(profile, problem, variant, config):
                        yield from self.grids(profile, problem, replace(variant, registers=mode))

    def draft(self, problem: Problem, tile_width: int, warp_size: int) -> Plan:
        strided, tiles = problem.transposed_bytes > 0, math.ceil(problem.width / tile_width)
        vector = None if strided else rules.shared_vector(problem)
        return Plan(self, tile_width, tiles, (), warp_size, strided, vector, sum_stages=2 * bool(problem.column_sums))

    def configs(self, profile: DeviceProfile, problem: Problem, draft: Plan) -> Iterator[LaunchConfig]:
        """Shapes of a step in which every lane has work of its own."""
        most_rows = next_power_of_2(self._slots(problem, problem.rows / problem.segments))
        # Where rows are the contiguous axis, a step that takes less than a sector of them wastes the rest.
        in_a_run = 8 if problem.is_transposing else SECTOR_BYTES // max(2, min(problem.loads, default=4))
        least_rows = max(
            next_power_of_2(problem.group_rows) * self.holds_groups, min(in_a_run, most_rows) * draft.strided
        )
        for warps, bits in itertools.product(rules.warp_counts(profile, draft.warp_size), range(9)):
            if not 1 <= (in_tile := 2**bits * draft.tile_width / (warps * draft.warp_size)) <= 64:
                continue
            config = LaunchConfig(2**bits, warps)
            if (
                least_rows <= config.rows
                and (config.rows <= most_rows or (warps == 1 and in_tile <= problem.vector))
                and (problem.group_rows == 1 or not self.holds_groups or _has_few_groups(problem, draft, config))
                and self.allows(problem, draft, config)
                and shared_bytes_needed(problem, draft, config) < profile.shared_bytes
            ):
                yield config

    def shares_code(self, plan: Plan, config: LaunchConfig) -> bool:
        """Whether `config` can run the code and the grid that were made for the plan's first."""
        return True

    def row_blocks(self, problem: Problem, config: LaunchConfig) -> int:
        """In each segment."""
        return math.ceil(self._slots(problem, problem.rows / problem.segments) / config.rows)

    def workers(self, problem: Problem, plan: Plan, extent: Extent) -> Size:
        if not plan.programs or not problem.dynamic_rows:
            return plan.programs or 0
        slots = extent.ceil_div(extent.segment_rows, problem.group_rows) * next_power_of_2(problem.group_rows)
        return extent.clamp(plan.programs, extent.ceil_div(slots, plan.configs[0].rows * self.least_steps))

    def _slots(self, problem: Problem, rows: float) -> float:
        return rows / problem.group_rows * next_power_of_2(problem.group_rows) if self.holds_groups else rows

    def __repr__(self) -> str:
        return self.name
