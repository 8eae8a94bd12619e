"""The tag on a norm's reductions. It is all that later stages know of a match."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from torch.fx import Graph, GraphModule, Node

TAG = "inductor_xpu_norm"  # a key of a node's metadata


@dataclass(frozen=True)
class Norm:
    number: int  # unique in this process
    kind: str  # "layer_norm" or "rms_norm"
    shape: tuple[str, ...]
    dims: tuple[int, ...]
    module: str
    source: str
    is_backward: bool = False


def graphs_in(module: GraphModule | None) -> list[Graph]:
    return [each.graph for each in module.modules() if isinstance(each, GraphModule)] if module else []


def tagged(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if TAG in node.meta]


def untag(graph: Graph, numbers: Collection[int]) -> None:
    for node in tagged(graph):
        if node.meta[TAG].number in numbers:
            del node.meta[TAG]
