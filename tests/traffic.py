"""What a compiled function asks of the memory, counted from its schedule."""

from unittest import mock

import torch
import torch._functorch.config
from harness import launches
from torch._inductor.scheduler import ForeachKernelSchedulerNode, NopKernelSchedulerNode, Scheduler
from torch._inductor.virtualized import V

import inductor_xpu_norm
from inductor_xpu_norm.lowering import decisions


def moved(function, inputs, enabled, **options):
    """In both directions: the bytes of full-size tensors, once for each Triton launch that moves one; the launches."""
    total, stock = 0, Scheduler._codegen

    def count(scheduler, node):
        if isinstance(node, ForeachKernelSchedulerNode):  # the parts of a combo kernel share no load
            return sum(count(scheduler, each) for each in node.snodes)
        own, members = node.get_buffer_names(), {each.get_name() for each in node.get_nodes()}
        read = {dep.name for each in node.get_nodes() for dep in each.read_writes.reads} - own
        written = {name for name in own if not scheduler.can_buffer_be_removed_through_fusion(name, members)}
        sizes = [(V.graph.get_numel(name), V.graph.get_dtype(name).itemsize) for name in (*read, *written)]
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
    for problem in (each.problem for each in kernels if each.plan.strategy.launches_each_pass):
        total += (problem.passes - 1) * problem.rows * problem.width * sum(problem.loads)
    return total, sum(len(launches(source)) for source in offline.sources)
