import functools
import json

import pytest
import torch

from inductor_xpu_norm.bench import agreement, cases, draw, models, operators, tables
from inductor_xpu_norm.bench.plot import plot
from inductor_xpu_norm.cli import main


def report(**plugin):
    times = {"copy": (10, 20), "stock": (11, 40), "plugin": (10, 25)}
    peers = {peer: {"forward_us": forward, "backward_us": backward} for peer, (forward, backward) in times.items()}
    peers["plugin"] = plugin or peers["plugin"]
    row = {"case": "ln 128x197x384 bf16", "group": "plain", "floor_bytes": (3e7, 5e7), "peers": peers}
    return {"suite": "operators", "device": "a GPU", "versions": {"torch": "2.11"}, "rows": [row]}


def test_the_default_cases_are_the_yardstick():
    groups = [case.group for case in cases.select(cases.DEFAULT_GROUPS)]
    assert (groups.count("plain"), groups.count("hard"), len(groups)) == (21, 6, 28)
    assert len(cases.select(["sweep"])) == 20


@pytest.mark.parametrize(
    "text", ["ln 128x197x384 bf16", "LayerNorm [128, 197, 384] BFloat16", "layer_norm 128,197,384"]
)
def test_cases_as_people_type_them(text):
    assert cases.select([text]) == cases.CASES[:1]


def test_a_draw_repeats_and_its_names_run_it_again():
    drawn = draw.draw(300, seed=1)
    assert drawn[:20] == draw.draw(20, seed=1) != draw.draw(20, seed=2)
    assert all(cases.Case.parse(case.name, "random") == case for case in drawn)
    assert max(case.floor_bytes[1] for case in drawn) < 2**31
    assert {case.shape[-1] % 2 for case in drawn if case.kind == "ln"} == {0, 1}


def test_a_draw_lists_its_worst_cases():
    drawn = report(forward_us=10, backward_us=50)
    drawn["rows"][0]["group"] = "random"
    assert "worst against stock: 0.80x, ln 128x197x384 bf16 backward" in tables.summarize(drawn).notes


def test_the_floor_counts_each_full_tensor_once():
    assert cases.Case.parse("ln_amp 10x10 fp32").floor_bytes == (1200, 1600)


def test_the_summary_gives_efficiency_and_speed_up():
    summary = tables.summarize(report())
    assert "plugin on 1 plain cases: 1.000 / 0.800" in summary.notes[1] and "1.60x stock" in summary.notes[2]
    assert not summary.faults


@pytest.mark.parametrize(
    ("plugin", "fault"),
    [
        ({"forward_us": 11.5, "backward_us": 25}, "forward runs at 0.96x stock"),
        ({"error": "mismatch"}, "plugin failed: mismatch"),
    ],
)
def test_check_objects_to_slowdowns_and_failures(plugin, fault):
    (found,) = tables.summarize(report(**plugin)).faults
    assert fault in found


@pytest.mark.parametrize(("ours", "stocks", "is_mismatch"), [(1.01, 1.0, False), (1.1, 1.0, True), (0.0, 0.0, True)])
def test_a_model_must_match_stock_on_results_that_are_not_all_zero(ours, stocks, is_mismatch):
    plugin, stock = ({"samples": [[value] * 8], "exact_samples": [[stocks] * 8]} for value in (ours, stocks))
    agreement.compare(plugin, stock)
    assert plugin["mismatch"] is is_mismatch


@pytest.mark.parametrize(
    ("ours", "exact_output", "is_mismatch"), [(0.8, 1.0, False), (1.0, 1.0, False), (1.3, 1.0, True), (0.8, 2.0, True)]
)
def test_gradients_may_be_as_far_from_fp32_as_stocks_are_without_dropout(ours, exact_output, is_mismatch):
    plugin, stock = ({"samples": [[1.0], [each]], "exact_samples": [[exact_output], [1.0]]} for each in (ours, 1.2))
    agreement.compare(plugin, stock)
    assert plugin["mismatch"] is is_mismatch


@pytest.mark.parametrize(
    ("gradients", "is_mismatch"),
    [([1000, 1, 1, -1e-4, 0], False), ([1000, 1, 2, 1e-4, 0], True), ([1000, 1, float("nan"), 1e-4, 0], True)],
)
def test_a_large_gradient_does_not_hide_a_wrong_one_and_rounding_is_no_mismatch(gradients, is_mismatch):
    stocks = [[1.0], [1000.0], [1.0], [1.0], [1e-4], [0.0]]
    plugin = {"samples": [[1.0], *([float(each)] for each in gradients)]}
    agreement.compare(plugin, {"samples": stocks, "exact_samples": stocks})
    assert plugin["mismatch"] is is_mismatch


class TwoHeads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = torch.nn.ModuleList([torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)])

    def forward(self, x):
        return [head(x) for head in self.heads]


@pytest.mark.parametrize("training", [True, False])
def test_a_half_precision_model_with_an_unused_output_is_compared_with_fp32(training):
    model, inputs = TwoHeads().bfloat16().train(training), {"x": torch.randn(4, 8).bfloat16()}
    compiled = torch.compile(model, backend="aot_eager")
    samples = agreement.samples(model, functools.partial(models._step, model, compiled, inputs, False))
    plugin, stock = {"samples": samples}, {"samples": samples, "exact_samples": models._samples_in_fp32(model, inputs)}
    agreement.compare(plugin, stock)
    assert len(stock["distances_from_fp32"]) == (3 if training else 1)
    assert all(0 < each < 0.01 for each in stock["distances_from_fp32"])
    assert model.heads[0].weight.dtype == torch.bfloat16


@pytest.mark.parametrize(
    "case", {(each.kind, each.dynamic): each for each in cases.CASES}.values(), ids=lambda each: each.name
)
def test_every_kind_of_case_is_one_graph(case):
    inputs = case.inputs("meta")
    compiled = operators.outputs(operators.compiled_copy(case, backend="eager"), inputs)
    assert [each.shape for each in compiled] == [each.shape for each in operators.outputs(case.function, inputs)]


def test_the_plot_survives_a_failed_case(tmp_path):
    plot(report(error="out of memory"), tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
def test_bench_times_without_graphs_and_survives_a_case_that_cannot_run(tmp_path):
    path = tmp_path / "results.json"
    arguments = [
        "bench",
        "rms 512x1024 fp16",
        "ln 4000000x400000",
        "--peers",
        "copy",
        "plugin",
        "--timing",
        "queue",
    ]
    assert main([*arguments, "--workers", "2", "--json", str(path), "--check"]) == 1
    fine, huge = (row["peers"]["plugin"] for row in json.loads(path.read_text())["rows"])
    assert fine["forward_us"] > 0 and len(fine["plans"]) == 2
    assert "out of memory" in huge["error"]
