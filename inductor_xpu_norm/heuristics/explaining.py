"""Why a plan is as it is. Each reason names the best other choice, and what decided against it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from .devices import DeviceProfile
from .planner import as_planned, microseconds, score, screened
from .plans import Plan, counted
from .problems import Problem
from .registers import programs_per_core, registers_needed
from .schedules import Extent
from .strategies import STRATEGIES

_CHOICES: dict[str, Callable[[Plan], str]] = {
    "tile": lambda plan: f"{counted(plan.tiles, 'tile')} of {plan.tile_width} columns",
    "warps": lambda plan: (
        f"{counted(plan.configs[0].rows, 'row')} a step on {counted(plan.configs[0].num_warps, 'warp')}"
    ),
    "warp size": lambda plan: str(plan.warp_size),
}


@functools.lru_cache(256)
def reasons(profile: DeviceProfile, problem: Problem, best: Plan) -> dict[str, str]:
    if problem.batch_invariant:
        return {"strategy": f"{best.strategy.summary}; for batch invariance, the width alone decides the plan"}
    problem, config = as_planned(profile, problem), best.configs[0]
    own = score(profile, problem, best)
    rivals = {
        strategy: sorted(
            ((score(profile, problem, each), each, rule) for each, rule in screened(profile, problem, strategy)),
            key=lambda each: each[0],
        )
        for strategy in STRATEGIES.values()
    }

    def against(others: list[tuple[float, Plan, str | None]], describe: Callable[[Plan], str]) -> str:
        for time, rival, rule in others:
            if describe(rival) != describe(best) and (time < own or not rule):
                verdict = f"is ruled out, since {rule}" if rule else f"is {time / own - 1:.1%} slower in the model"
                return f"{describe(rival)} {verdict}"
        return ""

    def choice(describe: Callable[[Plan], str]) -> str:
        return f"{describe(best)}; {against(rivals[best.strategy], describe) or 'the rules leave no other that fits'}"

    others = [
        against(plans, lambda each: each.strategy.name)
        or f"{strategy.name} is out, since {strategy.obstacle(profile, problem) or 'no tile fits the registers'}"
        for strategy, plans in rivals.items()
        if strategy is not best.strategy and strategy.name != "one_stage"
    ]
    one_stage = STRATEGIES["one_stage"]
    stages = one_stage.obstacle(profile, problem) or against(rivals[one_stage], lambda each: each.strategy.name)
    modelled = f"{microseconds(profile, problem, best):.1f} us in the model"
    needed = round(registers_needed(profile, problem, best, config))
    large = ", in the large file, which halves the resident threads" if best.registers.large_grf else ""
    resident = f"{programs_per_core(best.registers, config)} fit on each of {profile.cores} cores"
    return {
        "strategy": "; ".join([f"{best.strategy.summary} ({modelled})", *others]),
        "column sums": "one stage wins in the model" if best.sum_stages == 1 else stages or "one stage does not fit",
        **{name: choice(describe) for name, describe in _CHOICES.items()},
        "registers": f"about {needed} of {best.registers.per_lane} a lane{large}",
        "programs": f"{_programs(problem, best)}; {resident}",
    }


def _programs(problem: Problem, plan: Plan) -> int:
    """Of the first launch, under the first config."""
    first = plan.strategy.schedule(problem, plan, Extent.of(problem)).kernels[0]
    return first.programs or -(-problem.rows // plan.configs[0].rows)


def described(profile: DeviceProfile, problem: Problem, plan: Plan) -> dict[str, Any]:
    """For JSON."""
    return {
        "strategy": plan.name,
        "num_warps": plan.configs[0].num_warps,
        "warp_size": plan.warp_size,
        "programs": _programs(problem, plan),
        "rows_per_step": plan.configs[0].rows,
        "tiles": plan.tiles,
        "tile_width": plan.tile_width,
        "large_grf": plan.registers.large_grf,
        "configs": [asdict(config) for config in plan.configs],
        "reasons": reasons(profile, problem, plan),
    }
