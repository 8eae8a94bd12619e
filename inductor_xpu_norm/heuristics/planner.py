"""Choose a plan: each strategy lists what fits, the rules strike some out, and the cost model ranks the rest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

from . import cost, rules
from .devices import DeviceProfile
from .plans import LaunchConfig, Plan
from .problems import Problem
from .registers import fits, register_modes, registers_needed
from .strategies import STRATEGIES, Strategy
from .strategies.base import pays_for_idle_launches

WIDE_SHORTLIST = 8  # under max-autotune
_WEIGHT_OF_FEW = 0.5
_ENORMOUS = 32768  # there are seldom many rows of this width


class NoPlan(ValueError):
    """No strategy has a config that fits the device."""


@functools.lru_cache(1024)
def plan(profile: DeviceProfile, problem: Problem, shortlist: int | None = None) -> Plan:
    """The best plan, with up to `shortlist` configs; by default as many as the profile asks for."""
    if problem.batch_invariant:
        return _for_any_batch(profile, problem)
    ranked = candidates(profile, problem)
    if not ranked:
        raise NoPlan(f"no tile of it fits the registers of {profile.name}")
    return with_runners_up(profile, problem, ranked[0], shortlist or profile.shortlist)


def candidates(profile: DeviceProfile, problem: Problem, only: str | None = None) -> list[Plan]:
    """The plans of all strategies, or of the one named, best first. Each has one config."""
    problem = as_planned(profile, problem)
    strategies = [STRATEGIES[only]] if only and not problem.dynamic_width else STRATEGIES.values()
    allowed = [each for strategy in strategies for each, rule in screened(profile, problem, strategy) if not rule]
    ranked = sorted(allowed, key=lambda each: score(profile, problem, each))
    if problem.dynamic_width:
        general = next((each for each in ranked if each.strategy.streams), None)
        parts = pays_for_idle_launches(profile, problem)
        ranked = [
            replace(each, parts_copies=parts) if each.strategy.streams else replace(each, otherwise=general)
            for each in ranked
            if general
        ]
    return [each for each in ranked if only in (None, each.strategy.name)]


def as_planned(profile: DeviceProfile, problem: Problem) -> Problem:
    """A symbolic number of tokens may grow, so plan for one that fills the device. Launches shrink the grid."""
    many = 32 * profile.cores * problem.segments
    if problem.dynamic_rows and problem.rows < many and problem.width < _ENORMOUS and not problem.over_positions:
        return replace(problem, rows=many, first_rows=problem.rows)
    return problem


def screened(profile: DeviceProfile, problem: Problem, strategy: Strategy) -> Iterator[tuple[Plan, str | None]]:
    """Each candidate, with the rule that strikes it out. A rule gives way where nothing that fits obeys it."""
    plans = [] if strategy.obstacle(profile, problem) else list(strategy.candidates(profile, problem))
    screens: dict[str, Callable[[Plan], bool]] = {
        "a lane must load whole vectors": lambda each: (
            (not profile.is_intel and strategy.label == "resident")
            or rules.loads_whole_vectors(problem, each, each.configs[0])
        ),
        "a narrow row must stay in one warp": lambda each: rules.keeps_reductions_local(problem, each, each.configs[0]),
        "an unbounded grid of one or two warps is held back by the rate of launches": lambda each: (
            bool(each.programs) or each.configs[0].num_warps >= 4
        ),
    }
    for rule, is_obeyed in screens.items():
        obeys = list(map(is_obeyed, plans))
        if any(obeys):
            yield from ((each, rule) for each, does in zip(plans, obeys, strict=True) if not does)
            plans = [each for each, does in zip(plans, obeys, strict=True) if does]
    yield from ((each, None) for each in plans)


def microseconds(profile: DeviceProfile, problem: Problem, plan: Plan, config: LaunchConfig | None = None) -> float:
    """Modelled, for all launches."""
    works = plan.strategy.work(profile, problem, plan, config or plan.configs[0])
    return sum(cost.microseconds(profile.costs, work) for work in works)


def score(profile: DeviceProfile, problem: Problem, plan: Plan, config: LaunchConfig | None = None) -> float:
    time = microseconds(profile, problem, plan, config)
    if problem.first_rows:  # the rows may as well stay few, as in decoding
        few = microseconds(profile, replace(problem, rows=problem.first_rows), plan, config)
        time *= (few / time) ** _WEIGHT_OF_FEW
    return time * preference(profile, problem, plan)


def preference(profile: DeviceProfile, problem: Problem, plan: Plan) -> float:
    """Where the model sees little difference, prefer less code, and one launch for a row norm's forward."""
    copies = plan.strategy.footprint(profile, problem, plan).tiles_in_flight
    adds_a_launch = plan.strategy.launches_each_pass and not (problem.column_sums or problem.over_positions)
    return 1 + 0.002 * copies + 0.05 * adds_a_launch


def with_runners_up(profile: DeviceProfile, problem: Problem, best: Plan, shortlist: int) -> Plan:
    """`best`, with other configs for the same generated code, workspace and backend options."""
    problem, strategy = as_planned(profile, problem), best.strategy
    others = [
        config
        for config in (strategy.configs(profile, problem, best) if shortlist > 1 else ())
        if config != best.configs[0]
        and strategy.shares_code(best, config)
        and fits(best.registers, config, registers_needed(profile, problem, best, config))
    ]
    others.sort(key=lambda config: score(profile, problem, best, config))
    return replace(best, configs=(best.configs[0], *others[: shortlist - 1]))


def _for_any_batch(profile: DeviceProfile, problem: Problem) -> Plan:
    """The order of a row's additions follows from the tile and its lanes. Here the width alone decides those."""
    model = Problem.backward("layer_norm", 2**16, problem.width, 4)
    model = replace(model, dynamic_width=problem.dynamic_width, block=problem.block)
    resident = [] if problem.dynamic_width else candidates(profile, model, "resident")
    shape = (resident or candidates(profile, replace(model, column_sums=0), "looped"))[0]
    strategy = STRATEGIES["resident" if resident else "split" if problem.column_sums else "looped"]
    draft = strategy.draft(problem, shape.tile_width, shape.warp_size)
    draft, config = replace(draft, configs=shape.configs, vector=model.vector), shape.configs[0]
    roomiest = [mode for mode in register_modes(profile, draft.warp_size) if fits(mode, config, 0)][-1]
    draft = replace(draft, registers=rules.smallest_register_mode(profile, problem, draft, config) or roomiest)
    whole = next(strategy.grids(profile, as_planned(profile, problem), draft))
    return replace(whole, chunks=1, combining=None, folds_combining=False)
