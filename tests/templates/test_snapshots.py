"""The generated code as readable files. Update them with EXPECTTEST_ACCEPT=1."""

import os
import re
from pathlib import Path

import expecttest
import pytest
import torch
from harness import generate, python

from inductor_xpu_norm.bench.cases import Case

PINNED = "2.11"
SNAPSHOTS = Path(__file__).parent.parent / "snapshots"
CASES = {
    "two_stage": ("ln 600x384", "h100", "max-1550"),
    "one_stage": ("add_rms 16x1024", "h100", "arc-b580"),
    "mixed_dtypes": ("ln_amp 600x256 fp32", "arc-a770"),
    "per_sample": ("adaln 4x64x128", "max-1550"),
    "strided": ("ln_nchw 2x32x16x16", "h100"),
    "looped": ("ln 2048x16384", "max-1550"),
    "group_split": ("conv_gn_silu 2x320x64x64 fp16 cl", "arc-b580"),
    "group_resident": ("gn_silu 64x128x8x8", "h100"),
    "batch": ("bn_relu 32x64x28x28 cl", "h100"),
    "split": ("rms 8x65536", "h100"),
}


def readable(kernel):
    lines = [f"# {kernel.direction}: {kernel.plan}"]
    for launch in kernel.rendering.launches:
        code = launch.source[launch.source.index("set_driver_to_gpu()") :].split("\n", 1)[1]
        options = f"    backend_options={launch.triton_meta.get('backend_options', {})},\n"
        lines.append(re.sub(r"    filename=.*\n.*\n.*\n", options, code))
    return "\n".join(lines)


@pytest.mark.skipif(not torch.__version__.startswith(PINNED), reason=f"snapshots are of torch {PINNED}")
@pytest.mark.parametrize(
    ("name", "profile"), [(name, profile) for name, (_, *profiles) in CASES.items() for profile in profiles]
)
def test_generated_code(name, profile):
    case = Case.parse(CASES[name][0])
    _, outcome = generate(case.function, *case.inputs("cpu"), profile=profile, dynamic=False)
    actual, path = "\n\n".join(map(readable, outcome.kernels)), SNAPSHOTS / f"{name}.{profile}.py.txt"
    if os.environ.get("EXPECTTEST_ACCEPT"):
        path.write_text(actual)
    expecttest.TestCase().assertMultiLineEqualMaybeCppStack(path.read_text(), actual)


SM_90 = """
import sys
from harness import generate
from sm90 import compile_for_sm90, registers_and_stack
from inductor_xpu_norm.bench.cases import Case
from inductor_xpu_norm.heuristics import candidates
from inductor_xpu_norm.lowering.codegen.render import render

for name in sys.argv[1:]:
    case = Case.parse(name)
    for kernel in generate(case.function, *case.inputs("cpu"), dynamic=False)[1].kernels:
        ranked = candidates(kernel.profile, kernel.problem)
        for plan in {(each.strategy, each.folds_combining, each.stages): each for each in reversed(ranked)}.values():
            for launch in render(kernel.program, kernel.problem, plan, kernel.environment).launches:
                built = compile_for_sm90(launch)
                assert plan != kernel.plan or registers_and_stack(built)[1] <= 64, f"{name} {launch.label} spills"
                print(launch.label)
"""


def test_every_template_compiles_for_sm_90(tmp_path):
    names = [
        "ln 600x384 bf16 dyn",
        "ln 16x1000",
        "adaln 4x64x128",
        "ln_nchw 2x32x16x16",
        "rms 100x24576",
        "ln 600x768 dynwidth",
        "gn_add_silu 2x96x32x32",
        "conv_gn_silu 2x128x32x32 cl dynimage",
    ]
    built = python(SM_90, *names, cwd=tmp_path, TRITON_INTERPRET=None).stdout.split()
    rows = {f"{label}_rows" for label in ("resident", "strided", "looped", "split", "combine")}
    sums = {f"{label}two_stage" for label in ("", "strided_", "reread_", "split_")}
    assert set(built) >= {*rows, *sums, "one_stage", "finish_sums"}


SYMBOLIC_ROWS = """
from harness import generate
from sm90 import compile_for_sm90
from inductor_xpu_norm.bench.cases import Case

case = Case.parse("ln_nchw 500x96x14x14 bf16 dyn")
for kernel in generate(case.function, *case.inputs("cpu"), dynamic=False)[1].kernels:
    print(compile_for_sm90(kernel.rendering.launches[0]).asm["ptx"].count("st.global.v2.b32"))
"""


def test_a_symbolic_batch_keeps_the_vectors_that_its_positions_allow(tmp_path):
    forward, backward = map(int, python(SYMBOLIC_ROWS, cwd=tmp_path, TRITON_INTERPRET=None).stdout.split())
    assert forward and backward
