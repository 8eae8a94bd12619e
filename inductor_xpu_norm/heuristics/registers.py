"""How many registers and how much shared memory a config needs, and how much a device can give."""

from __future__ import annotations

import functools
from typing import NamedTuple

from .devices import DeviceProfile
from .lanes import elements_per_lane, layout
from .plans import LaunchConfig, Plan, RegisterMode
from .problems import Problem

_MAX_PROGRAMS_PER_CORE = 32  # each takes a barrier
_LONG_CODE = 32  # elements in flight at which a compiler looks as far ahead as it ever does


class Footprint(NamedTuple):
    """What a strategy holds in registers."""

    tiles_in_flight: float  # whose elements are being worked on at once
    kept_values: float  # accumulators, weights and early loads, for each element of one tile
    row_values: float = 1  # the share of them that a lane holds for each of its rows
    scalars: float = 0


@functools.lru_cache(64)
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


def registers_needed(profile: DeviceProfile, problem: Problem, plan: Plan, config: LaunchConfig) -> float:
    """For each lane."""
    compiler, footprint = profile.compiler, plan.strategy.footprint(profile, problem, plan)
    elements, lanes = elements_per_lane(plan, config), layout(problem, plan, config)
    # A loop over a symbolic width has a second copy of the code, which loads single elements.
    has_second_copy = problem.dynamic_width and plan.strategy.streams
    narrow_loads = 1 if has_second_copy else (not problem.is_aligned) / lanes.vector
    in_flight = elements * footprint.tiles_in_flight
    for_each_in_flight = (
        problem.live_values
        + compiler.temporaries
        + compiler.look_ahead * min(1, in_flight / _LONG_CODE)
        + compiler.keeps_packed * min(1, sum(problem.loads) / 4)
        + compiler.address * len(problem.loads) * narrow_loads
        + compiler.costly_op * problem.costly_ops
        + problem.is_transposing / 2  # a second layout, with addresses of its own
        + compiler.second_layout * len(problem.loads) * (problem.is_transposing and not problem.is_aligned)
    )
    return (
        compiler.scalars
        + footprint.scalars
        + compiler.partial_pointers * bool(problem.column_sums)
        + in_flight * for_each_in_flight
        + elements * footprint.kept_values
        + (lanes.rows - 1) * problem.row_values * (footprint.row_values + compiler.row_value)
    )


def shared_bytes_needed(problem: Problem, plan: Plan, config: LaunchConfig) -> int:
    """At most. A tile that changes its layout goes through shared memory, in fp32."""
    copies = min(2, config.rows) if problem.column_sums else problem.is_transposing  # the sums' tile is padded
    passing = 4 * (copies * plan.tile_width or config.num_warps * max(problem.row_reductions))
    return config.rows * (passing + (plan.stages - 1) * plan.step_width * sum(problem.loads))


def programs_per_core(mode: RegisterMode, config: LaunchConfig) -> int:
    return min(_MAX_PROGRAMS_PER_CORE, mode.warps_per_core // config.num_warps)


def fits(mode: RegisterMode, config: LaunchConfig, needed: float) -> bool:
    """Whether a program whose lanes need `needed` registers can launch in `mode` without a spill."""
    is_launchable = programs_per_core(mode, config) > 0 and not (mode.large_grf and config.num_warps > 32)
    return is_launchable and needed <= mode.per_lane
