"""The five rules from upstream changes, each with its source. `docs/heuristics.md` explains them."""

from __future__ import annotations

import math

from .devices import DeviceProfile
from .lanes import elements_per_lane, layout
from .plans import LaunchConfig, Plan, RegisterMode, next_power_of_2
from .problems import Problem
from .registers import fits, programs_per_core, register_modes, registers_needed, shared_bytes_needed

MAX_TILES = 9  # each is a copy of the fused code
_MAX_PADDING = 1.34


def warp_counts(profile: DeviceProfile, warp_size: int) -> list[int]:
    """Block and warp sizes come from the device (Liger-Kernel PR 661): its work-group size bounds a program."""
    return [warps for warps in (1, 2, 4, 8, 16, 32, 64) if warps * warp_size <= profile.max_group_size]


def column_tilings(width: int) -> list[tuple[int, int]]:
    """The (tiles, tile width) that cover a row with little padding, for either direction (Liger-Kernel PR 661).

    That change fixes the block at the work-group size and drops the columns past it. Here the tiles always
    cover the row, and a row whose tiles exceed the registers is looped over.
    """
    widths = {max(8, next_power_of_2(width / tiles)) for tiles in range(1, MAX_TILES + 1)}
    tilings = [(math.ceil(width / each), each) for each in sorted(widths, reverse=True)]
    least = min(tiles * each for tiles, each in tilings)
    return [(tiles, each) for tiles, each in tilings if tiles * each <= least * _MAX_PADDING]


def upstream_picks_two_stages(profile: DeviceProfile, rows: int, width: int) -> bool:
    """The gate of torch-xpu-ops PR 2282, as merged. It is the reference: where it holds, we use two stages."""
    return rows > 1024 * profile.cores and width // 32 < 2 * profile.cores and width <= 4 * profile.engines


def why_two_stages(profile: DeviceProfile, problem: Problem) -> str | None:
    """Two-stage column reduction for many rows, gated on the sub-slice count (torch-xpu-ops PR 2282).

    One stage reads the data twice, and each of its summing programs walks every row. That only pays while
    the rows are few for the cores and stay in the cache. So our gate opens far earlier than upstream's.
    """
    limit = 4 * profile.cores
    if upstream_picks_two_stages(profile, problem.rows, problem.width):
        return f"{problem.rows} rows on {profile.cores} cores get two stages in torch-xpu-ops too"
    if problem.rows > limit:
        return f"{problem.rows} rows are more than 4 for each of {profile.cores} cores"
    if problem.dynamic_rows or problem.dynamic_width:
        return "the shape is dynamic, and the rows may become many"
    if problem.sums_need_row_pass or problem.segments > 1:
        return "a column sum needs the rows' results, or is kept for each sample"
    if problem.bytes > profile.cache_bytes // 4:
        return "the rows would not stay in the cache for a second read"
    return None


def smallest_register_mode(
    profile: DeviceProfile, problem: Problem, plan: Plan, config: LaunchConfig
) -> RegisterMode | None:
    """Warps follow from the live tile (XLA PR 19540): a config is possible if its lanes can hold the tile.

    Of the modes that hold it this is the one with the most resident warps, so Intel's large register file
    is only asked for by a tile that would spill without it, and has to earn that in the cost model.
    """
    needed = registers_needed(profile, problem, plan, config)
    # Loads that are staged in shared memory limit the resident programs too.
    room = profile.shared_bytes // shared_bytes_needed(problem, plan, config) if plan.stages > 1 else math.inf
    modes = (mode for mode in register_modes(profile, plan.warp_size) if programs_per_core(mode, config) <= room)
    return next((mode for mode in modes if fits(mode, config, needed)), None)


def grid_size(
    profile: DeviceProfile, problem: Problem, mode: RegisterMode, config: LaunchConfig, steps: int, sharing: int = 1
) -> int | None:
    """Bounded loops (oneDNN PR 2070): a grid sized from the device strides over the rows of each segment.

    With column sums it is one wave, since each program leaves partials. Without, it is oneDNN's two waves,
    or unbounded where the profile says that the hardware hands out blocks better. `sharing` programs split a row.
    """
    waves = 1 if problem.column_sums else profile.waves
    if waves is None:
        return None
    slots = waves * profile.cores * programs_per_core(mode, config)
    return max(1, min(steps, slots // (problem.segments * sharing)))


def keeps_reductions_local(problem: Problem, plan: Plan, config: LaunchConfig) -> bool:
    """Reduction locality (Intel Triton PR 2800), whose pass never fires on a norm, obtained in the source.

    The templates add within a lane first, cross lanes once, and pair their sums. What is left to the plan is
    that a narrow row stays within one warp, where it needs no barrier and no shared memory.
    """
    return problem.width > 256 or plan.strided or layout(problem, plan, config).warps == 1


def shared_vector(problem: Problem) -> int | None:
    """Reduction locality again: tensors of different sizes or alignments share a layout, so the loop converts none."""
    is_mixed = len(set(problem.loads + problem.stores)) > 1 or not problem.is_aligned
    return problem.vector if is_mixed else None


def loads_whole_vectors(problem: Problem, plan: Plan, config: LaunchConfig) -> bool:
    """Coalesced loops (oneDNN PR 2070): neighbouring lanes take neighbouring 16 bytes, where alignment allows."""
    return elements_per_lane(plan, config) >= problem.vector <= (config.rows if plan.strided else plan.tile_width)
