"""Build and run a row group's kernels outside their graph, under any plan. Sweeps and tests use this."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._dynamo.device_interface import get_interface_for_device
from torch._inductor.codecache import PyCodeCache

from ...heuristics import Plan
from ..codegen.render import KERNEL_NAME, render
from ..decisions import Templated

DTYPES = {
    "*fp32": torch.float32,
    "*fp16": torch.float16,
    "*bf16": torch.bfloat16,
    "*fp8e4nv": torch.float8_e4m3fn,
    "*i64": torch.int64,
    "*i32": torch.int32,
    "*i1": torch.bool,
}


def example_buffers(kernel: Templated, device: torch.device) -> dict[str, torch.Tensor]:
    """Data for each pointer argument. Integers are zero, which is a valid index."""

    def example(size: int, dtype: torch.dtype) -> torch.Tensor:
        values = torch.randn(size, device=device)
        # A saved statistic may be a divisor.
        return (values.abs().add(0.25).copysign(values) * dtype.is_floating_point).to(dtype)

    pointers = (argument for argument in kernel.program.arguments if argument.is_pointer)
    return {each.name: example(kernel.buffer_sizes[each.name], DTYPES[each.type]) for each in pointers}


def concrete(kernel: Templated, size: Any) -> int:
    return int(sympy.S(size).xreplace(kernel.size_hints))


def build(kernel: Templated, plan: Plan, device: torch.device) -> Callable[[dict[str, torch.Tensor]], None]:
    """Compile `kernel` under `plan`. The result launches it on buffers like those of `example_buffers`."""
    rendering = render(kernel.program, kernel.problem, plan, kernel.environment)
    launches = [each for each in rendering.launches if concrete(kernel, each.extent)]
    compiled = [getattr(PyCodeCache.load(launch.source), KERNEL_NAME) for launch in launches]
    for each in compiled:
        each.precompile()
    raw_stream = get_interface_for_device(device.type).get_raw_stream

    def run(buffers: dict[str, torch.Tensor]) -> None:
        tensors = buffers | {
            name: torch.empty(concrete(kernel, size), device=device) for name, size in rendering.workspaces.items()
        }
        for launch, autotuner in zip(launches, compiled, strict=True):
            values = [tensors[a.name] if a.name in tensors else concrete(kernel, a.value) for a in launch.arguments]
            grid = [] if launch.programs is None else [concrete(kernel, launch.programs), 1, 1]
            autotuner.run(*values, *grid, stream=raw_stream(device.index or 0))

    return run
