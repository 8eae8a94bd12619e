"""Concatenations and strided assignments after a norm are respelled, so that its kernel can take them in."""

from unittest import mock

import pytest
import torch
from harness import backend, check, generate, launches, randn
from spellings import assigned, llama, stacked

import inductor_xpu_norm
from inductor_xpu_norm import heuristics


def joint(text, image, first, second, cos, sin):
    """As in Flux."""
    return stacked(torch.cat([llama(text, first), llama(image, second)], 1), cos, sin).transpose(1, 2)


def joint_operands(text=3, image=7, grad=False):
    shapes = (2, text, 4, 16), (2, image, 4, 16), (16,), (16,)
    tables = (randn(text + image, 1, 16, grad=False) for _ in range(2))
    return [*(randn(*shape, grad=grad) for shape in shapes), *tables]


def our_launches_only(function, inputs, **options):
    (source,), _ = generate(function, *(each.cpu() for each in inputs), **options)
    return all("xpu_norm" in each for each in launches(source)) and len(launches(source))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("text", [1, 3])
def test_norms_of_text_and_image_each_take_in_their_part_of_the_rotation(text, dynamic):
    outcome = check(joint, *joint_operands(text), dynamic=dynamic)
    assert [each.stores_only_statistics for each in outcome.kernels] == [False, False]
    torch._dynamo.reset()
    assert our_launches_only(joint, joint_operands(text), dynamic=dynamic) == 2


def test_symbolic_lengths_add_no_guard():
    compiled = torch.compile(joint, backend=backend(), dynamic=True)
    for text, image in ((3, 7), (9, 5), (6, 6)):
        inputs = joint_operands(text, image)
        torch.testing.assert_close(compiled(*inputs), joint(*inputs))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def test_a_length_that_depends_on_data():
    def function(text, image, first, second, cos, sin):
        kept = llama(text, first)[:, cos[:3, 0, 0] > 0]
        return stacked(torch.cat([kept, llama(image, second)], 1), cos[:1], sin[:1])

    check(function, *joint_operands(), fullgraph=True)


def test_gradients_through_joined_norms():
    check(joint, *joint_operands(grad=True), slack=2)


AFTER_A_CONCATENATION = {
    "mixes_tokens": lambda y, table: y * y.flip(1) * table,
    "slices_tokens": lambda y, table: (y * table)[:, 2:] + 1,
    "merges_tokens_and_heads": lambda y, table: (y * table).flatten(1, 2).exp(),
    "is_used_twice": lambda y, table: (y * table, y + 1),
    "gains_a_batch": lambda y, table: y * torch.stack([table, -table])[:, None],
    "meets_itself_shifted": lambda y, table: y.unsqueeze(2) * y[:, :, 0, None, None] + 1,
    "is_reduced": lambda y, table: (y * table).sum(1),
    "meets_other_strides": lambda y, table: table.expand(y.shape).transpose(0, 2).contiguous().transpose(0, 2) * y,
}


@pytest.mark.parametrize("name", AFTER_A_CONCATENATION)
def test_whatever_follows_a_concatenation_keeps_its_values_and_strides(name):
    def function(text, image, first, second, cos, _):
        return AFTER_A_CONCATENATION[name](torch.cat([llama(text, first), llama(image, second)], 1), cos)

    inputs = joint_operands()
    check(function, *inputs, slack=2)
    results = (
        torch.utils._pytree.tree_leaves(f(*inputs)) for f in (function, torch.compile(function, backend=backend()))
    )
    assert all(plain.stride() == ours.stride() for plain, ours in zip(*results, strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_rotation_that_assigns_every_other_column_is_one_kernel(dtype):
    def function(x, w, cos, sin):  # as in Wan, whose norm spans all heads
        return assigned(llama(x, w).unflatten(-1, (3, 16)), cos, sin).transpose(1, 2)

    tables = (randn(5, 1, 16, grad=False) for _ in range(2))
    inputs = [randn(2, 5, 48, dtype=dtype, grad=False), randn(48, dtype=dtype, grad=False), *tables]
    assert len(check(function, *inputs).kernels) == 1
    torch._dynamo.reset()
    assert our_launches_only(function, inputs) == 1


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (slice(1, None, 2), slice(0, None, 2)),
        (slice(0, None, 2), slice(0, None, 2)),
        (slice(0, 8, 2), slice(1, 9, 2)),
        (slice(0, None, 4), slice(1, None, 4)),
        (slice(-16, None, 2), slice(1, None, 2)),
    ],
    ids=str,
)
def test_other_assignments_keep_their_meaning(first, second):
    def function(x, w):
        y = llama(x, w)
        out = y.clone()
        out[..., first] = y[..., second] * 2
        out[..., second] = out[..., first] - y[..., first]
        return out

    check(function, randn(5, 16, grad=False), randn(16, grad=False))


def test_a_norm_that_is_handed_back_gets_stocks_code():
    sources = []
    for enabled in (True, False):
        torch._dynamo.reset()
        with inductor_xpu_norm.config.patch(enabled=enabled), mock.patch.object(heuristics, "plan", no_plan):
            sources += generate(joint, *(each.cpu() for each in joint_operands()))[0]
    assert launches(sources[0]) == launches(sources[1])


def no_plan(*_, **__):
    raise heuristics.NoPlan("none")
