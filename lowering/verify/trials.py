"""What the self-check runs: every template, under a first choice and under a runner-up, beside eager in fp32."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import heuristics
from ...heuristics import DeviceProfile, Plan, Problem
from .. import decisions

PASSED = "passed"
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}  # of a result's largest value


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def _rms_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6) + bias


def _channels_first(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-6) * weight[:, None] + bias[:, None]


def _group_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.group_norm(x.transpose(1, 2), 4, weight, bias))


@dataclass(frozen=True)
class Trial:
    function: Callable[[Tensor, Tensor, Tensor], Tensor]
    shape: tuple[int, ...]
    dtype: torch.dtype
    strategies: tuple[str, str]  # forward and backward
    weight_dim: int = -1
    is_symbolic: bool = False

    def __str__(self) -> str:
        return f"{self.function.__name__.lstrip('_')} {self.shape} in {self.dtype}"


TRIALS = (
    Trial(_layer_norm, (1500, 384), torch.bfloat16, ("resident", "resident")),
    Trial(_layer_norm, (8, 1000), torch.float32, ("resident", "one_stage")),
    Trial(_rms_norm, (300, 4096), torch.float16, ("looped", "reread")),
    Trial(_channels_first, (4, 96, 200), torch.float32, ("resident", "resident"), weight_dim=1),
    Trial(_layer_norm, (700, 1001), torch.float32, ("looped", "split"), is_symbolic=True),
    Trial(_group_norm, (2, 4000, 40), torch.float16, ("split", "split")),
)


def compare_with_eager(device: torch.device, backend: Any = "inductor", trials: Sequence[Trial] = TRIALS) -> str:
    """`PASSED`, or the first thing that was wrong."""
    for trial in trials:
        weights = (trial.shape[trial.weight_dim],)
        inputs = [torch.randn(size).to(trial.dtype) for size in (trial.shape, weights, weights)]
        gradient = torch.randn_like(trial.function(*inputs))
        wanted = _results(trial.function, [each.float() for each in inputs], gradient.float(), False)
        for place, choice in ((0, "first choice"), (-1, "last runner-up")):
            torch._dynamo.reset()
            compiled = torch.compile(trial.function, backend=backend, dynamic=False)
            with planning(trial.strategies, place), decisions.uncached(), decisions.recording() as made:
                ours = _results(compiled, [each.to(device) for each in inputs], gradient.to(device), trial.is_symbolic)
            if sum(isinstance(each, decisions.Templated) for each in made) != 2:
                return f"the templates did not run for {trial}"
            error = torch.stack(
                [(got - want).abs().max() / want.abs().max() for got, want in zip(ours, wanted, strict=True)]
            ).max()
            if not error < _TOLERANCES[trial.dtype]:
                return f"{trial} is off by {error:.1e} of its largest value, with its {choice}"
    return PASSED


def planning(names: Sequence[str], place: int) -> Any:
    """Plan the next kernels with these strategies, each with only the config at `place` in its shortlist."""
    strategies = iter(names)

    def plan(profile: DeviceProfile, problem: Problem, shortlist: int) -> Plan:
        best, *_ = heuristics.candidates(profile, problem, next(strategies)) or heuristics.candidates(profile, problem)
        configs = heuristics.with_runners_up(profile, problem, best, max(2, shortlist)).configs
        return replace(best, configs=(configs[place % len(configs)],))

    return mock.patch.object(heuristics, "plan", plan)


def _results(
    function: Callable[..., Tensor], tensors: list[Tensor], gradient: Tensor, is_symbolic: bool
) -> list[Tensor]:
    inputs = [each.detach().requires_grad_() for each in tensors]
    for each in inputs if is_symbolic else ():
        torch._dynamo.mark_dynamic(each, each.dim() - 1)
    output = function(*inputs)
    return [each.float().cpu() for each in (output, *torch.autograd.grad(output, inputs, gradient))]
