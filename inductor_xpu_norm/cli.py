"""The command line. Torch is imported by the commands that need it, so `--help` and `plan` answer at once."""

from __future__ import annotations

import argparse
import importlib
import json
import math
import os
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from . import __version__, heuristics, tuning_file
from .heuristics import Problem
from .parsing import ITEMSIZES, ROW_OPS, parse_dtype, parse_op, parse_shape

_EXAMPLES = """examples:
  inductor-xpu-norm doctor
  inductor-xpu-norm demo
  inductor-xpu-norm tune --markdown tune.md
  inductor-xpu-norm tune --reset
  inductor-xpu-norm plan --device arc-b580 --op layer_norm --shape 128,197,384 --dtype bf16
  inductor-xpu-norm plan --device arc-b580 --op group_norm --shape 2,320,64,64 --channels-last
  inductor-xpu-norm bench --json results.json --plot results.png
  inductor-xpu-norm bench "rms 4096x4096 bf16" --peers copy stock plugin
  inductor-xpu-norm bench --random 100 --seed 1
  inductor-xpu-norm bench --models vit_small_patch16_224 llama --check
  inductor-xpu-norm fit sweep.json --json costs.json
"""
_MIN_WIDTH = 8  # Inductor unrolls narrower reductions


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="inductor-xpu-norm",
        description="Fused normalization kernels for torch.compile.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        examples = [line for line in _EXAMPLES.splitlines() if f"norm {name}" in line]
        epilog = "\n".join(["examples:", *examples])
        return commands.add_parser(
            name, help=summary, description=summary, epilog=epilog, formatter_class=parser.formatter_class
        )

    devices = ", ".join(heuristics.PROFILES)
    plan = command("plan", "Show the plans for a norm, with the reason for each choice. Needs no GPU.")
    plan.add_argument("--device", help=f"{devices} (default: this machine's GPU)")
    plan.add_argument(
        "--op", default="layer_norm", help="layer_norm (default), rms_norm, group_norm, instance_norm or batch_norm"
    )
    plan.add_argument("--shape", required=True, nargs="+", help="of the input: ..., width; or N, C, H, W for an image")
    plan.add_argument("--groups", type=_count, default=32, help="of a group_norm (default: 32)")
    plan.add_argument("--channels-last", action="store_true", help="the layout of an image")
    plan.add_argument("--dtype", default="bf16", help="bf16 (default), fp16 or fp32")
    plan.add_argument("--json", action="store_true", help="print JSON")

    demo = command("demo", "Train a small transformer through the plugin: on the GPU, or offline without one.")
    demo.add_argument("--device", help=f"run offline for this device: {devices}")

    command("doctor", "Check the installation, and name the fix for what is wrong.")

    tune = command("tune", "Measure this machine's GPU, and fit the plans to it if that makes them faster.")
    tune.add_argument("--budget", default="5m", metavar="TIME", help="such as 90s or 10m (default: 5m)")
    tune.add_argument("--reset", action="store_true", help="remove the stored result, and measure nothing")
    tune.add_argument("--workers", type=_count, help="processes that compile side by side")
    tune.add_argument("--json", type=Path, metavar="FILE", help="write every figure")
    tune.add_argument("--markdown", type=Path, metavar="FILE", help="write the table, to attach to an issue")

    bench = command("bench", "Time the plugin beside its peers on this machine's GPU.")
    bench.add_argument(
        "cases",
        nargs="*",
        help="cases, or groups: plain, hard, tiny, decoding, neighbours, generators, quantized, symbolic, images, "
        "symbolic-images, untuned, untuned-hard, untuned-images, sweep",
    )
    bench.add_argument("--peers", nargs="+", help="of copy, eager, liger, stock, max-autotune, plugin (default: all)")
    suite = bench.add_mutually_exclusive_group()
    suite.add_argument(
        "--models", nargs="*", help="time model steps: timm names, text models, yardstick, untuned, images"
    )
    suite.add_argument("--sweep", action="store_true", help="time each plan beside its other candidates")
    bench.add_argument("--random", type=_count, metavar="N", help="draw cases, and list the worst")
    bench.add_argument("--seed", type=int, default=0, help="for --random and --sweep")
    bench.add_argument("--candidates", type=_count, default=20, help="for --sweep: how many for each kernel")
    bench.add_argument("--within", type=float, default=1.35, help="for --sweep: their modelled time over the best")
    modes = ("training", "inference")
    bench.add_argument("--modes", nargs="+", type=str.lower, choices=modes, default=modes, help="for --models")
    bench.add_argument("--timing", choices=("graph", "queue"), help="default: graph on CUDA, queue on XPU")
    bench.add_argument("--workers", type=_count, help="processes that compile side by side")
    bench.add_argument("--json", type=Path, metavar="FILE", help="write every figure")
    bench.add_argument("--markdown", type=Path, metavar="FILE", help="write the table, to attach to an issue")
    bench.add_argument("--plot", type=Path, metavar="FILE", help="draw bandwidth against the copy limit")
    bench.add_argument("--check", action="store_true", help="exit with 1 on a slowdown, a mismatch or a failure")

    fit = command("fit", "Fit the cost model's constants to what `bench --sweep --json` has measured.")
    fit.add_argument("sweeps", nargs="+", type=Path, metavar="SWEEP")
    fit.add_argument("--json", type=Path, metavar="FILE", help="write the constants there")
    return parser


def _problems(op: str, shape: tuple[int, ...], itemsize: int, options: argparse.Namespace) -> dict[str, Problem]:
    if op in ROW_OPS:
        sizes = op, math.prod(shape[:-1]), shape[-1], itemsize
        forward, backward = Problem.forward(*sizes), Problem.backward(*sizes)
    else:
        if len(shape) < (rank := 2 if op == "batch_norm" else 3):
            raise ValueError(f"{op} needs a shape of at least {rank} dimensions, as in 2,320,64,64")
        if op == "group_norm" and shape[1] % options.groups:
            raise ValueError(f"{shape[1]} channels do not divide into {options.groups} groups; give --groups")
        image = op, shape, itemsize, options.groups, options.channels_last
        forward, backward = (Problem.of_image(*image, is_backward) for is_backward in (False, True))
    if forward.width * forward.group_rows < _MIN_WIDTH:
        raise ValueError(f"a norm narrower than {_MIN_WIDTH} has no plan: it is left to stock Inductor")
    return {"forward": forward, "backward": backward}


def _profile(name: str | None) -> heuristics.DeviceProfile:
    if name is not None:
        return tuning_file.tuned(heuristics.profile_named(name))
    from .lowering import profiles

    if not (devices := profiles.gpus()):
        raise ValueError(f"there is no GPU here; give --device, one of {', '.join(heuristics.PROFILES)}")
    return profiles.profile_of(devices[0])


def _plan(options: argparse.Namespace) -> int:
    profile, op = _profile(options.device), parse_op(options.op)
    shape, dtype = parse_shape(" ".join(options.shape)), parse_dtype(options.dtype)
    problems = _problems(op, shape, ITEMSIZES[dtype], options)
    plannings = {name: (profile, problem, heuristics.plan(profile, problem)) for name, problem in problems.items()}
    kinds = {name: problem.kind(name == "backward") for name, problem in problems.items()}
    stocks = [name for name, kind in kinds.items() if kind in profile.left_to_stock]
    if options.json:
        request: dict[str, Any] = {"device": profile.name, "op": op, "shape": shape, "dtype": dtype}
        request |= {"tuned": profile.is_tuned, "left_to_stock": stocks}
        print(json.dumps(request | {name: heuristics.described(*each) for name, each in plannings.items()}, indent=2))
        return 0
    print(f"{op} {'x'.join(map(str, shape))} {dtype} on {profile.name}")
    if profile.is_tuned:
        print(f"tuned by {tuning_file.path()}")
    for name, planning in plannings.items():
        if name in stocks:
            print(f"\n{name}: left to stock, which `tune` found faster on this card for {kinds[name]}")
            continue
        print(f"\n{name}: {planning[-1]}")
        for choice, reason in heuristics.reasons(*planning).items():
            print(textwrap.fill(reason, 120, initial_indent=f"  {choice + ':':13}", subsequent_indent=" " * 15))
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        module = f"{options.command}.command" if options.command in ("bench", "tune") else options.command
        run = _plan if options.command == "plan" else importlib.import_module(f"{__package__}.{module}").run
        code = run(options)
        sys.stdout.flush()
        return code
    except ValueError as error:
        print(f"inductor-xpu-norm: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("inductor-xpu-norm: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `plan | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits
        return 1
