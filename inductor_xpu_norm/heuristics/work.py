"""Count the work of a launch, from the steps that its programs take."""

from __future__ import annotations

import math
from typing import NamedTuple

from .cost import Work
from .devices import DeviceProfile
from .lanes import elements_per_lane, layout
from .plans import FinishConfig, LaunchConfig, Plan, next_power_of_2
from .problems import Problem
from .registers import fits, programs_per_core, register_modes, registers_needed

_HIDING_MICROSECONDS = 1.5  # bytes in flight for this long hide the latency twice over
SECTOR_BYTES = 32  # the least that memory moves
_LINE_BYTES = 64  # what it moves at full speed
_LONG_LOOP = 16  # steps
_SHORT_MICROSECONDS = 5


class Traffic(NamedTuple):
    """In bytes."""

    fresh: float
    repeated: float = 0
    distance: float = 1  # between a read and its repetition
    partials: float = 0


class Steps(NamedTuple):
    """How the programs of a launch go through the data."""

    programs: int
    blocks: int  # pieces of rows, over all programs; each ends in `crossings`
    trips: float  # to memory, for each block
    tiles: float  # for each block, over all of its passes
    tensors: float  # that are loaded or stored, for each of those tiles
    crossings: tuple[int, ...]
    has_sums: bool = False
    prologue_messages: float = 0  # for each lane and block


def streaming(
    profile: DeviceProfile, problem: Problem, plan: Plan, config: LaunchConfig, steps: Steps, traffic: Traffic
) -> Work:
    """A launch that reads the rows."""
    in_tile, lanes = elements_per_lane(plan, config), layout(problem, plan, config)
    elements, crossing = in_tile * steps.tiles, sum(steps.crossings)
    contending = config.num_warps * (steps.blocks > profile.cores)  # warps wait for each other only on a busy core

    # One block, for one warp
    arithmetic = 3 * problem.live_values + problem.column_sums * steps.has_sums + 2 * crossing / problem.phases
    ops = elements * (steps.tensors + arithmetic)
    # A loop ends by pooling its accumulators, which is about as much work for each as a row's results are.
    row_ops = (lanes.rows + in_tile / 4 * plan.strategy.streams) * crossing + lanes.rows * problem.row_values / 4
    costly = elements * problem.costly_ops
    messages = steps.tiles * steps.tensors * math.ceil(in_tile / lanes.vector) + steps.prologue_messages
    if problem.over_positions and plan.strategy.holds_groups:  # each lane gathers its rows' weights and statistics
        messages += lanes.rows * problem.row_values
    depth = math.log2(lanes.lanes * lanes.warps)
    shuffles = lanes.rows * crossing * depth + elements * problem.is_transposing
    barriers = len(steps.crossings) * (lanes.warps > 1) + steps.tiles * problem.is_transposing

    slots = profile.cores * programs_per_core(plan.registers, config)
    waves, each = steps.programs / slots, math.ceil(steps.blocks / steps.programs)
    in_turn = each * max(1.0, waves)
    on_a_core = math.ceil(steps.programs / profile.cores) * steps.blocks / steps.programs
    issued = on_a_core * config.num_warps * plan.warp_size / 32
    resident, is_unrolled = min(steps.programs, slots), not plan.strategy.streams
    together = math.ceil(resident / profile.cores)  # programs on a core
    rate = profile.bandwidth_gbs * 1e3
    in_flight = resident * config.rows * plan.tile_width * steps.tiles / steps.trips * max(1, sum(problem.loads))
    backlog = math.log2(in_flight / (rate * _HIDING_MICROSECONDS))
    loops = each > 1 or steps.trips > problem.passes
    runs = (traffic.fresh + traffic.repeated) / _run_bytes(problem, plan, config) / rate
    used = problem.width / (plan.tiles * plan.tile_width) * _filled_slots(problem, plan)
    registers = registers_needed(profile, problem, plan, config)
    needed = registers / plan.registers.per_lane * steps.has_sums
    most = max(mode.per_lane for mode in register_modes(profile, plan.warp_size) if fits(mode, config, 0))
    overlaps = plan.overlaps and each * steps.trips > 1
    # A load cannot pass a store, so each tile waits for its own late weights, unless they are in the first-level cache.
    weight_trips = (not plan.hoist and is_unrolled) * bool(problem.column_values) * steps.tiles / 2
    is_in_one_launch = plan.strategy.streams and not plan.strategy.launches_each_pass
    is_cached_loop = is_in_one_launch and not problem.is_transposing and traffic.distance < profile.cache_bytes
    keeps_weights = plan.hoist and each > 1
    weights = 0 if keeps_weights else problem.column_values
    size = problem.element_bytes / max(1, len(problem.loads + problem.stores))
    shortness = max(0, 1 - problem.bytes / rate / _SHORT_MICROSECONDS)
    is_narrow = not problem.is_aligned
    warps_on_a_core = together * config.num_warps
    missing_warps = min(2, max(0, math.log2(profile.engines_per_core * profile.warps_per_engine / warps_on_a_core)))
    return Work(
        memory=traffic.fresh / rate,
        repeated=traffic.repeated / rate,
        distance=traffic.distance / profile.cache_bytes,
        partials=traffic.partials / rate,
        runs=runs,
        lone_runs=runs * plan.strategy.streams,
        torn_stores=_torn_stores(problem, config) * (steps.tensors > len(problem.loads)) / rate,
        trips=in_turn * (steps.trips + bool(steps.prologue_messages)) + weight_trips,
        prefetches=overlaps,
        serial_ops=in_turn * ops,
        serial_row_ops=in_turn * row_ops,
        serial_costly_ops=in_turn * costly,
        serial_shuffles=in_turn * len(steps.crossings) * depth,
        barriers=in_turn * barriers,
        waiting_warps=in_turn * barriers * contending,
        pooled_sums=steps.has_sums * problem.column_sums * elements * (config.rows > 1),
        ops=issued * ops,
        row_ops=issued * row_ops,
        costly_ops=issued * costly,
        messages=issued * messages,
        shuffles=issued * shuffles,
        programs=steps.programs / profile.cores,
        kilobytes=on_a_core * steps.tiles * plan.tile_width * (config.rows * steps.tensors + weights) * size / 1e3,
        company=together * (1 + overlaps),
        turns=in_turn * steps.trips,
        cached_loop=min(1, traffic.repeated / max(1, traffic.fresh)) * is_cached_loop,
        narrow_warps=plan.warp_size < 32,
        large_registers=plan.registers.large_grf,
        crowding=loops * max(0, backlog) * (not is_cached_loop),
        starving=min(1, (each * steps.trips - 1) / _LONG_LOOP) * max(0, -1 - backlog) * loops,
        many_warps=max(0, math.log2(contending / 4 or 1)),
        few_warps=max(0, -math.log2(contending / 4 or 1)),
        long_program=max(0, math.log2(elements / steps.trips / 24)) * (not overlaps),
        padding=1 - used,
        idle_tail=1 - steps.blocks / (each * math.ceil(waves) * resident),
        reloaded_weights=weights / lanes.rows,
        late_weights=(bool(problem.column_values) and not plan.hoist) * problem.widest_vector / problem.vector,
        transposing_prefetch=problem.is_transposing and plan.prefetch,
        strides=loops,
        narrow_loads=math.log2(problem.vector / lanes.vector),
        low_occupancy=max(0, math.log2(16 / (programs_per_core(plan.registers, config) * config.num_warps))),
        near_spill=max(0, needed - 0.85) / 0.15,
        rolled=plan.strategy.streams and plan.unroll == 1 and plan.stages == 1,
        one_wave=plan.strategy.streams / max(1, waves),
        keeps_stores=bool(traffic.repeated) and not plan.evicts_stores and problem.bytes > profile.cache_bytes / 2,
        tall_steps=(plan.strided and not steps.has_sums) * max(0, math.log2(config.rows / 16)),
        shared_rows=lanes.warps > 1,
        many_steps=steps.has_sums * math.log2(each),
        idle_registers=(steps.has_sums and each > 1) * max(0, 1 - needed),
        lone_rows=steps.has_sums / lanes.rows,
        gathering_warps=(problem.over_positions and is_unrolled) * math.log2(config.num_warps),
        many_chunks=math.log2(plan.chunks),
        long_last_pass=math.log2(plan.last_steps) * max(0, 1 - problem.bytes / profile.cache_bytes),
        long_channels=(problem.over_positions and is_unrolled) * max(0, math.log2(elements / 16)),
        cold_tiles=is_unrolled * shortness * math.log2(plan.tiles),
        missing_warps=is_narrow * missing_warps,
        starting_warps=is_unrolled * shortness * math.log2(config.num_warps),
        costly_sums=(is_unrolled and bool(problem.column_sums)) * problem.costly_ops * math.log2(elements),
        scattered_rows=is_narrow * math.log2(_rows_along_columns(problem, plan, config)),
        last_registers=(not problem.column_sums) * max(0, registers / most - 0.8) / 0.2,
        queued_loads=(problem.over_positions and is_narrow and is_in_one_launch)
        * math.log2(in_tile * plan.unroll / lanes.vector),
        one_short_wave=plan.strategy.launches_each_pass * shortness * max(0, 1 - abs(math.log2(waves / 0.8))),
        cold_rereads=plan.strategy.rereads / each,
        thin_tiles=is_unrolled * is_narrow * (not problem.column_sums) * max(0, math.log2(plan.tiles / 4)) / in_tile,
        second_wave=is_unrolled * (not problem.column_sums) * (waves > 1) / waves,
        half_lines=_in_half_lines(problem, config) * min(1, problem.bytes / profile.cache_bytes),
    )


def _in_half_lines(problem: Problem, config: LaunchConfig) -> float:
    is_short = config.rows * min(problem.loads, default=4) < _LINE_BYTES
    return is_short * problem.transposed_bytes / max(1, problem.element_bytes)


def _filled_slots(problem: Problem, plan: Plan) -> float:
    return problem.group_rows / next_power_of_2(problem.group_rows) if plan.strategy.holds_groups else 1


def _rows_along_columns(problem: Problem, plan: Plan, config: LaunchConfig) -> float:
    """A lane's rows in a layout that fills the columns first."""
    sharing = plan.tile_width / min(problem.vector, max(1, elements_per_lane(plan, config)))
    return max(1, config.rows * min(1, max(1, sharing) / (config.num_warps * plan.warp_size)))


def _torn_stores(problem: Problem, config: LaunchConfig) -> float:
    """How many runs of rows end inside a sector. Memory must then be read before it can be written."""
    size = min(problem.stores, default=4)
    is_torn = min(config.rows, problem.alignment) * size < SECTOR_BYTES
    return is_torn * problem.transposed_stores / size * problem.rows / config.rows * problem.width


def _run_bytes(problem: Problem, plan: Plan, config: LaunchConfig) -> float:
    """The harmonic mean, over all tensors, of what one load takes from consecutive addresses."""
    columns = plan.step_width if plan.strategy.streams else problem.width
    transposed = problem.transposed_bytes / max(1, problem.element_bytes)
    runs = transposed / (config.rows * _filled_slots(problem, plan)) + (1 - transposed) / min(columns, problem.width)
    return min(problem.loads + problem.stores, default=4) / runs


def finishing(
    profile: DeviceProfile, config: FinishConfig, programs: int, trips: int, values: int, crossings: int
) -> Work:
    """A launch whose programs each add up `trips` tiles of partial results, of `values` kinds."""
    in_lane = values * trips * config.rows * config.columns / (config.num_warps * 32)
    on_a_core = math.ceil(programs / profile.cores) * config.num_warps
    waves = max(1.0, on_a_core / (profile.engines_per_core * profile.warps_per_engine / 2))
    return Work(
        partials=programs * in_lane * config.num_warps * 32 * 4 / (profile.bandwidth_gbs * 1e3),
        trips=waves * trips,
        serial_ops=waves * in_lane * 4,
        serial_shuffles=waves * crossings * 5,
        barriers=waves * crossings * (config.num_warps > 1),
        ops=on_a_core * in_lane * 4,
        messages=on_a_core * in_lane,
        programs=programs / profile.cores,
    )
