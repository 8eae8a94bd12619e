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
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import torch
import torch.nn.functional as F
from torch._inductor.runtime.runtime_utils import cache_dir

from ... import config
from .. import decisions, identity, profiles

PASSED = "passed"
_VERDICT = "self-check verdict: "
_TIMEOUT_SECONDS = 600
# Rows within a warp and across warps, one stage and two, split rows, and rows too wide for the registers
_SHAPES = ((3000, 96), (1500, 384), (8, 1000), (700, 4096), (2, 40000), (150, 70000))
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
            f"{outcome}. Please report the output of `inductor-xpu-norm doctor`.",
            stacklevel=2,
        )
    return outcome == PASSED


def verdict(device: torch.device, again: bool = False) -> str:
    """`PASSED`, or what went wrong. Processes that start together wait for the first one's verdict."""
    key = hashlib.sha256(f"{identity.of_source()} {identity.of_device(device)}".encode()).hexdigest()[:32]
    path = Path(cache_dir(), "inductor_xpu_norm", f"self-check-{key}.txt")
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        if path.exists() and not again:
            return path.read_text(encoding="utf-8")
        outcome, is_final = _check_in_a_new_process(device)
        if is_final:
            path.write_text(outcome, encoding="utf-8")
        return outcome


def _check_in_a_new_process(device: torch.device) -> tuple[str, bool]:
    """The outcome, and whether it is a verdict. A crash may be the fault of a busy device, and is tried again."""
    decisions.log.info("checking the templates on %s, once for this driver; this takes about a minute", device)
    # Not from the working directory, where a checkout of the plugin would shadow the installed one.
    code = f"import sys; del sys.path[0]; import inductor_xpu_norm as p; p.install(); from {__name__} import main; "
    code += f"main({str(device)!r})"
    try:
        child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"it did not finish ({type(error).__name__})", False
    if _VERDICT in child.stdout:
        return child.stdout.split(_VERDICT)[1].strip(), True
    return f"it ended with code {child.returncode}: {child.stderr.strip()[-400:]}", False


def compare_with_eager(
    device: torch.device, backend: Any = "inductor", shapes: tuple[tuple[int, int], ...] = _SHAPES
) -> str:
    def results(function: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> list[torch.Tensor]:
        inputs = [each.detach().requires_grad_() for each in tensors[1:]]
        output = function(*inputs)
        return [each.float().cpu() for each in (output, *torch.autograd.grad(output, inputs, tensors[0]))]

    def norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return F.layer_norm(x, weight.shape, weight, bias)

    for number, shape in enumerate(shapes):
        dtype = (torch.float16, torch.float32)[number % 2]
        tensors = [torch.randn(size).to(dtype) for size in (shape, shape, shape[1:], shape[1:])]
        with decisions.uncached(), decisions.recording() as made:
            ours = results(torch.compile(norm, backend=backend, dynamic=False), *(each.to(device) for each in tensors))
        if sum(isinstance(each, decisions.Templated) for each in made) != 2:
            return f"the templates did not run for {shape}"
        for got, want in zip(ours, results(norm, *(each.float() for each in tensors)), strict=True):
            if not (error := (got - want).abs().max() / want.abs().max()) < 5e-3:
                return f"layer_norm {shape} in {dtype} is off by {error:.1e} of its largest value"
    return PASSED


def main(device: str) -> None:
    global _is_checking
    _is_checking = True
    with config.patch(enabled=True, strict=True):
        print(_VERDICT + compare_with_eager(torch.device(device)))
