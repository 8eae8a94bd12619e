"""What fuses into a norm, and what must not."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, backend, check, evaluate, generate, launches, randn
from spellings import gemma, layer_norm, llama

from inductor_xpu_norm import config


def rotary(q, w, angles):
    y = llama(q.unflatten(-1, (3, -1))[..., :32], w[:32]).transpose(1, 2)
    low, high = y.chunk(2, -1)
    return y * angles.cos() + torch.cat((-high, low), -1) * angles.sin()


def shifted_windows(x):
    """Swin's roll and partition, of 4 x 10 pixels into windows of 2 x 5."""
    rolled = x.unflatten(1, (4, 10)).roll((-1, -2), (1, 2))
    return rolled.view(-1, 2, 2, 2, 5, 48).transpose(2, 3).reshape(x.shape)


NEIGHBOURS = {
    "residual": lambda x, r, w, b: (layer_norm(x + r, w, b), x + r),
    "bias_before": lambda x, r, w, b: layer_norm(x + b + r, w),
    "layer_scale_before": lambda x, r, w, b: layer_norm(r + x * b, w),
    "activation": lambda x, r, w, b: F.gelu(layer_norm(x, w, b)),
    "casts": lambda x, r, w, b: layer_norm(x + r.bfloat16(), w, b).bfloat16(),
    "dropout": lambda x, r, w, b: layer_norm(r + F.dropout(x, 0.5), w, b),
    "sandwich": lambda x, r, w, b: (lambda h: (gemma(h, b), h))(r + gemma(x, w)),
    "transpose_after": lambda x, r, w, b: layer_norm(x, w, b).transpose(1, 2).contiguous(),
    "roll_before": lambda x, r, w, b: layer_norm(x.roll(3, 1) + r, w, b),
    "windows_before": lambda x, r, w, b: layer_norm(shifted_windows(x + b) + r, w),
    "windows_after": lambda x, r, w, b: shifted_windows(layer_norm(x, w, b)),
    "slice": lambda x, r, w, b: llama(r.detach().tile(2)[..., 24:72] + x, w),
}


def operands(device=DEVICE):
    return [
        each.detach().to(device).requires_grad_() for each in (randn(4, 40, 48), randn(4, 40, 48), randn(48), randn(48))
    ]


@pytest.mark.parametrize("name", NEIGHBOURS)
def test_neighbours_share_the_norms_kernels(name):
    if name != "dropout":
        check(NEIGHBOURS[name], *operands())
        torch._dynamo.reset()
    forward, backward = (launches(each) for each in generate(NEIGHBOURS[name], *operands("cpu"))[0])
    assert len(forward) == 1 and len(backward) <= 2
    assert all("xpu_norm" in kernel for kernel in forward + backward)


def test_dropout_draws_the_same_mask_as_stock():
    def run(enabled):
        torch._dynamo.reset()
        inputs = (torch.manual_seed(0), operands())[1]
        with config.patch(enabled=enabled):
            return evaluate(torch.compile(NEIGHBOURS["dropout"], backend=backend()), inputs)

    torch.testing.assert_close(run(True), run(False), rtol=1e-4, atol=1e-4)
    assert torch._dynamo.utils.counters["inductor_xpu_norm"]["templated"] >= 2


def test_rotary_embedding_after_a_norm_on_a_strided_view():
    outcome = check(rotary, randn(2, 9, 3 * 48), randn(48), randn(9, 32, grad=False))
    assert "cat" in outcome.kernels[0].neighbours
    torch._dynamo.reset()
    large = generate(
        rotary, *(torch.empty(shape, requires_grad=len(shape) != 2) for shape in ((2, 9000, 3 * 48), (48,), (9000, 32)))
    )[1]
    assert len(large.kernels) == 2 and not any(
        "cos(" in launch.source for kernel in large.kernels for launch in kernel.rendering.launches
    )


def test_an_embedding_lookup_and_its_scattered_gradient():
    def function(table, ids, w, b):
        return layer_norm(F.embedding(ids, table), w, b)

    outcome = check(function, randn(20, 48), torch.randint(20, (5, 9), device=DEVICE), randn(48), randn(48))
    forward, backward = (kernel.rendering.launches[0].source for kernel in outcome.kernels)
    assert forward.index("tl.device_assert") < forward.rindex("tl.load(in_ptr1") and "tl.atomic_add" in backward


def test_a_cast_to_fp8_after():
    sources, _ = generate(lambda x, w: llama(x, w).to(torch.float8_e4m3fn), torch.zeros(64, 256), torch.zeros(256))
    assert len(launches(sources[0])) == 1 and "tl.float8e4nv" in sources[0]


def test_a_write_to_the_input():
    def function(x, r, w):
        x.add_(r)
        return llama(x, w)

    outcome = check(function, *(randn(*shape, grad=False) for shape in ((9, 48), (9, 48), (48,))))
    assert "copy_" in outcome.kernels[0].neighbours


def test_frozen_parameters_cost_nothing():
    outcome = check(layer_norm, randn(600, 48), randn(48, grad=False), randn(48, grad=False))
    assert outcome.strategies == ["resident_rows", "resident_rows"]


def test_a_consumer_that_reads_other_rows_waits_for_the_kernel():
    def function(x, w, b):
        y = layer_norm(x, w, b)
        return y, y + y.t() * y.sum(0)

    check(function, randn(48, 48), randn(48), randn(48))


def test_two_blocks_with_a_shared_weight():
    def function(x, w, b, m):
        for _ in range(2):
            x = x + F.gelu(layer_norm(x, w, b) @ m)
        return x

    assert len(check(function, randn(3, 11, 48), randn(48), randn(48), randn(48, 48), slack=4).kernels) == 4
