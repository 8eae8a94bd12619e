"""Which norms can leave their column sums unfinished for a while, so that one launch finishes several?"""

from __future__ import annotations

from torch._inductor.scheduler import BaseSchedulerNode, OutputNode, Scheduler

from .. import compat
from ..fuse.axes import Axes
from ..fuse.placements import Role
from ..scheduling import Batch, FusedNorm
from .inplace import is_plain
from .peaks import bytes_in_use


def form_batches(scheduler: Scheduler, nodes: list[BaseSchedulerNode]) -> None:
    for run in _runs(scheduler, nodes):
        batch = Batch(last=run[-1])
        for node in run:
            node.batch = batch


def _runs(scheduler: Scheduler, nodes: list[BaseSchedulerNode]) -> list[list[FusedNorm]]:
    """Runs of norms among `nodes` whose partials can all wait for the last one without raising peak memory."""
    candidates = [node for node in nodes if isinstance(node, FusedNorm) and _can_wait(node)]
    if len(candidates) < 2:
        return []
    peak = max(in_use := bytes_in_use(scheduler))
    step = {node: position for position, node in enumerate(scheduler.nodes)}
    runs, waiting = [candidates[:1]], 0
    for node in candidates[1:]:
        last = runs[-1][-1]
        waiting += last.planned.problem.partial_bytes(last.planned.plan.programs or 0)
        has_room = max(in_use[step[last] + 1 : step[node] + 1]) + waiting <= peak
        if has_room and node.get_device() == last.get_device() and compat.share_stream(scheduler, node, last):
            runs[-1].append(node)
        else:
            runs.append([node])
            waiting = 0
    return [run for run in runs if len(run) > 1]


def _can_wait(node: FusedNorm) -> bool:
    """Whether its finishing kernel reads only partials, and writes only what the graph returns unread."""
    placements = [placement for placement in node.planned.group.placements if placement.axes is Axes.COLUMN]
    stored = {access.buffer for placement in placements for access in placement.accesses if access.is_store}
    touched = {
        a.buffer for placement in placements if placement.role is Role.AFTER_COLUMN_SUM for a in placement.accesses
    }
    plan = node.planned.plan
    if plan.sum_stages != 2 or plan.otherwise or not touched <= stored <= set(node.get_buffer_names()):
        return False
    return all(
        is_plain(buffer) and all(isinstance(user.node, OutputNode) or user.node in node.snodes for user in buffer.users)
        for buffer in (node.scheduler.name_to_buf[name] for name in stored)
    )
