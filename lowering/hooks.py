"""The places where the plugin enters Inductor. All of them are installed, or none."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import codecache, ir
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.codegen.wrapper import EfficientPeakEstimate
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import Scheduler
from torch._inductor.virtualized import V

from .. import config
from . import identity, profiles
from .codegen import peaks
from .codegen.batches import form_batches
from .codegen.emit import emit
from .match import patterns
from .match.hints import lay_out_saved_rows
from .match.matching import match_norms
from .scheduling import FusedNorm, form_row_groups
from .verify import selfcheck

_installed = False


def is_installed() -> bool:
    return _installed


def install() -> None:
    global _installed
    if _installed:
        return
    compile_fx = sys.modules["torch._inductor.compile_fx"]  # not yet an attribute while it is being imported
    # Each with the leading parameters that our wrapper relies on.
    points: list[tuple[Any, str, tuple[str, ...], Callable[..., Any]]] = [
        (compile_fx, "joint_graph_passes", ("graph",), _match_after),
        (GraphLowering, "run", ("self",), _lay_out_before),
        (ir.Reduction, "num_splits", ("device",), _keep_rows_whole),
        (Scheduler, "fuse_nodes", ("self", "nodes"), _group_before),
        (Scheduler, "_codegen", ("self", "nodes"), _batch_before),
        (TritonScheduling, "codegen_mix_order_reduction", ("self", "node"), _emit_ours),
        (EfficientPeakEstimate, "__init__", ("self",), _tighten_after),
        (compile_fx, "fx_codegen_and_compile", ("gm",), _retry_with_stock),
        (codecache.FxGraphHashDetails, "__init__", ("self", "gm", "example_inputs"), _extend_cache_key),
    ]
    for owner, name, expected, _ in points:
        found = tuple(inspect.signature(getattr(owner, name)).parameters)
        if found[: len(expected)] != expected:
            raise RuntimeError(f"Inductor's {name} takes {found} in torch {torch.__version__}, not {expected}")
    for owner, name, _, wrapper in points:
        is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
        wrapped = _around(getattr(owner, name), wrapper)
        setattr(owner, name, staticmethod(wrapped) if is_static else wrapped)
    _installed = True


def _around(stock: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    return wrapped


def _step_aside(stage: str, error: Exception) -> None:
    if config.strict:
        raise error
    warnings.warn(
        f"inductor-xpu-norm failed while {stage}, so stock Inductor compiles this graph: "
        f"{type(error).__name__}: {str(error)[:500]}. Please report the output of `inductor-xpu-norm doctor`, "
        "and the traceback that INDUCTOR_XPU_NORM_STRICT=1 gives.",
        stacklevel=2,
    )


def _match_after(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    module = stock(*args, **kwargs)
    if config.enabled:
        try:
            match_norms(module, selfcheck.is_trusted)
        except Exception as error:
            patterns.untag(module.graph)
            _step_aside("matching norms", error)
    return module


def _lay_out_before(stock: Callable[..., Any], graph: GraphLowering, *args: Any) -> Any:
    lay_out_saved_rows(graph)
    return stock(graph, *args)


def _keep_rows_whole(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Inductor would split a few wide rows into two reductions. Our plan decides that for a norm."""
    hint, split = stock(*args, **kwargs)
    node = getattr(V.graph, "current_node", None)
    return (hint, 1) if node is not None and patterns.TAG in node.meta else (hint, split)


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


def _retry_with_stock(stock: Callable[..., Any], gm: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    return compile_or_step_aside(lambda module: stock(module, *args, **kwargs), gm)


def compile_or_step_aside(compile_graph: Callable[[torch.fx.GraphModule], Any], module: torch.fx.GraphModule) -> Any:
    """If a graph with norms fails to compile, compile it again as stock. If that fails too, it was not us."""
    modules = [each for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
    if config.strict or not any(patterns.tags(each.graph) for each in modules):
        return compile_graph(module)
    untouched = [copy.deepcopy(each.graph) for each in modules]  # lowering rewrites them in place
    context = torch._guards.TracingContext.try_get()
    strides = list(context.output_strides or ()) if context else []
    try:
        return compile_graph(module)
    except Exception as error:
        ours = error
    if context and context.output_strides:
        context.output_strides[:] = strides
    for each, graph in zip(modules, untouched, strict=True):
        patterns.untag(graph)
        each.graph = graph
    compiled = compile_graph(module)
    _step_aside("generating kernels", ours)
    return compiled


def _extend_cache_key(
    stock: Callable[..., Any], details: Any, gm: Any, example_inputs: Any, *args: Any, **kwargs: Any
) -> None:
    """Both the FX-graph and the AOTAutograd cache hash every attribute of `details`."""
    stock(details, gm, example_inputs, *args, **kwargs)
    # A backward compiles late, maybe under other settings. Its tags say what the forward decided.
    modules = [each for each in gm.modules() if isinstance(each, torch.fx.GraphModule)] if gm else []
    tagged = [name for each in modules for name, _ in patterns.tags(each.graph)]
    if tagged or (config.enabled and type(details) is not codecache.FxGraphHashDetails):
        devices = {each.device for each in example_inputs if isinstance(each, torch.Tensor)}
        gpus = sorted(identity.of_device(device) for device in devices if profiles.is_supported(device))
        details.inductor_xpu_norm = (identity.of_source(), gpus, tagged)
