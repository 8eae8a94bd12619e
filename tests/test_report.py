import copy
import json

import torch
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
    assert norm.forward.plan["strategy"] in str(report) and "stock:" in str(report)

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
