"""The rules, each from an upstream change or a measurement. `docs/heuristics.md` explains them."""

from __future__ import annotations

import math

from .cost import warp_spread
from .devices import DeviceProfile
from .plans import LaunchConfig, Plan, RegisterMode, SumTile
from .problems import Problem
from .registers import elements_per_lane, fits, programs_per_core, register_modes, registers_needed

MAX_TILES = 9  # each is a copy of the fused code
_MAX_PADDING = 1.34


def next_power_of_2(number: float) -> int:
    return 1 << (max(1, math.ceil(number)) - 1).bit_length()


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


def column_sum_stages(profile: DeviceProfile, problem: Problem) -> tuple[int, str]:
    """Two-stage column reduction for many rows, gated on the sub-slice count (torch-xpu-ops PR 2282).

    One stage reads the data twice, and each of its summing programs walks every row. That only pays while
    the rows are few for the cores and stay in the cache. So our gate opens far earlier than upstream's.
    """
    if not problem.column_sums:
        return 0, "there are no column sums"
    limit = 4 * profile.cores
    if upstream_picks_two_stages(profile, problem.rows, problem.width):
        return 2, f"{problem.rows} rows pass even the upstream gate for {profile.cores} cores"
    if problem.rows > limit:
        return 2, f"{problem.rows} rows are more than 4 for each of {profile.cores} cores"
    if problem.dynamic_rows or problem.dynamic_width:
        return 2, "the shape is dynamic, and the rows may become many"
    if problem.sums_need_row_pass or problem.segments > 1:
        return 2, "a column sum needs the rows' results, or is kept for each sample"
    if problem.bytes > profile.cache_bytes // 4:
        return 2, "the rows would not stay in the cache for a second read"
    return 1, f"{problem.rows} rows are at most 4 for each of {profile.cores} cores, and stay in the cache"


def smallest_register_mode(
    profile: DeviceProfile, problem: Problem, plan: Plan, config: LaunchConfig
) -> RegisterMode | None:
    """Warps follow from the live tile (XLA PR 19540): a config is possible if its lanes can hold the tile.

    Of the modes that hold it this is the one with the most resident warps, so Intel's large register file
    is only asked for by a tile that would spill without it, and has to earn that in the cost model.
    """
    needed = registers_needed(profile, problem, plan, config)
    return next((mode for mode in register_modes(profile, plan.warp_size) if fits(mode, config, needed)), None)


def grid_size(
    profile: DeviceProfile, problem: Problem, mode: RegisterMode, config: LaunchConfig, sharing: int = 1
) -> int | None:
    """Bounded loops (oneDNN PR 2070): a grid sized from the device strides over the rows of each segment.

    With column sums it is one wave, since each program leaves partials. Without, it is oneDNN's two waves,
    or unbounded where the profile says that the hardware hands out blocks better. `sharing` programs split a row.
    """
    waves = 1 if problem.column_sums else profile.waves
    if waves is None and sharing == 1:
        return None
    slots = (waves or 1) * profile.cores * programs_per_core(mode, config)
    steps = math.ceil(problem.rows / problem.segments / config.rows)
    return max(1, min(steps, slots // (problem.segments * sharing)))


def keeps_reductions_local(problem: Problem, plan: Plan, config: LaunchConfig) -> bool:
    """Reduction locality (Intel Triton PR 2800), whose pass never fires on a norm, obtained in the source.

    The templates add within a lane first, cross lanes once, and pair their sums. What is left to the plan is
    that a narrow row stays within one warp, where it needs no barrier and no shared memory.
    """
    return problem.width > 256 or plan.strided or warp_spread(problem, plan, config)[1] == 1


def shared_vector(problem: Problem) -> int | None:
    """Reduction locality again: tensors of different sizes or alignments share a layout, so the loop converts none."""
    is_mixed = len(set(problem.loads + problem.stores)) > 1 or problem.vector < problem.widest_vector
    return problem.vector if is_mixed else None


def loads_whole_vectors(problem: Problem, plan: Plan, config: LaunchConfig) -> bool:
    """Coalesced loops (oneDNN PR 2070): neighbouring lanes take neighbouring 16 bytes, where alignment allows."""
    return elements_per_lane(plan, config) >= problem.vector <= (config.rows if plan.strided else plan.tile_width)


def has_few_rows(profile: DeviceProfile, rows: int, width: int) -> bool:
    """Whether one program for each row would leave most of the device idle, for long enough to pay a launch."""
    return rows * 2 <= profile.cores and width >= 32768


def finishing_tile(profile: DeviceProfile, problem: Problem, partials: int, warp_size: int) -> SumTile:
    """Narrow tiles spread a narrow sum over many cores; tall ones have all of their loads in flight at once."""
    lanes = 128
    per_lane = 32 if not profile.widens_early else register_modes(profile, warp_size)[0].per_lane // 16
    columns = 8 if problem.width <= 1024 else 16 if problem.width <= 4096 else 32
    rows = min(next_power_of_2(partials), max(1, lanes * per_lane // columns))
    return SumTile(rows, max(columns, min(4 * lanes // rows, next_power_of_2(problem.width))), lanes // warp_size)
