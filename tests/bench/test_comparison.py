import copy
import json
from pathlib import Path

import pytest
import torch
from harness import DEVICE, randn
from torch import nn

import inductor_xpu_norm
from inductor_xpu_norm.bench import comparison, sharing


@pytest.mark.parametrize("training", [True, False])
def test_compare_runs_both_sides_and_leaves_the_model_as_it_was(device_or_stand_in, training):
    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.LayerNorm(32)).to(DEVICE)
    nn.init.normal_(model[3].weight)
    x = randn(24, 32, grad=False)
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.set_grad_enabled(training):
        result = inductor_xpu_norm.compare(model, x)

    assert torch._dynamo.utils.counters["inductor_xpu_norm"]["matched"] == 2, "one side alone has our kernels"
    assert result.mode == ("training" if training else "inference")
    assert result.output_difference < 1e-5 and (result.gradient_difference is not None) == training
    assert result.plugin.norm_ms > 0 and result.speedup > 0
    assert json.loads(result.to_json())["plugin"]["launches"] > 0 and "peak memory" in result.to_markdown()
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random) and all(each.grad is None for each in model.parameters())


@pytest.mark.parametrize(("ours", "is_noise"), [((8.0, 9.0), False), ((9.0, 10.5), True), ((12.0, 13.0), False)])
def test_a_gain_within_the_spread_is_called_noise(ours, is_noise):
    verdict = comparison._verdict("GPU time", comparison.Times((10.0, 11.0)), comparison.Times(ours))
    assert ("within noise" in verdict) == is_noise


def test_compare_needs_a_gpu():
    with pytest.raises(ValueError, match="XPU or CUDA"):
        inductor_xpu_norm.compare(nn.LayerNorm(8), torch.zeros(2, 8))


def test_a_report_names_no_user_and_holds_no_markup():
    error = f"``` <b> {Path.home()}/model.py /tmp/torchinductor_ada/x.py"
    report = {"device": "a GPU", "versions": {"driver": "1"}, "rows": [{"error": error}]}
    page = sharing.as_markdown(report, ["case"], [["ln"]], [error])
    for text in (page, sharing.as_json(report)):
        assert "~/model.py" in text and "ada" not in text and "driver" in text
    assert page.startswith("````text") and page.endswith("\n````\n")


def test_a_norm_at_the_end_does_not_turn_the_compared_gradients_into_rounding(device_or_stand_in):
    model = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32, elementwise_affine=False)).to(DEVICE)
    result = inductor_xpu_norm.compare(model, randn(24, 32, grad=False))
    assert result.plugin.norm_ms > 0 and result.gradient_difference < 1e-5
