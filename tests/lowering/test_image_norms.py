"""GroupNorm, InstanceNorm and BatchNorm: spellings, layouts, neighbours, and inputs that broke other kernels."""

import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import (
    DEVICE,
    FLOATS,
    Compiled,
    backend,
    check,
    compare,
    evaluate,
    forced,
    generate,
    launches,
    profile_of_device,
    randn,
)
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from inductor_xpu_norm import config
from inductor_xpu_norm.lowering import decisions, profiles
from inductor_xpu_norm.lowering.fuse import groups
from inductor_xpu_norm.lowering.verify.standalone import concrete


def image(*shape, last=False, dtype=torch.float32, grad=True):
    x = randn(*shape, dtype=dtype).detach()
    return (x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x).requires_grad_(grad)


def operands(*shape, dtype=torch.float32, **options):
    return image(*shape, dtype=dtype, **options), randn(shape[1], dtype=dtype), randn(shape[1], dtype=dtype)


def affine(x, w, b):
    shape = (-1,) + (1,) * (x.dim() - 2)
    return x * w.view(shape) + b.view(shape)


def standardized(x, dims):
    centred = x - x.mean(dims, keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(dims, keepdim=True) + 1e-5)


def group(x, w, b):
    return F.group_norm(x, 4, w, b)


def instance(x, w, b):
    return F.instance_norm(x, weight=w, bias=b)


def batch(x, w, b):
    return F.batch_norm(x, None, None, w, b, training=True)


SPELLINGS = {
    "group_norm": {
        "functional": group,
        "no_affine": lambda x, w, b: F.group_norm(x, 4),
        "one_group": lambda x, w, b: F.group_norm(x, 1, w, b),
        "one_channel_a_group": lambda x, w, b: F.group_norm(x, 12, w, b),
        "flat": lambda x, w, b: affine(standardized(x.reshape(2, 4, -1), -1).view_as(x), w, b),
        "unflattened": lambda x, w, b: affine(standardized(x.unflatten(1, (4, 3)), (2, 3, 4)).view_as(x), w, b),
    },
    "instance_norm": {
        "functional": instance,
        "no_affine": lambda x, w, b: F.instance_norm(x),
        "written_out": lambda x, w, b: affine(standardized(x, (2, 3)), w, b),
    },
    "batch_norm": {
        "functional": batch,
        "no_affine": lambda x, w, b: batch(x, None, None),
        "written_out": lambda x, w, b: affine(standardized(x, (0, 2, 3)), w, b),
    },
}
NORMS = pytest.mark.parametrize("norm", [group, instance, batch])
LAYOUTS = pytest.mark.parametrize("last", [False, True], ids=["contiguous", "channels_last"])


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in SPELLINGS for name in SPELLINGS[kind]])
def test_every_spelling_runs_as_a_template(kind, name):
    outcome = check(SPELLINGS[kind][name], *operands(2, 12, 5, 7))
    assert [norm.kind for norm in outcome.matched] == [kind]


PLANS = {
    "resident": {"name": "resident"},
    "looped": {"name": "looped", "tile_width": 16},
    "three launches": {"name": "split", "tile_width": 8, "rows": 8, "chunks": 3, "folds": False, "prefetch": True},
    "two launches": {"name": "split", "tile_width": 16},
    "unrolled": {"name": "split", "tile_width": 4, "unroll": 4, "prefetch": True},
    "one chunk": {"name": "split", "tile_width": 16, "rows": 4, "chunks": 1},
}


@pytest.mark.parametrize("plan", PLANS)
@NORMS
def test_each_plan_on_channels_last_with_an_offset(norm, plan):
    x, w, b = operands(2, 12, 5, 7, last=True)
    x.data.mul_(0.01).add_(100)
    with forced(**PLANS[plan]):
        outcome = check(lambda *inputs: F.silu(norm(*inputs)), x, w, b, slack=500)
    assert {kernel.plan.strategy.name for kernel in outcome.kernels} == {PLANS[plan]["name"]}


@pytest.mark.parametrize(
    ("shape", "last", "widths"),
    [
        ((2, 12, 5, 7), False, [105, 35]),
        ((2, 12, 5, 7), True, [35, 35]),
        ((2, 16, 5, 7), False, [35, 35]),
        ((2, 12, 16, 17), False, [272, 272]),
    ],
    ids=["short", "channels_last", "power_of_two", "long"],
)
def test_a_forward_takes_a_group_of_short_channels_as_one_row(shape, last, widths):
    outcome = check(lambda *inputs: F.silu(group(*inputs)), *operands(*shape, last=last))
    assert [kernel.problem.width for kernel in outcome.kernels] == widths


@pytest.mark.parametrize("plan", PLANS)
@LAYOUTS
def test_a_constant_group_is_exactly_the_bias(plan, last):
    x, w, b = operands(2, 12, 5, 7, last=last, grad=False)
    x[0, :3], x[1, 3:6] = 1234567.8, 8.5e37
    with forced(**PLANS[plan]), torch.no_grad():
        y = torch.compile(group, backend=backend())(x, w, b)
    want = affine(torch.zeros_like(x), w, b)
    assert torch.equal(y[0, :3], want[0, :3]) and torch.equal(y[1, 3:6], want[1, 3:6])
    assert torch._dynamo.utils.counters["inductor_xpu_norm"]["templated"]


@pytest.mark.parametrize("shape", [(6, 8), (2, 8, 35), (2, 8, 3, 5, 7), (9, 64, 2, 2)], ids=str)
@pytest.mark.parametrize("norm", [group, batch])
def test_any_rank(norm, shape):
    shape = (shape[0] * 2, shape[1] * 4) if len(shape) == 2 else shape
    check(norm, *operands(*shape), slack=2)


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
@pytest.mark.parametrize("profile", ["h100", "arc-a770"])
@LAYOUTS
def test_plans_as_chosen(last, profile, dtype):
    check(lambda *inputs: F.silu(group(*inputs)), *operands(1, 20, 24, 40, last=last, dtype=dtype), profile=profile)


def test_the_variance_does_not_cancel():
    x = (torch.randn(2, 32, 64, 64) * 0.01 + 100).to(DEVICE)
    y = torch.compile(lambda x: F.group_norm(x, 4), backend=backend())(x)
    torch.testing.assert_close(y.double(), F.group_norm(x.double(), 4), rtol=0, atol=1e-3)
    assert torch._dynamo.utils.counters["inductor_xpu_norm"]["templated"]


@NORMS
@LAYOUTS
def test_a_gradient_in_the_other_layout_and_stocks_strides(norm, last):
    def other(gradient):
        return gradient.contiguous(memory_format=torch.contiguous_format if last else torch.channels_last)

    inputs = operands(2, 8, 6, 6, last=last)
    check(norm, *inputs, gradient=other)
    strides = []
    for enabled in (True, False):
        torch._dynamo.reset()
        with config.patch(enabled=enabled):
            strides.append([each.stride() for each in evaluate(torch.compile(norm, backend=backend()), inputs, other)])
    assert strides[0] == strides[1]


NEIGHBOURS = {
    "bias and time": lambda x, r, w, b: F.silu(group(x + w[:, None, None] + r[:, :, :1, :1].detach(), w, b)),
    "scale and shift": lambda x, r, w, b: F.silu(group(x, w, b) * (1 + r[:, :, :1, :1].detach())),
    "residual before": lambda x, r, w, b: (F.silu(group(x + r, w, b)), x + r),
    "residual after": lambda x, r, w, b: F.relu(batch(x, w, b) + r),
    "skip connection": lambda x, r, w, b: F.silu(group(torch.cat((x[:, :4], r[:, 4:]), 1), w, b)),
    "casts": lambda x, r, w, b: F.leaky_relu(instance(x.bfloat16().float(), w, b)).bfloat16(),
}


@pytest.mark.parametrize("plan", ["resident", "three launches"])
@pytest.mark.parametrize("name", NEIGHBOURS)
def test_neighbours_share_the_norms_passes(name, plan):
    inputs = image(2, 12, 5, 7), *operands(2, 12, 5, 7)
    with forced(**PLANS[plan]):
        check(NEIGHBOURS[name], *inputs, slack=2)
        torch._dynamo.reset()
        sources, _ = generate(NEIGHBOURS[name], *(each.detach().cpu() for each in inputs))
    assert all("xpu_norm" in kernel for kernel in launches(sources[0]))


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("module", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_running_statistics_in_fp32_for_half_precision_data(module, momentum):
    if module is nn.InstanceNorm2d and momentum is None:
        momentum = 0.3
    ours = module(6, affine=False, momentum=momentum, track_running_stats=True).to(DEVICE)
    eager, compiled = copy.deepcopy(ours), torch.compile(ours, backend=backend())
    with decisions.recording() as made:
        for step in range(3):
            x = image(4, 6, 5, 5, dtype=torch.float16, grad=False) * 2 + step
            torch.testing.assert_close(compiled(x), eager(x.float()).half(), rtol=2e-3, atol=2e-3)
    torch.testing.assert_close(ours.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-5)
    assert Compiled(made).kernels or momentum is None  # stock's Dynamo leaves a cumulative average to eager


def test_the_running_statistics_cost_no_launch():
    sources, _ = generate(nn.BatchNorm2d(6), torch.zeros(4, 6, 5, 5))
    assert sum("xpu_norm" not in kernel for kernel in launches(sources[0])) == 1, "only the count of batches is stock's"


def test_batch_norm_in_eval_stays_with_stock():
    assert not generate(nn.BatchNorm2d(6).eval(), torch.zeros(4, 6, 5, 5))[1].matched


def test_an_empty_batch_leaves_the_running_statistics_as_stock_does():
    def running_mean(enabled):
        torch._dynamo.reset()
        norm = nn.BatchNorm1d(5).to(DEVICE)
        with config.patch(enabled=enabled):
            assert torch.compile(norm, backend=backend())(randn(0, 5, 9)).shape == (0, 5, 9)
        return norm.running_mean

    torch.testing.assert_close(running_mean(True), running_mean(False), equal_nan=True)


@NORMS
@LAYOUTS
def test_one_compilation_serves_every_image_size(norm, last):
    counter = CompileCounterWithBackend(backend())
    compiled = torch.compile(norm, backend=counter)

    def marked(x, *rest):
        torch._dynamo.mark_dynamic(x, [0, 2, 3])
        return compiled(x, *rest)

    with decisions.recording() as made:
        for shape in ((3, 12, 8, 10), (2, 12, 5, 7), (4, 12, 24, 20)):
            compare(marked, norm, operands(*shape, last=last), slack=2)
    assert counter.frame_count == 1
    assert [kernel.problem.passes for kernel in Compiled(made).kernels] == [2, 2], "each kernel holds its whole norm"


def test_a_large_symbolic_image_has_kernels_for_aligned_sizes_and_for_others():
    compiled = torch.compile(group, backend=backend())

    def marked(x, *rest):
        torch._dynamo.mark_dynamic(x, [0, 2, 3])
        return compiled(x, *rest)

    with profiles.assuming(replace(profile_of_device(), cache_bytes=64)), decisions.recording() as made:
        for shape in ((3, 12, 8, 10), (2, 12, 5, 7)):
            compare(marked, group, operands(*shape), slack=2)
    assert len(Compiled(made).kernels) == 2
    for kernel in Compiled(made).kernels:
        passes = [each for each in kernel.rendering.launches if not each.kernel.config]
        assert [bool(concrete(kernel, each.extent)) for each in passes] == [True, False] * (len(passes) // 2)
        assert ["rrun // 8 * 8" in each.source for each in passes] == [True, False] * (len(passes) // 2) != []


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_max_pool_of_a_wide_image(is_fused):
    """Its gradient finds the maximum by an int8 position, which times the image's width is beyond that type."""

    def function(x, w, b):
        return F.max_pool2d(F.relu(batch(x, w, b)), 3, 2, 1)

    with mock.patch.object(groups, "STENCIL", 99 if is_fused else groups.STENCIL):
        outcome = check(function, *operands(2, 4, 4, 112))
    is_gather = torch.__version__ < "2.12"  # later releases may scatter
    assert ("max_pool2d_with_indices_backward" in outcome.kernels[1].neighbours) == is_fused or not is_gather
