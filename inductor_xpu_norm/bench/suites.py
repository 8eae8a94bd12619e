"""Run a benchmark suite, and gather its results with what they were measured on."""

from __future__ import annotations

import importlib.metadata
import itertools
from collections.abc import Sequence
from typing import Any

from ..heuristics import records
from ..lowering.profiles import profile_of
from . import models, sharing, timing
from .cases import Case
from .operators import OperatorJob
from .steps import ROUNDS
from .sweep import SweepJob
from .workers import run_jobs

Report = dict[str, Any]


def _report(suite: str, rows: list[dict[str, Any]], **method: Any) -> Report:
    report = {"suite": suite, **sharing.environment(timing.gpu()), **method, "rows": rows}
    if any("liger" in row.get("peers", ()) for row in rows):
        report["versions"]["liger-kernel"] = importlib.metadata.version("liger-kernel")
    return report


def default_method() -> str:
    return "graph" if timing.gpu().type == "cuda" else "queue"


def operators(cases: Sequence[Case], peers: Sequence[str], method: str, workers: int) -> Report:
    results = iter(run_jobs([OperatorJob(case, peer, method) for case in cases for peer in peers], workers))
    rows = [
        {
            "case": case.name,
            "group": case.group,
            "floor_bytes": case.floor_bytes,
            "peers": {peer: next(results) for peer in peers},
        }
        for case in cases
    ]
    return _report("operators", rows, timing=method)


def model_steps(names: Sequence[str], modes: Sequence[str], workers: int) -> Report:
    steps = [(name, mode) for name in names for mode in modes]
    jobs = [models.ModelJob(name, peer, mode == "training") for name, mode in steps for peer in ("stock", "plugin")]
    # Each job gets a new process, beside its peer's, so both compile cold and under the same load.
    size = max(2, workers // 2 * 2)
    batches = (run_jobs(jobs[start : start + size], size, ROUNDS) for start in range(0, len(jobs), size))
    results, rows = itertools.chain.from_iterable(batches), []
    for name, mode in steps:
        stock, plugin = next(results), next(results)
        models.compare(plugin, stock)
        rows.append({"model": name, "mode": mode, "peers": {"stock": stock, "plugin": plugin}})
    return _report("models", rows)


def sweep(cases: Sequence[Case], method: str, workers: int, candidates: int) -> Report:
    passes = [(case, direction) for case in cases for direction in case.directions]
    results = run_jobs(
        [SweepJob(case, direction == "backward", method, candidates) for case, direction in passes], workers
    )
    rows = [
        {"case": case.name, "direction": direction, **result}
        for (case, direction), result in zip(passes, results, strict=True)
    ]
    return _report(
        "sweep", rows, timing=method, profile=records.of(profile_of(timing.gpu())), plan_fields=records.PLAN_FIELDS
    )
