"""Build a Triton kernel with Intel's tools, read its resources, and run its SPIR-V on the CPU.

These functions run in worker processes, where Intel's Triton stands in for torch's.
"""

from __future__ import annotations

import collections
import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import types
import warnings
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

_tools = Path()
_HEADER = """
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from triton.language import math as tl_math
from triton.language.extra import libdevice
"""
_LOAD_BYTES = {"d8u32": 1, "d16u32": 2, "d32": 4, "d32x2": 8, "d64": 8, "d32x3": 12, "d32x4": 16, "d64x2": 16}


@dataclass(frozen=True)
class Kernel:
    name: str
    functions: str  # the source of the kernel and its helpers, without Inductor's decorator
    signature: tuple[tuple[str, str], ...]
    aligned: tuple[int, ...]
    constants: tuple[tuple[str, int], ...]
    num_warps: int
    warp_size: int
    large_grf: bool


@dataclass(frozen=True)
class Resources:
    spill_bytes: int  # for each hardware thread
    registers: int
    threads_per_engine: int
    simd: int
    loop_barriers: int  # in one step of the outermost loop
    shared_bytes: int
    load_bytes: int  # for each lane, in the messages that carry the most data


def start(tools: str) -> None:
    global _tools
    _tools = Path(tools).resolve()
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"
    os.environ["TRITON_CACHE_DIR"] = str(_tools / "cache")
    os.environ["OCL_ICD_VENDORS"] = str(_tools / "opencl/lib/libintelocl.so")
    warnings.filterwarnings("ignore", "Non-empty compiler output")
    sys.path.insert(0, str(_tools / "python"))
    from triton.backends import backends

    # This helper needs SYCL only to name the architecture, which does not change the SPIR-V.
    helper = types.SimpleNamespace(parse_device_arch=lambda _: "")
    backends["intel"].compiler.__init__.__globals__["compile_module_from_src"] = lambda *_: helper


def versions() -> str:
    packages = _tools / "versions"
    ocloc = " ".join(packages.read_text().split()) if packages.exists() else "your own ocloc"
    return f"triton-xpu {importlib.metadata.version('triton-xpu')}, {ocloc}"


@functools.lru_cache(256)
def _compile(kernel: Kernel) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget

    device = {
        "sub_group_sizes": [16, 32],
        "max_work_group_size": 1024,
        "has_bfloat16_conversions": True,
        "has_subgroup_2d_block_io": False,
        "has_subgroup_matrix_multiply_accumulate": True,
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.py")
        path.write_text(_HEADER + kernel.functions)
        spec: Any = importlib.util.spec_from_file_location("kernel", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        attributes = {(position,): [["tt.divisibility", 16]] for position in kernel.aligned}
        function = getattr(module, kernel.name)
        source = triton.compiler.ASTSource(function, dict(kernel.signature), dict(kernel.constants), attributes)
        # Triton 3.3 has the old name for the sub-group size.
        options = {
            "num_warps": kernel.num_warps,
            "threads_per_warp": kernel.warp_size,
            "sanitize_overflow": False,
        }
        return triton.compile(source, GPUTarget("xpu", device, kernel.warp_size), options)


def resources(kernel: Kernel, architecture: str) -> Resources:
    """A build takes seconds, and most kernels are the same as in the run before."""
    key = repr((kernel, architecture, versions(), Path(__file__).read_text()))
    path = _tools / "resources" / hashlib.sha256(key.encode()).hexdigest()
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(astuple(_build(kernel, architecture))))
        draft.replace(path)
    return Resources(*json.loads(path.read_text()))


def _build(kernel: Kernel, architecture: str) -> Resources:
    compiled = _compile(kernel)
    mode = "-cl-intel-256-GRF-per-thread" if kernel.large_grf else "-cl-std=CL3.0"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.spv").write_bytes(compiled.asm["spv"])
        for command in (
            f"compile -file k.spv -spirv_input -o k.bin -options {mode}",
            "disasm -file k.bin -dump out",
        ):
            arguments = [str(_tools / "ocloc"), *command.split(), "-device", architecture]
            subprocess.run(arguments, cwd=folder, check=True, capture_output=True)
        info = Path(folder, "out/.ze_info").read_text()
        assembly = Path(folder, f"out/.text.{kernel.name}.asm").read_text()

    def field(name: str) -> int:
        found = re.search(rf"{name}:\s+(\d+)", info)
        return int(found[1]) if found else 0

    traffic: collections.Counter[int] = collections.Counter()
    for message in re.findall(r"load\.ugm\.(\w+)\.a(?:64|32)(?!\S*(?:\.ss\[|bti\[255))", assembly):  # no spills
        traffic[_LOAD_BYTES.get(message, 0)] += _LOAD_BYTES.get(message, 0)
    return Resources(
        spill_bytes=field("spill_size"),
        registers=field("grf_count"),
        threads_per_engine=field("eu_thread_count"),
        simd=field("simd_size"),
        loop_barriers=_loop_barriers(compiled.asm["llir"]),
        shared_bytes=compiled.metadata.shared,
        load_bytes=max(traffic, key=lambda size: (traffic[size], size), default=0),
    )


def least_spilling(configs: list[Kernel], architecture: str) -> tuple[Resources, int]:
    """Stock's best config with the small register file, and its spill with the large one."""
    small = [resources(kernel, architecture) for kernel in configs]
    best = min(small, key=lambda each: each.spill_bytes)
    large = [resources(replace(kernel, large_grf=True), architecture) for kernel in configs if best.spill_bytes]
    return best, min((each.spill_bytes for each in large), default=0)


def _loop_barriers(llvm: str) -> int:
    """The most barriers among blocks that can reach each other, which is to say in one loop nest."""
    import networkx

    body = llvm[llvm.index("define spir_kernel") :].split("\n}\n")[0]
    parts = re.split(r"^([\w.$-]+):.*$", body, flags=re.MULTILINE)
    blocks = dict(zip(parts[1::2], parts[2::2], strict=True))
    flow = networkx.DiGraph(
        (name, to) for name, code in blocks.items() for to in re.findall(r"label %([\w.$-]+)", code)
    )
    loops = [
        loop
        for loop in networkx.strongly_connected_components(flow)
        if len(loop) > 1 or flow.has_edge(min(loop), min(loop))
    ]
    return max(
        (sum(len(re.findall(r"call .*[bB]arrier", blocks[name])) for name in loop) for loop in loops),
        default=0,
    )


@functools.cache
def _context_and_queue() -> tuple[Any, Any]:
    import pyopencl

    context = pyopencl.Context(pyopencl.get_platforms()[0].get_devices())
    return context, pyopencl.CommandQueue(context)


def _without_group_size_hint(spirv: bytes) -> bytes:
    """The CPU runtime lacks one Intel extension. Drop its capability, its name and its execution mode."""
    words = np.frombuffer(spirv, "<u4")
    kept, position = [words[:5]], 5
    while position < len(words):
        length, opcode = divmod(int(words[position]), 1 << 16)
        instruction = words[position : position + length]
        position += length
        is_hint = (
            (opcode == 17 and instruction[1] == 5892)
            or (opcode == 16 and instruction[2] == 5893)
            or (opcode == 10 and b"SPV_INTEL_kernel_attributes" in instruction.tobytes())
        )
        if not is_hint:
            kept.append(instruction)
    return np.concatenate(kept).tobytes()


def run(kernel: Kernel, programs: int, memories: list[bytes], arguments: list[tuple[str, int]]) -> list[bytes]:
    """Launch on the CPU. An argument is a number with its type, or ("memory", index). Returns the memories."""
    import pyopencl

    compiled, (context, queue) = _compile(kernel), _context_and_queue()
    program = pyopencl.Program(context, _without_group_size_hint(compiled.asm["spv"])).build()
    buffers = [pyopencl.Buffer(context, pyopencl.mem_flags.COPY_HOST_PTR, hostbuf=each) for each in memories]
    scalars = {"i32": np.int32, "i64": np.int64}
    values = [buffers[value] if kind == "memory" else scalars[kind](value) for kind, value in arguments]
    if compiled.metadata.shared:
        values.append(pyopencl.LocalMemory(compiled.metadata.shared))
    lanes = kernel.num_warps * kernel.warp_size
    pyopencl.Kernel(program, kernel.name)(queue, (programs * lanes,), (lanes,), *values)
    results = [np.empty(len(each), np.uint8) for each in memories]
    for result, buffer in zip(results, buffers, strict=True):
        pyopencl.enqueue_copy(queue, result, buffer)
    return [result.tobytes() for result in results]
