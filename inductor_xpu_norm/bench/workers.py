"""Compile on all cores, and time one at a time.

A job is prepared and measured in a worker process, which holds the device except while it compiles. So neither
autotuning nor timing is disturbed by another's kernels.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import multiprocessing
import os
import signal
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from typing import Any, Protocol

import filelock
import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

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
        build = CachingAutotuner._precompile_config

        def build_away(*args: Any, **kwargs: Any) -> Any:  # max-autotune builds between its timings
            with self.away_from_device() if self._lock.is_locked else contextlib.nullcontext():
                return build(*args, **kwargs)

        CachingAutotuner._precompile_config = build_away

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
        depth = self._lock.lock_counter
        self._lock.release(force=True)
        try:
            yield
        finally:
            for _ in range(depth):
                self._lock.acquire(poll_interval=0.005)


def _start(lock_path: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops us
    if os.name == "posix":  # tqdm's lock then has no name, which would be reported as a leak of ours
        multiprocessing.set_start_method("fork", force=True)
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


def _run(number: int, job: Job) -> Result:
    _prepare(number, job)
    try:
        return _measure(number)
    finally:
        del Worker.current.prepared[number]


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


class Pool:
    """Worker processes. A job that fails, or takes its process down, gives `{"error": ...}`."""

    def __init__(self, size: int) -> None:
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._processes: list[ProcessPoolExecutor] = []
        self._idle = [self._new_process() for _ in range(size)]
        self._running: dict[Future[Any], tuple[int, Job, ProcessPoolExecutor]] = {}

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        """Without waiting for jobs that ran out of time. Even an idle process with a device takes seconds to exit."""
        for process in self._processes:
            _stop(process)
        self._folder.cleanup()

    def stream(self, jobs: Iterable[Job], until: float = math.inf) -> Iterator[tuple[Job, Result]]:
        """Results as they come, up to the `time.time()` of `until`. One that is late may come with the next stream."""
        return ((job, result) for _, job, _, result in self._dispatch(_run, jobs, until))

    def in_turns(self, jobs: Sequence[Job], rounds: int) -> list[Result]:
        """Each job's result of the last round. All are prepared first, so that the host is quiet too."""
        prepared = [*self._dispatch(_prepare, jobs, math.inf)]
        results = {number: result for number, _, _, result in prepared}
        owners = {number: process for number, _, process, _ in prepared}
        # There and back, so that no job always finds the device as hot as its peer has left it
        for number in (number for each in range(rounds) for number in sorted(owners, reverse=each % 2 == 1)):
            if "error" not in results[number]:
                results[number] = _result_of(owners[number].submit(_measure, number))
        return [results[number] for number in range(len(jobs))]

    def _dispatch(
        self, function: Callable[[int, Job], Any], jobs: Iterable[Job], until: float
    ) -> Iterator[tuple[int, Job, ProcessPoolExecutor, Result]]:
        waiting, ours = enumerate(jobs), set()
        while (left := until - time.time()) > 0:
            for number, job in itertools.islice(waiting, len(self._idle)):
                process = self._idle.pop()
                future = process.submit(function, number, job)
                self._running[future] = number, job, process
                ours.add(future)
            if self._idle and ours.isdisjoint(self._running):
                return
            for future in wait(self._running, min(left, 3600), FIRST_COMPLETED).done:
                (number, job, process), result = self._running.pop(future), _result_of(future)
                self._idle.append(self._new_process() if "error" in result else process)  # its device may be broken
                if "error" in result and function is _run:
                    _stop(process)
                if future in ours or function is _run:
                    yield number, job, process, result

    def _new_process(self) -> ProcessPoolExecutor:
        lock_path = os.path.join(self._folder.name, "device.lock")
        self._processes.append(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (lock_path,)))
        self._processes[-1].submit(int)  # starts it
        return self._processes[-1]


def _result_of(future: Future[Any]) -> Result:
    error = future.exception()
    return {"error": str(error) or repr(error)} if error else future.result() or {}


def _stop(process: ProcessPoolExecutor) -> None:
    for each in [*(process._processes or {}).values()]:
        each.kill()
    process.shutdown(wait=False, cancel_futures=True)
