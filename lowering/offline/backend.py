"""Generate a GPU's code on a machine without that GPU, and run it on CPU tensors in Triton's interpreter.

A graph is traced on the CPU, moved to a fake device, and takes Inductor's own way from there, through our hooks.
"""

from __future__ import annotations

import os
import re
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._functorch.config
from torch._inductor import compile_fx
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.fx import GraphModule
from torch.utils._pytree import tree_map_only

from ... import heuristics
from ...heuristics import DeviceProfile
from .. import hooks, profiles
from .decompositions import as_on_a_gpu, copy_before_group_norms
from .fake_device import fake_device, move_graph


class OfflineBackend:
    """A `torch.compile` backend. `sources` collects the code of each graph that it has compiled."""

    def __init__(self, profile: DeviceProfile, execute: bool = True) -> None:
        if execute and os.environ.get("TRITON_INTERPRET") != "1":
            raise RuntimeError("the offline backend runs kernels in Triton's interpreter: set TRITON_INTERPRET=1")
        hooks.install()
        self.profile, self.execute = profile, execute
        self.sources: list[str] = []
        self.__name__ = f"inductor_xpu_norm_offline_{profile.name}"

    def __call__(self, module: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Any:
        if any(isinstance(each, torch.Tensor) and each.device.type != "cpu" for each in example_inputs):
            raise RuntimeError("the offline backend takes CPU tensors; on a GPU, use backend='inductor'")
        # No caches, unless the options ask for them
        patches: dict[str, Any] = {"fx_graph_cache": False, "fx_graph_remote_cache": False}
        patches |= torch._inductor.list_mode_options(settings.get("mode") or "default") | (
            settings.get("options") or {}
        )
        patches |= {
            "triton.cudagraphs": False,
            "max_autotune_gemm_backends": "ATEN",  # there is no device to time matrix kernels on
            "max_autotune_conv_backends": "ATEN",
            "compile_threads": 1,
            "bundle_triton_into_fx_graph_cache": False,
        }
        with profiles.pretending(self.profile), torch._functorch.config.patch(enable_autograd_cache=False):
            copy_before_group_norms(module, self.profile.device_type)
            return compile_fx.compile_fx(module, example_inputs, self._compile_graph, patches, as_on_a_gpu())

    def _compile_graph(self, module: GraphModule, example_inputs: Sequence[Any], **kind: Any) -> Any:
        values = tree_map_only(torch.fx.Node, lambda node: node.meta["val"], module.graph.output_node().args[0])
        kind.pop("get_decomp_fn", None)  # from here on the table is a GPU's own; ours would not fit a cache key
        load = PyCodeCache.load_by_key_path

        def load_for_the_cpu(key: str, path: str, *args: Any, **kwargs: Any) -> Any:
            source = Path(path).read_text(encoding="utf-8")
            if "def call(" not in source:  # one kernel
                return load(key, path, *args, **kwargs)
            if not self.execute:
                return types.SimpleNamespace(__file__=path, call=list)  # replaced below
            key, path = PyCodeCache.write(_for_the_interpreter(source, self.profile.device_type))
            return _with_few_programs(load(key, path, attrs=kwargs.get("attrs")))

        with (
            fake_device(self.profile) as device,
            mock.patch.object(PyCodeCache, "load_by_key_path", load_for_the_cpu),
            torch.compiler.config.patch(cache_key_tag=f"{self.__name__} {self.execute}"),  # no real GPU's entry
        ):
            compiled = compile_fx.compile_fx_inner(module, move_graph(module, example_inputs, device), **kind)
        if hasattr(compiled, "source_code"):  # a graph without ops has none
            self.sources.append(compiled.source_code)
            if not self.execute:
                compiled.current_callable = lambda _: list(map(_zeros, values, compiled.output_strides))
        return compiled


def offline_backend(device: str | DeviceProfile, *, execute: bool = True) -> OfflineBackend:
    """A backend that generates the code of `device`, such as "max-1550", and runs it on CPU tensors.

    With `execute=False` it only generates the code, and the compiled function returns zeros.
    """
    return OfflineBackend(heuristics.profile_named(device) if isinstance(device, str) else device, execute)


def _zeros(value: Any, strides: tuple[Any, ...] | None) -> Any:
    def concrete(size: Any) -> Any:
        return size.node.hint if isinstance(size, torch.SymInt | torch.SymFloat) else size

    if not isinstance(value, torch.Tensor):
        return concrete(value)
    is_static = strides is not None and all(str(step).isdigit() for step in strides)
    steps = map(int, strides or ()) if is_static else map(concrete, value.stride())
    tensor = torch.empty_strided([*map(concrete, value.shape)], [*steps], dtype=value.dtype)
    tensor.untyped_storage().fill_(0)
    return tensor


def _for_the_interpreter(source: str, kind: str) -> str:
    from .interpreter import patch_interpreter

    patch_interpreter()
    for on_device, on_cpu in {
        rf"guards\._empty_strided_{kind}": "guards._empty_strided_cpu",
        rf"with torch\.{kind}\._DeviceGuard\(0\):": "if True:",
        rf"torch\.{kind}\.set_device\(0\)": "pass",
        r"from torch\._C import _\w+_getCurrentRawStream as get_raw_stream": "get_raw_stream = lambda index: 0",
        rf"device\(type='{kind}', index=0\)": "device(type='cpu')",
        r"triton_helpers\.set_driver_to_gpu\(\)": "",
    }.items():
        source = re.sub(on_device, on_cpu, source)
    return source


def _with_few_programs(module: types.ModuleType) -> types.ModuleType:
    """The interpreter takes the first config, and its time goes by the number of programs."""
    for kernel in vars(module).values():
        if isinstance(kernel, CachingAutotuner) and "xpu_norm" not in kernel.inductor_meta["kernel_name"]:
            kernel.configs.sort(key=lambda config: -config.kwargs.get("XBLOCK", 1))
    return module
