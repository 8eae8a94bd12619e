"""Print a row group's sizes and indices in terms of the templates' rows and columns."""

from __future__ import annotations

import sympy
from torch._inductor.codegen.triton import TritonKernel, texpr
from torch._inductor.utils import sympy_index_symbol
from torch._inductor.virtualized import V

from ..fuse.axes import Axes
from ..fuse.digits import exact_quotient
from ..fuse.groups import RowGroup
from .ops import operand
from .program import Segments
from .signature import RUN

COORDINATES = {Axes.ROW: sympy_index_symbol(operand("xindex")), Axes.COLUMN: sympy_index_symbol(operand("rindex"))}
MASKS = {Axes.ROW: operand("xmask"), Axes.COLUMN: operand("rmask")}
_BLOCK_COORDINATES = COORDINATES | {Axes.COLUMN: sympy_index_symbol(operand("rblock"))}
_BLOCK_MASKS = MASKS | {Axes.COLUMN: operand("rblockmask")}
_SEGMENT = sympy_index_symbol("xsegment")


class Indices:
    def __init__(self, printer: TritonKernel, group: RowGroup) -> None:
        self._printer, self._space, self._segment = printer, group.space, group.segment
        self.is_per_block = False  # values of blocks have a tile of their own, with the first column of each block
        runs = (self._space.run(access.index, Axes.COLUMN) for each in group.placements for access in each.accesses)
        symbolic = (run for run in runs if run is not None and not run.is_Integer)
        self._run = min(symbolic, key=V.graph.sizevars.optimization_hint, default=None)

    @property
    def coordinates(self) -> dict[Axes, sympy.Expr]:
        return _BLOCK_COORDINATES if self.is_per_block else COORDINATES

    @property
    def masks(self) -> dict[Axes, str]:
        return _BLOCK_MASKS if self.is_per_block else MASKS

    @property
    def arguments(self) -> dict[str, sympy.Expr]:
        """The sizes that the printed code needs beside Inductor's own."""
        return {"xnumel": self._space.rows} | ({RUN: self._run} if self._run else {})

    def rows(self) -> str:
        """Lanes that run along rows load vectors only if the mask is known to end at a multiple of their length."""
        if (rows := self._space.rows).is_Integer:
            return str(rows)
        known = next(each for each in (16, 8, 4, 2, 1) if V.graph.sizevars.statically_known_multiple_of(rows, each))
        return "xnumel" if known in (1, 16) else f"(xnumel // {known} * {known})"  # the signature tells of 16

    def width(self) -> str:
        width = self._space.width
        return str(width) if width.is_Integer else f"({self.print(width)}).to({self._printer.index_dtype})"

    def segments(self) -> Segments | None:
        if not (digit := self._segment):
            return None
        sizes = (digit.length, self._space.rows / digit.length, digit.divisor)
        count, rows, run = (self.print(sympy.cancel(size)) for size in sizes)
        return Segments(count, rows, run, digit.length)

    def normalized(self, index: sympy.Expr) -> sympy.Expr:
        return self._space.normalize(V.graph.sizevars.simplify(index))

    def print(self, index: sympy.Expr) -> str:
        index = self.normalized(index)
        segment = {self._space.symbol(self._segment): _SEGMENT} if self._segment else {}
        index = self._space.spell_out(index.xreplace(segment), self.coordinates, self._in_runs)
        return texpr(self._printer.rename_indexing(index))

    def _in_runs(self, size: sympy.Expr) -> sympy.Expr:
        """`size` as a multiple of the one argument that a kernel can test for alignment, if it is one."""
        runs = exact_quotient(size, self._run) if self._run else None
        return size if runs is None else runs * sympy_index_symbol(RUN)
