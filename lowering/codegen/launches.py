"""The launches of a row group, and how a symbolic width switches them on and off.

A launch is switched off by an empty grid. That takes no guard, and no branch in the wrapper.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import sympy
from torch.utils._sympy.functions import Max, Min, Mod

from ...heuristics import Kernel
from ..trace.program import Argument, RowProgram
from ..trace.signature import RUN

type Switch = sympy.Expr  # 0 or 1 at run time


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    label: str  # the strategy, or the part of it, for the kernel's name
    source: str  # a module that defines KERNEL_NAME
    arguments: tuple[Argument, ...]
    programs: sympy.Expr | None  # None: one for each block of rows, which depends on the config
    triton_meta: dict[str, Any]
    inductor_meta: dict[str, Any]

    @property
    def extent(self) -> sympy.Expr:
        """The programs, or the rows that they share. A launch is idle where it is zero."""
        rows = (each.value for each in self.arguments if each.name == "xnumel")
        return next(rows) if self.programs is None else self.programs

    def only_if(self, is_on: Switch) -> Launch:
        if self.programs is not None:
            return replace(self, programs=self.programs * is_on)
        arguments = (replace(a, value=a.value * is_on) if a.name == "xnumel" else a for a in self.arguments)
        return replace(self, arguments=tuple(arguments))


@dataclass(frozen=True)
class Rendering:
    launches: tuple[Launch, ...]
    workspaces: dict[str, sympy.Expr]  # the fp32 elements behind each workspace argument


def either(is_first: Switch, first: Rendering, second: Rendering) -> Rendering:
    launches: list[Launch] = []
    workspaces: dict[str, sympy.Expr] = {}
    for rendering, is_on in ((first, is_first), (second, 1 - is_first)):
        launches += (launch.only_if(is_on) for launch in rendering.launches)
        for name, size in rendering.workspaces.items():
            workspaces[name] = workspaces.get(name, 0) + size * is_on
    return Rendering(tuple(launches), workspaces)


def is_aligned(program: RowProgram, alignment: int) -> Switch:
    return sympy.Mul(*(1 - Min(1, Mod(each.value, alignment)) for each in program.arguments if each.name == RUN))


def is_within(program: RowProgram, columns: int) -> Switch:
    return Max(0, Min(1, columns + 1 - program.width_size))
