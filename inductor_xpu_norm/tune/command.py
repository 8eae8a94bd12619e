"""`inductor-xpu-norm tune`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from .. import fit, tuning_file
from ..parsing import check_writable, parse_seconds
from ..printing import print_table, progress_bar

if TYPE_CHECKING:
    from .session import Outcome

_BUDGETS = 30, 24 * 3600
_HEADER = ("us, on problems that the fit has not seen", "before", "after", "stock")


def run(options: argparse.Namespace) -> int:
    if options.reset:
        print(f"Removed {tuning_file.path()}." if tuning_file.remove() else f"There is no {tuning_file.path()}.")
        return 0
    start, budget = time.time(), parse_seconds(options.budget)
    if not _BUDGETS[0] <= budget <= _BUDGETS[1]:
        raise ValueError(f"--budget takes from 30 seconds to 24 hours, not {options.budget!r}")
    fit.require_scipy()
    check_writable(options.json, options.markdown)

    # Only now is torch imported.
    from ..bench import sharing, suites, timing, workers
    from ..lowering import profiles
    from ..lowering.verify import selfcheck
    from .session import Session

    device = timing.gpu()
    tuning_file.check_replaceable()
    checking = time.time()
    if not selfcheck.is_trusted(device):
        raise ValueError("the self-check has failed, so there is nothing to tune; `inductor-xpu-norm doctor` says more")
    end = start + budget + time.time() - checking  # the first compile would pay for that check anyway
    with workers.Pool(options.workers or workers.default_workers()) as pool, _clock(end) as announce:
        session = Session(pool, profiles.built_in(device), profiles.profile_of(device), suites.default_method())
        outcome = session.run(end, announce)

    environment, profile = sharing.environment(device), outcome.profile
    tuning = tuning_file.Tuning.of(profile, environment["versions"])
    if outcome.objection is None:
        tuning_file.save(tuning)
    rows = [
        [f"{each.case} {each.direction}", *(f"{time:.1f}" for time in (each.before, each.after, each.stock))]
        for each in outcome.trials
    ]
    notes = [*_notes_on(outcome), f"It took {time.time() - start:.0f} s."]
    if options.json:
        measured = {"trials": [*map(dataclasses.asdict, outcome.trials)], "failures": outcome.failures}
        report = {"suite": "tune", **environment, "kept": not outcome.objection, "tuning": dataclasses.asdict(tuning)}
        options.json.write_text(sharing.as_json(report | measured, indent=1), encoding="utf-8")
    if options.markdown:
        options.markdown.write_text(sharing.as_markdown(environment, _HEADER, rows, notes), encoding="utf-8")
    print(sharing.heading(environment))
    print_table(_HEADER, rows)
    print(*notes, sep="\n")
    if outcome.objection is None:
        print(f"It is in {tuning_file.path()}, and holds from the next compile on.")
    return int(not outcome.is_conclusive)


def _notes_on(outcome: Outcome) -> Iterator[str]:
    profile = outcome.profile
    if outcome.timings:
        yield f"A copy moves {profile.bandwidth_gbs:g} GB/s. The costs are fitted to {outcome.timings} timings."
    if outcome.timings and profile.is_intel:
        yield (
            f"Sub-groups of 16 take {profile.costs.narrow_warps:.2f}x the modelled time of 32, "
            f"and the large register file {profile.costs.large_registers:.2f}x that of the small."
        )
    yield from (f"Stock is faster for {kind}, and gets it." for kind in profile.left_to_stock)
    yield from (f"Failed: {failure}" for failure in outcome.failures)
    if outcome.trials:
        before, stock = map(outcome.speedup_over, ("before", "stock"))
        yield f"After: {before:.3f}x the speed before, and {stock:.3f}x stock's."
    yield f"The result is not kept: {outcome.objection}." if outcome.objection else "The result is kept."


@contextlib.contextmanager
def _clock(end: float) -> Iterator[Callable[[str], None]]:
    """A bar of the time until `end`. It gives the function that says what is going on."""
    start, is_over = time.time(), threading.Event()
    with progress_bar() as bar:
        task = bar.add_task("starting", total=end - start)

        def tick() -> None:
            while not is_over.wait(0.5):
                bar.update(task, completed=time.time() - start)

        threading.Thread(target=tick, daemon=True).start()
        try:
            yield lambda doing: bar.update(task, description=doing)
        finally:
            is_over.set()
