"""A model of a resident kernel's time, from bytes, occupancy, registers and barriers. It ranks candidates.

The constants were fitted to sweeps on an H100. On Intel they are an assumption, scaled by the profile's
counts, and the autotuner has the last word.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from .devices import DeviceProfile
from .plans import LaunchConfig, Plan
from .problems import Problem
from .registers import elements_per_lane, programs_per_core


@dataclass(frozen=True)
class Costs:
    """In microseconds, where no comment says otherwise."""

    launch: float = 2.2
    memory_latency: float = 0.76
    serial_op: float = 0.00091  # one op of one warp that waits for the one before
    shuffle: float = 0.005
    barrier: float = 0.13
    barrier_per_warp: float = 0.02
    issue: float = 6e-05  # one op of one warp, as a share of a core
    issue_memory: float = 0.0003
    issue_shuffle: float = 0.00096
    finish: float = 1.4
    partial_bytes: float = 0.9  # what a byte of partials costs, against a byte from memory
    short_run: float = 1.5  # bytes wasted on each contiguous run
    overlap: float = 2.4  # the exponent with which the limits blend
    # What the limits miss, as fractions of the time. The first three count for each doubling: of the bytes
    # in flight beyond twice what hides the latency, away from 4 warps, and of a lane's elements beyond 24.
    crowding: float = 0.03
    far_from_4_warps: float = 0.014
    long_program: float = 0.027
    padding: float = 0.011
    weights_for_each_row: float = 0.018
    late_weights: float = 0.02


COSTS = Costs()


def warp_spread(problem: Problem, plan: Plan, config: LaunchConfig) -> tuple[int, int]:
    """The lanes of a warp, and the warps, that share a row. Triton fills the contiguous axis first."""
    vector = min(problem.vector, max(1, int(elements_per_lane(plan, config))))
    if problem.transposed_bytes * 2 > problem.element_bytes:
        along = max(1, config.num_warps * plan.warp_size // max(1, config.rows // vector))
        lanes = max(1, plan.warp_size // max(1, config.rows // vector))
    else:
        along = min(config.num_warps * plan.warp_size, max(1, plan.tile_width // vector))
        lanes = min(along, plan.warp_size)
    return lanes, max(1, along // lanes)


def microseconds(profile: DeviceProfile, problem: Problem, plan: Plan, config: LaunchConfig) -> float:
    in_tile = elements_per_lane(plan, config)
    tensors = problem.loads + problem.stores
    lanes, warps = warp_spread(problem, plan, config)
    rows_per_lane = max(1.0, config.rows * lanes * warps / (config.num_warps * plan.warp_size))
    is_transposing = 0 < problem.transposed_bytes < problem.element_bytes

    steps = problem.segments * math.ceil(problem.rows / problem.segments / config.rows)
    contending = config.num_warps * (steps > profile.cores)  # warps wait for each other only on a busy core

    # One step of one warp
    crossing = sum(problem.row_reductions)
    ops = in_tile * plan.tiles * (len(tensors) + 3 * problem.live_values + problem.column_sums + 2 * crossing)
    messages = plan.tiles * len(tensors) * math.ceil(in_tile / problem.vector)
    weights = 0 if plan.hoist and plan.programs else problem.column_values * plan.tiles * in_tile / rows_per_lane
    shuffles = rows_per_lane * crossing * math.log2(lanes * warps)
    barriers = len(problem.row_reductions) * (warps > 1) + plan.tiles * is_transposing
    working = (
        ops * COSTS.serial_op
        + len(problem.row_reductions) * math.log2(lanes * warps) * COSTS.shuffle
        + barriers * (COSTS.barrier + contending * COSTS.barrier_per_warp)
    )
    step = max(COSTS.memory_latency, working) if plan.prefetch else COSTS.memory_latency + working

    slots = profile.cores * programs_per_core(plan.registers, config)
    programs = plan.programs * problem.segments if plan.programs else steps
    in_turn = math.ceil(steps / programs) * max(1.0, programs / slots)
    latency_limit = in_turn * step
    issue = ops * COSTS.issue + messages * COSTS.issue_memory + shuffles * COSTS.issue_shuffle
    issue_limit = steps / min(steps, programs, profile.cores) * config.num_warps * issue * plan.warp_size / 32
    run = min(config.rows if plan.strided else plan.tile_width, problem.width) * min(tensors, default=4)
    bytes_a_microsecond = profile.bandwidth_gbs * 1e3
    memory_limit = problem.bytes * (1 + COSTS.short_run / run) / bytes_a_microsecond

    limits = (memory_limit, latency_limit, issue_limit)
    total = COSTS.launch + sum(limit**COSTS.overlap for limit in limits) ** (1 / COSTS.overlap)
    in_flight = min(programs, slots) * config.rows * problem.width * max(1, sum(problem.loads))
    total *= (
        1
        + COSTS.crowding
        * max(0, math.log2(in_flight / (2 * bytes_a_microsecond * COSTS.memory_latency)))
        * bool(plan.programs)
        + COSTS.far_from_4_warps * abs(math.log2(contending / 4 or 1))
        + COSTS.long_program * max(0, math.log2(in_tile * plan.tiles / 24)) * (not plan.prefetch)
        + COSTS.weights_for_each_row * weights / (plan.tiles * in_tile)
        + COSTS.padding * (plan.tiles * plan.tile_width / problem.width - 1) * (not plan.prefetch)
        + (COSTS.late_weights + is_transposing * plan.prefetch) * (not plan.hoist)
    )
    if plan.sum_stages == 2:
        partials = problem.partial_bytes(programs // problem.segments)
        total += COSTS.finish + COSTS.partial_bytes * partials / bytes_a_microsecond
    return total
