import dataclasses
import json
import random
from pathlib import Path
from statistics import geometric_mean

import pytest

from inductor_xpu_norm import fit
from inductor_xpu_norm.cli import main
from inductor_xpu_norm.heuristics import PROFILES, Problem, candidates, planner, records
from inductor_xpu_norm.heuristics.cost import H100_COSTS, Costs

SWEEPS = sorted((Path(__file__).parent.parent / "tools" / "sweeps").glob("h100-*.json"))


def regret(sweeps, costs):
    return geometric_mean(each.regret(costs) for each in sweeps)


def test_the_shipped_costs_come_from_the_committed_sweeps(tmp_path):
    assert main(["fit", *map(str, SWEEPS), "--json", str(tmp_path / "costs.json")]) == 0
    fitted = Costs(**json.loads((tmp_path / "costs.json").read_text())["costs"])
    sweeps = [each for path in SWEEPS for each in fit.read(path)]
    # Rounding differs between builds of numpy, and the objective is flat near its least.
    assert regret(sweeps, fitted) == pytest.approx(regret(sweeps, H100_COSTS), abs=0.01)
    assert regret(sweeps, H100_COSTS) < regret(sweeps, Costs())


def test_a_fit_finds_the_choices_of_a_device_with_other_costs():
    profile = PROFILES["arc-b580"]
    true = dataclasses.replace(profile, costs=Costs(launch=9, barrier=0.6, op=0.0006))
    sweeps = []
    for rows, width in ((8, 40000), (300, 768), (20000, 384), (40, 8192), (5000, 3072), (100, 20000)):
        for problem in (make("layer_norm", rows, width, 2) for make in (Problem.forward, Problem.backward)):
            plans = random.Random(0).choices(candidates(profile, problem), k=30)
            sweeps.append(fit.Swept(profile, problem, plans, [planner.score(true, problem, each) for each in plans]))
    assert regret(sweeps, fit.fit(sweeps)) < 1.005 < regret(sweeps, Costs())


def test_records_keep_everything_but_the_costs():
    profile, problem = PROFILES["max-1550"], Problem.of_image("group_norm", (2, 320, 64, 64), 2, 32, True, True)
    plan = candidates(profile, problem, "split")[0]
    stored = json.loads(json.dumps([records.of(profile), records.of(problem), records.of_plan(plan)]))
    assert records.profile_from(stored[0]) == profile and records.problem_from(stored[1]) == problem
    assert records.plan_from(records.PLAN_FIELDS, stored[2]) == plan


@pytest.mark.parametrize(("key", "value"), [("rows", None), ("width", "wide"), ("rows", 0), ("loads", [])])
def test_a_damaged_sweep_is_refused_by_name(tmp_path, capsys, key, value):
    report = json.loads(SWEEPS[0].read_text())
    report["rows"][0]["problem"][key] = value
    report["rows"][0]["us"][0] = float("inf")
    (tmp_path / "sweep.json").write_text(json.dumps(report))
    assert main(["fit", str(tmp_path / "sweep.json")]) == 2
    assert "sweep.json" in capsys.readouterr().err
