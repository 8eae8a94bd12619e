"""`inductor-xpu-norm fit`: the cost model's constants, from what `bench --sweep --json` has measured."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from .heuristics import DeviceProfile, Plan, Problem, cost, planner, records
from .heuristics.cost import Costs, Work
from .parsing import check_writable

_NOISE = 0.02  # errors beyond it count ever less, and modelled times within it are about as likely to be chosen
# The weights of the objective's terms, against the error within a problem
_LEVEL = 0.05  # a problem's common error changes no choice, but keeps the times meaningful
_REGRET, _SQUARED_REGRET = 0.5, 3.0
_PRIOR = 0.1  # against one problem. It holds a constant that the data says nothing about near its start


@dataclass(frozen=True)
class Swept:
    """One problem's candidates, with their times."""

    profile: DeviceProfile
    problem: Problem
    plans: list[Plan]
    microseconds: list[float]

    @classmethod
    def of(cls, profile: DeviceProfile, row: dict[str, Any], fields: list[str] = records.PLAN_FIELDS) -> Swept:
        problem = records.problem_from(row["problem"])
        plans = [records.plan_from(fields, each) for each in row["plans"]]
        return cls(profile, problem, plans, [float(each) for each in row["us"]])

    def time_under(self, costs: Costs) -> float:
        """Of the candidate that `costs` would choose."""
        profile = dataclasses.replace(self.profile, costs=costs)
        scores = [planner.score(profile, self.problem, plan) for plan in self.plans]
        return self.microseconds[scores.index(min(scores))]

    def regret(self, costs: Costs) -> float:
        return self.time_under(costs) / min(self.microseconds)


def read(path: Path) -> list[Swept]:
    try:
        report = json.loads(path.read_bytes())
        profile = records.profile_from(report["profile"])
        swept = [Swept.of(profile, row, report["plan_fields"]) for row in report["rows"] if "error" not in row]
        modelled = [planner.score(profile, each.problem, plan) for each in swept for plan in each.plans]
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, ArithmeticError, AttributeError) as error:
        raise ValueError(f"{path} is not what this version's `bench --sweep --json` writes ({error!r})") from None
    times = [*modelled, *(time for each in swept for time in each.microseconds)]
    is_whole = swept and all(len(each.plans) == len(each.microseconds) > 0 for each in swept)
    if not is_whole or not all(0 < time < math.inf for time in times):
        raise ValueError(f"{path} lacks a positive time for each candidate")
    return swept


def fit(sweeps: Sequence[Swept], start: Costs = Costs(), prior: float = 0) -> Costs:  # noqa: B008
    """Minimize the errors in the logarithms of the times, and above all the time lost by the choices that follow."""
    import numpy as np
    from scipy.optimize import minimize

    prior = prior or _PRIOR / len(sweeps)
    timed = [(number, each, plan) for number, each in enumerate(sweeps) for plan in each.plans]
    launches = [plan.strategy.work(each.profile, each.problem, plan, plan.configs[0]) for _, each, plan in timed]
    columns: Any = np.array([work for works in launches for work in works], dtype=float).T.copy()
    plan_of = np.repeat(np.arange(len(timed)), [len(works) for works in launches])
    problem_of = np.array([number for number, _, _ in timed])
    firsts = np.flatnonzero(np.diff(problem_of, prepend=-1))
    measured = np.log([time for each in sweeps for time in each.microseconds])
    lost = measured - np.minimum.reduceat(measured, firsts)[problem_of]
    closeness = np.exp(-4 * lost)
    preferences = np.log([planner.preference(each.profile, each.problem, plan) for _, each, plan in timed])
    origin = np.array(dataclasses.astuple(start))

    def mean(values: Any, weights: Any) -> Any:
        return np.bincount(problem_of, values * weights) / np.bincount(problem_of, weights)

    def size(errors: Any) -> Any:
        return np.hypot(errors, _NOISE) - _NOISE

    def objective(logs: Any) -> float:
        times = cost.microseconds(Costs(*origin * np.exp(logs)), Work(*columns))
        modelled = np.log(np.bincount(plan_of, times)) + preferences
        level = mean(modelled - measured, closeness)
        errors = modelled - measured - level[problem_of]
        # A slow candidate only matters if the model takes it for a fast one.
        within = mean(size(errors * np.where(errors < 0, 1, closeness)), np.ones_like(errors))
        regret = mean(lost, np.exp((np.minimum.reduceat(modelled, firsts)[problem_of] - modelled) / _NOISE))
        terms = within + _LEVEL * size(level) + _REGRET * regret + _SQUARED_REGRET * regret**2
        return terms.mean() + prior * logs @ logs

    bounds = np.log([cost.range_of(name) for name in cost.NAMES] / origin[:, None])
    found = minimize(objective, np.clip(0, *bounds.T), method="L-BFGS-B", bounds=bounds, options={"maxiter": 80})
    return Costs(*(float(f"{value:.3g}") for value in origin * np.exp(found.x)))


def require_scipy() -> None:
    if importlib.util.find_spec("scipy") is None:
        raise ValueError("fitting costs needs SciPy: pip install scipy")


def run(options: argparse.Namespace) -> int:
    require_scipy()
    check_writable(options.json)
    sweeps = [each for path in options.sweeps for each in read(path)]
    if len(devices := {each.profile.name for each in sweeps}) > 1:
        raise ValueError(f"the sweeps are of different devices: {', '.join(sorted(devices))}")
    fitted = fit(sweeps)
    print(f"{sum(len(each.plans) for each in sweeps)} timings of {len(sweeps)} problems on {sweeps[0].profile.name}")
    for name, costs in (("shipped", cost.H100_COSTS), ("fitted", fitted)):
        regrets = [each.regret(costs) for each in sweeps]
        print(f"{name} costs: first choice over best {geometric_mean(regrets):.3f} (worst {max(regrets):.3f})")
    text = json.dumps({"device": sweeps[0].profile.name, "costs": dataclasses.asdict(fitted)}, indent=1)
    if options.json:
        options.json.write_text(text + "\n", encoding="utf-8")
    else:
        print(text)
    return 0
