"""GPU time of short passes, without the launch gaps that Python would add."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..lowering.profiles import gpus

FOOTPRINT = 400e6  # bytes over which inputs rotate, so that they come from memory and not from the cache


def gpu() -> torch.device:
    if not (devices := gpus()):
        raise ValueError("no XPU or CUDA device was found, and there is nothing to time without one")
    return devices[0]


def input_sets(moved_bytes: int) -> int:
    return int(min(32, max(2, FOOTPRINT // moved_bytes + 1)))


def microseconds(
    passes: Sequence[Callable[[], Any]], device: torch.device, method: str, repeats: int = 25
) -> list[float]:
    """The median time of each pass. They run in turn, on the current stream, which must not be the default one.

    "graph" replays CUDA graphs. "queue" needs no graph capture: it keeps the device busy until Python has
    queued every launch, so the device then runs them back to back.
    """
    module = torch.get_device_module(device)
    if method == "graph":
        passes, backlog = _captured(passes), 1e-4
    else:
        start = time.perf_counter()
        for each in passes:
            each()
        backlog = 2 * (time.perf_counter() - start)
    samples = []
    for _ in range(repeats):
        marks = [module.Event(enable_timing=True) for _ in range(len(passes) + 1)]
        _keep_busy(device, backlog)
        marks[0].record()
        for each, mark in zip(passes, marks[1:], strict=True):
            each()
            mark.record()
        module.synchronize()
        samples.append([1e3 * marks[i].elapsed_time(marks[i + 1]) for i in range(len(passes))])
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def _captured(passes: Sequence[Callable[[], Any]]) -> list[Callable[[], Any]]:
    graphs = [torch.cuda.CUDAGraph() for _ in passes]
    pool = torch.cuda.graph_pool_handle()
    for graph, each in zip(graphs, passes, strict=True):
        # Not `torch.cuda.graph`, which empties the allocator's cache each time.
        graph.capture_begin(pool)
        try:
            each()
        finally:
            graph.capture_end()
    return [graph.replay for graph in graphs]


def _keep_busy(device: torch.device, seconds: float) -> None:
    scratch, seconds_a_sweep = _busy_work(device)
    for _ in range(1 + int(seconds / seconds_a_sweep)):
        scratch.neg_()


@functools.cache
def _busy_work(device: torch.device) -> tuple[torch.Tensor, float]:
    scratch = torch.zeros(2**26, device=device).neg_()
    torch.accelerator.synchronize()
    start = time.perf_counter()
    for _ in range(10):
        scratch.neg_()
    torch.accelerator.synchronize()
    return scratch, (time.perf_counter() - start) / 10
