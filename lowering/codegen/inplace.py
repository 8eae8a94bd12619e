"""Let a row group write an output over an input that nobody needs afterwards, as stock's kernels do."""

from __future__ import annotations

from torch._inductor import config as inductor_config
from torch._inductor import ir
from torch._inductor.codegen.wrapper import can_match_buffer_size
from torch._inductor.scheduler import ExternKernelSchedulerNode, SchedulerBuffer, SchedulerNode
from torch._inductor.virtualized import V

from ...heuristics import Plan
from ..fuse.axes import Axes
from ..scheduling import FusedNorm
from ..trace.ops import Load, Store
from ..trace.program import RowProgram
from .passes import Passes


def reusable_inputs(node: FusedNorm) -> dict[str, str]:
    """For each output that can take over an input's memory, that input."""
    planned, scheduler = node.planned, node.scheduler
    if not inductor_config.inplace_buffers or planned.plan.sum_stages == 1:  # there, other programs read it too
        return {}
    accesses = [(placement, access) for placement in planned.group.placements for access in placement.accesses]
    reused: dict[str, str] = {}
    for placement, store in accesses:
        if not store.is_store or store.is_scatter or placement.axes is not Axes.ELEMENT or placement.block > 1:
            continue
        output = scheduler.name_to_buf.get(store.buffer)
        if store.buffer in planned.removed or store.buffer not in node.get_buffer_names() or not is_plain(output):
            continue
        for name in dict.fromkeys(load.buffer for _, load in accesses if not load.is_store):
            source = scheduler.name_to_donated_buffer.get(name) or scheduler.name_to_buf.get(name)
            if (
                name not in reused.values()
                and _dies_in(node, source)
                and all(load.index == store.index for _, load in accesses if load.buffer == name)
                and can_match_buffer_size(source.node, output.node)
                and _waits_for_its_load(planned.program, planned.plan.otherwise or planned.plan, store.buffer, name)
            ):
                reused[store.buffer] = name
                break
    return reused


def is_plain(buffer: SchedulerBuffer) -> bool:
    """An allocation of its own, which is no view of another and mutates none."""
    return (
        type(buffer.node.get_output_spec()) in (ir.FixedLayout, ir.FlexibleLayout)
        and not buffer.get_aliases()
        and not buffer.get_mutations()
        and buffer.get_name() not in V.graph.scheduler.mutation_real_name.values()
    )


def _dies_in(node: FusedNorm, buffer: SchedulerBuffer) -> bool:
    if buffer is None or not is_plain(buffer) or not V.graph.wrapper_code.can_reuse(buffer):
        return False
    producer = buffer.defining_op
    if producer is not None and type(producer) not in (SchedulerNode, ExternKernelSchedulerNode):
        return False
    finished = node.scheduler.completed_operations
    return (
        buffer.get_name() in node.last_usage
        and buffer.get_name() not in node.get_buffer_names()
        and all(user.node in node.snodes or user.get_name() in finished for user in buffer.users)
    )


def _waits_for_its_load(program: RowProgram, plan: Plan, output: str, source: str) -> bool:
    """Whether each stored element is computed from the one that it overwrites, so no lane can overtake."""
    pointers = {each.value: each.name for each in program.arguments}
    loads = [op for op in program.ops.values() if isinstance(op, Load) and op.address.pointer == pointers.get(source)]
    stores = [s for s in program.statements if isinstance(s, Store) and s.address.pointer == pointers[output]]
    if not len(loads) == len(stores) == 1 or loads[0] not in program.needed_for(stores[0].inputs):
        return False
    return not (plan.strategy.launches_each_pass and Passes(program).is_read_after(stores[0], loads[0]))
