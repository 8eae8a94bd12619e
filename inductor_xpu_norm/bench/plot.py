"""A plot of each operator case's bandwidth against the copy limit."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_BARS = {"stock": "#9aa5b1", "plugin": "#0b6fc2"}
_LABELS = {"stock": "stock Inductor", "plugin": "inductor-xpu-norm"}


def plot(report: dict[str, Any], path: Path) -> None:
    rows = report["rows"][::-1]
    figure = Figure(figsize=(10, 1.6 + 0.27 * len(rows)), layout="constrained")
    for side, (axes, direction) in enumerate(
        zip(figure.subplots(1, 2, sharey=True), ("forward", "backward"), strict=True)
    ):

        def bandwidths(peer: str, side: int = side, key: str = f"{direction}_us") -> list[float]:
            times = [row["peers"].get(peer, {}).get(key, float("nan")) for row in rows]
            return [row["floor_bytes"][side] / time / 1e3 for row, time in zip(rows, times, strict=True)]

        for shift, (peer, colour) in zip((0.2, -0.2), _BARS.items(), strict=True):
            axes.barh(
                [y + shift for y in range(len(rows))],
                bandwidths(peer),
                0.4,
                color=colour,
                label=_LABELS[peer],
            )
        axes.plot(bandwidths("copy"), range(len(rows)), "k|", markersize=13, markeredgewidth=2, label="plain copy")
        axes.set(title=direction, xlabel="GB/s of the bytes that must move", ylim=(-0.7, len(rows) - 0.3))
        axes.set_yticks(range(len(rows)), [row["case"] for row in rows], fontsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"{report['device']}, torch {report['versions']['torch']}")
    figure.savefig(path, dpi=110)
