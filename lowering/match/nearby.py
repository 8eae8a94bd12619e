"""The nodes around a norm that could share its kernel."""

from __future__ import annotations

import operator
from collections.abc import Iterator

import torch
from torch.fx import Node

from .patterns import uncast

aten = torch.ops.aten

REARRANGING = {
    *(aten.permute.default, aten.view.default, aten.slice.Tensor, aten.cat.default),
    *(aten.select.int, aten.unsqueeze.default, aten.squeeze.dims, aten.unbind.int, operator.getitem),
}


def tensor_inputs(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if isinstance(each.meta.get("val"), torch.Tensor)]


def is_pointwise(node: Node) -> bool:
    return uncast(node) is not node or torch.Tag.pointwise in getattr(node.target, "tags", ())


def reachable(start: Node, depth: int, upstream: bool) -> Iterator[Node]:
    """Forward nodes within `depth` steps, through elementwise ops and rearrangements."""
    seen, frontier = {start}, [start]
    for _ in range(depth):
        neighbours = (each for node in frontier for each in (node.all_input_nodes if upstream else node.users))
        frontier = [
            node
            for node in dict.fromkeys(neighbours)
            if node not in seen
            and node.meta.get("partitioner_tag") != "is_backward"
            and (is_pointwise(node) or node.target in REARRANGING)
        ]
        seen.update(frontier)
        yield from frontier
