"""`tune` against simulated cards, whose times come from the cost model under other costs."""

import dataclasses
import functools
import json
import math
import random
import time
from statistics import geometric_mean
from unittest import mock

import pytest
import torch

from inductor_xpu_norm import tuning_file
from inductor_xpu_norm.bench import cases, sharing, timing, workers
from inductor_xpu_norm.bench.sweep import SweepJob
from inductor_xpu_norm.cli import main
from inductor_xpu_norm.heuristics import PROFILES, Problem, plan, planner, records
from inductor_xpu_norm.lowering import profiles
from inductor_xpu_norm.lowering.verify import selfcheck
from inductor_xpu_norm.parsing import ITEMSIZES
from inductor_xpu_norm.tune.session import Session

B580 = PROFILES["arc-b580"]
WIDE_BACKWARD = "the backward of large wide rows"


def problem_of(case, direction):
    """The plain norm of that size."""
    words, size, is_backward = set(case.kind.split("_")), ITEMSIZES[case.dtype], direction == "backward"
    if words & {"gn", "in", "bn"}:
        op = "group_norm" if "gn" in words else "batch_norm" if "bn" in words else "instance_norm"
        return Problem.of_image(op, case.shape, size, 32, case.channels_last, is_backward)
    is_strided = bool(words & {"nchw", "channel"})
    width = case.shape[1 if is_strided else -1]
    make = Problem.backward if is_backward else Problem.forward
    problem = make("rms_norm" if "rms" in words else "layer_norm", math.prod(case.shape) // width, width, size)
    return dataclasses.replace(problem, transposed_bytes=problem.element_bytes * is_strided)


@dataclasses.dataclass
class SimulatedCard:
    truth: object
    stock_wins: tuple = ()
    jobs_in_time: int = 40  # of each stream
    errors: dict = dataclasses.field(default_factory=dict)  # by case
    dice: random.Random = dataclasses.field(default_factory=lambda: random.Random(0))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def stream(self, jobs, until):
        for job, _ in zip(jobs, range(self.jobs_in_time), strict=False):
            if job.case.name in self.errors:
                yield job, {"error": self.errors[job.case.name]}
            elif isinstance(job, SweepJob):
                yield job, {each: self.sweep(job, problem_of(job.case, each)) for each in job.case.directions}
            else:
                yield job, {f"{each}_us": self.operator(job, each) for each in job.case.directions}

    def time(self, problem, chosen):
        return planner.microseconds(self.truth, problem, chosen) * self.dice.lognormvariate(0, 0.003)

    def sweep(self, job, problem):
        plans = job.spread.of(job.profile, problem)
        times = [self.time(problem, each) for each in plans]
        return {"problem": records.of(problem), "plans": [*map(records.of_plan, plans)], "us": times}

    def operator(self, job, direction):
        if job.peer == "copy":
            return self.truth.costs.launch + job.case.floor_bytes[0] / self.truth.bandwidth_gbs / 1e3
        problem = problem_of(job.case, direction)
        kind = problem.kind(direction == "backward")
        if job.peer == "stock" or kind in job.profile.left_to_stock:
            return self.time(problem, plan(self.truth, problem)) * (0.7 if kind in self.stock_wins else 1.5)
        return self.time(problem, plan(job.profile, problem))


def with_costs(profile, **changes):
    return dataclasses.replace(profile, costs=dataclasses.replace(profile.costs, **changes))


def tune(card, profile=B580):
    return Session(card, profile, profile, "queue").run(time.time() + 300)


def unseen_plans(profile):
    unseen = cases.select(["tune-trials"])
    return [plan(profile, problem_of(case, each)) for case in unseen for each in case.directions]


def share(profile, has):
    plans = unseen_plans(profile)
    return sum(map(has, plans)) / len(plans)


@functools.cache
def contrary_card():
    """It favours the sub-group size and the register file that the built-in costs mostly avoid."""
    mostly_narrow = share(B580, lambda each: each.warp_size == 16) > 0.5
    truth = with_costs(B580, narrow_warps=1.6 if mostly_narrow else 0.6, large_registers=0.7, launch=6)
    card = SimulatedCard(dataclasses.replace(truth, bandwidth_gbs=400), stock_wins=(WIDE_BACKWARD,))
    return 32 if mostly_narrow else 16, tune(card)


def test_it_switches_to_the_sub_group_size_and_register_file_that_the_card_favours():
    size, outcome = contrary_card()
    for has in (lambda each: each.warp_size == size, lambda each: each.registers.large_grf):
        assert share(B580, has) <= 0.5 and share(outcome.profile, has) >= 0.85
    assert outcome.objection is None and outcome.speedup_over("before") > 1.3


def test_it_measures_bandwidth_and_launch_cost():
    profile = contrary_card()[1].profile
    assert profile.bandwidth_gbs == 400 and profile.costs.launch == pytest.approx(6, rel=0.3)


def test_only_the_kind_on_which_stock_wins_is_handed_back():
    assert contrary_card()[1].profile.left_to_stock == (WIDE_BACKWARD,)


def test_it_recovers_from_costs_that_are_off_by_up_to_four_times():
    truth, dice = PROFILES["h100"], random.Random(1)
    wrong = with_costs(truth, **{k: v * 4 ** dice.uniform(-1, 1) for k, v in dataclasses.asdict(truth.costs).items()})
    problems = [problem_of(case, each) for case in cases.select(["tune-trials"]) for each in case.directions]

    def loss(profile):
        time = functools.partial(planner.microseconds, truth)
        return geometric_mean(time(each, plan(profile, each)) / time(each, plan(truth, each)) for each in problems)

    assert loss(tune(SimulatedCard(truth), wrong).profile) < 1.01 < 1.03 < loss(wrong)


def test_no_fitted_problem_is_a_trial():
    assert not {case.name for case in cases.select(["tune"])} & {case.name for case in cases.select(["tune-trials"])}


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command on a simulated card, with a file from an earlier run in place."""
    file = tmp_path / "data" / "tuning.json"
    monkeypatch.setenv("INDUCTOR_XPU_NORM_TUNING", str(file))
    monkeypatch.setattr(timing, "gpu", lambda: torch.device("xpu", 0))
    monkeypatch.setattr(profiles, "gpus", lambda: [torch.device("xpu", 0)])
    monkeypatch.setattr(profiles, "built_in", lambda _: B580)
    monkeypatch.setattr(selfcheck, "is_trusted", lambda _: True)
    monkeypatch.setattr(sharing, "environment", lambda _: {"device": "Arc B580", "versions": {"driver": "1.6"}})
    tuning_file.save(tuning_file.Tuning.of(B580, {}))
    before = file.read_bytes()

    def run(card, *arguments):
        with mock.patch.object(workers, "Pool", lambda _: card):
            code = main(["tune", "--workers", "1", *map(str, arguments)])
        return code, capsys.readouterr().out, file.read_bytes() != before

    return run


def test_a_better_result_is_kept_used_and_reported(command, tmp_path):
    card = SimulatedCard(with_costs(B580, large_registers=0.6), jobs_in_time=9)
    code, printed, has_changed = command(card, "--json", tmp_path / "t.json", "--markdown", tmp_path / "t.md")
    assert (code, has_changed) == (0, True) and "The result is kept" in printed
    assert profiles.profile_of(torch.device("xpu", 0)).costs.large_registers < 0.8
    report, page = json.loads((tmp_path / "t.json").read_text()), (tmp_path / "t.md").read_text()
    assert report["kept"] and all(each["after"] < each["stock"] for each in report["trials"])
    assert "driver 1.6" in page and "ln 14000x768 bf16 backward" in page and str(tmp_path) not in page


@pytest.mark.parametrize(
    ("changes", "code", "cause"),
    [
        ({}, 0, "no better than what was there"),
        ({"jobs_in_time": 3}, 1, "larger --budget"),
        ({"jobs_in_time": 0}, 1, "larger --budget"),
        ({"errors": {"ln 20000x512 bf16": "mismatch between the first choice and another"}}, 1, "wrong result"),
    ],
)
def test_any_other_result_leaves_the_file_alone(command, changes, code, cause):
    result = command(SimulatedCard(B580, **{"jobs_in_time": 6} | changes))
    assert result[0] == code and cause in result[1] and not result[2]


def test_an_interrupted_run_loses_nothing(command):
    card = SimulatedCard(B580)
    with mock.patch.object(card, "sweep", side_effect=KeyboardInterrupt):
        assert command(card)[::2] == (130, False)


@pytest.mark.parametrize("budget", ["5", "soon", "-3m", "100h", "1e9", ""])
def test_a_bad_budget_is_refused(budget, capsys):
    assert main(["tune", f"--budget={budget}"]) == 2 and repr(budget) in capsys.readouterr().err


@pytest.mark.gpu
def test_it_runs_on_a_real_card(tmp_path, monkeypatch):
    monkeypatch.setenv("INDUCTOR_XPU_NORM_TUNING", str(tmp_path / "tuning.json"))
    main(["tune", "--budget", "45s", "--workers", "2", "--json", str(tmp_path / "t.json")])
    report = json.loads((tmp_path / "t.json").read_text())
    assert not report["failures"] and report["kept"] == (tmp_path / "tuning.json").exists()
