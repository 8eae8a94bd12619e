"""Small models of the yardstick's families, written out so that CI needs no model library."""

import ast
import gc
import math
import re
import time
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, generate
from spellings import gemma, llama
from torch import nn
from traffic import moved

from inductor_xpu_norm import config
from inductor_xpu_norm.lowering import hooks

WIDTH = 64


class Block(nn.Module):
    def __init__(self, family):
        super().__init__()
        self.family = family
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.linears = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=family not in ("llama", "gemma")) for _ in range(3))

    def forward(self, x):
        (first, second), (up, down, tokens) = self.norms, self.linears
        if self.family == "vit":
            return x + down(F.gelu(up(first(x))))
        if self.family == "gpt2":
            return x + F.dropout(down(F.gelu(up(first(x)))), 0.1)
        if self.family == "gmlp":
            return x + down(x * tokens(second(F.gelu(up(first(x)))).transpose(1, 2)).transpose(1, 2))
        if self.family == "swin":
            return x + down(F.gelu(up(first(x).roll(3, 1)))).roll(-3, 1)
        if self.family == "convnext":
            return x + down(F.gelu(up(first(tokens(x))))) * second.weight
        if self.family == "llama":
            return x + down(F.silu(up(llama(x, first.weight))))
        return x + gemma(down(F.gelu(up(gemma(x, first.weight)))), second.weight)


def traffic(family, enabled, training=True):
    model, x = nn.Sequential(*(Block(family) for _ in range(3 if training else 8))), torch.zeros(64, WIDTH, WIDTH)
    return moved(model.requires_grad_(training), [x.requires_grad_(training)], enabled)


@pytest.mark.parametrize("family", ["vit", "gpt2", "gmlp", "swin", "convnext", "llama", "gemma"])
def test_no_more_bytes_and_no_more_launches_than_stock(family):
    (our_bytes, our_launches), (stock_bytes, stock_launches) = traffic(family, True), traffic(family, False)
    assert our_bytes <= stock_bytes and our_launches <= stock_launches


def peak_bytes(source):
    """The most that a graph has allocated at once, beside its inputs."""
    live, peak = {}, 0
    for line in source[source.index("def call(") :].splitlines():
        if allocation := re.match(r" *(\w+) = empty_strided_\w+\((\(.*?\)),", line):
            live[allocation[1]] = 4 * math.prod(ast.literal_eval(allocation[2]))
        elif reuse := re.match(r" *(\w+) = .*; del (\w+)  # reuse", line):
            live[reuse[1]] = live.pop(reuse[2], 0)
        elif release := re.fullmatch(r" *del (\w+)", line):
            live.pop(release[1], None)
        peak = max(peak, sum(live.values()))
    return peak


def test_no_dead_buffer_is_kept_through_the_peak():
    def function(x, w, m):
        x = F.gelu(llama(x, w) @ m[:, :256]) @ m[:, :256].t()  # in place, which Inductor's estimate counts twice
        for hidden in (128, 320, 128):
            x = x @ m[:, :hidden] @ m[:, :hidden].t()
        return x

    def peak(enabled):
        torch._dynamo.reset()
        with config.patch(enabled=enabled):
            return peak_bytes(generate(function, *map(torch.zeros, ((1024, 64), (64,), (64, 320))))[0][0])

    assert peak(True) == 4 * 1024 * (320 + 64) < peak(False)


def test_inference_keeps_no_terms_of_the_stream_through_the_widest_branch():
    def function(x, gate, narrow, wide):
        x = x * gate + gate
        for matrix in (narrow, wide) * 3:
            x = x + gate * (llama(x, gate) @ matrix @ matrix.t())
        return llama(x, gate)

    source = generate(function, *map(torch.zeros, ((1024, 64), (64,), (64, 64), (64, 256))))[0][0]
    assert peak_bytes(source) == 4 * 1024 * (64 + 256 + 64)


def test_inference_does_not_add_up_the_residual_stream_again_and_again():
    assert traffic("llama", True, training=False) < traffic("llama", False, training=False)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "vit"])
def test_200_steps_follow_stocks_loss_curve(family):
    import timm
    import transformers

    def losses(enabled):
        torch._dynamo.reset()
        torch.manual_seed(0)
        if family == "llama":
            sizes = {
                "hidden_size": 128,
                "intermediate_size": 256,
                "num_hidden_layers": 2,
                "num_attention_heads": 4,
            }
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, use_cache=False, **sizes))
            data = (torch.randint(64, (200, 16, 1)) + torch.arange(64)) % 64
            labels = (data + 1) % 64
        else:
            model = timm.create_model("vit_tiny_patch16_224", img_size=64, depth=2, num_classes=8)
            labels = torch.randint(8, (200, 64))
            data = torch.randn(8, 3, 64, 64)[labels] * 0.05 + torch.randn(200, 64, 3, 64, 64)
        compiled, optimizer, curve = (
            torch.compile(model.to(DEVICE)),
            torch.optim.SGD(model.parameters(), 0.02),
            [],
        )
        with config.patch(enabled=enabled):
            for batch, target in zip(data.to(DEVICE), labels.to(DEVICE), strict=True):
                logits = getattr(output := compiled(batch), "logits", output)
                curve.append(F.cross_entropy(logits.flatten(0, -2), target.flatten()))
                optimizer.zero_grad()
                curve[-1].backward()
                optimizer.step()
        return torch.stack(curve).detach()

    ours, stock = losses(True), losses(False)
    assert torch._dynamo.utils.counters["inductor_xpu_norm"]["matched"] == 5
    assert ours[-10:].mean() < ours[:10].mean()
    torch.testing.assert_close(ours, stock, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_our_share_of_compile_time_grows_linearly():
    def seconds(norms):
        spent = []

        def timed(name):
            stock = getattr(hooks, name)

            def call(*arguments):
                gc.disable()  # as timeit does: a full collection takes seconds, whoever happens to start it
                start = time.process_time()
                try:
                    return stock(*arguments)
                finally:
                    spent.append(time.process_time() - start)
                    gc.enable()

            return mock.patch.object(hooks, name, call)

        torch._dynamo.reset()
        model = nn.Sequential(*(Block("vit") for _ in range(norms)))
        with timed("match_norms"), timed("form_row_groups"), timed("form_batches"), timed("emit"):
            assert len(generate(model, torch.zeros(600, WIDTH, requires_grad=True))[1].matched) == norms
        return sum(spent)

    seconds(2)  # fills the caches of templates and plans
    few, many = seconds(48), seconds(480)
    print(f"48 norms: {few:.2f} s, 480 norms: {many:.2f} s")
    assert many <= 12 * few
