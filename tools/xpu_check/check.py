"""What `make xpu-check` builds, what it requires of each build, and the table that it prints."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any
from unittest import mock

os.environ.update(TRITON_INTERPRET="1", INDUCTOR_XPU_NORM_STRICT="1")  # kernels are defined, never interpreted

import torch

import inductor_xpu_norm
from inductor_xpu_norm.bench import cases
from inductor_xpu_norm.bench.cases import Case
from inductor_xpu_norm.bench.operators import compiled_copy, outputs
from inductor_xpu_norm.heuristics import PROFILES, DeviceProfile
from inductor_xpu_norm.lowering import decisions
from inductor_xpu_norm.lowering.verify import trials
from inductor_xpu_norm.parsing import ITEMSIZES
from inductor_xpu_norm.printing import print_table

from . import capture, intel

_PROFILES = [PROFILES[name] for name in ("max-1550", "arc-a770", "arc-b580")]
_WIDTHS = (24, 100, 192, 255, 256, 320, 640, 1000, 1025, 1536, 3072, 4096, 8192, 16384, 24576, 65536)
_WIDTH_CASES = [
    f"{('ln', 'rms')[(i + j) % 3 == 2]} 4096x{width} {dtype}"
    for i, width in enumerate(_WIDTHS)
    for j, dtype in enumerate(ITEMSIZES)
]
_QUICK = [
    "ln 128x197x384",
    "ln 64x784x256",
    "add_rms 4096x4096",
    "ln 4096x24 fp16",
    "ln 4096x65536 fp32",
    "ln 8x1000",
    "conv_gn_silu 2x320x64x64 fp16 cl",
]
_SUITES = {
    "quick": _QUICK,
    "full": ["plain", "hard", "neighbours", "symbolic", "tiny", "ln 16x65536", "ln 40000x333", *_WIDTH_CASES],
}
_SUITES["full"] += ["images", "symbolic-images", "conv_gn_silu 8x640x32x32 fp16 cl", "conv_gn_relu 64x512x7x7 cl"]
_SUITES["full"] += ["decoding", "generators", "quantized", "ln 57x8704", "ln 300x2560"]
# Small enough for the CPU, each with the strategies to force, forward and backward
_RUNS = {
    "ln 300x96 fp32": ("resident", "resident"),
    "rms 9x1000 fp16": ("resident", "one_stage"),
    "gn_silu 2x160x24x25 fp32 cl": ("split", "split"),
    "ln 270x1536 fp32": ("looped", "reread"),
    "ln 301x384 bf16": ("resident", "resident"),
    "adaln 2x45x160 fp32": ("resident", "resident"),
    "ln_nchw 2x40x5x8 fp32": ("resident", "resident"),
    "ln 9x40000 fp32": ("split", "split"),
    "ln 33x70001 fp32": ("looped", "split"),
    "ln_windows 2x14x14x40 fp32": ("resident", "resident"),
    "ln 40x37 fp32 dynwidth": ("looped", "split"),
    "gn_add_silu 2x96x30x40 fp32": ("split", "looped"),
    "gn_silu 5x128x7x7 fp32 cl": ("resident", "resident"),
    "bn_relu 6x48x14x14 fp32 cl": ("split", "split"),
    "qk_rope 1x40x3x64 fp32": ("resident", "resident"),
    "ln_many 300x96 fp32": ("resident",) * 8,
}
_TOLERANCES = {"fp32": 1e-5, "fp16": 2e-3, "bf16": 1.6e-2}


def _generate(case: Case, profile: DeviceProfile, is_ours: bool) -> dict[str, list[list[intel.Kernel]]]:
    """The kernels that each direction launches; for each, our whole shortlist or stock's first four configs."""
    launched: list[list[intel.Kernel]] = []

    def record(autotuner: Any, _: Any) -> None:
        launched.append([capture.kernel_of(autotuner, config) for config in autotuner.configs[:4]])

    with mock.patch("torch.randn", torch.empty):  # never read
        inputs = case.inputs("cpu")
    with inductor_xpu_norm.config.patch(enabled=is_ours), capture.launching_with(record):
        results = outputs(compiled_copy(case, backend=inductor_xpu_norm.offline_backend(profile)), inputs)
        forward = len(launched)
        if case.trains:
            torch.autograd.grad(results, inputs, results)
    return {"forward": launched[:forward], "backward": launched[forward:]}


def _faults(
    case: Case, profile: DeviceProfile, direction: str, kernel: intel.Kernel, built: intel.Resources, is_first: bool
) -> list[str]:
    """Every config must be safe. Only the first choice of a plain norm must also be as fast as the rules say."""
    width = case.shape[1 if case.kind == "ln_nchw" else -1]
    is_hard = case.kind not in ("ln", "ln_amp", "rms", "add_rms") or case.group in ("hard", "symbolic")
    is_plain = is_first and not is_hard and "finish" not in kernel.name and "combine" not in kernel.name
    checks = {
        "spills": built.spill_bytes and not (is_hard and profile.architecture == "dg2"),
        "has the wrong sub-group size": built.simd != kernel.warp_size,
        "has the wrong register file": built.registers != (256 if kernel.large_grf else 128),
        "needs too much shared memory": built.shared_bytes >= profile.shared_bytes,
        "has too large a work-group": kernel.num_warps * kernel.warp_size > profile.max_group_size
        or kernel.num_warps > profile.engines_per_core * built.threads_per_engine,
        "loads under 16 bytes a lane": is_plain
        and built.load_bytes < 16
        and width * ITEMSIZES[case.dtype] % 16 == 0
        and profile.architecture != "dg2",
        "has too many barriers a step": is_plain
        and direction == "backward"
        and built.loop_barriers > (4 if width > (128 if profile.architecture == "dg2" and width % 8 else 256) else 0),
    }
    if "xpu_norm" not in kernel.name:  # what stock generates beside us
        return []
    return [f"{case.name} on {profile.architecture}: {kernel.name} {fault}" for fault, found in checks.items() if found]


def _build_all(chosen: list[Case], pool: Executor, with_stock: bool) -> list[str]:
    pending: list[tuple[Case, DeviceProfile, str, list[Any], list[Any]]] = []
    for case in chosen:
        for profile in _PROFILES:
            beside_stock = with_stock and profile is _PROFILES[0] and case.name not in _WIDTH_CASES
            stock = _generate(case, profile, False) if beside_stock else {}
            for direction, launched in _generate(case, profile, True).items():
                ours = [
                    (kernel, place, pool.submit(intel.resources, kernel, profile.architecture))
                    for shortlist in launched
                    for place, kernel in enumerate(shortlist)
                ]
                theirs = [
                    pool.submit(intel.least_spilling, each, profile.architecture) for each in stock.get(direction, [])
                ]
                pending.append((case, profile, direction, ours, theirs))
    rows, faults = [], []
    for case, profile, direction, ours, theirs in pending:
        for kernel, place, future in ours:
            if error := future.exception():
                faults.append(
                    f"{case.name} on {profile.architecture}: {kernel.name} #{place + 1} fails to build: {error}"
                )
                continue
            built = future.result()
            faults += _faults(case, profile, direction, kernel, built, is_first=not place)
            name = kernel.name.removeprefix(f"triton_xpu_norm_{direction}_").rpartition("_")[0] + f" #{place + 1}"
            rows.append([case.name, profile.architecture, direction, name, *_cells(built, str(built.spill_bytes))])
        for built, large_spill in (future.result() for future in theirs):
            spill = f"{built.spill_bytes} ({large_spill} large)" if built.spill_bytes else "0"
            rows.append([case.name, profile.architecture, direction, "stock", *_cells(built, spill)])
    header = (
        "case, built for, direction, kernel, spill bytes, registers, threads/EU, SIMD, barriers a step, SLM, load bytes"
    )
    print_table(header.split(", "), rows)
    print(f"\n{sum(len(each[3]) for each in pending)} builds of our kernels")
    return faults


def _cells(built: intel.Resources, spill: str) -> list[str]:
    figures = (
        built.registers,
        built.threads_per_engine,
        built.simd,
        built.loop_barriers,
        built.shared_bytes,
        built.load_bytes,
    )
    return [spill, *map(str, figures)]


def _run_all(names: list[str], places: Sequence[int], pool: Executor) -> list[str]:
    rows, faults = [], []
    for name, case in zip(names, map(Case.parse, names), strict=True):
        for warp_size, place in itertools.product((16, 32), places):
            inputs, sizes_seen = case.inputs("cpu"), set[int]()
            backend = inductor_xpu_norm.offline_backend(dataclasses.replace(_PROFILES[0], warp_sizes=(warp_size,)))
            with (
                capture.launching_with(capture.on_the_cpu_runtime(pool, sizes_seen)),
                trials.planning(_RUNS[name], place),
                decisions.recording() as made,
            ):
                ours = outputs(compiled_copy(case, backend=backend), inputs)
                gradients = [torch.randn_like(each) for each in ours]
                ours += torch.autograd.grad(ours, inputs, gradients)
            wide = [each.detach().double().requires_grad_() for each in inputs]
            exact = outputs(case.function, wide)
            exact += torch.autograd.grad(exact, wide, [each.double() for each in gradients])
            errors = [(got - want).abs().max() / want.abs().max() for got, want in zip(ours, exact, strict=True)]
            error = torch.stack(errors).max().item()
            strategies = [each.plan.name for each in made if isinstance(each, decisions.Templated)]
            rows.append(
                [case.name, str(warp_size), f"#{place + 1}", ", ".join(dict.fromkeys(strategies)), f"{error:.1e}"]
            )
            if not error <= _TOLERANCES[case.dtype] or sizes_seen != {warp_size} or len(strategies) < 2:
                faults.append(f"{case.name} at sub-group size {warp_size}: error {error:.1e}, sizes {sizes_seen}")
    print_table(["SPIR-V on the CPU", "sub-group", "config", "strategies", "error against float64"], rows)
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.xpu_check")
    parser.add_argument("tools", help="the folder that tools/setup_xpu_tools.sh filled")
    parser.add_argument("cases", nargs="*", default=["full"], help="quick, full, or cases as `bench` takes them")
    parser.add_argument("--no-stock", action="store_true", help="do not build stock Inductor's kernels")
    parser.add_argument("--no-run", action="store_true", help="do not run SPIR-V")
    options = parser.parse_args()
    chosen = cases.select([name for word in options.cases for name in _SUITES.get(word, [word])])
    torch.manual_seed(0)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(os.cpu_count(), context, intel.start, (options.tools,)) as pool:
        print(f"Built with {pool.submit(intel.versions).result()}; generated by torch {torch.__version__}.")
        print("Nothing here ran on an Intel GPU.\n", flush=True)
        faults = _build_all(chosen, pool, not options.no_stock)
        if not options.no_run:
            faults += (
                _run_all([*_RUNS][:3], [1], pool) if options.cases == ["quick"] else _run_all([*_RUNS], range(4), pool)
            )
    print("", *faults or ["Every check passed."], sep="\n")
    return int(bool(faults))
