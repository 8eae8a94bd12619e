"""The tag on a norm's reductions. It is all that later stages know of a match."""

from __future__ import annotations

import enum
from collections.abc import Collection
from dataclasses import dataclass

from torch.fx import Graph, GraphModule, Node

TAG = "inductor_xpu_norm"  # a key of a node's metadata


class Reduces(enum.Enum):
    """What one result of a tagged reduction covers."""

    ROW = enum.auto()
    GROUP = enum.auto()  # the elements of a group's rows
    ROWS = enum.auto()  # one value for each row of a group


@dataclass(frozen=True)
class Norm:
    number: int  # unique in this process
    kind: str  # "layer_norm", "rms_norm", "group_norm", "instance_norm" or "batch_norm"
    shape: tuple[str, ...]
    dims: tuple[int, ...]
    module: str
    module_ids: tuple[int, ...]
    source: str
    group_rows: int = 1  # the channels that share a statistic, each of which is a row
    reduces: Reduces = Reduces.ROW
    is_backward: bool = False

    @property
    def over_positions(self) -> bool:
        """Whether a row is a channel, and runs over an image's positions."""
        return self.kind not in ("layer_norm", "rms_norm")


def graphs_in(module: GraphModule | None) -> list[Graph]:
    return [each.graph for each in module.modules() if isinstance(each, GraphModule)] if module else []


def tagged(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if TAG in node.meta]


def untag(graph: Graph, numbers: Collection[int]) -> None:
    for node in tagged(graph):
        if node.meta[TAG].number in numbers:
            del node.meta[TAG]
