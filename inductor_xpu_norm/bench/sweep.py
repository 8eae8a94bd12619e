"""How close is the first choice to the best candidate of any strategy, on this GPU? `fit` learns from the answer."""

from __future__ import annotations

import contextlib
import functools
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from .. import config, heuristics
from ..heuristics import DeviceProfile, Plan, Problem, planner, records
from ..lowering import decisions, profiles
from ..lowering.verify import standalone
from . import timing
from .cases import Case
from .operators import MISMATCH, compiled_copy, outputs
from .workers import Result, Worker

_BUILD_SECONDS = 20  # for the candidates of one kernel
_TOLERANCE = 3e-2  # on the relative L2 distance between two candidates' outputs
_FP16_MAX = torch.finfo(torch.float16).max


@dataclass(frozen=True)
class Spread:
    """Which candidates to time."""

    count: int
    within: float = 1.35  # times the best, in the model
    seed: int = 0

    def of(self, profile: DeviceProfile, problem: Problem) -> list[Plan]:
        """The model's best of each mode and strategy, and its best few. Then, in case it is wrong, a draw of others."""
        ranked, planned = heuristics.candidates(profile, problem), planner.as_planned(profile, problem)
        limit = planner.score(profile, planned, ranked[0]) * self.within
        near = [each for each in ranked[: 40 * self.count] if planner.score(profile, planned, each) <= limit]
        modes = _best_of_each(ranked, lambda each: (each.warp_size, each.registers.large_grf))
        shapes = _best_of_each(near, lambda each: (each.strategy, each.tile_width, each.configs))
        draw = random.Random(self.seed).sample
        chosen = [
            *modes,
            *ranked[: self.count // 4],
            *_best_of_each(ranked, lambda each: each.strategy),
            *draw(shapes, min(len(shapes), self.count // 2)),
        ]
        return list(dict.fromkeys([*chosen, *draw(near, len(near)), *ranked[: self.count]]))[: self.count]


def _best_of_each(ranked: list[Plan], key: Callable[[Plan], object]) -> list[Plan]:
    best: dict[object, Plan] = {}
    for plan in ranked:
        best.setdefault(key(plan), plan)
    return [*best.values()]


@dataclass(frozen=True)
class SweepJob:
    case: Case
    method: str
    spread: Spread
    profile: DeviceProfile | None = None  # in place of the device's
    until: float = math.inf  # the `time.time()` by which it should have built its candidates

    def prepare(self, worker: Worker) -> Callable[[], Result]:
        profile = replace(self.profile or profiles.profile_of(worker.device), left_to_stock=())
        with (
            config.patch(enabled=True),
            profiles.assuming(profile),
            decisions.uncached(),
            decisions.recording() as made,
        ):
            inputs = self.case.inputs(worker.device)
            results = outputs(compiled_copy(self.case), inputs)
            if self.case.trains:
                torch.autograd.grad(results, inputs, results)
            del inputs, results
        kernels = {each.direction: each for each in reversed(made) if isinstance(each, decisions.Templated)}
        if len(kernels) < len(self.case.directions):
            raise RuntimeError("the plugin left this case to stock Inductor")
        built: dict[str, dict[Plan, Callable[..., None]]] = {direction: {} for direction in kernels}
        with worker.away_from_device():
            deadline = min(self.until, time.time() + _BUILD_SECONDS * len(kernels))
            spreads = [enumerate(self.spread.of(each.profile, each.problem)) for each in kernels.values()]
            turns = ((*each, direction) for direction, plans in zip(kernels, spreads, strict=True) for each in plans)
            for place, plan, direction in sorted(turns, key=lambda each: each[0]):
                if place < 2 or time.time() < deadline:
                    # The first choice must build. Intel's compiler may refuse another, which a compile would skip too.
                    with contextlib.suppress(*[Exception] * (place > 0 and profile.is_intel)):
                        built[direction][plan] = standalone.build(kernels[direction], plan, worker.device)
        return lambda: {each: self._measure(kernels[each], built[each], worker.device) for each in self.case.directions}

    def rows(self, result: Result) -> list[Result]:
        """For a report: one for each direction."""
        return [
            {"case": self.case.name, "direction": each, **result.get(each, result)} for each in self.case.directions
        ]

    def _measure(
        self, kernel: decisions.Templated, built: dict[Plan, Callable[..., None]], device: torch.device
    ) -> Result:
        sets = [standalone.example_buffers(kernel, device) for _ in range(timing.input_sets(kernel.problem.bytes))]
        written = [tensor for name, tensor in sets[0].items() if name.startswith("out_ptr")]
        wanted, times = None, []
        for plan, launch in built.items():
            for tensor in written:
                tensor.view(torch.uint8).zero_()
            launch(sets[0])
            # Sums over random statistics may overflow fp16.
            results = [tensor.float().nan_to_num(math.nan, _FP16_MAX, -_FP16_MAX) for tensor in written]
            wanted = wanted or results
            for got, want in zip(results, wanted, strict=True):
                if not (got - want).norm() <= _TOLERANCE * want.norm():
                    raise AssertionError(f"{MISMATCH} between the first choice and {plan}")
            each_set = functools.partial(_launch_on_each, launch, sets)
            times.append(timing.microseconds([each_set], device, self.method, repeats=7)[0] / len(sets))
        return {
            "chosen_us": times[0],
            "best_us": min(times),
            "problem": records.of(kernel.problem),
            "plans": [records.of_plan(plan) for plan in built],
            "us": [round(each, 2) for each in times],
        }


def _launch_on_each(launch: Callable[..., None], sets: list[dict[str, torch.Tensor]]) -> None:
    for buffers in sets:
        launch(buffers)
