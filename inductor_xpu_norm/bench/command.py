"""`inductor-xpu-norm bench`."""

from __future__ import annotations

import argparse
import importlib.util
from typing import Any

from ..parsing import check_writable, parse_name
from ..printing import print_table
from . import cases, draw, models, operators, sharing, suites, tables, timing, workers
from .sweep import Spread


def run(options: argparse.Namespace) -> int:
    # Everything that can be refused is refused before anything compiles.
    if options.models is not None:
        if options.random:
            raise ValueError("--random draws operator cases; leave out --models")
        names = models.select(options.models)
    else:
        drawn = draw.draw(options.random or 0, options.seed)
        words = options.cases or ([] if drawn else ["sweep"] if options.sweep else cases.DEFAULT_GROUPS)
        chosen = cases.select(words) + drawn
        choices = dict.fromkeys(operators.available_peers(), ())
        usual = ("copy", "stock", "plugin") if drawn else choices
        peers = list(dict.fromkeys(parse_name(each, choices, "peer") for each in options.peers or usual))
    if options.plot and (options.sweep or options.models is not None):
        raise ValueError("--plot draws operator cases; leave out --models and --sweep")
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: pip install matplotlib")
    check_writable(options.json, options.markdown, options.plot)
    timing.gpu()

    count, method = options.workers or workers.default_workers(), options.timing or suites.default_method()
    if options.models is not None:
        report = suites.model_steps(names, options.modes, count)
    elif options.sweep:
        report = suites.sweep(chosen, method, count, Spread(options.candidates, options.within, options.seed))
    else:
        report = suites.operators(chosen, peers, method, count)

    if options.json:
        layout: dict[str, Any] = {"separators": (",", ":")} if options.sweep else {"indent": 1}
        options.json.write_text(sharing.as_json(report, **layout), encoding="utf-8")
    summary = tables.summarize(report)
    if options.markdown:
        page = sharing.as_markdown(report, summary.header, summary.rows, summary.notes + summary.faults)
        options.markdown.write_text(page, encoding="utf-8")
    print(sharing.heading(report))
    print_table(summary.header, summary.rows)
    print(*summary.notes, *summary.faults, sep="\n")
    if options.plot:
        from .plot import plot

        plot(report, options.plot)
    return int(options.check and bool(summary.faults))
