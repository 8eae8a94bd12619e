"""Choose a plan: the rules pick the strategy and list the candidates, and the cost model ranks them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from . import cost, rules
from .devices import DeviceProfile
from .plans import LaunchConfig, Plan, RegisterMode, SumTile, Walk
from .problems import Problem
from .registers import elements_per_lane, fits, programs_per_core, register_modes, registers_needed

WIDE_SHORTLIST = 8  # under max-autotune
_UNSET = RegisterMode(0, 0)


@functools.lru_cache(1024)
def plan(profile: DeviceProfile, problem: Problem, shortlist: int | None = None) -> Plan:
    """The best plan, with up to `shortlist` configs; by default as many as the profile asks for."""
    best = candidates(profile, problem)[0]
    problem = _as_planned(profile, problem)
    others = (shortlist or profile.shortlist) - 1
    configs = (*best.configs, *(_runners_up(profile, problem, best)[:others] if others else ()))
    return replace(best, configs=configs, reasons=_reasons(profile, problem, best))


def candidates(profile: DeviceProfile, problem: Problem) -> list[Plan]:
    """Every plan of the chosen strategy that should not spill, best first, each with one config."""
    problem = _as_planned(profile, problem)
    for walk in _walks(profile, problem):
        plans = list(_plans(profile, problem, walk))
        # Narrower loads, or a barrier in a narrow row, are accepted only where the alternative is to spill.
        if profile.is_intel or walk is not Walk.RESIDENT:
            plans = [p for p in plans if rules.loads_whole_vectors(problem, p, p.configs[0])] or plans
        plans = [p for p in plans if rules.keeps_reductions_local(problem, p, p.configs[0])] or plans
        # A grid of one- and two-warp programs is limited by the rate at which they are launched.
        plans = [p for p in plans if p.programs or p.configs[0].num_warps >= 4] or plans
        if plans:
            return sorted(plans, key=lambda each: _rank(profile, problem, each, each.configs[0]))
    raise ValueError(f"no tile of {problem} fits the registers of {profile.name}")


def _as_planned(profile: DeviceProfile, problem: Problem) -> Problem:
    """A dynamic row count may grow, so plan for one that fills the device. Launches shrink the grid."""
    if problem.dynamic_rows and not rules.has_few_rows(profile, problem.rows, problem.width):
        return replace(problem, rows=max(problem.rows, 32 * profile.cores * problem.segments))
    return problem


def _walks(profile: DeviceProfile, problem: Problem) -> list[Walk]:
    """In order of preference. Each reads a row at least as often as the one before."""
    if problem.dynamic_width:
        return [Walk.LOOPED]
    if problem.transposed_bytes:
        return [Walk.RESIDENT, Walk.LOOPED]
    if rules.has_few_rows(profile, problem.rows, problem.width):
        return [Walk.SPLIT, Walk.LOOPED]
    if not problem.column_sums:
        return [Walk.RESIDENT, Walk.LOOPED]
    # Splitting reads memory twice. Looping would update its partials in memory for each row, which is slower.
    return [Walk.RESIDENT, *([Walk.REREAD] if problem.phases == 1 else []), Walk.SPLIT, Walk.LOOPED]


def _tilings(problem: Problem, walk: Walk) -> list[tuple[int, int]]:
    if walk in (Walk.RESIDENT, Walk.REREAD):
        # Halving a tile keeps the padding and doubles the code. It pays where it keeps a row in fewer lanes.
        tilings = rules.column_tilings(problem.width)
        halves_pay = problem.transposed_bytes or walk is Walk.REREAD or problem.vector < problem.widest_vector
        return [each for each in tilings if each[0] % 2 or halves_pay or each[0] * each[1] <= 256 * (each[0] == 2)]
    widest = min(16384, max(64, rules.next_power_of_2(problem.width / (1 if walk is Walk.LOOPED else 2))))
    return [(math.ceil(problem.width / 2**bits), 2**bits) for bits in range(3, widest.bit_length())]


def _configs(profile: DeviceProfile, problem: Problem, draft: Plan) -> Iterator[LaunchConfig]:
    """Shapes of a step in which every lane has work of its own."""
    most_rows = rules.next_power_of_2(problem.rows / problem.segments)
    for warps, bits in itertools.product(rules.warp_counts(profile, draft.warp_size), range(9)):
        config = LaunchConfig(2**bits, warps)
        in_tile = elements_per_lane(draft, config)
        is_wide = draft.walk is not Walk.RESIDENT and not (draft.strided or problem.dynamic_width)
        if (
            1 <= in_tile <= 64
            and (config.rows <= most_rows or (warps == 1 and in_tile <= problem.vector))
            and (config.rows == 1 or not is_wide)
            and (config.rows >= min(8, most_rows) or not draft.strided)
        ):
            yield config


def _plans(profile: DeviceProfile, problem: Problem, walk: Walk) -> Iterator[Plan]:
    stages = rules.column_sum_stages(profile, problem)[0]
    if walk is not Walk.RESIDENT or problem.transposed_bytes:
        stages = 2 if stages else 0
    strided = problem.transposed_bytes > 0
    for (tiles, tile_width), warp_size in itertools.product(_tilings(problem, walk), profile.warp_sizes):
        vector = None if strided else rules.shared_vector(problem)
        draft = Plan(walk, tile_width, tiles, (), None, warp_size, _UNSET, stages, strided=strided, vector=vector)
        for config in _configs(profile, problem, draft):
            for hoist, prefetch in itertools.product((True, False), repeat=2):
                if walk is not Walk.RESIDENT and (hoist or prefetch):
                    continue
                variant = replace(draft, configs=(config,), hoist=hoist, prefetch=prefetch)
                if mode := rules.smallest_register_mode(profile, problem, variant, config):
                    yield from _with_grids(profile, problem, replace(variant, registers=mode))


def _with_grids(profile: DeviceProfile, problem: Problem, draft: Plan) -> Iterator[Plan]:
    config = draft.configs[0]
    if draft.sum_stages == 1:
        # Tall enough to walk the rows in a few steps; no larger than the registers that the rows get anyway.
        lanes = config.num_warps * draft.warp_size
        per_lane = max(1, int(elements_per_lane(draft, config)))
        rows = min(rules.next_power_of_2(problem.rows), max(1, lanes * per_lane // 16))
        tile = SumTile(rows, max(16, lanes // rows), config.num_warps)
        if not draft.prefetch:
            yield replace(draft, programs=math.ceil(problem.rows / config.rows), sum_tile=tile)
        return
    sharing = draft.tiles if draft.walk is Walk.SPLIT else 1
    full = rules.grid_size(profile, problem, draft.registers, config, sharing)
    if not draft.sum_stages:
        # Prefetching serves the steps of a long loop, which only column sums call for.
        if not draft.prefetch:
            yield replace(draft, programs=full)
        return
    assert full is not None
    if draft.walk is Walk.SPLIT:
        full = min(full, max(1, problem.rows // problem.segments // 4))  # or the partials outweigh the rows
    # Fewer programs leave fewer partials.
    resident = programs_per_core(draft.registers, config)
    fewer = (profile.cores * each // problem.segments for each in (resident // 2, resident // 4))
    for programs in dict.fromkeys([full, *(each for each in fewer if draft.walk is Walk.RESIDENT)]):
        if 0 < programs <= full:
            whole, part = (
                rules.finishing_tile(profile, problem, partials, draft.warp_size)
                for partials in (programs * problem.segments, programs)
            )
            on_a_core = math.ceil(programs * problem.segments * sharing / profile.cores)
            registers = _roomiest(profile, draft, on_a_core)
            yield replace(draft, programs=programs, sum_tile=whole, segment_tile=part, registers=registers)


def _roomiest(profile: DeviceProfile, draft: Plan, programs: int) -> RegisterMode:
    """All the registers that `programs` on a core leave to each, without a change of register file."""
    modes = [
        mode
        for mode in register_modes(profile, draft.warp_size)
        if mode.large_grf == draft.registers.large_grf and programs_per_core(mode, draft.configs[0]) >= programs
    ]
    return max([draft.registers, *modes], key=lambda mode: mode.per_lane)


def _rank(profile: DeviceProfile, problem: Problem, candidate: Plan, config: LaunchConfig) -> tuple[float, ...]:
    lanes, in_tile = config.num_warps * candidate.warp_size, elements_per_lane(candidate, config)
    if candidate.walk is Walk.RESIDENT:
        time = cost.microseconds(profile, problem, candidate, config)
        if candidate.sum_tile and candidate.sum_stages == 1:
            time = max(
                time,
                math.ceil(problem.rows / candidate.sum_tile.rows) * cost.COSTS.memory_latency + cost.COSTS.launch,
            )
        # Where the model sees little difference, prefer less code, and the small register file.
        return time * (1 + 0.002 * candidate.tiles + 0.03 * candidate.registers.large_grf), config.num_warps
    padding = round(candidate.tiles * candidate.tile_width / problem.width, 1)
    vectors = abs(math.log2(in_tile / ((1 if profile.widens_early else 2) * problem.widest_vector)))
    if candidate.strided:
        return abs(math.log2(config.rows / 64)), abs(math.log2(lanes / 256)), vectors
    if problem.dynamic_width:
        # Often narrow, so few warps share a row. Several rows a step share each update of the partials.
        tile_width = min(rules.next_power_of_2(problem.width), 1024 if problem.column_sums else 2048)
        wanted = (tile_width, tile_width / 8, 4) if problem.column_sums else (tile_width, 128, 1024 / tile_width)
        return tuple(
            abs(math.log2(a / b)) for a, b in zip((candidate.tile_width, lanes, config.rows), wanted, strict=True)
        )
    if candidate.walk is Walk.LOOPED:
        # The largest programs keep the fewest rows in flight, and so in the cache for the next pass.
        return candidate.registers.large_grf, padding > 1.2, -lanes, vectors, padding
    if candidate.walk is Walk.REREAD:
        return -candidate.tile_width * min(1, 256 / lanes), vectors, padding
    return candidate.registers.large_grf, abs(math.log2(lanes / 256)), vectors, padding


def _runners_up(profile: DeviceProfile, problem: Problem, best: Plan) -> list[LaunchConfig]:
    """Other configs for the same generated code, workspace and backend options."""
    first = best.configs[0]
    fitting = [
        config
        for config in _configs(profile, problem, best)
        if config != first
        and fits(best.registers, config, registers_needed(profile, problem, best, config))
        and (best.sum_stages != 1 or config.num_warps == first.num_warps)
    ]
    return sorted(fitting, key=lambda config: _rank(profile, problem, best, config))


def _reasons(profile: DeviceProfile, problem: Problem, best: Plan) -> tuple[tuple[str, str], ...]:
    config = best.configs[0]
    needed = round(registers_needed(profile, problem, best, config))
    lanes, warps = cost.warp_spread(problem, best, config)
    walk = {
        Walk.RESIDENT: "a row fits in registers, so it is read once",
        Walk.REREAD: "only the column sums fit in registers, so a row is read again from the cache",
        Walk.LOOPED: "the width is symbolic" if problem.dynamic_width else "a row does not fit in registers",
        Walk.SPLIT: "too few rows to fill the device"
        if rules.has_few_rows(profile, problem.rows, problem.width)
        else "the registers cannot hold the column sums of a whole row",
    }[best.walk]
    stages, why_stages = rules.column_sum_stages(profile, problem)
    if stages != best.sum_stages:
        why_stages = "only resident, contiguous rows have a one-stage form"
    vector = min(problem.vector, int(elements_per_lane(best, config)))
    waves = "one wave, to keep the partials few" if best.sum_stages == 2 else f"at most {profile.waves or 1} waves"
    reasons = {
        "strategy": walk + ("; lanes follow the rows, the contiguous axis" if best.strided else ""),
        "column sums": why_stages,
        "tile": f"{best.tiles} x {best.tile_width} columns cover {problem.width}; a lane loads {vector} at once",
        "warps": f"{config.rows} rows a step on {config.num_warps} warps, best in the model among tiles that fit; "
        + (f"a row spans {warps} warps" if warps > 1 else f"a row stays in {lanes} lanes and needs no barrier"),
        "warp size": f"{best.warp_size}, of {' or '.join(map(str, profile.warp_sizes))}",
        "registers": f"about {needed} of {best.registers.per_lane} a lane"
        + (", in the large file, which halves the resident threads" if best.registers.large_grf else ""),
        "programs": f"{programs_per_core(best.registers, config)} fit on each of {profile.cores} cores; "
        + ("one for each step" if best.programs is None or best.sum_stages == 1 else waves),
    }
    return tuple(reasons.items())
