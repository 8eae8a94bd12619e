"""An exact and cheap test that fusing a set of scheduler nodes leaves the graph acyclic."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from torch._inductor.scheduler import BaseSchedulerNode, Scheduler

type Node = BaseSchedulerNode


class CycleChecker:
    """The dependency graph with earlier groups contracted.

    Each node has a level above those of its producers, so a search for a path can stop at low levels,
    and costs the size of a neighbourhood instead of the size of the graph.
    """

    def __init__(self, scheduler: Scheduler, nodes: list[Node]) -> None:
        owner = {name: node for node in nodes for name in node.get_buffer_names()}
        self._level: dict[Node, float] = {node: position for position, node in enumerate(nodes)}
        self._producers = {
            node: {owner[dep.name] for dep in node.unmet_dependencies if dep.name in owner} - {node} for node in nodes
        }
        self._consumers: dict[Node, set[Node]] = {node: set() for node in nodes}
        for node, producers in self._producers.items():
            for producer in producers:
                self._consumers[producer].add(node)

    @staticmethod
    def _around(edges: dict[Node, set[Node]], nodes: Iterable[Node]) -> set[Node]:
        inside = set(nodes)
        return {other for node in inside for other in edges[node]} - inside

    def would_cycle(self, nodes: Collection[Node]) -> bool:
        """Whether some path leaves `nodes` and comes back."""
        inside = set(nodes)
        floor = min(self._level[node] for node in inside)
        seen = self._around(self._producers, inside)
        pending = list(seen)
        while pending:
            node = pending.pop()
            if self._level[node] > floor:
                if self._producers[node] & inside:
                    return True
                pending += self._producers[node] - seen
                seen |= self._producers[node]
        return False

    def contract(self, nodes: Collection[Node], fused: Node) -> None:
        for edges, reverse in ((self._producers, self._consumers), (self._consumers, self._producers)):
            edges[fused] = self._around(edges, nodes)
            for other in edges[fused]:
                reverse[other] = reverse[other].difference(nodes) | {fused}
        self._level[fused] = min(self._level[node] for node in nodes)
        pending = [fused]
        while pending:
            node = pending.pop()
            highest = max((self._level[producer] for producer in self._producers[node]), default=-1)
            if node is fused or self._level[node] <= highest:
                self._level[node] = max(self._level[node], highest + 2**-16)
                if fused in self._consumers[node]:
                    raise RuntimeError("fusing a row group made a cycle")  # which this loop would follow forever
                pending += self._consumers[node]
