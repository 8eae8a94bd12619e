"""Measure one step of a model: GPU time, wall time, launches and peak memory."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch

ROUNDS = 6  # stock and the plugin take turns, since the clock of a busy GPU drifts by a few percent


def random_gradient(output: torch.Tensor) -> torch.Tensor:
    """The same for each peer, for checking results.

    A timed step passes the output itself, which costs nothing. But a norm cancels that, and leaves only rounding.
    """
    dice = torch.Generator(output.device).manual_seed(output.numel())
    return torch.randn(output.shape, generator=dice, device=output.device).to(output.dtype)


def measure(step: Callable[[], Any], device: torch.device) -> dict[str, Any]:
    module = torch.get_device_module(device)

    def run(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            step()
        module.synchronize()
        return (time.perf_counter() - start) / steps

    run(2)
    module.reset_peak_memory_stats()
    wall = run(5)
    memory = module.memory_stats()
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, device.type.upper())]) as profile:
        run(3)
    kernels = {
        event.key: (event.device_time_total / 3e3, event.count / 3)
        for event in profile.key_averages()
        if event.device_time_total
    }
    return {
        "gpu_ms": sum(ms for ms, _ in kernels.values()),
        "wall_ms": wall * 1e3,
        "launches": round(sum(count for _, count in kernels.values())),
        "peak_gib": memory["allocated_bytes.all.peak"] / 2**30,
        "requested_gib": memory["requested_bytes.all.peak"] / 2**30,  # without the rounding of the allocator's blocks
        "kernels": kernels,
    }
