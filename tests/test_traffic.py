"""Stock keeps improving, and this runs on its newest release, which no GPU has timed."""

from unittest import mock

import pytest
import torch
from traffic import moved

from inductor_xpu_norm.bench import cases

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
