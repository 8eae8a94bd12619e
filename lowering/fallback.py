"""Give a norm, or a whole graph, back to stock Inductor.

Tags change how a graph is lowered, so that takes a second compilation, of the graph without those tags.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from .. import config
from .match import tags


class HandBack(Exception):
    """Ends a compilation, to start it again without the norms of these numbers."""

    def __init__(self, numbers: set[int]) -> None:
        super().__init__(numbers)
        self.numbers = numbers


def step_aside(stage: str, error: Exception) -> None:
    if config.strict:
        raise error
    warnings.warn(
        f"inductor-xpu-norm failed while {stage}, so stock Inductor compiles this graph: "
        f"{type(error).__name__}: {str(error)[:500]}. Please report the output of `inductor-xpu-norm doctor`, "
        "and the traceback that INDUCTOR_XPU_NORM_STRICT=1 gives.",
        stacklevel=2,
    )


def compile_or_step_aside(compile_graph: Callable[[bool], Any], module: GraphModule) -> Any:
    """`compile_graph` is told whether `module` has tags. If it also fails without any, the fault was not ours."""
    ours = None
    while numbers := {node.meta[tags.TAG].number for graph in tags.graphs_in(module) for node in tags.tagged(graph)}:
        restore = _snapshot(module)
        try:
            return compile_graph(True)
        except HandBack as request:
            numbers = (numbers & request.numbers) or numbers
        except Exception as error:
            if config.strict:
                raise
            ours = error
        restore()
        for graph in tags.graphs_in(module):
            tags.untag(graph, numbers)
    compiled = compile_graph(False)
    if ours is not None:
        step_aside("generating kernels", ours)
    return compiled


def _snapshot(module: GraphModule) -> Callable[[], None]:
    """A function that undoes a compilation: it rewrites graphs in place, and reports their output strides."""
    graphs = [(each, copy.deepcopy(each.graph)) for each in module.modules() if isinstance(each, GraphModule)]
    context = torch._guards.TracingContext.try_get()
    strides = list(context.output_strides or ()) if context else []

    def restore() -> None:
        if context and context.output_strides:
            context.output_strides[:] = strides
        for each, graph in graphs:
            each.graph = graph

    return restore
