"""Compile generated kernels for an H100 on a machine without one."""

import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import triton
from torch._inductor.codecache import PyCodeCache
from triton.backends.compiler import GPUTarget

from inductor_xpu_norm.lowering.codegen.render import KERNEL_NAME


def compile_for_sm90(launch):
    """The first config of a launch. This needs a process in which Triton does not interpret."""
    with mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"):
        autotuner = getattr(PyCodeCache.load(launch.source), KERNEL_NAME)
    config, meta = autotuner.configs[0], launch.triton_meta
    source = triton.compiler.ASTSource(autotuner.fn, meta["signature"], config.kwargs, meta["configs"][0])
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages, "sanitize_overflow": False}
    return triton.compile(source, GPUTarget("cuda", 90, 32), options | meta.get("backend_options", {}))


def registers_and_stack(kernel):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    return tuple(int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
