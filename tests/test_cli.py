import json
import os
import subprocess
import sys

import pytest
import torch
from harness import DEVICE, generate, python
from spellings import layer_norm, llama

from inductor_xpu_norm import doctor
from inductor_xpu_norm.cli import main
from inductor_xpu_norm.heuristics import Problem

PLAN = [
    "plan",
    "--device",
    "arc-b580",
    "--op",
    "layer_norm",
    "--shape",
    "128,197,384",
    "--dtype",
    "bf16",
    "--json",
]


def output(capsys, *arguments):
    assert main(arguments) == 0
    return capsys.readouterr().out


def test_plan_as_json(capsys):
    plans = json.loads(output(capsys, *PLAN))
    assert (plans["forward"]["strategy"], plans["backward"]["strategy"]) == ("resident_rows", "two_stage")
    for direction in ("forward", "backward"):
        assert all(plans[direction][key] > 0 for key in ("num_warps", "warp_size", "programs"))


def test_plan_gives_a_reason_for_each_choice(capsys):
    text = output(capsys, *PLAN[:-1])
    assert all(text.count(f"  {choice}:") == 2 for choice in ("strategy", "warps", "registers", "programs"))


@pytest.mark.parametrize(
    "spelled",
    [
        ["--shape", "128x197x384"],
        ["--shape", "[128, 197, 384]"],
        ["--shape", "torch.Size([128, 197, 384])"],
        ["--shape", "128", "197", "384"],
        ["--shape", "128,", "197,", "384"],
        ["--dtype", "BFloat16"],
        ["--dtype", "torch.bfloat16"],
        ["--op", "LayerNorm"],
        ["--device", "Intel(R) Arc(TM) B580 Graphics"],
        ["--device", "B580"],
    ],
    ids=" ".join,
)
def test_input_as_people_type_it(capsys, spelled):
    assert output(capsys, *PLAN, *spelled) == output(capsys, *PLAN)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*PLAN, "--device", "b999"], "unknown device 'b999'; choose from max-1550, max-1100"),
        ([*PLAN, "--dtype", "int8"], "unknown dtype 'int8'; choose from bf16, fp16, fp32"),
        ([*PLAN, "--op", "softmax"], "choose from layer_norm, rms_norm"),
        ([*PLAN, "--op", "group_norm"], "197 channels do not divide into 32 groups"),
        ([*PLAN, "--op", "GroupNorm", "--shape", "4,64"], "at least 3 dimensions"),
        (["fit", "no-such-sweep.json"], "cannot read no-such-sweep.json"),
        (["fit", __file__], "is not what this version's `bench --sweep --json` writes"),
        ([*PLAN, "--shape", "128,0"], "bad shape '128,0'"),
        ([*PLAN, "--shape", "1.5x64"], "bad shape"),
        ([*PLAN, "--shape", "999999999x999999999"], "more than 2^48 elements"),
        ([*PLAN, "--shape", "64,3"], "left to stock"),
        (["bench", "fast"], "unknown group 'fast'"),
        (["bench", "adaln 64x64"], "at least 3 dimensions"),
        (["bench", "--peers", "apex"], "unknown peer 'apex'; choose from copy, eager"),
        (["bench", "--json", "no/such/folder.json"], "there is no folder"),
    ],
)
def test_bad_input_gets_one_line(capsys, arguments, message):
    assert main(arguments) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1


def test_help_and_plan_do_not_import_torch(tmp_path):
    python(
        f"import sys\nfrom inductor_xpu_norm.cli import main\nmain({PLAN})\nassert 'torch' not in sys.modules",
        cwd=tmp_path,
    )


@pytest.mark.parametrize(("op", "function"), [("layer_norm", layer_norm), ("rms_norm", llama)])
def test_plan_describes_the_problem_that_compiling_does(op, function):
    inputs = [torch.zeros(size, dtype=torch.bfloat16, requires_grad=True) for size in ((600, 384), 384, 384)]
    _, outcome = generate(function, *inputs)
    assert [each.problem for each in outcome.kernels] == [
        make(op, 600, 384, 2) for make in (Problem.forward, Problem.backward)
    ]


@pytest.mark.parametrize(
    ("op", "norm"),
    [
        ("group_norm", torch.nn.GroupNorm(4, 40)),
        ("instance_norm", torch.nn.InstanceNorm2d(40, affine=True)),
        ("batch_norm", torch.nn.BatchNorm2d(40)),
    ],
)
def test_so_it_does_for_images(capsys, op, norm):
    _, outcome = generate(norm, torch.zeros(6, 40, 16, 20, requires_grad=True))
    assert [each.problem for each in outcome.kernels] == [
        Problem.of_image(op, (6, 40, 16, 20), 4, 4, False, is_backward) for is_backward in (False, True)
    ]
    plans = json.loads(output(capsys, *PLAN, "--op", op, "--shape", "1,128,1024,1024", "--channels-last"))
    assert plans["forward"]["strategy"] == plans["backward"]["strategy"] == "split_rows"


@pytest.mark.skipif(DEVICE != "cpu", reason="this machine has a GPU")
def test_bench_says_so_without_a_gpu(capsys):
    assert main(["bench"]) == 2
    assert "no XPU or CUDA device" in capsys.readouterr().err


def test_demo(tmp_path):
    code = "import sys\nfrom inductor_xpu_norm.cli import main\nsys.exit(main(['demo']))"
    text = python(code, cwd=tmp_path, TRITON_INTERPRET=None).stdout
    assert "5 of 5 norms run as our kernels" in text and "resident_rows" in text


@pytest.mark.parametrize(
    ("versions", "environment", "is_xpu_build", "fix"),
    [
        ({"torch": "2.10.0"}, {}, False, "install a release from 2.11"),
        ({}, {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}, False, "inductor_xpu_norm.install()"),
        ({"triton": "3.6.0", "triton-xpu": "3.6.0"}, {}, True, "--force-reinstall triton-xpu==3.6.0"),
        ({"intel-extension-for-pytorch": "2.8.0"}, {}, False, "pip uninstall intel-extension-for-pytorch"),
    ],
)
def test_doctor_names_the_fix(versions, environment, is_xpu_build, fix):
    (fault,) = doctor.installation_faults({"torch": "2.11.0+xpu"} | versions, environment, is_xpu_build)
    assert fix in fault
    assert not list(doctor.installation_faults({"torch": "2.16.0", "triton-xpu": "3.9.0"}, {}, True))


@pytest.mark.skipif(os.name == "nt", reason="programs have other names")
def test_doctor_names_the_system_tools_that_are_missing(tmp_path):
    environment = {"PATH": str(tmp_path)}
    assert "MSVC" in next(doctor.missing_tools("Windows", environment))
    for tool, fix in (("g++", "package g++"), ("ocloc", "intel-ocloc")):
        assert fix in next(doctor.missing_tools("Linux", environment))
        (tmp_path / tool).touch(0o755)
    assert not list(doctor.missing_tools("Linux", environment))


def test_a_closed_pipe_is_no_traceback(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "inductor_xpu_norm", *PLAN]
    assert not subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, cwd=tmp_path).stderr
    os.close(writer)
