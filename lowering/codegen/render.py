"""Render a row group under a plan. It is a pure function, so sweeps and offline builds use it as well."""

from __future__ import annotations

import ast
import functools
import math
import operator
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jinja2
import jinja2.ext
import sympy
from torch.utils._sympy.functions import CeilDiv, Max, Min

from ...heuristics import Extent, Kernel, Plan, Problem
from ...heuristics.plans import next_power_of_2
from .. import compat
from ..trace.program import Argument, RowProgram
from ..trace.reductions import Gathering
from ..trace.signature import RUN, KernelEnvironment
from .launches import Launch, Rendering, Switch, either, is_aligned, is_within
from .passes import Passes
from .splice import Splicer

KERNEL_NAME = "xpu_norm_kernel"  # stands in until the graph has numbered the kernel
_ALIGNED = 8  # elements; nearly every real width is a multiple


class _KeepIndentation(jinja2.ext.Extension):
    """An expression that stands alone on a line keeps that line's indentation on all of its own lines."""

    def preprocess(self, source: str, name: str | None, filename: str | None = None) -> str:
        alone = re.compile(r"^( +)\{\{ ((?:(?!\}\}).)*) \}\}$", re.MULTILINE)
        return alone.sub(lambda m: f"{m[1]}{{{{ ({m[2]}) | indent({len(m[1])}) }}}}", source)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("inductor_xpu_norm.templates", ""),
        extensions=[_KeepIndentation, "jinja2.ext.do"],
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals.update(gathering=Gathering, next_power_of_2=next_power_of_2)
    environment.filters["suffixed"] = operator.add
    return environment


class _SymbolicExtent(Extent):
    @staticmethod
    def ceil_div(dividend: sympy.Expr, divisor: sympy.Expr) -> sympy.Expr:
        return CeilDiv(dividend, divisor)

    @staticmethod
    def clamp(size: sympy.Expr, *limits: sympy.Expr) -> sympy.Expr:
        return Max(1, Min(size, *limits))


def render(
    program: RowProgram,
    problem: Problem,
    plan: Plan,
    environment: KernelEnvironment,
    overwritten: frozenset[str] = frozenset(),
) -> Rendering:
    """`overwritten` names the arguments whose contents the autotuner must restore after a trial."""
    if plan.otherwise is None:
        assert plan.strategy.streams or not problem.dynamic_width
        return _render(program, problem, plan, environment, overwritten)
    fits = is_within(program, plan.tiles * plan.tile_width) * is_aligned(program, math.gcd(_ALIGNED, problem.alignment))
    return either(fits, *(_render(program, problem, each, environment, overwritten) for each in (plan, plan.otherwise)))


def _copies(body: str, program: RowProgram, problem: Problem, plan: Plan) -> list[tuple[str, Switch]]:
    """The kernels for rows of a symbolic length, each with when it runs."""
    copy = functools.partial(_environment().get_template("symbolic_width.py.jinja").render, body=body)
    if plan.otherwise:
        return [(copy(alignment=math.gcd(_ALIGNED, problem.alignment), is_certain=True), sympy.S.One)]
    if plan.parts_copies:
        is_on = is_aligned(program, _ALIGNED)
        return [(copy(alignment=_ALIGNED, is_certain=True), is_on), (body, 1 - is_on)]
    return [(copy(alignment=_ALIGNED, is_certain=False), sympy.S.One)]


def _render(
    program: RowProgram, problem: Problem, plan: Plan, environment: KernelEnvironment, overwritten: frozenset[str]
) -> Rendering:
    passes, segments = Passes(program), program.segments.size if program.segments else sympy.S.One
    extent = _SymbolicExtent(
        rows=program.rows_size,
        width=program.width_size,
        segments=segments,
        segment_rows=sympy.cancel(program.rows_size / segments),
        per_segment=tuple(total.per_segment for total in program.sums),
        row_results=len(program.row_results),
        row_values=len(passes.carried),
    )
    schedule = plan.strategy.schedule(problem, plan, extent)
    workspaces = {name: sympy.S(size) for name, size in schedule.workspaces.items() if size != 0}
    chunks = sympy.S(schedule.chunks)
    arguments = (
        *program.arguments,
        *(Argument(name, "*fp32", True, name) for name in workspaces),
        Argument("workers", "i32", False, sympy.S(schedule.workers)),
        Argument("chunks", "i32", False, chunks),
    )
    launches = []
    for kernel in schedule.kernels:
        own = program if kernel.phase is None else passes.program_of(kernel.phase, not plan.folds_combining)
        body = _body(kernel, own, plan, passes=passes, chunks=chunks if chunks.is_Integer else "chunks")
        has_runs = not kernel.config and any(each.name == RUN for each in arguments)
        for code, is_on in _copies(body, program, problem, plan) if has_runs else [(body, sympy.S.One)]:
            launches.append(_launch(kernel, code, program, plan, environment, arguments, overwritten).only_if(is_on))
    return Rendering(tuple(launches), workspaces)


def render_together(
    program: RowProgram, plan: Plan, environment: KernelEnvironment, alike: Sequence[Launch], slots: int
) -> Launch:
    """One launch in place of up to `slots` finishing launches that differ only in their pointers."""
    first = alike[0]
    arguments = [*first.arguments, Argument("norms", "i32", False, sympy.Integer(len(alike)))]
    for slot in range(1, slots):
        own = alike[slot % len(alike)].arguments  # a spare slot is never read
        arguments += (replace(each, name=f"{each.name}_{slot}") for each in own if each.is_pointer)
    kernel = replace(first.kernel, programs=sympy.Mul(first.programs, len(alike)))
    pointers = [each.name for each in first.arguments if each.is_pointer]
    body = _body(kernel, program, plan, pointers=pointers, slots=slots)
    return _launch(kernel, body, program, plan, environment, arguments)


def _body(kernel: Kernel, program: RowProgram, plan: Plan, **context: Any) -> str:
    context = {
        "program": program,
        "plan": plan,
        "fused": Splicer(program),
        "sums": program.sums if kernel.has_sums else (),
        "place": "tl.program_id(0)" + (".to(tl.int64)" if program.index_type == "tl.int64" else ""),
        "phase": kernel.phase,
        "holds_groups": kernel.holds_groups,
        "rereads": plan.strategy.rereads,
        "pointers": (),
    } | context
    text = _environment().get_template(f"{kernel.template}.py.jinja").render(context)
    return "\n".join(line for line in text.splitlines() if line.strip())


def _launch(
    kernel: Kernel,
    body: str,
    program: RowProgram,
    plan: Plan,
    environment: KernelEnvironment,
    offered: Sequence[Argument],
    overwritten: frozenset[str] = frozenset(),
) -> Launch:
    backend_options = compat.backend_options(environment.triton_meta["device"].type, plan, bool(kernel.config))
    label, configs = (kernel.template, (kernel.config,)) if kernel.config else (plan.name, plan.configs)
    programs = None if kernel.programs is None else sympy.S(kernel.programs)
    words = {node.id for node in ast.walk(ast.parse(body)) if isinstance(node, ast.Name)}
    if programs is None:
        words.add("xnumel")  # Inductor's one-dimensional grid reads it
    arguments = tuple(argument for argument in offered if argument.name in words)
    constants = ["XBLOCK"] if "XBLOCK" in words else []
    triton_meta = {
        "signature": {argument.name: argument.type for argument in arguments} | dict.fromkeys(constants, "constexpr"),
        "constants": {},
        "configs": [{(i,): [["tt.divisibility", 16]] for i, each in enumerate(arguments) if each.aligned}],
        **environment.triton_meta,
        **({"backend_options": backend_options} if backend_options else {}),
    }
    inductor_meta = {
        **({"grid_type": "Grid1D"} if programs is None else compat.grid_as_arguments()),
        "kernel_name": KERNEL_NAME,
        "mutated_arg_names": sorted(overwritten & words),
        **environment.inductor_meta,
    }
    shortlist = [dict.fromkeys(constants, c.rows) | {"num_warps": c.num_warps, "num_stages": 1} for c in configs]
    source = (
        _environment()
        .get_template("module.py.jinja")
        .render(
            environment=environment,
            words=words,
            arities=[arity for arity in range(2, len(program.row_results) + 1) if f"add_{arity}" in words],
            configs=repr(shortlist),
            triton_meta=triton_meta,
            inductor_meta=repr(inductor_meta),
            name=KERNEL_NAME,
            parameters=[argument.name for argument in arguments] + [f"{name}: tl.constexpr" for name in constants],
            body=body,
        )
    )
    return Launch(kernel, label, source + "\n", arguments, programs, triton_meta, inductor_meta)
