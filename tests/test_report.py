import copy
import json
import threading
import types

import torch
import torch.nn.functional as F
from harness import DEVICE, python
from torch import nn

import inductor_xpu_norm


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.before = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout())
        self.norm = nn.LayerNorm(64)
        self.narrow = nn.RMSNorm(4)

    def forward(self, x, scale=1.0):
        x.mul_(2)
        y = self.norm(x + self.before(x)) * scale
        torch._dynamo.graph_break()
        return self.narrow(y.view(-1, 4))


def test_explain_reports_each_norm_and_leaves_everything_as_it_was():
    model, x = Model().to(DEVICE), torch.randn(300, 64, device=DEVICE)
    state, original, random = copy.deepcopy(model.state_dict()), x.clone(), torch.get_rng_state()
    report = inductor_xpu_norm.explain(model, x, scale=3.0, device="Arc B580" if DEVICE == "cpu" else None)

    batch, norm, narrow = report.norms
    assert (batch.module, batch.op) == ("before.1", "batch_norm") and batch.forward and batch.backward
    assert (norm.module, norm.op, norm.shape, norm.left_to_stock) == (
        "norm",
        "layer_norm",
        ("300", "64"),
        None,
    )
    assert "test_report.py:" in norm.source_line
    assert (
        "add" in batch.forward.neighbours and "mul" in norm.forward.neighbours and "@triton.jit" in norm.backward.source
    )
    assert norm.backward.plan["reasons"]["column sums"]
    assert narrow.forward is None and "narrow" in narrow.left_to_stock
    assert json.loads(report.to_json())["norms"][1]["forward"]["plan"]["strategy"] == norm.forward.summary.split(":")[0]
    assert norm.forward.plan["strategy"] in str(report) and "left to stock:" in str(report)

    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(x, original) and torch.equal(torch.get_rng_state(), random)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_explain_says_that_cpu_norms_stay_with_stock():
    (norm,) = inductor_xpu_norm.explain(nn.LayerNorm(16), torch.zeros(2, 16)).norms
    assert norm.left_to_stock == "it runs on cpu"


def test_torch_logs_shows_the_decisions(tmp_path):
    code = (
        "import torch, inductor_xpu_norm\n"
        "backend = inductor_xpu_norm.offline_backend('max-1550', execute=False)\n"
        "torch.compile(torch.nn.LayerNorm(64), backend=backend)(torch.zeros(8, 64))\n"
    )
    log = python(code, cwd=tmp_path, TORCH_LOGS="inductor_xpu_norm").stderr
    assert "layer_norm [8, 64]" in log and "resident_rows" in log and "registers: about" in log


class Layer(nn.Module):
    def __init__(self, width=32, is_skipped=False):
        super().__init__()
        self.linear, self.norm, self.is_skipped = nn.Linear(width, width), nn.LayerNorm(width), is_skipped

    def forward(self, x):
        return torch.compiler.disable(self.norm.__call__)(x) if self.is_skipped else self.norm(self.linear(x))


class Stack(nn.Module):
    def __init__(self, *layers, breaks=False):
        super().__init__()
        self.layers, self.breaks = nn.ModuleList(layers), breaks

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            if self.breaks:
                torch._dynamo.graph_break()
        return x


def explained(model, *inputs):
    return inductor_xpu_norm.explain(model, *inputs, device="arc-b580")


def test_identical_layers_are_one_entry_of_120_columns():
    lines = str(explained(Stack(*(Layer() for _ in range(4))), torch.zeros(64, 32, requires_grad=True))).splitlines()
    assert lines[0] == "4 of 4 norms run as our kernels." and max(map(len, lines)) <= 120
    (entry,) = (line for line in lines if line.startswith("layers."))
    assert entry.startswith("layers.*.norm: layer_norm 64x32") and entry.endswith("(4 times)")
    assert not any("addmm" in line for line in lines)


def test_a_graph_that_serves_several_layers_counts_for_each():
    report = explained(Stack(*(Layer() for _ in range(3)), breaks=True), torch.zeros(64, 32, requires_grad=True))
    assert str(report).startswith("3 of 3 norms") and report.norms[0].module == "layers.0.norm"


def test_norms_that_were_never_compiled_or_matched_are_listed():
    model = Stack(Layer(), Layer(is_skipped=True), Layer())
    report = explained(model, torch.zeros(64, 32))
    (skipped,) = (norm for norm in report.norms if not norm.is_ours)
    assert str(report).startswith("2 of 3 norms") and skipped.module == "layers.1.norm"
    assert "Dynamo did not compile it, after the graph break" in skipped.left_to_stock
    (frozen,) = explained(Stack(nn.BatchNorm1d(32).eval()), torch.zeros(64, 32)).norms
    assert (frozen.module, frozen.left_to_stock) == ("layers.0", "in eval mode it is pointwise")
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


def test_a_kernel_that_holds_a_part_of_its_norm_says_so():
    def function(first, second):
        return torch.cat([F.rms_norm(each, (32,)) for each in (first, second)]).sin().flip(0)

    assert "stores only statistics" in str(explained(function, torch.zeros(64, 32), torch.zeros(8, 32)))
    assert "only statistics" not in str(explained(nn.LayerNorm(32), torch.zeros(64, 32)))


def test_an_object_among_the_arguments_is_not_changed():
    def function(x, cache, lock):
        cache.steps += 1
        return F.layer_norm(cache.keys.add_(x), (32,))

    cache = types.SimpleNamespace(steps=0, keys=torch.zeros(8, 32), history=torch.ones(2, requires_grad=True) * 2)
    assert explained(function, torch.ones(8, 32), cache, threading.Lock()).norms[0].is_ours
    assert cache.steps == 0 and not cache.keys.any()


def test_a_model_on_the_meta_device_needs_no_memory():
    with torch.device("meta"):
        model, x = Stack(Layer(2**17), Layer(2**17)), torch.empty(2**16, 2**17)
    assert [bool(norm.forward and norm.backward) for norm in explained(model, x).norms] == [True, True]
