"""One model of a launch's time, in which all strategies compete.

`inductor-xpu-norm fit` gets the constants from a sweep. It calls `microseconds` on arrays, so that function keeps
to plain arithmetic.
"""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple


class Work(NamedTuple):
    """What one launch asks of a device."""

    # Traffic, in microseconds at the memory's bandwidth
    memory: float = 0
    repeated: float = 0  # of reading what was read before
    distance: float = 1e-3  # between those two reads, in sizes of the cache
    partials: float = 0
    runs: float = 0  # of one byte for each contiguous run
    lone_runs: float = 0  # the same, in a loop: its neighbours in memory are read at some other time
    torn_stores: float = 0  # the same, for each stored run that fills only a part of a sector
    # Along the longest chain of steps that wait for each other
    trips: float = 0  # to memory
    prefetches: float = 0  # 1 if those overlap the rest
    serial_ops: float = 0
    serial_row_ops: float = 0
    serial_costly_ops: float = 0
    serial_shuffles: float = 0
    barriers: float = 0
    waiting_warps: float = 0  # at all of those barriers
    pooled_sums: float = 0  # a lane's accumulators of column sums, which cross warps once all steps are done
    # Instructions of whole warps, on the busiest core
    ops: float = 0
    row_ops: float = 0  # on the values of a row, which each of its lanes repeats
    costly_ops: float = 0
    messages: float = 0
    shuffles: float = 0
    programs: float = 0
    kilobytes: float = 0  # that pass through that core, weights included
    # The three limits overlap only as far as a core has programs in different stages of their work.
    company: float = 1  # programs on a core, and loads ahead of them
    turns: float = 1  # steps that follow each other there
    # Exponents of factors on the time
    cached_loop: float = 0  # a loop's second reads that the cache holds, over its other traffic
    narrow_warps: float = 0  # this and the next are 0 or 1
    large_registers: float = 0
    # What the limits miss
    crowding: float = 0  # doublings of the bytes in flight, beyond twice what hides the latency
    starving: float = 0  # halvings of them below what hides it, in a long loop
    many_warps: float = 0  # doublings beyond 4, on a busy core
    few_warps: float = 0  # halvings
    long_program: float = 0  # doublings of a lane's elements, beyond 24
    padding: float = 0  # the share of lanes without an element
    idle_tail: float = 0  # the share of the device that has run out of steps
    reloaded_weights: float = 0  # for each element
    late_weights: float = 0  # the loads for a vector of them, if those come after the reductions
    transposing_prefetch: float = 0
    strides: float = 0  # 1 if programs loop, and so drift apart
    narrow_loads: float = 0  # halvings of the vector that alignment allows
    low_occupancy: float = 0  # halvings of a core's warps, below 16
    near_spill: float = 0  # 0 to 1, as the estimate of the registers nears their cap
    rolled: float = 0  # 1 for a loop that takes one tile a step
    one_wave: float = 0  # 1 over the waves of a looping grid; its programs start and end together
    keeps_stores: float = 0  # 1 if the outputs compete for the cache with what is read again
    tall_steps: float = 0  # doublings of a step's rows beyond 16, where lanes run along them
    shared_rows: float = 0  # 1 if a row's reductions cross warps
    many_steps: float = 0  # doublings of the steps in a loop with column sums
    idle_registers: float = 0  # their share in such a loop; they could have held loads in flight
    lone_rows: float = 0  # 1 over a lane's rows in such a loop, which share each step's overhead
    gathering_warps: float = 0  # doublings of the warps that wait for a resident group's statistics
    many_chunks: float = 0  # doublings of the programs that share a row
    long_last_pass: float = 0  # doublings of a program's steps, in a pass too short to even that out
    long_channels: float = 0  # doublings of a lane's elements beyond 16, in a resident image
    cold_tiles: float = 0  # doublings of the unrolled tiles, in a launch too short to run their code twice
    missing_warps: float = 0  # up to two halvings of a core's warps, where alignment keeps their loads narrow
    starting_warps: float = 0  # doublings of a program's warps, in a short launch
    costly_sums: float = 0  # doublings of a lane's elements, for each costly op that competes with resident sums
    scattered_rows: float = 0  # doublings of the rows that a lane touches, where it loads their columns narrowly
    last_registers: float = 0  # 0 to 1, as a kernel without a cap nears the most that its warps can have
    queued_loads: float = 0  # doublings of a lane's narrow loads in one step of an image's loop
    one_short_wave: float = 0  # 0 to 1, as the chunks of a short launch come to just fill the device
    cold_rereads: float = 0  # 1 over the steps of a program that rereads its rows, whose long code runs cold at first
    thin_tiles: float = 0  # doublings of a row's tiles beyond 4, over a lane's elements in each, if those are unaligned
    second_wave: float = 0  # 1 over the waves of a resident forward, if they are more than one
    half_lines: float = 0  # the share of the traffic to memory that comes in runs shorter than a cache line


@dataclass(frozen=True)
class Costs:
    """In microseconds, where no comment says otherwise. The defaults are where a fit starts."""

    launch: float = 1.3
    memory_byte: float = 0.96  # this and the next five against a byte at the profile's bandwidth
    cached_byte: float = 0.026
    partial_byte: float = 0.47
    short_run: float = 0.8
    lone_run: float = 11.0
    torn_store: float = 48.0
    cache_share: float = 0.32  # the part of the cache that keeps data for a second read
    memory_latency: float = 0.38
    serial_op: float = 0.0011
    serial_row_op: float = 0.0031
    serial_costly_op: float = 0.0034
    serial_shuffle: float = 0.0068
    barrier: float = 0.087
    waiting_warp: float = 0.012
    pooled_sum: float = 0.006
    op: float = 0.0001
    row_op: float = 0.00038
    costly_op: float = 0.00054
    message: float = 0.0004
    shuffle: float = 0.001
    program: float = 0.0034
    kilobyte: float = 0.008
    least_overlap: float = 1.7  # the exponent with which the limits blend
    overlap: float = 4.2  # what that gains at best
    little_company: float = 20.0  # with this much of either, half of the gain is lost
    few_turns: float = 0.15
    prefetch_overlap: float = 1.5  # and with which an early load blends with the work that hides it
    # Factors on the time. Only `tune` on an Intel GPU can measure the last two.
    cached_loop: float = 0.9
    narrow_warps: float = 1.0  # sub-groups of 16 lanes, against 32
    large_registers: float = 1.05
    # As fractions of the time, for one unit of the `Work` of the same name
    crowding: float = 0.0081
    starving: float = 0.15
    many_warps: float = 0.0067
    few_warps: float = 0.071
    long_program: float = 0.029
    padding: float = 0.24
    idle_tail: float = 0.18
    reloaded_weights: float = 0.025
    late_weights: float = 0.0092
    transposing_prefetch: float = 0.022
    strides: float = 0.025
    narrow_loads: float = 0.038
    low_occupancy: float = 0.019
    near_spill: float = 0.025
    rolled: float = 0.0076
    one_wave: float = 0.21
    keeps_stores: float = 0.021
    tall_steps: float = 0.025
    shared_rows: float = 0.03
    many_steps: float = 0.02
    idle_registers: float = 0.08
    lone_rows: float = 0.04
    gathering_warps: float = 0.025
    many_chunks: float = 0.01
    long_last_pass: float = 0.06
    long_channels: float = 0.033
    cold_tiles: float = 0.02
    missing_warps: float = 0.013
    starting_warps: float = 0.075
    costly_sums: float = 0.012
    scattered_rows: float = 0.055
    last_registers: float = 0.06
    queued_loads: float = 0.045
    one_short_wave: float = 0.22
    cold_rereads: float = 0.4
    thin_tiles: float = 0.08
    second_wave: float = 0.05
    half_lines: float = 0.08


NAMES = [field.name for field in fields(Costs)]
_FACTORS = ("cached_loop", "narrow_warps", "large_registers")
_MISSED = Work._fields[Work._fields.index("crowding") :]
H100_COSTS = Costs(**json.loads(Path(__file__).with_name("h100_costs.json").read_text(encoding="utf-8"))["costs"])


def range_of(name: str) -> tuple[float, float]:
    """What a cost may be. Exponents must not overflow, and the latency stays near a real one."""
    default = getattr(Costs, name)
    return (default / 1.5, default * 2.7) if name.endswith(("overlap", "latency")) else (default / 400, default * 90)


def _blend(exponent: Any, *limits: Any) -> Any:
    """Their sum at an exponent of 1, and ever more nearly the largest above it."""
    return sum(limit**exponent for limit in limits) ** (1 / exponent)


def microseconds(costs: Costs, work: Work) -> float:
    hits = 1 / _blend(4, 1, work.distance / costs.cache_share)
    memory = (
        (work.memory + work.repeated * (1 - hits)) * costs.memory_byte
        + work.repeated * hits * costs.cached_byte
        + work.partials * costs.partial_byte
        + work.runs * costs.short_run
        + work.lone_runs * costs.lone_run
        + work.torn_stores * costs.torn_store
    )
    working = (
        work.serial_ops * costs.serial_op
        + work.serial_row_ops * costs.serial_row_op
        + work.serial_costly_ops * costs.serial_costly_op
        + work.serial_shuffles * costs.serial_shuffle
        + work.barriers * costs.barrier
        + work.waiting_warps * costs.waiting_warp
    )
    latency = _blend(1 + work.prefetches * costs.prefetch_overlap, work.trips * costs.memory_latency, working)
    instructions = (
        work.ops * costs.op
        + work.row_ops * costs.row_op
        + work.costly_ops * costs.costly_op
        + work.messages * costs.message
        + work.shuffles * costs.shuffle
        + work.programs * costs.program
    )
    issue = _blend(2, instructions, work.kilobytes * costs.kilobyte)
    missed = sum(getattr(work, name) * getattr(costs, name) for name in _MISSED)
    mixing = 1 / (1 + costs.little_company / work.company**2 + costs.few_turns / work.turns)
    overlap = costs.least_overlap + costs.overlap * mixing
    factors = math.prod(getattr(costs, name) ** getattr(work, name) for name in _FACTORS)
    fixed = costs.launch + work.pooled_sums * costs.pooled_sum
    return fixed + _blend(overlap, memory, latency, issue) * (1 + missed) * factors
