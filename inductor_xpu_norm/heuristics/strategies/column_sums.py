"""Column sums in two stages: each program leaves fp32 partials, and one more launch adds them in a fixed order."""

from __future__ import annotations

import math
from dataclasses import replace

from .. import work
from ..cost import Work
from ..devices import DeviceProfile
from ..plans import FinishConfig, Plan, RegisterMode, next_power_of_2
from ..problems import Problem
from ..registers import programs_per_core, register_modes
from ..schedules import Extent, Kernel, Schedule

_MOST_TRIPS = 4


def with_finishing(profile: DeviceProfile, problem: Problem, plan: Plan, expected: int, sharing: int) -> Plan:
    """With symbolic rows, fewer programs than the plan's may be `expected` to leave partials."""
    assert plan.programs
    partials = max(expected, plan.programs // _MOST_TRIPS)
    whole, part = (_config(profile, problem, each, plan.warp_size) for each in (partials * problem.segments, partials))
    registers = roomiest(profile, plan, math.ceil(plan.programs * problem.segments * sharing / profile.cores))
    return replace(plan, finishing=whole, segment_finishing=part, registers=registers)


def finished(schedule: Schedule, plan: Plan, extent: Extent) -> Schedule:
    if plan.sum_stages != 2:
        return schedule
    assert plan.programs
    partials = len(extent.per_segment) * plan.programs * extent.segments * extent.width
    kernels = (*schedule.kernels, Kernel("finish_sums", _programs(plan, extent), plan.finishing))
    return replace(schedule, kernels=kernels, workspaces={"partials": partials} | schedule.workspaces)


def finishing_work(profile: DeviceProfile, problem: Problem, plan: Plan, workers: int) -> list[Work]:
    if plan.sum_stages != 2:
        return []
    config = plan.finishing_of(problem.segments > 1)
    trips = math.ceil(workers / config.rows)
    return [work.finishing(profile, config, _programs(plan, Extent.of(problem)), trips, 1, 1)]


def elements_for_a_lane(profile: DeviceProfile, warp_size: int) -> int:
    """In a kernel that only adds up partial results."""
    return register_modes(profile, warp_size)[0].per_lane // 16 if profile.is_intel else 32


def _programs(plan: Plan, extent: Extent) -> int:
    return sum(
        (extent.segments if per_segment else 1) * extent.ceil_div(extent.width, plan.finishing_of(per_segment).columns)
        for per_segment in extent.per_segment
    )


def _config(profile: DeviceProfile, problem: Problem, partials: int, warp_size: int) -> FinishConfig:
    """Narrow tiles spread a narrow sum over many cores; tall ones have all of their loads in flight at once."""
    lanes = 128
    columns = 8 if problem.width <= 1024 else 16 if problem.width <= 4096 else 32
    rows = min(next_power_of_2(partials), max(1, lanes * elements_for_a_lane(profile, warp_size) // columns))
    return FinishConfig(rows, lanes // warp_size, max(columns, min(4 * lanes // rows, next_power_of_2(problem.width))))


def roomiest(profile: DeviceProfile, draft: Plan, programs: int) -> RegisterMode:
    """All the registers that `programs` on a core leave to each, without a change of register file."""
    modes = [
        mode
        for mode in register_modes(profile, draft.warp_size)
        if mode.large_grf == draft.registers.large_grf and programs_per_core(mode, draft.configs[0]) >= programs
    ]
    return max([draft.registers, *modes], key=lambda mode: mode.per_lane)
