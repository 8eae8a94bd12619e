"""An outlier must cost the other elements no more accuracy than it does in stock Inductor, wherever it stands."""

import contextlib
import functools

import pytest
import torch
from harness import DEVICE, STRATEGIES, backend, evaluate, forced
from spellings import layer_norm

from inductor_xpu_norm import config
from inductor_xpu_norm.lowering import decisions

SIZES = (1e2, 1e3, -1e4)


def rows_with_outliers(width, repeats):
    """Rows for each size of outlier in the first, second, middle and last column, with the mask of the rest."""
    cases = [(size, column) for size in SIZES for column in (0, 1, width // 2, width - 1)]
    x = torch.randn(len(cases), repeats, width)
    is_ordinary = torch.ones_like(x, dtype=torch.bool)
    for row, (size, column) in enumerate(cases):
        x[row, :, column], is_ordinary[row, :, column] = size, False
    return x, is_ordinary


def errors(x, is_ordinary, enabled):
    """For the output and for dx, the root mean square error of each case's ordinary elements."""
    torch._dynamo.reset()
    w = torch.linspace(0.5, 1.5, x.shape[-1])
    with config.patch(enabled=enabled), decisions.recording() as made:
        got = evaluate(
            torch.compile(layer_norm, backend=backend()), [each.to(DEVICE).requires_grad_() for each in (x, w)]
        )
    assert sum(isinstance(each, decisions.Templated) for each in made) == 2 * enabled
    want = evaluate(layer_norm, [each.double().requires_grad_() for each in (x, w)])
    return [((a.cpu() - b) * is_ordinary).square().mean((1, 2)).sqrt() for a, b in zip(got[:2], want, strict=False)]


@functools.lru_cache(1)
def rows_and_stocks_errors(width, repeats):
    x, is_ordinary = rows_with_outliers(width, repeats)
    return x, is_ordinary, errors(x, is_ordinary, False)


def assert_within_twice_stocks_error(width, repeats, planning):
    x, is_ordinary, theirs = rows_and_stocks_errors(width, repeats)
    with planning:
        ours = errors(x, is_ordinary, True)
    for mine, stocks in zip(ours, theirs, strict=True):
        assert (mine <= 2 * stocks).all(), mine / stocks


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("width", [8, 768])
def test_an_outlier_in_any_column(width, strategy):
    rows = 64 if DEVICE == "cpu" else 4  # a tall tile speeds the interpreter up, and takes ptxas minutes
    assert_within_twice_stocks_error(width, 16, forced(strategy, min(width, 256), rows=rows))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [None, *STRATEGIES])
@pytest.mark.parametrize("width", [100, 4096, 20000, 131072])
def test_an_outlier_in_wide_rows(width, strategy):
    if DEVICE != "cpu" and strategy not in (None, "looped", "split") and width > 4096:
        pytest.skip("no GPU holds such a row in registers")
    tile_width = 2 ** (width.bit_length() - 2) if DEVICE == "cpu" else min(1024, 2 ** (width.bit_length() - 2))
    planning = forced(strategy, tile_width, rows=4 if DEVICE == "cpu" else 1) if strategy else contextlib.nullcontext()
    assert_within_twice_stocks_error(width, 4 if DEVICE == "cpu" and width > 4096 else 16, planning)
