"""A GPU that is not there: enough of one for Inductor to lower a graph of fake tensors."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch._inductor.runtime.hints import DeviceProperties
from torch.fx import GraphModule
from torch.utils._pytree import tree_map_only

from ...heuristics import DeviceProfile
from .. import profiles
from ..match.tags import graphs_in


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
def fake_device(profile: DeviceProfile) -> Iterator[torch.device]:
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
        "torch._inductor.compile_fx._check_triton_bf16_support": lambda _: None,
        "torch._inductor.scheduler.has_triton": lambda: True,
        "torch.utils._triton.triton_hash_with_backend": lambda: "offline",
        "torch._inductor.runtime.hints.DeviceProperties.create": lambda _: device_properties(profile),
        f"torch.{kind}.get_device_properties": lambda *_: properties,
        f"torch.{kind}.current_device": lambda: 0,
        f"torch.{kind}.get_rng_state": lambda *_: torch.get_rng_state(),
        f"torch.{kind}.set_rng_state": lambda state, *_: torch.set_rng_state(state),
        "torch._C._conv_determine_backend_memory_format": _convolution_layout,
        "torch.cuda.get_device_capability": lambda *_: (9, 0),
        # These Python bindings take a guard on the device, which is not there. The ops take none.
        "torch._subclasses.FakeTensor.copy_": lambda *args: torch.ops.aten.copy_(*args),
        "torch._subclasses.FakeTensor.contiguous": lambda *args, **kw: torch.ops.aten.contiguous(*args, **kw),
        "torch._subclasses.FakeTensor.nonzero": lambda mask: torch.ops.aten.nonzero(mask),
        "torch._subclasses.FakeTensor.__invert__": lambda mask: torch.ops.aten.bitwise_not(mask),
        "torch._subclasses.FakeTensor.__getitem__": _index_without_guard,
    }
    with contextlib.ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(mock.patch(target, replacement))
        stack.enter_context(profiles.pretending(profile))
        yield torch.device(kind, 0)


def _convolution_layout(x: torch.Tensor, weight: torch.Tensor, _: Any) -> torch.memory_format:
    """cuDNN and oneDNN answer in channels-last if either operand is. Without a device, torch picks neither."""
    layouts = map(torch._prims_common.suggest_memory_format, (x, weight))
    return next((each for each in layouts if each != torch.contiguous_format), torch.contiguous_format)


def _index_without_guard(tensor: torch.Tensor, index: Any) -> torch.Tensor:
    on_cpu = tree_map_only(torch.Tensor, lambda each: _moved(each, torch.device("cpu")), (tensor, index))
    return _moved(torch.Tensor.__getitem__(*on_cpu), tensor.device)


def _moved(fake: Any, device: torch.device) -> torch.Tensor:
    with fake.fake_mode:
        return torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=device)


def move_graph(module: GraphModule, example_inputs: Sequence[Any], device: torch.device) -> list[Any]:
    """Move a graph that was traced on the CPU to fake tensors of `device`, and give its new inputs."""
    placeholders = module.graph.find_nodes(op="placeholder")
    _retarget(module, device)
    for node, example in zip(placeholders, example_inputs, strict=True):
        if torch._subclasses.fake_tensor.is_fake(example):  # it has the strides that the forward reported
            node.meta["val"] = example
    for node in (node for graph in graphs_in(module) for node in graph.nodes):
        if "val" in node.meta and node.op != "get_attr":
            node.meta["val"] = tree_map_only(torch.Tensor, lambda fake: _moved(fake, device), node.meta["val"])
    return [node.meta["val"] for node in placeholders]


def as_on_the_cpu(module: GraphModule, example_inputs: Sequence[Any]) -> tuple[GraphModule, Sequence[Any]]:
    """A graph of Dynamo's on the meta device, with fake CPU tensors for inputs. Any other is left as it is."""
    if not any(isinstance(each, torch.Tensor) and each.is_meta for each in example_inputs):
        return module, example_inputs
    cpu, inputs = torch.device("cpu"), []
    _retarget(module, cpu)
    for example in example_inputs:
        if isinstance(example, torch.Tensor):
            with torch._guards.TracingContext.get().fake_mode:
                fake = torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device=cpu)
            example = fake.requires_grad_(example.requires_grad)
        inputs.append(example)
    return module, inputs


def _retarget(module: GraphModule, device: torch.device) -> None:
    for graph in graphs_in(module):
        for node in graph.nodes:
            node.args, node.kwargs = tree_map_only(torch.device, lambda _: device, (node.args, node.kwargs))
        graph.owning_module.recompile()
