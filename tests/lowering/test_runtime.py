"""The sub-group size, the register mode and the shortlist reach Triton and Inductor's autotuner."""

from unittest import mock

import pytest
import torch
from harness import generate, python
from spellings import layer_norm
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from inductor_xpu_norm.lowering.runtime import XpuAutotuner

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
        if len(seen) == 1:
            raise RuntimeError("Internal Triton ZEBIN codegen error")
        return mock.MagicMock(hash="00")

    with (
        mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"),
        mock.patch.object(triton_heuristics, "XPU_KERNEL_FORMAT", kernel_format),
        mock.patch.object(triton_heuristics, "TritonCompileResult"),
        mock.patch.object(triton_heuristics.StaticTritonCompileResult, "can_statically_launch", return_value=None),
        mock.patch("triton.compile", intel_compile),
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


def test_a_config_that_fails_to_load_is_skipped():
    def load(self):
        if self.compile_results == ["broken"]:
            raise RuntimeError("ZE_RESULT_ERROR_MODULE_BUILD_FAILURE")
        self.launchers = [f"launch {each}" for each in self.compile_results]

    autotuner = object.__new__(XpuAutotuner)
    with mock.patch.object(CachingAutotuner, "_make_launchers", load):
        autotuner.compile_results, autotuner.launchers = ["broken", "a", "b"], []
        autotuner._make_launchers()
        assert autotuner.launchers == ["launch a", "launch b"]
        autotuner.compile_results, autotuner.launchers = ["broken", "broken"], []
        with pytest.raises(RuntimeError, match="BUILD_FAILURE"):
            autotuner._make_launchers()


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
