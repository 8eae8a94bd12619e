"""What a compiled function asks of the memory, counted from its schedule."""

from unittest import mock

import torch
import torch._functorch.config
from harness import launches
from torch._inductor.scheduler import ForeachKernelSchedulerNode, NopKernelSchedulerNode, Scheduler
from torch._inductor.virtualized import V

import inductor_xpu_norm
from inductor_xpu_norm.heuristics import PROFILES
from inductor_xpu_norm.lowering import decisions
from inductor_xpu_norm.lowering.scheduling import FusedNorm


def overflows_the_cache(row_bytes):
    """Even with only one row in flight on each core."""
    return row_bytes * PROFILES["h100"].cores > PROFILES["h100"].cache_bytes


def reread_from_memory(node):
    """The full-size tensors that a kernel of stock's reads in a reduction, and again in a later loop."""
    if not node.is_reduction():
        return set()
    rows, width = map(V.graph.sizevars.optimization_hint, node.group[1])
    first, later = (
        {dep.name for each in node.get_nodes() if each.is_reduction() == reduces for dep in each.read_writes.reads}
        for reduces in (True, False)
    )
    both = {
        each for each in first & later if V.graph.sizevars.optimization_hint(V.graph.get_numel(each)) >= rows * width
    }
    return both if overflows_the_cache(width * sum(V.graph.get_dtype(each).itemsize for each in both)) else set()


def moved(function, inputs, enabled, **options):
    """In both directions: the bytes of full-size tensors, each time that they come from memory; the launches."""
    total, stock = 0, Scheduler._codegen

    def count(scheduler, node):
        if isinstance(node, ForeachKernelSchedulerNode):  # the parts of a combo kernel share no load
            return sum(count(scheduler, each) for each in node.snodes)
        own, members = node.get_buffer_names(), {each.get_name() for each in node.get_nodes()}
        read = {dep.name for each in node.get_nodes() for dep in each.read_writes.reads} - own
        written = {name for name in own if not scheduler.can_buffer_be_removed_through_fusion(name, members)}
        again = set() if isinstance(node, FusedNorm) else reread_from_memory(node) - own
        sizes = [(V.graph.get_numel(name), V.graph.get_dtype(name).itemsize) for name in (*read, *again, *written)]
        hinted = [(V.graph.sizevars.optimization_hint(numel), size) for numel, size in sizes]
        return sum(numel * size for numel, size in hinted if numel * 4 > inputs[0].numel())

    def counting(scheduler, nodes):
        nonlocal total
        kernels = (each for each in nodes if not each.is_extern() and not isinstance(each, NopKernelSchedulerNode))
        total += sum(count(scheduler, each) for each in kernels)
        return stock(scheduler, nodes)

    torch._dynamo.reset()
    offline = inductor_xpu_norm.offline_backend("h100", execute=False)
    with (
        inductor_xpu_norm.config.patch(enabled=enabled),
        mock.patch.object(Scheduler, "_codegen", counting),
        mock.patch.object(torch.UntypedStorage, "fill_"),  # results are never read
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        decisions.recording() as made,
    ):
        torch.compile(function, backend=offline, dynamic=False, options=options)(*inputs)
    kernels = [each for each in made if isinstance(each, decisions.Templated)]
    declined = [each.declined for each in made if getattr(each, "declined", None)]
    assert bool(kernels or declined) == enabled and all("combo" in each or "fewer bytes" in each for each in declined)
    for problem, strategy in ((each.problem, each.plan.strategy) for each in kernels):
        row = problem.width * sum(problem.loads)
        if strategy.launches_each_pass or (strategy.streams and overflows_the_cache(row)):
            total += (problem.passes - 1) * problem.rows * row
    return total, sum(len(launches(source)) for source in offline.sources)
