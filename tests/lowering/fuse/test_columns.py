"""Neighbours that work on pairs or on blocks of a row's columns."""

import pytest
import torch
from harness import STRATEGIES, check, forced, generate, launches, randn
from spellings import assigned, layer_norm, llama, stacked

from inductor_xpu_norm.bench.cases import Case


def in_blocks(y, reduce, size=16):
    blocks = y.unflatten(-1, (-1, size))
    scale = reduce(blocks) / 7 + 1
    return (blocks / scale).flatten(-2), scale


BLOCKS = {
    "max": lambda x, w: in_blocks(llama(x, w), lambda each: each.abs().amax(-1, keepdim=True)),
    "min": lambda x, w: in_blocks(layer_norm(x, w), lambda each: each.amin(-1, keepdim=True).abs(), 32),
    "sum_before": lambda x, w: llama(in_blocks(x, lambda each: each.abs().sum(-1, keepdim=True), 8)[0], w),
    "scales_by_columns": lambda x, w: (lambda y, scale: (y, scale[..., 0].t().contiguous()))(*BLOCKS["max"](x, w)),
}


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("rotate", [stacked, assigned])
def test_interleaved_rotary_embedding(rotate, strategy):
    def function(x, w, cos, sin):
        return rotate(llama(x, w), cos, sin).transpose(1, 2)

    with forced(strategy):
        outcome = check(function, randn(2, 3, 2, 80), randn(80), *(randn(3, 1, 80, grad=False) for _ in range(2)))
    assert "of_pair" in outcome.kernels[0].rendering.launches[-1].source


def test_a_pair_of_a_stored_result_stays_in_registers():
    def function(x, w, cos, sin):
        y = llama(x, w).exp()
        return y, stacked(y, cos, sin)

    inputs = [randn(*shape, grad=False) for shape in ((5, 48), (48,), (48,), (48,))]
    (kernel,) = check(function, *inputs).kernels
    assert kernel.problem.loads == (4,) and kernel.problem.stores == (4, 4)


def test_a_pair_is_not_completed_beyond_its_buffer():
    def function(x, w, table):
        return llama(x, w) * table[::2].repeat_interleave(2)

    for length, is_paired in ((47, False), (48, True)):
        torch._dynamo.reset()
        (kernel,) = check(function, *(randn(*shape, grad=False) for shape in ((5, 48), (48,), (length,)))).kernels
        assert ("of_pair" in kernel.rendering.launches[0].source) == is_paired


@pytest.mark.parametrize("strategy", ["resident", "looped", "split"])
@pytest.mark.parametrize("name", BLOCKS)
def test_a_reduction_over_blocks_shares_the_kernel(name, strategy):
    with forced(strategy, tile_width=64):
        (kernel,) = check(BLOCKS[name], randn(7, 160, grad=False), randn(160, grad=False)).kernels
    assert kernel.problem.block > 1 and kernel.problem.loads == kernel.problem.stores == (4,)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("name", ["max", "sum_before"])
def test_gradients_through_blocks(name, strategy):
    with forced(strategy):
        check(BLOCKS[name], randn(7, 80), randn(80))


def test_blocks_in_half_precision():
    inputs = (randn(*shape, dtype=torch.bfloat16, grad=False) for shape in ((7, 160), (160,)))
    assert check(BLOCKS["max"], *inputs).kernels[0].problem.block == 16


def test_a_nan_reaches_its_own_blocks_scale_alone():
    weight = randn(64, grad=False)
    weight[20] = torch.nan
    assert check(BLOCKS["max"], randn(3, 64, grad=False), weight).kernels[0].problem.block == 16


@pytest.mark.parametrize("profile", ["h100", "arc-b580"])
def test_block_scaled_fp8_takes_one_launch(profile):
    case = Case.parse("add_rms_fp8_blocks 512x7168")
    (source,), _ = generate(case.function, *case.inputs("cpu"), profile=profile)
    assert len(launches(source)) == 1 and "xpu_norm" in launches(source)[0]


def test_sines_are_computed_once_for_all_heads():
    case = Case.parse("qk_rope 1x512x8x128")
    for kernel in generate(case.function, *case.inputs("cpu"))[1].kernels:
        assert kernel.problem.costly_ops <= 1 and "sin(" not in kernel.rendering.launches[0].source


def test_a_few_sines_get_no_launch_of_their_own():
    case = Case.parse("qk_rope 1x7x10x256")
    assert "sin(" in generate(case.function, *case.inputs("cpu"))[1].kernels[0].rendering.launches[0].source
