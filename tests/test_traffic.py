"""Stock keeps improving, and this runs on its newest release, which no GPU has timed."""

import functools
from unittest import mock

import pytest
import torch
from harness import generate, launches
from traffic import moved

from inductor_xpu_norm.bench import cases, kinds

GROUPS = ("hard", "plain", "neighbours", "symbolic", "decoding", "generators", "quantized", "images")
CASES = cases.select(GROUPS)
ONE_OF_EACH_KIND = {case.kind: case for case in reversed(CASES)}.values()
BYTES_OF_A_LAUNCH = 10e6  # what an H100 moves in the time of a small one


@pytest.mark.parametrize("combo_kernels", [False, True], ids=["", "combo"])
@pytest.mark.parametrize(
    "case",
    [pytest.param(each, id=each.name, marks=[] if each in ONE_OF_EACH_KIND else pytest.mark.slow) for each in CASES],
)
def test_no_more_bytes_than_stock_and_no_launch_that_does_not_pay(case, combo_kernels):
    with mock.patch("torch.randn", torch.empty):
        inputs = case.inputs("cpu")
    (our_bytes, ours), (stock_bytes, stocks) = (
        moved(case.function, inputs, enabled, combo_kernels=combo_kernels) for enabled in (True, False)
    )
    assert our_bytes + BYTES_OF_A_LAUNCH * max(0, ours - stocks) <= stock_bytes


def in_blocks(y, size):
    blocks = y.unflatten(-1, (-1, size))
    scale = blocks.abs().amax(-1, keepdim=True) / 448
    return (blocks / scale).to(torch.float8_e4m3fn), scale


AWKWARD_NEIGHBOURS = {
    "transpose": lambda y: y.t().contiguous(),
    "both_layouts": lambda y: (y, y.t().contiguous()),
    "four_bits": lambda y: y.to(torch.uint8)[..., 0::2] | (y.to(torch.uint8)[..., 1::2] << 4),
    "halves": lambda y: y[:, :1536] * y[:, 1536:].sigmoid(),
    "column_maximum": lambda y: (y, y.amax(0)),
    **{f"blocks_of_{size}": functools.partial(in_blocks, size=size) for size in (4, 96, 512, 1024)},
}


@pytest.mark.parametrize("name", AWKWARD_NEIGHBOURS)
def test_where_we_would_move_more_bytes_the_norm_goes_to_stock(name):
    def function(x, weight):
        return AWKWARD_NEIGHBOURS[name](kinds.rms(x, weight))

    inputs = [torch.empty(shape, dtype=torch.bfloat16) for shape in ((4096, 3072), (3072,))]
    assert moved(function, inputs, True)[0] <= moved(function, inputs, False)[0]


@pytest.mark.parametrize(("tokens", "is_combined"), [(512, True), (32768, False)])
def test_small_independent_norms_share_a_combo_kernel(tokens, is_combined):
    def function(q, k, first, second):
        return kinds.rms(q, first), kinds.rms(k, second)

    shapes = (tokens, 32, 128), (tokens, 8, 128), (128,), (128,)
    inputs = [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]
    (source,), outcome = generate(function, *inputs, options={"combo_kernels": True})
    assert ["xpu_norm" in each for each in launches(source)] == ([False] if is_combined else [True, True])
    assert len(outcome.declined) == 2 * is_combined


def test_norms_that_wait_for_each_other_stay_ours_under_combo_kernels():
    def function(x, weight, matrix):
        return kinds.rms(kinds.rms(x, weight) @ matrix, weight)

    inputs = torch.empty(8, 128), torch.empty(128), torch.empty(128, 128)
    assert len(generate(function, *inputs, options={"combo_kernels": True})[1].kernels) == 2
