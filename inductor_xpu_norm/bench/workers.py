"""Compile on all cores, and time one at a time.

Each job is prepared in a worker process, which holds the device except while it compiles, so autotuning is
undisturbed. Once all are prepared, each is measured by the worker that prepared it, while the others wait.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from typing import Any, Protocol

import filelock
import torch
from rich.console import Console
from rich.progress import Progress

from ..autoload import install
from ..lowering.verify import selfcheck
from . import timing

Result = dict[str, Any]
_GIB_FOR_A_WORKER = 4  # of host and of device memory


class Job(Protocol):
    def prepare(self, worker: Worker) -> Callable[[], Result]:
        """Compile, and return the function that measures."""


class Worker:
    """The state of a worker process."""

    current: Worker

    def __init__(self, lock_path: str) -> None:
        self.device = timing.gpu()
        self.compile_seconds = 0.0
        self.prepared: dict[int, Callable[[], Result]] = {}
        self._lock = filelock.FileLock(lock_path, thread_local=False)  # autograd compiles on its own thread
        self._compiling = contextlib.ExitStack()
        module = torch.get_device_module(self.device)
        module.set_stream(module.Stream())  # graphs cannot be captured on the default stream
        torch._dynamo.on_compile_start(self._on_compile_start)
        torch._dynamo.on_compile_end(lambda _: self._compiling.close())

    def _on_compile_start(self, event: Any) -> None:
        if event.callback_trigger.name == "TRITON_AUTOTUNING":
            self._compiling.enter_context(self._lock.acquire(poll_interval=0.005))
            return
        if self._lock.is_locked:
            self._compiling.enter_context(self.away_from_device())
        self._compiling.callback(self._count_since, time.perf_counter())

    def _count_since(self, start: float) -> None:
        self.compile_seconds += time.perf_counter() - start

    @contextlib.contextmanager
    def on_device(self) -> Iterator[None]:
        with self._lock.acquire(poll_interval=0.005):
            try:
                yield
            finally:
                torch.accelerator.synchronize()
                torch.get_device_module(self.device).empty_cache()

    @contextlib.contextmanager
    def away_from_device(self) -> Iterator[None]:
        torch.accelerator.synchronize()
        self._lock.release()
        try:
            yield
        finally:
            self._lock.acquire(poll_interval=0.005)


def _start(lock_path: str) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    # A cache of its own, or a peer would find kernels that another has just built.
    os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(dir=os.path.dirname(lock_path))
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ".*(TensorFloat32 tensor cores|Profiler clears events)")  # from every worker
    install()  # imports Inductor now, and not while holding the device
    Worker.current = Worker(lock_path)
    selfcheck.is_trusted(Worker.current.device)  # once for a machine, so no part of a compilation's time


def _prepare(number: int, job: Job) -> None:
    worker = Worker.current
    worker.compile_seconds = 0.0
    with _plain_errors(), worker.on_device():
        worker.prepared[number] = job.prepare(worker)


def _measure(number: int) -> Result:
    with _plain_errors(), Worker.current.on_device():
        return Worker.current.prepared[number]()


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Dynamo's errors hold frames, which cannot cross to the parent."""
    try:
        yield
    except Exception as error:
        raise RuntimeError(f"{type(error).__name__}: {str(error).strip()[:2000]}") from None


def default_workers() -> int:
    device = timing.gpu()
    memory = torch.get_device_module(device).get_device_properties(device).total_memory
    return max(1, min(os.cpu_count() or 1, memory // (_GIB_FOR_A_WORKER << 30), 16))


def _shut_down(pools: list[ProcessPoolExecutor]) -> None:
    """Side by side: a process with a device takes seconds to exit."""
    with ThreadPoolExecutor(max(1, len(pools))) as threads:
        threads.map(ProcessPoolExecutor.shutdown, pools)


def run_jobs(jobs: Sequence[Job], workers: int, rounds: int = 1) -> list[Result]:
    """Each job's result of the last round. A job that fails, or takes its process down, gives `{"error": ...}`."""
    results: dict[int, Result] = {}
    with contextlib.ExitStack() as stack:
        lock_path = os.path.join(
            stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)), "device.lock"
        )
        progress = stack.enter_context(Progress(console=Console(stderr=True), transient=True))

        pools: list[ProcessPoolExecutor] = []
        stack.callback(_shut_down, pools)

        def new_pool() -> ProcessPoolExecutor:
            pools.append(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (lock_path,)))
            return pools[-1]

        compiling = progress.add_task("compiling", total=len(jobs))
        waiting = list(enumerate(jobs))[::-1]
        idle = [new_pool() for _ in range(min(workers, len(jobs)))]
        running: dict[Future[None], tuple[int, ProcessPoolExecutor]] = {}
        owners: dict[int, ProcessPoolExecutor] = {}
        while waiting or running:
            while waiting and idle:
                (number, job), pool = waiting.pop(), idle.pop()
                running[pool.submit(_prepare, number, job)] = number, pool
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                number, pool = running.pop(future)
                if (error := future.exception()) is None:
                    owners[number] = pool
                else:
                    results[number] = {"error": str(error)}
                idle.append(pool if error is None else new_pool())  # its device may be in a broken state
                progress.advance(compiling)
        # There and back, so that no job always finds the device as hot as its peer has left it
        turns = [number for each in range(rounds) for number in sorted(owners, reverse=each % 2 == 1)]
        for number in progress.track(turns, description="timing"):
            if "error" in results.get(number, ()):
                continue
            try:
                results[number] = owners[number].submit(_measure, number).result()
            except Exception as error:
                results[number] = {"error": str(error)}
    return [results[number] for number in range(len(jobs))]
