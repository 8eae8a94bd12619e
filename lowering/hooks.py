"""The places where the plugin enters Inductor. All of them are installed, or none.

`docs/architecture.md` says why each is needed.
"""

from __future__ import annotations

import contextvars
import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor import codecache
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.codegen.wrapper import EfficientPeakEstimate
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import Scheduler

from .. import config
from . import fallback, identity, profiles
from .codegen import peaks
from .codegen.batches import form_batches
from .codegen.emit import emit
from .match import hints, rewrites, tags
from .match.matching import match_norms
from .scheduling import FusedNorm, form_row_groups
from .verify import selfcheck

_installed = False
_has_matched = False  # a backward compiles late, maybe after the plugin was switched off
_in_tagged_graph = contextvars.ContextVar("in_tagged_graph", default=False)


@dataclass(frozen=True)
class Hook:
    owner: Any
    name: str
    parameters: tuple[str, ...]  # each list of them that a supported release has
    wrapper: Callable[..., Any]  # takes the stock function, then its arguments
    is_needed: Callable[[], bool] = _in_tagged_graph.get  # otherwise the call passes straight through

    def check(self) -> None:
        found = " ".join(inspect.signature(getattr(self.owner, self.name)).parameters)
        if found not in self.parameters:
            raise RuntimeError(f"Inductor's {self.name} takes ({found}) in torch {torch.__version__}, which is new")

    def install(self) -> None:
        stock = getattr(self.owner, self.name)

        @functools.wraps(stock)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return self.wrapper(stock, *args, **kwargs) if self.is_needed() else stock(*args, **kwargs)

        setattr(self.owner, self.name, wrapped)


def hook_points() -> list[Hook]:
    compile_fx = sys.modules["torch._inductor.compile_fx"]  # not yet an attribute while it is being imported
    compile_parameters = (
        "gm example_inputs inputs_to_check graph_kwargs",
        "gm example_inputs inputs_to_check compile_region_name graph_kwargs",
    )
    key_parameters = ("self gm example_inputs fx_kwargs inputs_to_check",)
    return [
        Hook(compile_fx, "joint_graph_passes", ("graph input_device",), _match_after, lambda: config.enabled),
        Hook(codecache.FxGraphHashDetails, "__init__", key_parameters, _extend_cache_key, _may_have_tags),
        Hook(compile_fx, "fx_codegen_and_compile", compile_parameters, _compile_with_fallback, _may_have_tags),
        Hook(GraphLowering, "run", ("self args",), _hint_before),
        Hook(GraphLowering, "run_node", ("self n",), _lower_as_hinted),
        Hook(Scheduler, "fuse_nodes", ("self nodes",), _group_before),
        Hook(Scheduler, "_codegen", ("self nodes",), _batch_before),
        Hook(TritonScheduling, "codegen_mix_order_reduction", ("self node",), _emit_ours),
        Hook(EfficientPeakEstimate, "__init__", ("self",), _tighten_after),
    ]


def is_installed() -> bool:
    return _installed


def install() -> None:
    global _installed
    if not _installed:
        points = hook_points()
        for hook in points:
            hook.check()
        for hook in points:
            hook.install()
        _installed = True


def _may_have_tags() -> bool:
    return config.enabled or _has_matched


def _match_after(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    global _has_matched
    module = stock(*args, **kwargs)
    try:
        _has_matched |= match_norms(module, selfcheck.is_trusted)
    except Exception as error:
        fallback.step_aside("matching norms", error)
    return module


def _extend_cache_key(
    stock: Callable[..., Any], details: Any, gm: Any, example_inputs: Any, *args: Any, **kwargs: Any
) -> None:
    """Both the FX-graph and the AOTAutograd cache hash every attribute of `details`."""
    stock(details, gm, example_inputs, *args, **kwargs)
    try:
        # The tags say what the forward decided, whatever the settings are by now.
        tagged = [node.name for graph in tags.graphs_in(gm) for node in tags.tagged(graph)]
        if tagged or (config.enabled and type(details) is not codecache.FxGraphHashDetails):
            devices = {each.device for each in example_inputs if isinstance(each, torch.Tensor)}
            gpus = sorted(identity.of_device(device) for device in devices if profiles.is_supported(device))
            details.inductor_xpu_norm = (identity.of_source(), gpus, tagged)
    except Exception as error:
        if config.strict:
            raise
        raise codecache.BypassFxGraphCache(f"inductor-xpu-norm cannot extend the key: {error!r}") from error


def _compile_with_fallback(stock: Callable[..., Any], gm: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    def compile_graph(has_tags: bool) -> Any:
        token = _in_tagged_graph.set(has_tags)
        try:
            if has_tags:
                rewrites.respell(gm)
            return stock(gm, *args, **kwargs)
        finally:
            _in_tagged_graph.reset(token)

    return fallback.compile_or_step_aside(compile_graph, gm)


def _hint_before(stock: Callable[..., Any], graph: GraphLowering, *args: Any) -> Any:
    hints.apply_to_lowering(graph)
    return stock(graph, *args)


def _lower_as_hinted(stock: Callable[..., Any], graph: GraphLowering, n: torch.fx.Node) -> Any:
    if not (settings := hints.settings_for(n)):
        return stock(graph, n)
    with torch._inductor.config.patch(settings):
        return stock(graph, n)


def _group_before(stock: Callable[..., Any], scheduler: Scheduler, nodes: list[Any]) -> Any:
    return stock(scheduler, form_row_groups(scheduler, nodes))


def _batch_before(stock: Callable[..., Any], scheduler: Scheduler, nodes: list[Any]) -> Any:
    form_batches(scheduler, nodes)
    return stock(scheduler, nodes)


def _emit_ours(stock: Callable[..., Any], scheduling: TritonScheduling, node: Any) -> Any:
    return emit(scheduling, node) if isinstance(node, FusedNorm) else stock(scheduling, node)


def _tighten_after(stock: Callable[..., Any], estimate: EfficientPeakEstimate) -> None:
    stock(estimate)
    peaks.tighten(estimate)
