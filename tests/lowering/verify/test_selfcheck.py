import dataclasses
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from harness import DEVICE, Compiled, backend, python

from inductor_xpu_norm import heuristics, offline_backend, templates
from inductor_xpu_norm.lowering import decisions, identity
from inductor_xpu_norm.lowering.codegen import emit
from inductor_xpu_norm.lowering.profiles import profile_of
from inductor_xpu_norm.lowering.verify import selfcheck, trials

XPU = torch.device("xpu", 7)


def test_it_passes_and_notices_a_fault_that_only_a_runner_up_has():
    arguments = torch.device(DEVICE), backend("arc-b580"), [dataclasses.replace(trials.TRIALS[0], shape=(20, 96))]
    assert trials.compare_with_eager(*arguments) == trials.PASSED
    render = emit.render

    def with_a_wrong_width(program, problem, plan, *rest):
        is_first = plan.configs == heuristics.candidates(profile, problem, "resident")[0].configs
        return render(program if is_first else dataclasses.replace(program, width="64"), problem, plan, *rest)

    profile = heuristics.PROFILES["arc-b580"] if DEVICE == "cpu" else profile_of(torch.device(DEVICE, 0))
    with mock.patch.object(emit, "render", with_a_wrong_width):
        assert "of its largest value, with its last runner-up" in trials.compare_with_eager(*arguments)


@pytest.mark.parametrize("profile", ["arc-b580", "arc-a770"])
def test_it_covers_every_strategy_and_template_in_few_builds(profile):
    with decisions.recording() as made, mock.patch.dict(trials._TOLERANCES, dict.fromkeys(trials._TOLERANCES, 2)):
        assert trials.compare_with_eager(torch.device("cpu"), offline_backend(profile, execute=False)) == trials.PASSED
    kernels = Compiled(made).kernels
    launches = {launch.source: launch for kernel in kernels for launch in kernel.rendering.launches}
    used = {launch.kernel.template for launch in launches.values()}
    pieces = {"module", "fragments", "streaming", "symbolic_width"}
    assert used | pieces == {file.name.split(".")[0] for file in Path(templates.__path__[0]).glob("*.jinja")}
    assert {kernel.plan.strategy.name for kernel in kernels} == set(heuristics.STRATEGIES)
    assert any("rrun" in source for source in launches) and len(launches) <= 45


@pytest.fixture
def child(tmp_path):
    """Stands in for the process that checks. Set its `code`, which gets the path of the verdict."""
    run = subprocess.run
    stand_in = mock.Mock(
        side_effect=lambda command, **options: run([sys.executable, "-c", stand_in.code, command[-1]], **options)
    )
    with (
        mock.patch.object(selfcheck.subprocess, "run", stand_in),
        mock.patch.object(selfcheck, "cache_dir", lambda: tmp_path),
        mock.patch.object(identity, "of_device", str),
    ):
        yield stand_in


def test_a_drivers_chatter_does_not_change_the_verdict(child, capsys):
    child.code = "import os, sys; open(sys.argv[1], 'w').write('passed'); "
    child.code += "os.write(1, b'\\xff'); os.write(2, b'\\xfe'); os.abort()"
    assert [selfcheck.verdict(XPU) for _ in range(2)] == [trials.PASSED] * 2
    assert child.call_count == capsys.readouterr().err.count("checking the templates on xpu:7") == 1


def test_a_mismatch_is_kept_and_warns(child):
    child.code = "import sys; open(sys.argv[1], 'w').write('it is off by 0.4')"
    assert selfcheck.verdict(XPU) == "it is off by 0.4"
    with pytest.warns(UserWarning, match="failed its self-check on xpu:7.*off by 0.4"):
        assert not selfcheck.is_trusted(XPU)
    assert child.call_count == 1


@pytest.mark.parametrize(
    ("code", "ending"),
    [("import os; os.write(2, b'\\xff'); exit(3)", "code 3"), ("import time; time.sleep(9)", "Timeout")],
)
def test_a_crash_or_a_timeout_is_paid_for_once_a_day(child, code, ending, tmp_path, monkeypatch):
    monkeypatch.setattr(selfcheck, "_TIMEOUT_SECONDS", 9 if ending == "code 3" else 0.2)
    child.code = code
    assert all(ending in selfcheck.verdict(XPU) for _ in range(3)) and child.call_count == 1
    os.utime(*tmp_path.glob("*/*.unfinished"), (0, 0))
    assert ending in selfcheck.verdict(XPU) and child.call_count == 2
    monkeypatch.setattr(selfcheck, "_TIMEOUT_SECONDS", 9)
    child.code = "import sys; open(sys.argv[1], 'w').write('passed')"
    assert selfcheck.verdict(XPU, again=True) == selfcheck.verdict(XPU) == trials.PASSED


@pytest.mark.gpu
def test_processes_that_start_together_share_one_self_check(tmp_path):
    code = """
import torch
from harness import check, randn
from spellings import layer_norm
check(layer_norm, randn(8, 64))
"""

    def start(number):
        (folder := tmp_path / str(number)).mkdir()
        settings = {
            "INDUCTOR_XPU_NORM_SELF_CHECK_CUDA": 1,
            "TORCHINDUCTOR_FX_GRAPH_CACHE": 0,
        }
        return python(code, cwd=folder, TORCHINDUCTOR_CACHE_DIR=tmp_path / "cache", **settings).stderr

    with ThreadPoolExecutor(3) as threads:
        assert "".join(threads.map(start, range(3))).count("checking the templates") == 1
    assert [each.read_text() for each in tmp_path.glob("cache/inductor_xpu_norm/*.txt")] == ["passed"]
