"""The offline backend takes what a GPU takes, and Inductor's own way through our hooks."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, compare, randn
from spellings import layer_norm, llama
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import inductor_xpu_norm
from inductor_xpu_norm.lowering import identity

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="kernels are interpreted only where there is no GPU")


@pytest.mark.parametrize("enabled", [False, True])
def test_a_scattered_gradient_of_one_row_a_program(enabled):
    def function(table, ids, w):
        return llama(F.embedding(ids, table), w)

    inputs = randn(20, 1024), torch.randint(20, (1, 3), device=DEVICE), randn(1024)
    with inductor_xpu_norm.config.patch(enabled=enabled):
        check(function, *inputs, templated=enabled)


def test_boolean_indexing():
    def function(x, mask):
        return F.layer_norm(x[:, mask], (40,))

    check(function, randn(3, 9, 40), torch.arange(9) % 3 > 0, profile="arc-b580", fullgraph=True)


def attention_block(x, w):
    def block(x):
        heads = layer_norm(x, w).unflatten(-1, (2, -1)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads)

    return checkpoint(block, x, use_reentrant=False)


@pytest.mark.parametrize("profile", ["arc-b580", "h100"])
def test_checkpointed_attention(profile):
    (norm,) = inductor_xpu_norm.explain(attention_block, randn(2, 8, 32), randn(32), device=profile).norms
    assert norm.forward and norm.backward
    check(attention_block, randn(2, 8, 32), randn(32), profile=profile, slack=4)


def test_the_graph_cache_hits_until_the_plugin_or_the_device_changes():
    def hits(profile="arc-b580"):
        torch._dynamo.reset()
        counters.clear()
        backend = inductor_xpu_norm.offline_backend(profile)
        compiled = torch.compile(layer_norm, backend=backend, options={"fx_graph_cache": True})
        compare(compiled, layer_norm, [randn(8, 72, grad=False)])
        return counters["inductor"]["fxgraph_cache_hit"], "xpu_norm_forward" in backend.sources[0]

    assert [hits(), hits(), hits("max-1550")] == [(0, True), (1, True), (0, True)]
    with mock.patch.object(identity, "of_source", lambda: "edited"):
        assert hits() == (0, True)
    with inductor_xpu_norm.config.patch(enabled=False):
        assert hits() == (0, False)
