"""Render a row group under a plan. It is a pure function, so sweeps and offline builds use it as well."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jinja2
import jinja2.ext
import sympy
from torch.utils._sympy.functions import CeilDiv, Max, Min

from ...heuristics import LaunchConfig, Plan, Walk
from .. import compat
from ..trace.program import Argument, RowProgram
from ..trace.signature import KernelEnvironment
from .splice import Splicer

KERNEL_NAME = "xpu_norm_kernel"  # stands in until the graph has numbered the kernel
_TEMPLATES = {Walk.RESIDENT: "resident_rows", Walk.REREAD: "resident_rows", Walk.LOOPED: "looped_rows"}


class _KeepIndentation(jinja2.ext.Extension):
    """An expression that stands alone on a line keeps that line's indentation on all of its own lines."""

    def preprocess(self, source: str, name: str | None, filename: str | None = None) -> str:
        alone = re.compile(r"^( +)\{\{ ((?:(?!\}\}).)*) \}\}$", re.MULTILINE)
        return alone.sub(lambda m: f"{m[1]}{{{{ ({m[2]}) | indent({len(m[1])}) }}}}", source)


@functools.cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("inductor_xpu_norm.templates", ""),
        extensions=[_KeepIndentation, "jinja2.ext.do"],
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )


@dataclass(frozen=True)
class Launch:
    label: str  # the strategy, or the part of it, for the kernel's name
    source: str  # a module that defines KERNEL_NAME
    arguments: tuple[Argument, ...]
    programs: sympy.Expr | None  # None: one for each block of rows, which depends on the config
    triton_meta: dict[str, Any]
    inductor_meta: dict[str, Any]


@dataclass(frozen=True)
class Rendering:
    launches: tuple[Launch, ...]
    workspaces: dict[str, sympy.Expr]  # the fp32 elements behind each workspace argument


def render(
    program: RowProgram, plan: Plan, environment: KernelEnvironment, overwritten: frozenset[str] = frozenset()
) -> Rendering:
    """`overwritten` names the arguments whose contents the autotuner must restore after a trial."""
    segments = program.segments.size if program.segments else sympy.S.One
    workers = sympy.Integer(plan.programs or 0)
    workspaces = {}
    if plan.sum_stages == 2:
        workspaces["partials"] = len(program.sums) * workers * segments * program.width_size
    if plan.walk is Walk.SPLIT:
        workspaces["row_partials"] = len(program.row_results) * program.rows_size * plan.tiles
    if plan.programs and not program.rows_size.is_Integer:
        steps = CeilDiv(sympy.cancel(program.rows_size / segments), plan.configs[0].rows)
        workers = Max(1, Min(workers, steps))
    arguments = (
        *program.arguments,
        *(Argument(name, "*fp32", True, name) for name in workspaces),
        Argument("workers", "i32", False, workers),
    )

    def launch(template: str, programs: sympy.Expr | None, **context: Any) -> Launch:
        return _launch(template, program, plan, environment, arguments, programs, overwritten, **context)

    if plan.sum_tile and plan.sum_stages == 1:
        launches = [launch("one_stage", workers + plan.sum_tile.blocks(int(program.width)))]
    elif plan.walk is Walk.SPLIT:
        phases = range(len(program.phases) + 1)
        launches = [launch("split_rows", workers * segments * plan.tiles, phase=phase) for phase in phases]
    else:
        template = "symbolic_width" if program.width_arguments else _TEMPLATES[plan.walk]
        launches = [launch(template, workers * segments if plan.programs else None)]
    if plan.sum_tile and plan.sum_stages == 2:
        jobs = sum(
            (segments if total.per_segment else 1)
            * CeilDiv(program.width_size, plan.finishing_tile(total.per_segment).columns)
            for total in program.sums
        )
        launches.append(launch("finish_sums", jobs, pointers=()))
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
    pointers = [each.name for each in first.arguments if each.is_pointer]
    programs = sympy.Mul(first.programs, len(alike))
    return _launch("finish_sums", program, plan, environment, arguments, programs, pointers=pointers, slots=slots)


def _body(template: str, program: RowProgram, plan: Plan, **context: Any) -> str:
    place = "tl.program_id(0)" + (".to(tl.int64)" if program.index_type == "tl.int64" else "")
    context |= {
        "program": program,
        "plan": plan,
        "fused": Splicer(program),
        "sums": program.sums,
        "place": place,
    }
    text = _environment().get_template(f"{template}.py.jinja").render(context)
    return "\n".join(line for line in text.splitlines() if line.strip())


def _launch(
    template: str,
    program: RowProgram,
    plan: Plan,
    environment: KernelEnvironment,
    offered: Sequence[Argument],
    programs: sympy.Expr | None,
    overwritten: frozenset[str] = frozenset(),
    **context: Any,
) -> Launch:
    body, is_finishing = _body(template, program, plan, **context), template == "finish_sums"
    backend_options = compat.backend_options(environment.triton_meta["device"].type, plan, is_finishing)
    label, configs = plan.strategy, plan.configs
    if is_finishing and plan.sum_tile:
        label, configs = template, (LaunchConfig(plan.sum_tile.rows, plan.sum_tile.num_warps),)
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
    return Launch(label, source + "\n", arguments, programs, triton_meta, inductor_meta)
