"""Check the templates against eager, once for each device, driver, Triton and version of the plugin.

Our launch options have never met an Intel GPU, and a launcher that assumed the wrong sub-group size would
give wrong results silently. The check runs in a process of its own: it is called in the middle of a
compilation, and a faulty kernel can take its process down.
"""

from __future__ import annotations

import functools
import hashlib
import subprocess
import sys
import time
import warnings
from pathlib import Path

import filelock
import torch
from torch._inductor.runtime.runtime_utils import cache_dir

from ... import config
from .. import compat, identity, profiles
from .trials import PASSED, compare_with_eager

_TIMEOUT_SECONDS = 600
_RETRY_SECONDS = 24 * 3600  # after a crash or a timeout, which may have been the fault of a busy device
_is_checking = False


def is_trusted(device: torch.device) -> bool:
    if _is_checking or profiles.is_offline() or not (device.type == "xpu" or config.self_check_cuda):
        return True
    return _passes(device)


@functools.cache
def _passes(device: torch.device) -> bool:
    if (outcome := verdict(device)) != PASSED:
        warnings.warn(
            f"inductor-xpu-norm failed its self-check on {device}, so stock Inductor compiles norms there: "
            f"{outcome}. Please report the output of `inductor-xpu-norm doctor`, which also checks again.",
            stacklevel=2,
        )
    return outcome == PASSED


def verdict(device: torch.device, again: bool = False) -> str:
    """`PASSED`, or what went wrong. Processes that start together wait for the first one's verdict."""
    key = hashlib.sha256(f"{identity.of_source()} {identity.of_device(device)}".encode()).hexdigest()[:32]
    finished = Path(cache_dir(), "inductor_xpu_norm", f"self-check-{key}.txt")
    unfinished = finished.with_suffix(".unfinished")
    finished.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(finished.with_suffix(".lock")):
        is_recent = unfinished.exists() and time.time() - unfinished.stat().st_mtime < _RETRY_SECONDS
        if again or not (finished.exists() or is_recent):
            finished.unlink(missing_ok=True)
            print(f"inductor-xpu-norm: checking the templates on {device}, once; a minute or two", file=sys.stderr)
            ending = _check_in_a_new_process(device, finished)
            if not finished.exists():
                unfinished.write_text(ending, encoding="utf-8")
        return (finished if finished.exists() else unfinished).read_text(encoding="utf-8")


def _check_in_a_new_process(device: torch.device, path: Path) -> str:
    """How that process ended. It writes its verdict to `path`, since a driver may print anything."""
    # Not from the working directory, where a checkout of the plugin would shadow the installed one.
    code = f"import sys; del sys.path[0]; import {__name__.partition('.')[0]} as plugin; plugin.install(); "
    command = [sys.executable, "-c", f"{code}from {__name__} import main; main(*sys.argv[1:])", str(device), str(path)]
    try:
        child = subprocess.run(command, capture_output=True, timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"it did not finish ({type(error).__name__})"
    return f"it ended with code {child.returncode}: {child.stderr.decode(errors='replace').strip()[-400:]}"


def main(device: str, path: str) -> None:
    global _is_checking
    _is_checking = True
    # The user's settings may be about other things, such as a fixed order of reduction, that would hand norms back.
    with config.patch(enabled=True, strict=True), torch._inductor.config.patch(compat.default_numerics()):
        outcome = compare_with_eager(torch.device(device))
    draft = Path(path).with_suffix(".draft")
    draft.write_text(outcome, encoding="utf-8")
    draft.replace(path)
