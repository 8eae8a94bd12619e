"""Compile a function through the plugin, run it, and compare it with eager in float64."""

import contextlib
import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import inductor_xpu_norm
from inductor_xpu_norm import heuristics
from inductor_xpu_norm.heuristics.plans import next_power_of_2
from inductor_xpu_norm.lowering import decisions, profiles

DEVICE = "xpu" if torch.xpu.is_available() else "cuda" if torch.cuda.is_available() else "cpu"
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
# Of the largest value: one rounding of the result in half precision, a few dozen in fp32.
FLOORS = {torch.float32: 4e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def backend(profile="h100"):
    return "inductor" if DEVICE != "cpu" else inductor_xpu_norm.offline_backend(profile)


def profile_of_device():
    return heuristics.PROFILES["h100"] if DEVICE == "cpu" else profiles.profile_of(torch.device(DEVICE, 0))


def randn(*shape, dtype=torch.float32, grad=True):
    return torch.randn(shape).to(DEVICE, dtype).requires_grad_(grad)


class InFloat64(TorchDispatchMode):
    """Runs a function that casts to fp32 or half precision by name in float64 throughout."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        def widen(value):
            return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value

        return op(*tree_map(widen, args), **tree_map(widen, kwargs or {}))


def evaluate(function, inputs, gradient=None):
    """The outputs, and the gradients of the inputs that want one. Output gradients are exact in bf16."""
    outputs = tree_leaves(function(*inputs))
    wanted = [each for each in inputs if isinstance(each, torch.Tensor) and each.requires_grad]
    sources = [each for each in outputs if each.requires_grad]
    if not wanted or not sources:
        return outputs
    seeds = torch.Generator().manual_seed(1)
    incoming = [(torch.randint(-64, 65, each.shape, generator=seeds) / 32).to(each) for each in sources]
    if gradient:
        incoming = [gradient(each) for each in incoming]
    return [*outputs, *torch.autograd.grad(sources, wanted, incoming, allow_unused=True)]


def copies(inputs, dtype=None, device=None):
    def copy(tensor):
        if not isinstance(tensor, torch.Tensor):
            return tensor
        if dtype and tensor.is_floating_point():
            return tensor.detach().to(device, dtype, copy=True).requires_grad_(tensor.requires_grad)
        # The same strides and offset, over a copy of the storage
        whole = torch.tensor([], dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage()).clone()
        view = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return view.to(device).detach().requires_grad_(tensor.requires_grad)

    return [copy(each) for each in inputs]


def assert_accurate(results, eager, exact, slack=1, scale=0):
    """Each result may be twice as far from float64 as eager is, plus a floor.

    The floor is relative to the result's largest value, or to `scale`, for terms that cancel to nothing.
    """
    coarsest = max((FLOORS.get(each.dtype, 0) for each in eager if each is not None), default=0)
    for position, (got, plain, want) in enumerate(zip(results, eager, exact, strict=True)):
        if want is None:
            assert got is None or not got.any(), position
            continue
        assert (got.dtype, got.shape) == (plain.dtype, plain.shape), position
        got, plain, want = (each.detach().cpu().double() for each in (got, plain, want))
        finite = want.isfinite() & plain.isfinite()
        assert torch.equal(got.isfinite() | ~finite, torch.ones_like(finite)), f"result {position} is not finite"
        assert not (got.isfinite() & ~want.isfinite() & ~plain.isfinite()).any(), f"result {position} lost a NaN"
        if finite.any():
            error, eager_error = ((each - want)[finite].abs().max() for each in (got, plain))
            allowed = 2 * eager_error + slack * coarsest * max(scale, want[finite].abs().max())
            assert error <= allowed, f"result {position}: error {error:.2e}, eager's {eager_error:.2e}"


@dataclasses.dataclass
class Compiled:
    decisions: list

    @property
    def kernels(self):
        return [each for each in self.decisions if isinstance(each, decisions.Templated)]

    @property
    def strategies(self):
        return [each.plan.name for each in self.kernels]

    @property
    def matched(self):
        return [each.norm for each in self.decisions if isinstance(each, decisions.Matched) and not each.declined]

    @property
    def declined(self):
        return [each.declined for each in self.decisions if getattr(each, "declined", None)]


def compare(compiled, function, inputs, gradient=None, slack=1, scale=0):
    """Outputs, gradients and the inputs' final contents."""
    ours, plain, wide = copies(inputs), copies(inputs), copies(inputs, torch.float64, "cpu")
    results, eager = evaluate(compiled, ours, gradient), evaluate(function, plain, gradient)
    with InFloat64():
        exact = evaluate(function, wide, gradient)
    tensors = [[each for each in group if isinstance(each, torch.Tensor)] for group in (ours, plain, wide)]
    assert_accurate(results + tensors[0], eager + tensors[1], exact + tensors[2], slack, scale)


def check(function, *inputs, templated=True, profile="h100", gradient=None, slack=1, scale=0, **options):
    """Assert that the numbers are right and, unless told otherwise, that our templates made them."""
    with decisions.recording() as made:
        compare(torch.compile(function, backend=backend(profile), **options), function, inputs, gradient, slack, scale)
    outcome = Compiled(made)
    if templated:
        trains = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in inputs[:1])
        assert {each.direction for each in outcome.kernels} >= {"forward", *["backward"] * trains}, outcome.declined
        assert torch._dynamo.utils.counters["inductor_xpu_norm"]["templated"] > 0
    return outcome


def generate(function, *inputs, profile="h100", **options):
    """The code of both directions for CPU `inputs`, without running it, and what was decided."""
    offline = inductor_xpu_norm.offline_backend(profile, execute=False)
    with decisions.recording() as made:
        evaluate(torch.compile(function, backend=offline, **options), inputs)
    return offline.sources, Compiled(made)


def launches(source):
    return re.findall(r"^ +(\w+)\.run\(", source, re.MULTILINE) + re.findall(r"\.sum\(dim=0\b", source)


STRATEGIES = list(heuristics.STRATEGIES)


@contextlib.contextmanager
def forced(
    name, tile_width=32, programs=3, rows=None, chunks=2, folds=None, prefetch=None, finishes_sums=False, **changes
):
    """Plan every kernel with one strategy, several tiles and a short grid, at sizes that the interpreter runs fast."""

    def plan(profile, problem, shortlist=None):
        is_one_stage = problem.column_sums and not (problem.sums_need_row_pass or problem.segments > 1)
        stand_ins = {
            "one_stage": name if is_one_stage else "resident",
            "looped": "split" if problem.column_sums else name,
        }
        strategy, slots = heuristics.STRATEGIES[stand_ins.get(name, name)], next_power_of_2(problem.group_rows)
        step = max(rows or (1 if name == "split" else 4), slots * strategy.holds_groups)
        draft = dataclasses.replace(
            strategy.draft(problem, max(tile_width, problem.block), 32),
            configs=(heuristics.LaunchConfig(step, 1),),
            programs=programs,
            registers=heuristics.RegisterMode(255, 8),
            finishing=heuristics.FinishConfig(2, 1, max(16, tile_width // 16)),
            segment_finishing=heuristics.FinishConfig(1, 1, 32),
            hoist=name == "resident",
            prefetch=name in ("resident", "looped") if prefetch is None else prefetch,
            **changes,
        )
        if finishes_sums and problem.column_sums:
            draft = dataclasses.replace(
                draft, programs=1, sum_stages=1, finishing=heuristics.FinishConfig(step, 1, tile_width)
            )
        shared = chunks if name == "split" else 1
        if strategy.name != "split" or shared == problem.group_rows == 1:
            return draft
        can_fold = (step == 1 or step % problem.group_rows == 0) and not problem.ends_in_reduction
        combining = heuristics.FinishConfig(2 * slots, 1, next_power_of_2(shared))
        return dataclasses.replace(
            draft, chunks=shared, last_steps=2, combining=combining, folds_combining=can_fold and folds is not False
        )

    with mock.patch.object(heuristics, "plan", plan):
        yield


def python(code, *arguments, cwd, check=True, **environment):
    """Run `code` in a new process, away from the checkout. A variable set to None is removed."""
    variables = os.environ | environment
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), variables.get("PYTHONPATH")]))
    script = Path(cwd, "script.py")
    script.write_text(code)
    result = subprocess.run(
        [sys.executable, script, *map(str, arguments)],
        cwd=cwd,
        env={name: str(value) for name, value in variables.items() if value is not None},
        capture_output=True,
        text=True,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result
