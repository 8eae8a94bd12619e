"""Run a benchmark suite, and gather its results with what they were measured on."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Sequence
from typing import Any

from ..heuristics import records
from ..lowering.profiles import profile_of
from ..printing import progress_bar
from . import agreement, models, sharing, timing
from .cases import Case
from .operators import OperatorJob
from .steps import ROUNDS
from .sweep import Spread, SweepJob
from .workers import Job, Pool, Result

Report = dict[str, Any]


def _report(suite: str, rows: list[dict[str, Any]], **method: Any) -> Report:
    report = {"suite": suite, **sharing.environment(timing.gpu()), **method, "rows": rows}
    if any("liger" in row.get("peers", ()) for row in rows):
        report["versions"]["liger-kernel"] = importlib.metadata.version("liger-kernel")
    return report


def default_method() -> str:
    return "graph" if timing.gpu().type == "cuda" else "queue"


def _results(jobs: Sequence[Job], workers: int) -> list[Result]:
    with Pool(min(workers, len(jobs))) as pool, progress_bar() as bar:
        found = dict(bar.track(pool.stream(jobs), len(jobs), description="timing"))
    return [found[job] for job in jobs]


def operators(cases: Sequence[Case], peers: Sequence[str], method: str, workers: int) -> Report:
    results = iter(_results([OperatorJob(case, peer, method) for case in cases for peer in peers], workers))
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
    measured, rows = [], []
    with progress_bar() as bar:
        for start in bar.track(range(0, len(jobs), size), description="timing"):
            with Pool(len(batch := jobs[start : start + size])) as pool:
                measured += pool.in_turns(batch, ROUNDS)
    results = iter(measured)
    for name, mode in steps:
        stock, plugin = next(results), next(results)
        agreement.compare(plugin, stock)
        rows.append({"model": name, "mode": mode, "peers": {"stock": stock, "plugin": plugin}})
    return _report("models", rows)


def sweep(cases: Sequence[Case], method: str, workers: int, spread: Spread) -> Report:
    jobs = [SweepJob(case, method, spread) for case in cases]
    rows = [row for job, result in zip(jobs, _results(jobs, workers), strict=True) for row in job.rows(result)]
    return _report(
        "sweep", rows, timing=method, profile=records.of(profile_of(timing.gpu())), plan_fields=records.PLAN_FIELDS
    )
