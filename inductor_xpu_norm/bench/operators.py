"""Time one operator case for one peer, forward and backward apart, after checking its results."""

from __future__ import annotations

import functools
import importlib.util
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from .. import config
from ..heuristics import DeviceProfile
from ..lowering import decisions, profiles
from . import timing
from .cases import Case
from .workers import Result, Worker

PEERS = ("copy", "eager", "liger", "stock", "max-autotune", "plugin")
MISMATCH = "mismatch"  # in the error of a job whose results are wrong
# On the relative L2 error
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2, torch.float8_e4m3fn: 6e-2}


def available_peers() -> list[str]:
    return [peer for peer in PEERS if peer != "liger" or importlib.util.find_spec("liger_kernel")]


def compiled_copy(case: Case, **options: Any) -> Callable[..., Any]:
    """Dynamo caches by code object, so each compilation in a process gets its own."""
    function = types.FunctionType(case.function.__code__.replace(), case.function.__globals__)
    return torch.compile(function, dynamic=False, fullgraph=True, **options)


def outputs(function: Callable[..., Any], inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    result = function(*inputs)
    return result if isinstance(result, tuple) else (result,)


def _liger(case: Case) -> Callable[..., Any] | None:
    from liger_kernel import ops

    # With in_place=False: by default it overwrites the gradient that it is given.
    return {
        "ln": lambda *args: ops.LigerLayerNormFunction.apply(*args, 1e-5),
        "rms": lambda *args: ops.LigerRMSNormFunction.apply(*args, 1e-6, 0.0, "llama", False),
        "add_rms": lambda *args: ops.LigerFusedAddRMSNormFunction.apply(*args, 1e-6, 0.0, "llama", False),
    }.get(case.kind)


@dataclass(frozen=True)
class OperatorJob:
    case: Case
    peer: str
    method: str
    profile: DeviceProfile | None = None  # in place of the device's

    def prepare(self, worker: Worker) -> Callable[[], Result]:
        if self.peer == "copy":
            return functools.partial(self._time_copy, worker.device)
        function: Callable[..., Any] | None = self.case.function
        if self.peer == "liger":
            function = _liger(self.case)
        elif self.peer != "eager":
            function = compiled_copy(
                self.case, mode="max-autotune-no-cudagraphs" if self.peer == "max-autotune" else None
            )
        if function is None:
            return dict
        profile = self.profile or profiles.profile_of(worker.device)
        with config.patch(enabled=self.peer == "plugin"), profiles.assuming(profile), decisions.recording() as made:
            error = self._check(function, worker.device)
        facts = {
            "relative_error": error,
            "compile_s": worker.compile_seconds,
            "plans": [str(each.plan) for each in made if isinstance(each, decisions.Templated)],
        }
        return lambda: self._time(function, worker.device) | facts

    def _check(self, function: Callable[..., Any], device: torch.device) -> float:
        inputs = self.case.inputs(device)
        results = outputs(function, inputs)
        exact_inputs = [each.detach().float().requires_grad_(self.case.trains) for each in inputs]
        exact = outputs(self.case.function, exact_inputs)
        if self.case.trains:
            # Among millions, some element rounds to the other side of a ReLU's kink, and its gradient with it.
            gradients = [
                torch.randn_like(got) * ((got > 0) == (want > 0)) for got, want in zip(results, exact, strict=True)
            ]
            results += torch.autograd.grad(results, inputs, gradients)
            exact += torch.autograd.grad(exact, exact_inputs, [each.float() for each in gradients])
        pairs = ((got.float(), want.float()) for got, want in zip(results, exact, strict=True))
        error = torch.stack([(got - want).norm() / want.norm() for got, want in pairs]).max()
        if not error <= max(_TOLERANCES[each.dtype] for each in (*inputs, *results)):
            raise AssertionError(f"{MISMATCH}: relative error {error:.1e} against eager in fp32")
        return error.item()

    def _time(self, function: Callable[..., Any], device: torch.device) -> Result:
        sets = [self.case.inputs(device) for _ in range(timing.input_sets(self.case.floor_bytes[0]))]
        gradients = [[*map(_gradient_of, outputs(function, inputs))] for inputs in sets if self.case.trains]
        held: list[Any] = [None, None]

        def forward() -> None:
            held[0] = [outputs(function, inputs) for inputs in sets]

        def backward() -> None:
            held[1] = [torch.autograd.grad(*each) for each in zip(held[0], sets, gradients, strict=True)]

        passes = [forward, backward][: len(self._keys)]
        for each in passes:
            each()
        held[:] = None, None
        times = timing.microseconds(passes, device, self.method)
        return {key: time / len(sets) for key, time in zip(self._keys, times, strict=True)}

    @property
    def _keys(self) -> list[str]:
        return [f"{direction}_us" for direction in self.case.directions]

    def _time_copy(self, device: torch.device) -> Result:
        """An elementwise kernel that reads half of the case's bytes and writes the other half."""
        count = timing.input_sets(self.case.floor_bytes[0])
        result = {}
        for key, size in zip(self._keys, self.case.floor_bytes, strict=False):
            pairs = [[torch.randn(max(1, size // 8), device=device) for _ in range(2)] for _ in range(count)]
            negate = functools.partial(_negate_all, pairs)
            result[key] = timing.microseconds([negate], device, self.method)[0] / count
        return result


def _gradient_of(output: Tensor) -> Tensor:
    """In the layout for which a backward is compiled. Any other would first be copied, by an eager kernel."""
    return torch.randn_like(output, memory_format=suggest_memory_format(output))


def _negate_all(pairs: list[list[Tensor]]) -> None:
    for source, target in pairs:
        torch.neg(source, out=target)
