"""Take the kernels that `torch.compile` really generates for a device, at the point where they are launched."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from . import intel

Launcher = Callable[[Any, tuple[Any, ...]], None]


@contextlib.contextmanager
def launching_with(launcher: Launcher) -> Iterator[None]:
    with mock.patch.object(CachingAutotuner, "run", lambda self, *arguments, stream: launcher(self, arguments)):
        yield


def kernel_of(autotuner: Any, config: Any) -> intel.Kernel:
    function, meta = autotuner.fn.fn, autotuner.triton_meta
    module = Path(inspect.getsourcefile(function) or "").read_text() + "\n"
    # Newer releases define every kernel of a graph in one module.
    definitions = {name: code for code, name in re.findall(r"^(def (\w+)\(.*\n(?: +.*\n|\n)*)", module, re.MULTILINE)}
    body = definitions[function.__name__]
    helpers = [
        code for name, code in definitions.items() if name != function.__name__ and re.search(rf"\b{name}\b", body)
    ]
    options = meta.get("backend_options", {})
    return intel.Kernel(
        name=function.__name__,
        # Triton 3.3 has this function under its libdevice name only.
        functions="".join(f"\n@triton.jit\n{code}" for code in (*helpers, body)).replace(
            "tl.sqrt_rn", "libdevice.sqrt"
        ),
        signature=tuple(meta["signature"].items()),
        aligned=tuple(key[0] for key in meta["configs"][0]),
        constants=tuple((meta["constants"] | config.kwargs).items()),
        num_warps=config.num_warps,
        warp_size=options.get("warp_size", 32),
        large_grf=options.get("grf_mode") == "256",
    )


def on_the_cpu_runtime(pool: Executor, sizes_seen: set[int]) -> Launcher:
    """Launch each kernel as SPIR-V. Arguments that share memory in the graph share it there."""

    def launch(autotuner: Any, arguments: tuple[Any, ...]) -> None:
        config = autotuner.configs[0]
        kernel = kernel_of(autotuner, config)
        arguments, grid = autotuner._interpret_args_grid(arguments, config)
        if not grid[0]:
            return
        memories = {each.data_ptr(): _bytes_of(each) for each in arguments if isinstance(each, torch.Tensor)}
        values = [
            ("memory", list(memories).index(value.data_ptr())) if isinstance(value, torch.Tensor) else (kind, value)
            for (_, kind), value in zip(kernel.signature, arguments, strict=False)
        ]
        contents = [memory.numpy().tobytes() for memory in memories.values()]
        results = pool.submit(intel.run, kernel, grid[0], contents, values).result()
        for memory, result in zip(memories.values(), results, strict=True):
            memory.copy_(torch.frombuffer(bytearray(result), dtype=torch.uint8))
        if "xpu_norm" in kernel.name:
            sizes_seen.add(kernel.warp_size)

    return launch


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    whole = torch.tensor([], dtype=torch.uint8).set_(tensor.untyped_storage())
    return whole[tensor.storage_offset() * tensor.element_size() :]
