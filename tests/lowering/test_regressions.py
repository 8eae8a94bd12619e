"""Inputs that broke other norm kernels, on each strategy that they can reach."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, STRATEGIES, Compiled, backend, check, compare, evaluate, forced, generate, launches, randn
from spellings import layer_norm, llama
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor import config as inductor_config

from inductor_xpu_norm import config, offline_backend
from inductor_xpu_norm.heuristics import PROFILES, Problem, plan
from inductor_xpu_norm.lowering import decisions

BF16 = torch.bfloat16


def both(x, w, b):
    return layer_norm(x, w, b), llama(x, w)


def affine(width, dtype=torch.float32):
    return randn(width, dtype=dtype), randn(width, dtype=dtype)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_extreme_constant_and_offset_rows(strategy):
    x = torch.randn(12, 70)
    x[0], x[1], x[2], x[3] = 8.5e37, 1234567.8, 0, x[3] + 2000
    x[4, 0], x[5], x[6, -1] = 1e4, x[5] * 1e-20, -1e4
    w, b = affine(70)
    w.data[::3] = 0
    with forced(strategy):
        compiled = torch.compile(layer_norm, backend=backend())
        y = compiled(x.to(DEVICE).requires_grad_(), w, b)
        assert torch.equal(y[:3], b.expand(3, 70)), "a constant row is exactly the bias"
        for row in range(1, 7):  # each on its own, so that a large row hides no error in a small one
            compare(compiled, layer_norm, [x[row].repeat(12, 1).to(DEVICE).requires_grad_(), w, b], slack=2)
    assert torch._dynamo.utils.counters["inductor_xpu_norm"]["templated"] >= 2


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("width", [70, 8191, 8193])
@pytest.mark.parametrize("strategy", ["resident", "looped"])
def test_constant_and_nearly_constant_rows_in_half_precision(strategy, width, dtype):
    limits = torch.finfo(dtype)
    constants = torch.cat([torch.tensor([limits.max, -limits.max, 0]), 3000 * torch.randn(29)]).to(dtype)
    x, (w, b) = constants[:, None].repeat(1, width).to(DEVICE), affine(width, dtype)
    with forced(strategy, 2048, rows=1), decisions.recording() as made, torch.no_grad():
        compiled = torch.compile(layer_norm, backend=backend())
        assert torch.equal(compiled(x, w, b), b.expand_as(x))
        x[3:, 5] *= 1 + 2 * limits.eps
        compare(compiled, layer_norm, [x, w, b])
    (launch,) = Compiled(made).kernels[0].rendering.launches
    assert ("corrected(" in launch.source) == (strategy == "looped" or width > 8192)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_nan_and_inf_stay_in_their_rows(strategy):
    x = randn(9, 70)
    x.data[1, 3], x.data[4, 69], x.data[8, 0] = float("nan"), float("inf"), float("-inf")
    with forced(strategy):
        check(both, x, *affine(70))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_strided_input_and_expanded_gradient(strategy):
    x = (randn(5, 9, 150, dtype=BF16).detach() + 3)[1:, ::2, 5:141:2].requires_grad_()
    with forced(strategy):
        check(layer_norm, x, *affine(68, BF16), gradient=lambda each: each[:1, :1, :1].expand_as(each))


def test_the_gradient_of_a_sum_inside_the_graph():
    check(lambda x, w: llama(x, w).sum(), randn(2, 100, 256, dtype=BF16), randn(256))


@pytest.mark.parametrize("width", [3, 4, 17])
def test_narrow_rows_with_an_offset(width):
    check(
        both,
        (randn(5, width).detach() + 2000).requires_grad_(),
        *affine(width),
        templated=width >= 8,
        slack=50,
    )


def test_empty_input():
    _, dx, dw, db = evaluate(torch.compile(layer_norm, backend=backend()), [randn(0, 64), *affine(64)])
    assert dx.shape == (0, 64) and not dw.any() and not db.any()


def test_flat_gradients_of_a_two_dimensional_norm():
    rows = 70000 if DEVICE != "cpu" else 700
    compiled = torch.compile(lambda x, w, b: F.layer_norm(x, (2, 4), w, b), backend=backend())

    def flattened(x, w, b):  # eager CUDA has this very fault in torch 2.11
        return layer_norm(x.flatten(1), w.flatten(), b.flatten()).view_as(x)

    compare(compiled, flattened, [randn(rows, 2, 4), randn(2, 4), randn(2, 4)], slack=4)
    assert torch._dynamo.utils.counters["inductor_xpu_norm"]["templated"] == 3


def test_the_gradient_of_the_residual_bypasses_the_norm():
    check(lambda x, r, w: (llama(x + r, w), x + r), randn(30, 64), randn(30, 64), randn(64))


def test_dx_does_not_overwrite_a_gradient_that_is_still_needed():
    check(
        lambda h, w, b, m: h + layer_norm(layer_norm(h, w, b) @ m, w, b),
        randn(600, 32),
        *affine(32),
        randn(32, 32),
        slack=4,
    )


def test_rounding_points_are_kept_under_emulate_precision_casts():
    def function(x, r, w):
        return w * llama(x.float() + r, 1).to(BF16)

    x, r, w = (
        randn(40, 64, dtype=BF16, grad=False),
        randn(40, 64, grad=False),
        randn(64, dtype=BF16, grad=False),
    )
    with inductor_config.patch(emulate_precision_casts=True):
        ours = torch.compile(function, backend=backend())(x, r, w)
    assert (ours != function(x, r, w)).float().mean() < 0.01
    assert torch._dynamo.utils.counters["inductor_xpu_norm"]["templated"] == 1


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("norm", [torch.nn.RMSNorm, torch.nn.LayerNorm])
def test_autocast(norm, dtype):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), norm(64, eps=1e-5)).to(DEVICE, dtype)
    x = randn(20, 64, dtype=dtype)
    with torch.autocast(DEVICE, BF16):
        ours, eager = torch.compile(model, backend=backend())(x), model(x)
    assert ours.dtype == eager.dtype
    gradients = [
        torch.autograd.grad(each, [x, model[1].weight], torch.ones_like(x).cumsum(1).cos().to(each))
        for each in (ours, eager)
    ]
    torch.testing.assert_close((ours, gradients[0]), (eager, gradients[1]), rtol=0.05, atol=0.15)
    assert torch._dynamo.utils.counters["inductor_xpu_norm"]["templated"] >= 2


def test_second_order_fails_as_stock_does():
    def error(enabled):
        torch._dynamo.reset()
        x = randn(4, 8)
        with config.patch(enabled=enabled), pytest.raises(RuntimeError) as raised:
            (dx,) = torch.autograd.grad(
                torch.compile(layer_norm, backend=backend())(x).pow(3).sum(), x, create_graph=True
            )
            dx.pow(2).sum().backward()
        return str(raised.value)

    assert error(True) == error(False)


def test_a_dynamic_row_count_never_recompiles():
    counter = CompileCounterWithBackend(backend())
    compiled, (w, b) = torch.compile(both, backend=counter), affine(64)
    for rows in (5, 63, 64, 700, 2):
        inputs = [randn(rows, 64), w, b]

        def marked(x, *rest):
            torch._dynamo.mark_dynamic(x, 0)
            return compiled(x, *rest)

        compare(marked, both, inputs)
    assert counter.frame_count == 1
    assert torch._dynamo.utils.counters["inductor_xpu_norm"]["templated"] >= 3


def test_an_in_place_op_between_the_steps_of_a_norm():
    def function(x, w):
        h = x * 1
        rstd = torch.rsqrt(h.detach().pow(2).mean(-1, keepdim=True) + 1e-6)
        h.add_(1)
        return w * h * rstd

    check(function, randn(9, 64), randn(64), templated=False)


HUGE = {
    "many_elements": lambda empty: empty(1, 1000000, 4096),
    "many_rows": lambda empty: empty(2**23 + 16, 256),
    "large_stride": lambda empty: empty(1, 140000, 15360)[..., :5120],
    "enormous_rows": lambda empty: empty(20, 2**27),
}


@pytest.mark.parametrize("name", HUGE)
def test_huge_inputs_get_64_bit_offsets(name):
    x = HUGE[name](lambda *shape: torch.empty(shape, dtype=BF16))  # never touched, so never resident
    w = torch.empty(x.shape[-1], dtype=BF16)
    offline = offline_backend("max-1550", execute=False)

    def only_compile(module, inputs):
        offline(module, inputs)
        return lambda *_: (torch.zeros(()),)

    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        torch.compile(llama, backend=only_compile)(x.requires_grad_(), w.requires_grad_())
    assert len(offline.sources) == 2
    for source in offline.sources:
        ours = [kernel for kernel in source.split("@shortlist")[1:] if "finish_sums" not in kernel.split("(")[0]]
        assert ours and all("tl.program_id(0).to(tl.int64)" in kernel for kernel in ours)


@pytest.mark.gpu
@pytest.mark.parametrize("name", list(HUGE)[:3])
def test_huge_inputs_reach_their_last_row(name):
    if torch.get_device_module(DEVICE).get_device_properties(0).total_memory < 60 << 30:
        pytest.skip("needs 60 GiB")
    x = HUGE[name](lambda *shape: torch.zeros(shape, dtype=BF16, device=DEVICE))
    w, last = randn(x.shape[-1], dtype=BF16), (..., -1, slice(None))
    x[last] = torch.randn_like(x[last])
    row = x[last].clone().requires_grad_()
    y = torch.compile(llama)(x.requires_grad_(), w)
    dx, dw = torch.autograd.grad(y, (x, w), y.detach())
    want = llama(row, w)
    torch.testing.assert_close(
        (y[last], dx[last], dw), (want, *torch.autograd.grad(want, (row, w), want)), rtol=0.05, atol=0.1
    )
    assert torch._dynamo.utils.counters["inductor_xpu_norm"]["templated"] == 3


@pytest.mark.parametrize(
    ("shape", "dtype"), [((32768, 16384), torch.float32), ((131072, 16384), BF16), ((401408, 24), BF16)]
)
def test_large_backwards_have_a_bounded_grid_and_no_atomics(shape, dtype):
    for profile in PROFILES.values():
        chosen = plan(profile, Problem.backward("layer_norm", *shape, dtype.itemsize))
        assert chosen.sum_stages == 2 and chosen.programs <= 32 * profile.cores
        assert chosen.configs[0].rows * shape[1] <= 32768
    small = [torch.zeros(size, requires_grad=True) for size in ((600, shape[1]), shape[1], shape[1])]
    assert "tl.atomic" not in generate(layer_norm, *small)[0][1]


@pytest.mark.parametrize("total", [torch.amax, torch.sum, torch.var])
def test_a_total_after_a_norm_of_one_wide_row(total):
    def function(x, w):
        y = llama(x, w)
        return y / total(y.abs())

    inputs = randn(1, 10368, grad=False), randn(10368, grad=False)
    check(function, *inputs, slack=4)
    assert len(launches(generate(function, *(each.cpu() for each in inputs))[0][0])) == 1
