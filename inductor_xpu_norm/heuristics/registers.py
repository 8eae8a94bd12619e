"""How many registers a tile needs, and how many a device can give."""

from __future__ import annotations

from .devices import DeviceProfile
from .plans import LaunchConfig, Plan, RegisterMode, Walk
from .problems import Problem

_ADDRESSING = 18  # pointers, masks, loop counters and per-row values
_MAX_PROGRAMS_PER_CORE = 32  # each takes a barrier


def register_modes(profile: DeviceProfile, warp_size: int) -> list[RegisterMode]:
    """From the most resident warps to the most registers."""
    warps = profile.engines_per_core * profile.warps_per_engine
    if profile.is_intel:
        per_lane = 128 * profile.register_bytes // (4 * warp_size)
        large = RegisterMode(2 * per_lane, warps // 2, large_grf=True)
        return [RegisterMode(per_lane, warps), *[large] * profile.has_large_grf]
    # Each of NVIDIA's schedulers shares 512 registers a lane among its warps, in steps of 8.
    resident = [count for count in (16, 12, 10, 8, 6, 5, 4, 3, 2) if count <= profile.warps_per_engine]
    return [RegisterMode(min(255, 512 // count // 8 * 8), count * profile.engines_per_core) for count in resident]


def elements_per_lane(plan: Plan, config: LaunchConfig) -> float:
    """In one tile."""
    return config.rows * plan.tile_width / (config.num_warps * plan.warp_size)


def registers_needed(profile: DeviceProfile, problem: Problem, plan: Plan, config: LaunchConfig) -> float:
    """For each lane. Calibrated on where ptxas and Intel's compiler begin to spill, with a margin."""
    packed = sum(problem.loads) / 4
    working = problem.live_values + (1 + min(1, packed) if profile.widens_early else 0)
    if profile.widens_early and (plan.walk is Walk.LOOPED or elements_per_lane(plan, config) * plan.tiles >= 32):
        working += 1.5 if plan.walk is Walk.LOOPED else 0.5  # Intel's scheduler hoists more in long code
    if plan.walk is Walk.RESIDENT:
        if plan.sum_stages == 2 or profile.waves:
            held: float = problem.column_sums * (plan.sum_stages == 2)
            held += problem.column_values * (1 if plan.hoist else 0.25)
        else:  # in a single step, early weights stay packed, and the compiler loads late ones early anyway
            held = 0.5 + (plan.hoist + 1) * problem.column_values / 8
        values = plan.tiles * (working + held + plan.prefetch * packed)
    elif plan.walk is Walk.REREAD:
        values = plan.tiles * problem.column_sums + working + packed
    else:
        values = working + sum(problem.row_reductions) + problem.column_values + problem.column_sums
    if 0 < problem.transposed_bytes < problem.element_bytes:
        values += plan.tiles / 2 if plan.walk is Walk.RESIDENT else 1  # a second layout, with its own addresses
    addressing = _ADDRESSING
    if profile.widens_early and problem.column_sums:
        addressing += 4  # the partials' pointers stay live across the loop
        if plan.walk in (Walk.RESIDENT, Walk.REREAD) and problem.vector == 1 < problem.widest_vector:
            values += plan.tiles * packed * 0.375  # unaligned rows are addressed element by element
            addressing += plan.tiles - 1
    return addressing + elements_per_lane(plan, config) * values


def programs_per_core(mode: RegisterMode, config: LaunchConfig) -> int:
    return min(_MAX_PROGRAMS_PER_CORE, mode.warps_per_core // config.num_warps)


def fits(mode: RegisterMode, config: LaunchConfig, needed: float) -> bool:
    """Whether a program whose lanes need `needed` registers can launch in `mode` without a spill."""
    is_launchable = programs_per_core(mode, config) > 0 and not (mode.large_grf and config.num_warps > 32)
    return is_launchable and needed <= mode.per_lane
