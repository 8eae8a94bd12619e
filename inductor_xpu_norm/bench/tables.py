"""Turn a benchmark's results into a table, its means beside their targets, and what `--check` objects to."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any

from .cases import PR_2282
from .models import GROUPS, TIMM_MODELS

Row = dict[str, Any]
_KEYS = ("forward_us", "backward_us")
# Efficiency is copy time over our time. These are the project's targets on an H100, forward and backward.
_EFFICIENCY_TARGETS = {
    "plain": (0.97, 0.92),
    "hard": (0.94, 0.85),
    "untuned": (0.96, 0.88),
    "untuned-hard": (0.83, 0.73),
    "symbolic": (0.85, 0.72),
}
_SPEEDUP_TARGETS = {"images": (1.5, 2.3), "untuned-images": (1.35, 2.0)}  # over stock
SLOWEST_OPERATOR, _SLOWEST_MODEL = 1 / 1.03, 0.99  # as a speed-up over stock
NOISE_US = 0.3
_WORST_SWEEP = 1.08
_WORST_LISTED = 5


@dataclass
class Summary:
    header: list[str]
    rows: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def summarize(report: dict[str, Any]) -> Summary:
    return {"operators": _operators, "models": _models, "sweep": _sweep}[report["suite"]](report["rows"])


def _errors(label: str, row: Row) -> Iterator[str]:
    for peer, result in row["peers"].items():
        if "error" in result and peer in ("plugin", "stock", "copy"):  # Liger may refuse a shape
            yield f"{label}: {peer} failed: {result['error'].splitlines()[0]}"


def _ratios(rows: list[Row], over: str, under: str, key: str) -> list[float]:
    pairs = [(row["peers"].get(over, {}), row["peers"].get(under, {})) for row in rows]
    return [first[key] / second[key] for first, second in pairs if key in first and key in second]


def _operators(rows: list[Row]) -> Summary:
    peers = list(rows[0]["peers"])
    summary = Summary(["forward / backward, us", *peers])
    for row in rows:
        cells = [
            "fails" if "error" in result else " / ".join(f"{result[key]:.1f}" for key in _KEYS if key in result)
            for result in row["peers"].values()
        ]
        summary.rows.append([row["case"], *cells])
        summary.faults += _errors(row["case"], row)
        for key in _KEYS:
            for speedup in _ratios([row], "stock", "plugin", key):
                if speedup < SLOWEST_OPERATOR and row["peers"]["plugin"][key] * (1 - speedup) > NOISE_US:
                    summary.faults.append(f"{row['case']}: the {key[:-3]} runs at {speedup:.2f}x stock")
    for group in dict.fromkeys(row["group"] for row in rows if row["group"] != "tiny"):
        members = [row for row in rows if row["group"] == group]
        for peer in ("stock", "plugin"):
            if ratios := [each for key in _KEYS if (each := _ratios(members, "copy", peer, key))]:
                means, worst = (" / ".join(f"{of(each):.3f}" for each in ratios) for of in (geometric_mean, min))
                target = _EFFICIENCY_TARGETS.get(group) if peer == "plugin" else None
                summary.notes.append(
                    f"efficiency of {peer} on {len(ratios[0])} {group} cases: {means} (worst {worst})"
                    + (f"; target {target[0]} / {target[1]}" if target else "")
                )
        ratios = [_ratios(members, "stock", "plugin", key) for key in _KEYS]
        if (target := _SPEEDUP_TARGETS.get(group)) and all(ratios):
            means = " / ".join(f"{geometric_mean(each):.2f}x" for each in ratios)
            summary.notes.append(f"{len(ratios[0])} {group} cases: {means} stock; target {target[0]}x / {target[1]}x")
    summary.notes += _worst([row for row in rows if row["group"] == "random"])
    if speedups := _ratios([row for row in rows if row["case"] in PR_2282], "stock", "plugin", "backward_us"):
        mean = geometric_mean(speedups)
        summary.notes.append(
            f"backward on {len(speedups)} shapes of torch-xpu-ops PR 2282: {mean:.2f}x stock; target 1.6x"
        )
    return summary


def _worst(rows: list[Row]) -> Iterator[str]:
    for peer in ("stock", "copy"):
        ranked = sorted(
            (ratio, f"{row['case']} {key[:-3]}")
            for row in rows
            for key in _KEYS
            for ratio in _ratios([row], peer, "plugin", key)
        )
        yield from (f"worst against {peer}: {ratio:.2f}x, {name}" for ratio, name in ranked[:_WORST_LISTED])


def _models(rows: list[Row]) -> Summary:
    columns = {"gpu_ms": ".2f", "wall_ms": ".2f", "launches": "d", "peak_gib": ".2f", "compile_s": ".0f"}
    summary = Summary(
        ["stock / plugin", *(key.replace("_", " ") for key in columns), "speed-up", "norms left to stock"]
    )
    for row in rows:
        label, stock, plugin = f"{row['model']} {row['mode']}", row["peers"]["stock"], row["peers"]["plugin"]
        if errors := list(_errors(label, row)):
            summary.rows.append([label, "fails"])
            summary.faults += errors
            continue
        speedup = stock["gpu_ms"] / plugin["gpu_ms"]
        cells = [f"{stock[key]:{spec}} / {plugin[key]:{spec}}" for key, spec in columns.items()]
        left = f"{plugin['left_to_stock']} of {plugin['norms']}"
        summary.rows.append([label, *cells, f"{speedup:.3f}x", left])
        if plugin["mismatch"]:
            summary.faults.append(f"{label}: results are {plugin['relative_error']:.1e} away from stock's")
        if speedup < _SLOWEST_MODEL:
            summary.faults.append(f"{label}: runs at {speedup:.2f}x stock")
    for kind, names, target in (("timm", TIMM_MODELS, 1.10), ("yardstick", GROUPS["yardstick"], 1.06)):
        chosen = [row for row in rows if row["model"] in names and row["mode"] == "training"]
        if speedups := _ratios(chosen, "stock", "plugin", "gpu_ms"):
            mean = geometric_mean(speedups)
            summary.notes.append(
                f"training GPU time on {len(speedups)} {kind} models: {mean:.3f}x stock; target {target}x"
            )
    for key, what, target in (("peak_gib", "peak memory", 1), ("compile_s", "cold compile time", 1.05)):
        if ratios := _ratios(rows, "plugin", "stock", key):
            summary.notes.append(
                f"{what}: {geometric_mean(ratios):.3f}x stock (worst {max(ratios):.3f}x); target {target}x"
            )
    return summary


def _sweep(rows: list[Row]) -> Summary:
    summary, ratios = Summary(["case", "candidates", "chosen, us", "best, us", "ratio"]), []
    for row in rows:
        label = f"{row['case']} {row['direction']}"
        if "error" in row:
            summary.rows.append([label, "fails"])
            summary.faults.append(f"{label}: {row['error'].splitlines()[0]}")
            continue
        ratios.append(row["chosen_us"] / row["best_us"])
        times = [f"{row[key]:.1f}" for key in ("chosen_us", "best_us")]
        summary.rows.append([label, str(len(row["us"])), *times, f"{ratios[-1]:.3f}"])
        if ratios[-1] > _WORST_SWEEP:
            summary.faults.append(f"{label}: the first choice takes {ratios[-1]:.2f}x the best time")
    if ratios:
        mean, worst = geometric_mean(ratios), max(ratios)
        summary.notes.append(
            f"first choice over best: {mean:.3f} (worst {worst:.3f}); target 1.02 (worst {_WORST_SWEEP})"
        )
    return summary
