"""Generate a GPU's code on a machine without that GPU, and run it on CPU tensors in Triton's interpreter."""

from __future__ import annotations

import contextlib
import os
import re
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
import torch._functorch.config
from torch._inductor import compile_fx, ir
from torch._inductor.codecache import PyCodeCache
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.virtualized import V
from torch.fx import GraphModule
from torch.utils._pytree import tree_map_only

from ... import heuristics
from ...heuristics import DeviceProfile
from .. import hooks, profiles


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
        patches = torch._inductor.list_mode_options(settings.get("mode") or "default") | (settings.get("options") or {})
        patches |= {
            "triton.cudagraphs": False,
            "max_autotune_gemm_backends": "ATEN",  # there is no device to time matrix kernels on
            "max_autotune_conv_backends": "ATEN",
            "compile_threads": 1,
        }
        with profiles.pretending(self.profile), torch._functorch.config.patch(enable_autograd_cache=False):
            decompositions = select_decomp_table() | _AS_ON_A_GPU
            return compile_fx.compile_fx(module, example_inputs, self._compile_graph, patches, decompositions)

    def _compile_graph(self, module: GraphModule, example_inputs: Sequence[Any], **kind: Any) -> Any:
        values = tree_map_only(torch.fx.Node, lambda node: node.meta["val"], module.graph.output_node().args[0])
        with _fake_device(self.profile) as device:
            source, strides = hooks.compile_or_step_aside(
                lambda each: _lower(each, example_inputs, device, kind), module
            )
        self.sources.append(source)
        # As Inductor does, tell AOTAutograd how the tensors that the backward will get are laid out.
        context = torch._guards.TracingContext.try_get()
        if context is not None and context.output_strides is not None:
            context.output_strides.extend(strides)
        run = _interpreted(source, self.profile) if self.execute else lambda _: list(map(_zeros, values, strides))

        def call(arguments: list[Any]) -> Any:
            return run(arguments)

        call._boxed_call = True  # type: ignore[attr-defined]
        return call


def offline_backend(device: str | DeviceProfile, *, execute: bool = True) -> OfflineBackend:
    """A backend that generates the code of `device`, such as "max-1550", and runs it on CPU tensors.

    With `execute=False` it only generates the code, and the compiled function returns zeros.
    """
    return OfflineBackend(heuristics.profile_named(device) if isinstance(device, str) else device, execute)


def _bernoulli(like: torch.Tensor, p: float = 0.5, *, generator: Any = None) -> torch.Tensor:
    """Inductor decomposes this on a GPU only, and expects that it has been by the time it lowers for one."""
    return (torch.rand_like(like, dtype=torch.float32) < p).to(like.dtype)


def _layer_norm(x: torch.Tensor, *args: Any) -> tuple[torch.Tensor, ...]:
    """On the CPU the statistics are rounded to the input's dtype. On a GPU they stay in fp32."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    result, mean, rstd = torch._refs.native_layer_norm(wide, *args)
    return result.to(x.dtype), mean, rstd


_AS_ON_A_GPU = {torch.ops.aten.bernoulli.p: _bernoulli, torch.ops.aten.native_layer_norm.default: _layer_norm}


def _zeros(value: Any, strides: tuple[int, ...] | None) -> Any:
    def concrete(size: Any) -> Any:
        return size.node.hint if isinstance(size, torch.SymInt | torch.SymFloat) else size

    if not isinstance(value, torch.Tensor):
        return concrete(value)
    sizes, steps = ([concrete(each) for each in sizes] for sizes in (value.shape, strides or value.stride()))
    tensor = torch.empty_strided(sizes, steps, dtype=value.dtype)
    tensor.untyped_storage().fill_(0)
    return tensor


def device_properties(profile: DeviceProfile) -> DeviceProperties:
    common = {
        "type": profile.device_type,
        "index": 0,
        "multi_processor_count": profile.cores,
        "warp_size": 32,
    }
    if profile.device_type == "xpu":
        counts = {"gpu_subslice_count": profile.cores, "has_fp64": profile.has_fp64}
        return DeviceProperties(**common, cc=counts, max_threads_per_block=profile.max_group_size)
    return DeviceProperties(
        **common,
        cc=90,
        major=9,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=profile.max_group_size,
    )


@contextlib.contextmanager
def _fake_device(profile: DeviceProfile) -> Iterator[torch.device]:
    kind = profile.device_type
    properties = types.SimpleNamespace(
        name=profile.name,
        major=9,
        minor=0,
        multi_processor_count=profile.cores,
        gpu_subslice_count=profile.cores,
        total_memory=64 << 30,
        warp_size=32,
        has_fp64=profile.has_fp64,
        gcnArchName="",
        L2_cache_size=profile.cache_bytes,
    )
    replacements = {
        "torch._subclasses.fake_tensor.init_gpu_context": lambda _: None,  # it runs if there is any other GPU
        "torch._inductor.scheduler.has_triton": lambda: True,
        "torch.utils._triton.triton_hash_with_backend": lambda: "offline",
        "torch._inductor.runtime.hints.DeviceProperties.create": lambda _: device_properties(profile),
        f"torch.{kind}.get_device_properties": lambda *_: properties,
        f"torch.{kind}.current_device": lambda: 0,
        "torch.cuda.get_device_capability": lambda *_: (9, 0),
        # These Python bindings take a guard on the device, which is not there. The ops take none.
        "torch._subclasses.FakeTensor.copy_": lambda *args: torch.ops.aten.copy_(*args),
        "torch._subclasses.FakeTensor.contiguous": lambda *args, **kw: torch.ops.aten.contiguous(*args, **kw),
        "torch._subclasses.FakeTensor.__invert__": lambda mask: torch.ops.aten.bitwise_not(mask),
        "torch._subclasses.FakeTensor.__getitem__": _index_without_guard,
    }
    with contextlib.ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(mock.patch(target, replacement))
        stack.enter_context(profiles.pretending(profile))
        yield torch.device(kind, 0)


def _index_without_guard(tensor: torch.Tensor, index: Any) -> torch.Tensor:
    on_cpu = tree_map_only(torch.Tensor, lambda each: _moved(each, torch.device("cpu")), (tensor, index))
    return _moved(torch.Tensor.__getitem__(*on_cpu), tensor.device)


def _moved(fake: Any, device: torch.device) -> torch.Tensor:
    with fake.fake_mode:
        return torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=device)


def _lower(
    module: GraphModule, example_inputs: Sequence[Any], device: torch.device, kind: dict[str, Any]
) -> tuple[str, list[Any]]:
    """Move a graph that was traced on the CPU to fake tensors of `device`. Gives its code and output strides."""
    placeholders = module.graph.find_nodes(op="placeholder")
    mode = torch._guards.detect_fake_mode([node.meta["val"] for node in placeholders])
    is_backward, is_inference = kind.get("is_backward", False), kind.get("is_inference", False)

    with V.set_fake_mode(mode), torch.no_grad(), DebugContext():
        for node in module.graph.nodes:
            node.args, node.kwargs = tree_map_only(torch.device, lambda _: device, (node.args, node.kwargs))
        for node, example in zip(placeholders, example_inputs, strict=True):
            if torch._subclasses.fake_tensor.is_fake(example):  # it has the strides that the forward reported
                node.meta["val"] = example
            node.meta["val"] = tree_map_only(torch.Tensor, lambda fake: _moved(fake, device), node.meta["val"])
        module.recompile()
        inputs = [node.meta["val"] for node in placeholders]
        compile_fx.view_to_reshape(module)
        compile_fx.fake_tensor_prop(module, inputs)
        compile_fx.record_original_output_strides(module)
        compile_fx._recursive_post_grad_passes(module, is_inference=is_inference)
        graph = GraphLowering(
            module,
            example_inputs=inputs,
            shape_env=mode.shape_env,
            is_backward=is_backward,
            is_inference=is_inference,
        )
        with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
            graph.run(*inputs)
            strides = [_static_strides(output) for output in graph.graph_outputs]
            return graph.codegen()[0].value, strides


def _static_strides(output: Any) -> tuple[int, ...] | None:
    strides = output.maybe_get_stride() if isinstance(output, ir.IRNode) and output.has_tensor_output() else None
    is_static = strides is not None and all(sympy.S(stride).is_Integer for stride in strides)
    return tuple(map(int, strides or ())) if is_static else None


def _interpreted(source: str, profile: DeviceProfile) -> Callable[[list[Any]], Any]:
    from .interpreter import patch_interpreter

    patch_interpreter()
    kind = profile.device_type
    for on_device, on_cpu in {
        rf"guards\._empty_strided_{kind}": "guards._empty_strided_cpu",
        rf"with torch\.{kind}\._DeviceGuard\(0\):": "if True:",
        rf"torch\.{kind}\.set_device\(0\)": "pass",
        r"from torch\._C import _\w+_getCurrentRawStream as get_raw_stream": "get_raw_stream = lambda index: 0",
        rf"device\(type='{kind}', index=0\)": "device(type='cpu')",
        r"triton_helpers\.set_driver_to_gpu\(\)": "",
    }.items():
        source = re.sub(on_device, on_cpu, source)
    with _fake_device(profile):
        module = PyCodeCache.load(source)
    # The interpreter takes the first config, and its time goes by the number of programs.
    for kernel in vars(module).values():
        if isinstance(kernel, CachingAutotuner) and "xpu_norm" not in kernel.inductor_meta["kernel_name"]:
            kernel.configs.sort(key=lambda config: -config.kwargs.get("XBLOCK", 1))
    return module.call
