"""One launch finishes the column sums of several norms, where nothing needs them sooner."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, compare, generate, launches, randn
from spellings import layer_norm, llama


def blocks(x, m, *weights):
    for w in weights:
        x = x + F.gelu(layer_norm(x, w, None) @ m)
    return x


def operands(norms, rows=600):
    return randn(rows, 16), randn(16, 16, grad=False) / 4, *(randn(16) for _ in range(norms))


def finishing_launches(function, *inputs, **options):
    torch._dynamo.reset()
    sources, _ = generate(
        function, *(each.detach().cpu().requires_grad_(each.requires_grad) for each in inputs), **options
    )
    return [name for name in launches(sources[1]) if "finish_sums" in name]


@pytest.mark.parametrize("dynamic", [False, True])
def test_norms_share_a_finishing_launch(dynamic):
    check(blocks, *operands(5), slack=4, dynamic=dynamic)
    assert len(finishing_launches(blocks, *operands(5), dynamic=dynamic)) < 4


def test_unequal_shares_use_one_kernel(monkeypatch):
    monkeypatch.setattr("inductor_xpu_norm.lowering.codegen.emit._MAX_FINISHED_TOGETHER", 2)
    check(blocks, *operands(7), slack=4)
    names = finishing_launches(blocks, *operands(7))
    assert len(set(names)) < len(names) < 7


def test_norms_of_different_kinds_are_finished_apart():
    def function(x, m, *weights):
        for first, second, bias in zip(weights[::3], weights[1::3], weights[2::3], strict=True):
            x = x + F.gelu(llama(F.gelu(layer_norm(x, first, bias) @ m), second) @ m)
        return x

    check(function, *operands(12), slack=8)
    names = finishing_launches(function, *operands(12))
    assert 2 <= len(set(names)) <= len(names) < 8


def test_a_sum_that_another_kernel_reads_is_finished_at_once():
    def function(x, m, w):
        return blocks(x, m, w.flip(0), w.roll(1), w.roll(2), w.roll(3))

    check(function, *operands(1), slack=4)
    assert len(finishing_launches(function, *operands(1))) == 4


def test_partials_do_not_wait_where_memory_is_at_its_peak(monkeypatch):
    monkeypatch.setattr("torch._inductor.memory.estimate_peak_memory", lambda nodes, *_: (1, [1] * (len(nodes) + 1)))
    assert len(finishing_launches(blocks, *operands(4))) == 4


@pytest.mark.gpu
@pytest.mark.parametrize("option", ["triton.cudagraphs", "cpp_wrapper"])
def test_shared_launches_in_other_wrappers(option):
    compiled = torch.compile(blocks)
    for _ in range(3):
        torch.compiler.cudagraph_mark_step_begin()
        with torch._inductor.config.patch({option: True}):
            compare(compiled, blocks, operands(5), slack=4)
    assert 10 < torch._dynamo.utils.counters["inductor_xpu_norm"]["templated"] < 15
