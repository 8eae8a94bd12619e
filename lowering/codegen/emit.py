"""Write a planned row group into the graph's wrapper: allocations, kernel definitions and launches."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, replace

import sympy
import torch
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch._inductor import ir, lowering, metrics
from torch._inductor.codecache import code_hash, get_path
from torch._inductor.codegen.common import WorkspaceArg, WorkspaceZeroMode
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.utils import get_kernel_metadata
from torch._inductor.virtualized import V

from .. import decisions
from ..scheduling import FusedNorm, PlannedGroup
from ..trace.signature import KernelEnvironment
from .inplace import reusable_inputs
from .launches import Launch, Rendering
from .render import KERNEL_NAME, render, render_together

_MAX_FINISHED_TOGETHER = 16  # each brings its own pointers; this keeps the arguments under OpenCL's minimum of 1 KB
_NO_WORK = {
    getattr(torch.ops.aten, name).default
    for name in ("convolution", "convolution_backward", "mm", "addmm", "bmm", "_unsafe_view")
}


@dataclass(frozen=True)
class _Unfinished:
    planned: PlannedGroup
    launch: Launch
    partials: WorkspaceArg


def emit(scheduling: TritonScheduling, node: FusedNorm) -> None:
    planned, wrapper = node.planned, V.graph.wrapper_code
    printer = planned.printer
    V.graph.removed_buffers |= planned.removed
    printer.inplace_update_buffers = reusable_inputs(node)
    # A trial run of the autotuner must not write through an output into the input that it took over.
    overwritten = {*printer.mutations, *printer.inplace_update_buffers}
    environment = KernelEnvironment.of(planned.group.device)
    rendering = render(
        planned.program,
        planned.problem,
        planned.plan,
        environment,
        frozenset(each.name for each in planned.program.arguments if each.value in overwritten),
    )
    with V.set_kernel_handler(printer):
        for each in planned.group.nodes:
            if not each.get_buffer_names() <= planned.removed:
                each.mark_run()
    workspaces = {
        name: WorkspaceArg(
            count=sympy.S(count),
            zero_mode=WorkspaceZeroMode.UNINITIALIZED,
            device=planned.group.device,
            outer_name=WorkspaceArg.unique_name(),
            dtype=torch.float32,
        )
        for name, count in rendering.workspaces.items()
    }
    # An input that an output has taken over is now known by the output's name.
    renamed = {old: new for new, old in printer.inplace_update_buffers.items()}
    renamed |= {name: workspace.outer_name for name, workspace in workspaces.items()}
    for workspace in workspaces.values():
        wrapper.generate_workspace_allocation(workspace)
    launches = [_renamed(launch, renamed) for launch in rendering.launches]
    if node.batch:
        node.batch.unfinished.append(_Unfinished(planned, launches.pop(), workspaces.pop("partials")))
    for launch in launches:
        _call(scheduling, planned, launch)
    for workspace in workspaces.values():
        wrapper.generate_workspace_deallocation(workspace)
    if node.batch and node is node.batch.last:
        _finish_together(scheduling, environment, node.batch.unfinished)
    scheduling.free_buffers_in_scheduler()
    decisions.record(_decision(planned, environment, rendering))


def _renamed(launch: Launch, names: dict[str, str]) -> Launch:
    arguments = (replace(each, value=names.get(each.value, each.value)) for each in launch.arguments)
    return replace(launch, arguments=tuple(arguments))


def _finish_together(scheduling: TritonScheduling, environment: KernelEnvironment, norms: list[_Unfinished]) -> None:
    kinds = defaultdict(list)
    for norm in norms:
        sizes = tuple(each.value for each in norm.launch.arguments if not each.is_pointer)
        kinds[norm.launch.source, norm.launch.programs, sizes].append(norm)
    for alike in kinds.values():
        planned, launches = alike[0].planned, [norm.launch for norm in alike]
        # Equal shares, so that one kernel serves them all
        slots = math.ceil(len(alike) / math.ceil(len(alike) / _MAX_FINISHED_TOGETHER))
        if slots > 1:
            shares = map(list, itertools.batched(launches, slots))
            launches = [render_together(planned.program, planned.plan, environment, each, slots) for each in shares]
        for launch in launches:
            _call(scheduling, planned, launch)
    for norm in norms:
        V.graph.wrapper_code.generate_workspace_deallocation(norm.partials)


def _call(scheduling: TritonScheduling, planned: PlannedGroup, launch: Launch) -> None:
    wrapper = V.graph.wrapper_code
    name = _define(scheduling, planned, launch)
    values, types = [argument.value for argument in launch.arguments], []
    for argument in launch.arguments:
        if not isinstance(argument.value, str):
            types.append(type(argument.value))
        else:  # a workspace is no buffer of the graph
            types.append(torch.float32 if argument.type == "*fp32" else V.graph.get_dtype(argument.value))
    if launch.programs is not None:
        grid = [sympy.S(launch.programs), sympy.S.One, sympy.S.One]
        values += grid
        types += map(type, grid)
    wrapper.write_triton_header_once()
    scheduling.codegen_comment(planned.group.nodes, name)
    wrapper.generate_kernel_call(
        name,
        values,
        triton=True,
        arg_types=types,
        triton_meta=launch.triton_meta,
        inductor_meta=launch.inductor_meta | {"kernel_name": name},
    )
    counters["inductor_xpu_norm"]["templated"] += 1
    metrics.generated_kernel_count += 1


def _define(scheduling: TritonScheduling, planned: PlannedGroup, launch: Launch) -> str:
    wrapper = V.graph.wrapper_code
    if launch.source not in wrapper.src_to_kernel:
        model = inductor_config.aot_inductor.model_name_for_generated_files
        parts = [model, "triton_xpu_norm", _direction(planned), launch.label, wrapper.next_kernel_suffix()]
        name = wrapper.src_to_kernel[launch.source] = "_".join(filter(None, parts))
        source = launch.source.replace(KERNEL_NAME, name)
        path = get_path(code_hash(source.strip()), "py")[2]
        scheduling._emit_kernel_to_wrapper(
            wrapper, planned.printer, source, name, name, planned.group.nodes, path, get_kernel_metadata
        )
    return wrapper.src_to_kernel[launch.source]


def _direction(planned: PlannedGroup) -> str:
    return "backward" if V.graph.is_backward or any(norm.is_backward for norm in planned.norms) else "forward"


def _decision(planned: PlannedGroup, environment: KernelEnvironment, rendering: Rendering) -> decisions.Templated:
    program, hint = planned.program, V.graph.sizevars.optimization_hint
    buffers = {each.name: V.graph.try_get_buffer(each.value) for each in program.arguments if each.is_pointer}
    sizes = [
        program.rows_size,
        program.width_size,
        *(a.value for a in program.arguments if a.name not in buffers),
    ]
    return decisions.Templated(
        norms=planned.norms,
        direction=_direction(planned),
        neighbours=_ops_in(planned),
        profile=planned.profile,
        problem=planned.problem,
        plan=planned.plan,
        program=program,
        environment=environment,
        rendering=rendering,
        buffer_sizes={name: hint(_storage_size(buffer)) for name, buffer in buffers.items()},
        size_hints={s: hint(s) for size in sizes if isinstance(size, sympy.Expr) for s in size.free_symbols},
    )


def _ops_in(planned: PlannedGroup) -> tuple[str, ...]:
    """A node's origins also name views, and library calls beside it such as a convolution."""
    origins = sorted({origin for node in planned.group.nodes for origin in node.node.get_origins()})
    ops = (origin.meta.get("original_aten", origin.target) for origin in origins if origin.op == "call_function")
    own = (
        op for op in ops if op not in lowering.fallbacks and op not in _NO_WORK and not getattr(op, "is_view", False)
    )
    return tuple(sorted({getattr(op, "__name__", str(op)).split(".")[0] for op in own}))


def _storage_size(buffer: ir.IRNode) -> sympy.Expr:
    return buffer.get_layout().storage_size()
