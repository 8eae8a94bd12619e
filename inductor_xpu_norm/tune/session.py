"""Measure a card, fit a profile to it, and try that profile on problems which the fit has not seen."""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from statistics import geometric_mean
from typing import Any, NamedTuple, Protocol

from .. import fit
from ..bench import cases
from ..bench.cases import Case
from ..bench.operators import MISMATCH, OperatorJob
from ..bench.sweep import Spread, SweepJob
from ..bench.tables import NOISE_US, SLOWEST_OPERATOR
from ..bench.workers import Result
from ..heuristics import DeviceProfile, cost, problems
from ..heuristics.cost import Costs


class _Round(NamedTuple):
    """A sweep and a fit."""

    spread: Spread
    end: float  # of the budget
    priors: tuple[float, ...]  # to choose from. The further the card is from the built-in costs, the weaker the best


# The first looks far from the choice of the costs, since those may be far from the truth.
_ROUNDS = (
    _Round(Spread(10, within=2.0), 0.30, (5e-4,)),
    _Round(Spread(8, within=1.2, seed=1), 0.58, (5e-3, 5e-4, 5e-5)),
)
_GRACE = 0.06  # of the budget
_LAST_SECONDS = 6  # to stop the workers, and to remove what they have built
_SMALL, _LARGE = Case("rms", (8, 512)), Case("rms", (16384, 4096))
_LEAST_LOSSES = 2  # a kind of problem goes to stock on no fewer timings
_LEAST_TRIALS = 4
_LEAST_GAIN = 1.01  # timings repeat no better


class Card(Protocol):
    def stream(self, jobs: Iterable[Any], until: float) -> Iterator[tuple[Any, Result]]: ...


@dataclass(frozen=True)
class Trial:
    """One direction of a problem that the fit has not seen, in microseconds."""

    case: str
    direction: str
    before: float
    after: float
    stock: float


@dataclass
class Outcome:
    profile: DeviceProfile
    timings: int = 0
    trials: list[Trial] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def speedup_over(self, side: str) -> float:
        return geometric_mean(getattr(each, side) / each.after for each in self.trials)

    @property
    def has_mismatch(self) -> bool:
        return any(MISMATCH in each for each in self.failures)

    @property
    def is_conclusive(self) -> bool:
        return len(self.trials) >= _LEAST_TRIALS and not self.has_mismatch

    @property
    def objection(self) -> str | None:
        """Why the profile should not be kept."""
        if self.has_mismatch:
            return "a kernel gave a wrong result. Please report this output"
        if len(self.trials) < _LEAST_TRIALS:
            return "too little was measured in the time. Give a larger --budget"
        return "it is no better than what was there" if self.speedup_over("before") < _LEAST_GAIN else None


class Session:
    """`built_in` is where the fit starts, and `before` is what it has to beat."""

    def __init__(self, card: Card, built_in: DeviceProfile, before: DeviceProfile, method: str) -> None:
        self._card, self._built_in, self._before, self._method = card, built_in, before, method
        self._outcome = Outcome(built_in)
        self._sweeps: dict[tuple[Case, str], list[fit.Swept]] = defaultdict(list)
        self._stock: dict[Case, Result] = {}

    def run(self, end: float, announce: Callable[[str], None] = lambda _: None) -> Outcome:
        """`end` is a `time.time()`."""
        announce("measuring the card")
        if not self._measure_card(end - _LAST_SECONDS):
            return self._outcome
        start, costs = time.time(), self._outcome.profile.costs
        waiting = cases.select(["tune"])
        for spread, share, priors in _ROUNDS:
            announce("timing candidates")
            waiting = self._sweep(waiting, spread, start + share * (end - start), _GRACE * (end - start))
            if not self._sweeps:
                continue
            announce("fitting")
            self._outcome.profile = replace(self._outcome.profile, costs=self._fitted(costs, priors))
        self._outcome.profile = replace(self._outcome.profile, left_to_stock=self._kinds_that_lose(), is_tuned=True)
        announce("trying the result")
        self._try_out(end - _LAST_SECONDS)
        return self._outcome

    def _results(self, jobs: Iterable[Any], until: float) -> Iterator[tuple[Any, Result]]:
        for job, result in self._card.stream(jobs, until):
            if "error" in result:
                side = getattr(job, "peer", "candidates")
                self._outcome.failures.append(f"{job.case.name}, {side}: {result['error'].splitlines()[0]}")
            else:
                yield job, result

    def _measure_card(self, until: float) -> bool:
        jobs = [OperatorJob(case, "copy", self._method) for case in (_SMALL, _LARGE)]
        times = {job.case: result["forward_us"] for job, result in self._results(jobs, until)}
        if len(times) < 2 or times[_LARGE] <= times[_SMALL]:
            return False
        least, most = cost.range_of("launch")
        costs = replace(self._built_in.costs, launch=round(min(max(times[_SMALL], least), most), 2))
        bandwidth = _LARGE.floor_bytes[0] / (times[_LARGE] - times[_SMALL]) / 1e3
        self._outcome.profile = replace(self._built_in, bandwidth_gbs=float(f"{bandwidth:.3g}"), costs=costs)
        return True

    def _sweep(self, waiting: list[Case], spread: Spread, until: float, grace: float) -> list[Case]:
        """Build candidates `until` then, and time them within the `grace`. Gives the cases again, the unswept first."""
        profile, swept = self._outcome.profile, set()

        def jobs() -> Iterator[Any]:
            for case in itertools.takewhile(lambda _: time.time() < until - grace, waiting):
                yield SweepJob(case, self._method, spread, profile, until)
                if case not in self._stock:
                    yield OperatorJob(case, "stock", self._method)

        for job, result in self._results(jobs(), until + grace):
            if isinstance(job, OperatorJob):
                self._stock[job.case] = result
                continue
            swept.add(job.case)
            for direction, row in result.items():
                self._sweeps[job.case, direction].append(fit.Swept.of(profile, row))
                self._outcome.timings += len(row["us"])
        return sorted(waiting, key=lambda case: case in swept)

    def _pooled(self) -> dict[tuple[Case, str], fit.Swept]:
        """One problem's candidates of all rounds."""
        return {
            key: replace(
                rounds[0],
                plans=[plan for each in rounds for plan in each.plans],
                microseconds=[time for each in rounds for time in each.microseconds],
            )
            for key, rounds in self._sweeps.items()
        }

    def _fitted(self, start: Costs, priors: tuple[float, ...]) -> Costs:
        pooled = self._pooled()
        order = list(dict.fromkeys(case for case, _ in pooled))
        halves = [[each for (case, _), each in pooled.items() if order.index(case) % 2 == half] for half in (0, 1)]

        def regret(prior: float) -> float:
            """Of each half, under the fit of the other."""
            fitted = [fit.fit(half, start, prior) for half in reversed(halves)]
            return geometric_mean(
                each.regret(costs) for half, costs in zip(halves, fitted, strict=True) for each in half
            )

        return fit.fit([*pooled.values()], start, min(priors, key=regret) if all(halves) and priors[1:] else priors[0])

    def _kinds_that_lose(self) -> tuple[str, ...]:
        losses = defaultdict(list)
        for (case, direction), swept in self._pooled().items():
            if case in self._stock:
                ours, stock = swept.time_under(self._outcome.profile.costs), self._stock[case][f"{direction}_us"]
                losses[swept.problem.kind(direction == "backward")].append(ours / (stock + NOISE_US))
        return tuple(
            kind
            for kind in problems.KINDS
            if sum(each > 1 for each in losses[kind]) >= _LEAST_LOSSES
            and geometric_mean(losses[kind]) > 1 / SLOWEST_OPERATOR
        )

    def _try_out(self, until: float) -> None:
        sides = {
            "before": ("plugin", self._before),
            "after": ("plugin", self._outcome.profile),
            "stock": ("stock", None),
        }
        unseen = cases.select(["tune-trials"])
        jobs = {
            (case, side): OperatorJob(case, peer, self._method, profile)
            for case, (side, (peer, profile)) in itertools.product(unseen, sides.items())
        }
        found = dict(self._results(jobs.values(), until))
        for case in (case for case in unseen if all(jobs[case, side] in found for side in sides)):
            for direction in case.directions:
                times = (found[jobs[case, side]][f"{direction}_us"] for side in sides)
                self._outcome.trials.append(Trial(case.name, direction, *times))
