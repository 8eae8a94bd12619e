"""Every template, with every kind of neighbour, against float64."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, FLOATS, STRATEGIES, Compiled, backend, check, compare, forced, profile_of_device, randn
from spellings import deberta, layer_norm, llama

from inductor_xpu_norm.bench.cases import Case
from inductor_xpu_norm.bench.kinds import KINDS
from inductor_xpu_norm.lowering import decisions, profiles
from inductor_xpu_norm.lowering.verify.standalone import concrete

IMAGE_KINDS = [kind for kind in KINDS if {"gn", "in", "bn"} & set(kind.split("_"))]
VERY_WIDE = [(3, 2**20), (300, 140000)]
ONE_STAGE_KINDS = set(KINDS) - {*IMAGE_KINDS, "adaln", "sandwich", "ln_nchw", "ln_transposed", "channel_rms_silu"}


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("kind", [kind for kind in KINDS if KINDS[kind].trains])
def test_each_strategy_of_each_benchmark_kind(kind, strategy):
    shapes = {"ln_nchw": (3, 70, 3, 5), "ln_windows": (1, 2, 14, 70), "qk_rope": (1, 3, 3, 70)}
    shapes["channel_rms_silu"] = shapes["ln_nchw"]
    case = Case(kind, shapes.get(kind, (2, 6, 70) if kind in IMAGE_KINDS else (3, 9, 70)), "fp32")
    with forced(strategy):
        outcome = check(case.function, *case.inputs(DEVICE))
    assert strategy in {kernel.plan.strategy.name for kernel in outcome.kernels} or strategy == "one_stage"
    assert ("one_stage" in outcome.strategies) == (strategy == "one_stage" and kind in ONE_STAGE_KINDS)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_several_phases_and_a_maximum(strategy):
    def function(x, w, b):
        y = deberta(x, w, b)
        return y / y.detach().abs().amax(-1, keepdim=True), y.detach().amin(-1)

    with forced(strategy):
        outcome = check(function, randn(11, 70), randn(70), randn(70))
    assert outcome.kernels[0].problem.phases == 3


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("profile", ["h100", "max-1550", "arc-a770"])
@pytest.mark.parametrize("shape", [(600, 96), (90, 384), (5, 1025), (1, 257)], ids=str)
def test_plans_as_chosen(shape, profile, dtype):
    width = shape[-1]
    check(
        layer_norm,
        randn(*shape, dtype=dtype),
        randn(width, dtype=dtype),
        randn(width, dtype=dtype),
        profile=profile,
    )


@pytest.mark.parametrize("shape", [(2, 200000), *(pytest.param(each, marks=pytest.mark.gpu) for each in VERY_WIDE)])
def test_very_wide_rows(shape):
    outcome = check(llama, randn(*shape, dtype=torch.bfloat16), randn(shape[1], dtype=torch.bfloat16))
    assert all(kernel.plan.strategy.streams for kernel in outcome.kernels)


@pytest.mark.parametrize("folds", [True, False])
@pytest.mark.parametrize("name", ["ln 11x70 fp32", "ln_amp 11x70 fp32", "sandwich 9x96 fp32", "ln_nchw 1x70x3x3 fp32"])
def test_a_split_backward_of_few_rows_finishes_its_own_sums(name, folds):
    case = Case.parse(name)
    with forced("split", rows=4, folds=folds, finishes_sums=True):
        kernel = check(case.function, *case.inputs(DEVICE)).kernels[1]
    assert kernel.plan.name == "split_one_stage" and "partials" not in kernel.rendering.workspaces


def test_one_kernel_serves_every_symbolic_width():
    def function(x, w, b):
        return F.layer_norm(x, w.shape, w, b)

    compiled = torch.compile(function, backend=backend(), dynamic=True)
    with decisions.recording() as made:
        for width in (72, 70, 12, 304, 301):  # aligned or not, in one tile or several
            compare(compiled, function, (randn(9, width), randn(width), randn(width)))
    assert Compiled(made).strategies == ["looped_rows", "split_two_stage"]


@pytest.mark.parametrize("widths", [(72, 24, 96, 70, 304, 301), (37, 16, 40, 300)], ids=["aligned", "odd"])
def test_symbolic_widths_like_the_first_stay_in_registers_and_others_stream(widths):
    def function(x, w, b):  # the product leaves an input that an output can take over
        return F.layer_norm(x.flip(0) @ torch.eye(len(w), dtype=x.dtype, device=x.device), w.shape, w, b)

    compiled = torch.compile(function, backend=backend(), dynamic=True)
    with profiles.assuming(replace(profile_of_device(), cache_bytes=64)), decisions.recording() as made:
        for width in widths:
            compare(compiled, function, (randn(9, width), randn(width), randn(width)))
    kernels = Compiled(made).kernels
    assert [(each.plan.name, each.plan.otherwise.name) for each in kernels] == [
        ("resident_rows", "looped_rows"),
        ("two_stage", "split_two_stage"),
    ]
    for kernel in kernels:
        (symbol,) = kernel.program.width_size.free_symbols
        for width in widths:
            sized = replace(kernel, size_hints=kernel.size_hints | {symbol: width})
            live = [each.kernel.template for each in kernel.rendering.launches if concrete(sized, each.extent)]
            is_aligned = width % 8 == 0 or widths[0] % 2
            fits = is_aligned and width <= kernel.plan.tiles * kernel.plan.tile_width
            assert ("resident_rows" in live) == bool(fits) != bool({"looped_rows", "split_rows"} & set(live))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_per_head_weights(strategy):
    with forced(strategy):
        outcome = check(lambda x, w: layer_norm(x) * w, randn(5, 7, 3, 40), randn(3, 40))
    assert outcome.kernels[1].problem.segments == 3


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(64, 768), (20000, 384), (600, 32768), (300, 131072), (4, 65536)], ids=str)
def test_gradients_repeat_bit_for_bit(shape):
    inputs = [randn(*shape, dtype=torch.bfloat16), *(randn(shape[1], dtype=torch.bfloat16) for _ in range(2))]
    compiled, incoming = torch.compile(layer_norm), torch.randn_like(inputs[0])
    first = torch.autograd.grad(compiled(*inputs), inputs, incoming)
    assert torch._dynamo.utils.counters["inductor_xpu_norm"]["templated"] >= 2
    for _ in range(100):
        assert all(map(torch.equal, first, torch.autograd.grad(compiled(*inputs), inputs, incoming)))
