"""How close is the first choice to the best candidate of any strategy, on this GPU? `fit` learns from the answer."""

from __future__ import annotations

import functools
import random
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from .. import heuristics
from ..heuristics import Plan, planner, records
from ..lowering import decisions
from ..lowering.verify import standalone
from . import timing
from .cases import Case
from .operators import compiled_copy, outputs
from .workers import Result, Worker

_WORTH_A_LOOK = 1.35  # times the best, in the model
_BUILD_SECONDS = 20  # for the candidates of one kernel
_TOLERANCE = 3e-2  # on the relative L2 distance between two candidates' outputs


def spread_of(ranked: list[Plan], score: Callable[[Plan], float], count: int) -> list[Plan]:
    """The model's best few and its best of each strategy. Then, in case it is wrong, a draw from the other shapes."""
    limit = score(ranked[0]) * _WORTH_A_LOOK
    near = [each for each in ranked[: 40 * count] if score(each) <= limit]
    of_strategies = {each.strategy: each for each in reversed(ranked)}.values()
    shapes = [*{(each.strategy, each.tile_width, each.configs): each for each in reversed(near)}.values()]
    draw = random.Random(0).sample
    chosen = [*ranked[: count // 4 or 1], *of_strategies, *draw(shapes, min(len(shapes), count // 2))]
    return list(dict.fromkeys([*chosen, *draw(near, len(near)), *ranked[:count]]))[:count]


@dataclass(frozen=True)
class SweepJob:
    case: Case
    is_backward: bool
    method: str
    count: int

    def prepare(self, worker: Worker) -> Callable[[], Result]:
        with decisions.uncached(), decisions.recording() as made:
            inputs = self.case.inputs(worker.device)
            results = outputs(compiled_copy(self.case), inputs)
            if self.is_backward:
                torch.autograd.grad(results, inputs, results)
            del inputs, results
        kernels = [each for each in made if isinstance(each, decisions.Templated)]
        kernel = next((each for each in kernels if each.is_backward == self.is_backward), None)
        if kernel is None:
            raise RuntimeError("the plugin left this case to stock Inductor")
        built = {}
        with worker.away_from_device():
            score = functools.partial(planner.score, kernel.profile, planner.as_planned(kernel.profile, kernel.problem))
            deadline = time.monotonic() + _BUILD_SECONDS
            for plan in spread_of(heuristics.candidates(kernel.profile, kernel.problem), score, self.count):
                if time.monotonic() < deadline:
                    built[plan] = standalone.build(kernel, plan, worker.device)
        return functools.partial(self._measure, kernel, built, worker.device)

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
            wanted = wanted or [tensor.float().clone() for tensor in written]
            for got, want in zip(written, wanted, strict=True):
                if not (got.float() - want).norm() <= _TOLERANCE * want.norm():
                    raise AssertionError(f"mismatch between the first choice and {plan}")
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
