"""How close is the plan's first choice to the best of its candidates, on this GPU?"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from .. import heuristics
from ..heuristics import Plan
from ..lowering import decisions
from ..lowering.verify import standalone
from . import timing
from .cases import Case
from .operators import compiled_copy, outputs
from .workers import Result, Worker


def spread_of(candidates: list[Plan], count: int) -> list[Plan]:
    """The model's best half of `count`, then its best of each other shape of a step, in case it is wrong."""
    shapes: dict[tuple[object, ...], Plan] = {}
    for each in candidates:
        shapes.setdefault((each.tiles, each.configs, each.warp_size), each)
    return list(dict.fromkeys([*candidates[: count // 2], *shapes.values()]))[:count]


@dataclass(frozen=True)
class SweepJob:
    case: Case
    is_backward: bool
    method: str
    count: int = 16

    def prepare(self, worker: Worker) -> Callable[[], Result]:
        with decisions.uncached(), decisions.recording() as made:
            inputs = self.case.inputs(worker.device)
            results = outputs(compiled_copy(self.case), inputs)
            if self.is_backward:
                torch.autograd.grad(results, inputs, results)
        kernels = [each for each in made if isinstance(each, decisions.Templated)]
        kernel = next((each for each in kernels if each.is_backward == self.is_backward), None)
        if kernel is None:
            raise RuntimeError("the plugin left this case to stock Inductor")
        with worker.away_from_device():
            plans = spread_of(heuristics.candidates(kernel.profile, kernel.problem), self.count)
            built = [standalone.build(kernel, plan, worker.device) for plan in plans]

        def measure() -> Result:
            sets = [
                standalone.example_buffers(kernel, worker.device)
                for _ in range(timing.input_sets(kernel.problem.bytes))
            ]
            times = []
            for launch in built:
                launch(sets[0])
                each_set = functools.partial(_launch_on_each, launch, sets)
                times.append(timing.microseconds([each_set], worker.device, self.method, repeats=7)[0] / len(sets))
            return {
                "chosen_us": times[0],
                "best_us": min(times),
                "timings": [{"plan": repr(plan), "us": time} for plan, time in zip(plans, times, strict=True)],
                "problem": repr(kernel.problem),
            }

        return measure


def _launch_on_each(launch: Callable[..., None], sets: list[dict[str, torch.Tensor]]) -> None:
    for buffers in sets:
        launch(buffers)
