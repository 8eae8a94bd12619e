"""Memory in use along the schedule, as Inductor estimates it."""

from __future__ import annotations

from torch._inductor import memory
from torch._inductor.codegen.wrapper import EfficientPeakEstimate, ReuseLine
from torch._inductor.scheduler import Scheduler
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from ..scheduling import FusedNorm


def bytes_in_use(scheduler: Scheduler) -> list[int]:
    """While each node runs. Every output counts as an allocation of its own."""
    inputs = memory.get_freeable_input_buf(scheduler.nodes, OrderedSet(V.graph.graph_inputs))
    return memory.estimate_peak_memory(scheduler.nodes, inputs, OrderedSet(V.graph.get_output_names()))[1]


def tighten(estimate: EfficientPeakEstimate) -> None:
    """Take out of the peak those outputs that stayed in registers, or overwrote an input.

    Inductor keeps a dead buffer for later reuse wherever that stays under this peak. Our kernels change which
    buffers are up for reuse, and under too high an estimate that would raise the real peak above stock's.
    """
    scheduler = V.graph.scheduler
    if not any(isinstance(node, FusedNorm) for node in scheduler.nodes):
        return
    in_place = (line.reused_as.get_name() for line in V.graph.wrapper_code.lines if isinstance(line, ReuseLine))
    unallocated = {*V.graph.removed_buffers, *in_place}
    estimate.overall_peak_memory = max(
        in_use - sum(each.mpi_buffer.size_alloc for each in node.get_outputs() if each.get_name() in unallocated)
        for node, in_use in zip(scheduler.nodes, bytes_in_use(scheduler), strict=False)
    )
