"""The sub-group size, the register mode and the shortlist reach Triton and Inductor's autotuner."""

import contextlib
import dataclasses
import warnings
from unittest import mock

import pytest
import torch
from harness import DEVICE, backend, compare, generate, python, randn
from spellings import layer_norm
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.virtualized import V

from inductor_xpu_norm import config
from inductor_xpu_norm.heuristics import PROFILES, LaunchConfig, Problem, candidates, plan
from inductor_xpu_norm.lowering import compat, runtime
from inductor_xpu_norm.lowering.offline import backend as offline
from inductor_xpu_norm.lowering.runtime import IDLE_GRID, XpuAutotuner

BUILD = """
import sys, torch
from unittest import mock
from harness import generate
from spellings import layer_norm
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import triton_heuristics

inputs = [torch.zeros(size, dtype=torch.bfloat16, requires_grad=True) for size in ((4096, 768), 768, 768)]
kernel = generate(layer_norm, *inputs, profile="max-1550")[1].kernels[1]
assert kernel.plan.registers.large_grf and len(kernel.plan.configs) > 1
for kernel_format in ("zebin", "spv"):
    seen = []

    def intel_compile(source, target, options):
        seen.append(options)
        assert target.arch["x"] and not target.arch["has_2d_block_io"], target
        if len(seen) == 1:
            raise RuntimeError("Internal Triton ZEBIN codegen error")
        return mock.MagicMock(hash="00")

    with (
        mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"),
        mock.patch.object(triton_heuristics, "XPU_KERNEL_FORMAT", kernel_format),
        mock.patch.object(triton_heuristics, "TritonCompileResult"),
        mock.patch.object(triton_heuristics.StaticTritonCompileResult, "can_statically_launch", return_value=None),
        mock.patch("triton.compile", intel_compile),
        mock.patch("triton.compiler.make_backend", lambda _: mock.Mock(properties={"has_2d_block_io": True, "x": 1})),
    ):
        autotuner = PyCodeCache.load(kernel.rendering.launches[0].source + f"# {kernel_format}").xpu_norm_kernel
        autotuner._precompile_worker()
    assert len(autotuner.compile_results) == len(kernel.plan.configs) - 1, "the failed config is skipped"
    for options, config in zip(seen, kernel.plan.configs, strict=True):
        wanted = {"warp_size": kernel.plan.warp_size, "grf_mode": "256", "num_warps": config.num_warps}
        assert wanted.items() <= options.items(), options
        assert options.get("generate_native_code", False) == (kernel_format == "zebin")
"""


def test_options_reach_intels_triton_in_both_kernel_formats(tmp_path):
    python(BUILD, cwd=tmp_path, TRITON_INTERPRET=None)


@contextlib.contextmanager
def mocked_driver(stage, failing):
    """Our kernels go through the autotuner's build, load and launch. At `stage`, the first `failing` configs fail."""
    launched = []

    def fail_if(now, autotuner, config):
        if now == stage and autotuner.shortlist.index(config) < failing:
            raise RuntimeError(f"ZE_RESULT_ERROR at {stage}")

    def build(autotuner, config, **_):
        fail_if("build", autotuner, config)

        def launch(*arguments, stream):
            fail_if("launch", autotuner, config)
            if arguments[-3:] != IDLE_GRID:
                launched.append(autotuner.shortlist.index(config))
            autotuner.fn[arguments[-3:]](*arguments[:-3], **config.kwargs)

        launch.config = config
        return mock.Mock(config=config, make_launcher=lambda: fail_if("load", autotuner, config) or launch)

    def load(module):
        for kernel in list(vars(module).values()):
            if isinstance(kernel, XpuAutotuner):
                kernel.shortlist = list(kernel.configs)
                kernel._precompile_worker()
                kernel._make_launchers()
        return module

    def run(autotuner, *arguments, stream):
        autotuner.launchers[0](*arguments, stream=stream)

    with (
        mock.patch.object(CachingAutotuner, "_precompile_config", build),
        mock.patch.object(CachingAutotuner, "get_device_interface", mock.MagicMock()),
        mock.patch("torch._dynamo.device_interface.DeviceGuard", mock.MagicMock()),
        mock.patch.object(XpuAutotuner, "run", run),
        mock.patch.object(runtime, "torch", mock.Mock(empty=lambda size, device: torch.empty(size))),
        mock.patch.object(offline, "_with_few_programs", load),
    ):
        PyCodeCache.cache_clear()
        yield launched
    PyCodeCache.cache_clear()


@pytest.mark.skipif(DEVICE != "cpu", reason="the mocked driver launches in the interpreter")
@pytest.mark.parametrize("failing", [1, 99], ids=["the first config", "every config"])
@pytest.mark.parametrize("stage", ["build", "load", "launch"])
def test_a_fault_in_intels_driver_ends_in_a_right_result(stage, failing):
    with (
        mocked_driver(stage, failing) as launched,
        config.patch(strict=False),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        compare(torch.compile(layer_norm, backend=backend("arc-b580")), layer_norm, [randn(40, 256, grad=False)])
    ours = [str(each.message) for each in caught if "inductor-xpu-norm" in str(each.message)]
    assert (launched, len(ours)) == (([1], 0) if failing == 1 else ([], 1)), ours
    assert all(f"ZE_RESULT_ERROR at {stage}" in message for message in ours)


def test_more_than_32_warps_forbid_a_rebuild_with_the_large_register_file():
    base = plan(PROFILES["arc-b580"], Problem.forward("rms_norm", 4096, 128, 2))
    for warps, mode in ((32, "default"), (64, "128")):
        with_runner_up = dataclasses.replace(base, configs=(*base.configs, LaunchConfig(1, warps)))
        assert compat.backend_options("xpu", with_runner_up, False)["grf_mode"] == mode


@pytest.mark.parametrize(("kernel_format", "is_large"), [("zebin", True), ("spv", False)])
def test_a_package_that_is_built_as_it_loads_needs_no_register_mode(kernel_format, is_large):
    with (
        V.set_graph_handler(mock.Mock(cpp_wrapper=True)),
        mock.patch("torch._inductor.utils.XPU_KERNEL_FORMAT", kernel_format),
    ):
        profile = compat.usable(PROFILES["max-1550"])
    problem = Problem.backward("layer_norm", 65536, 16384, 2)
    assert any(each.registers.large_grf for each in candidates(profile, problem)) == is_large


def shortlist(profile, **options):
    torch._dynamo.reset()
    return generate(layer_norm, torch.zeros(4096, 256), profile=profile, **options)[1].kernels[0].plan.configs


def test_the_shortlist_follows_the_device_and_the_switches():
    usual = shortlist("max-1550")
    assert len(usual) == 4 and len(shortlist("h100")) == 1
    assert shortlist("max-1550", options={"deterministic": True}) == usual[:1]
    assert all(len(shortlist(profile, mode="max-autotune")) > 4 for profile in ("max-1550", "h100"))
    torch.use_deterministic_algorithms(True)
    try:
        assert shortlist("max-1550") == usual[:1]
    finally:
        torch.use_deterministic_algorithms(False)


def test_no_fp64_on_a_device_without_it():
    inputs = [torch.zeros(size, requires_grad=True) for size in ((600, 100), 100, 100)]
    for source in generate(layer_norm, *inputs, profile="arc-a770")[0]:
        assert "xpu_norm" in source and "float64" not in source and "'fp64'" not in source


def test_trial_runs_do_not_overwrite_an_input_that_an_output_took_over():
    _, outcome = generate(
        lambda x, m: layer_norm(x @ m) @ m, torch.zeros(600, 64), torch.zeros(64, 64), profile="max-1550"
    )
    (launch,) = outcome.kernels[0].rendering.launches
    stored = [argument.name for argument in launch.arguments if argument.name.startswith("out_ptr")]
    assert launch.inductor_meta["mutated_arg_names"] == stored != []
