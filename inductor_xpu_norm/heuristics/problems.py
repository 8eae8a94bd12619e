"""What the heuristics know about a kernel: a norm in one direction, with whatever was fused into it."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    rows: int
    width: int
    loads: tuple[int, ...]  # the element size of each full-size tensor that is read
    stores: tuple[int, ...]
    live_values: int  # values for each element that wait in registers for a row reduction
    column_values: int  # weights and biases
    row_reductions: tuple[int, ...]  # each time that values cross lanes, how many travel together
    phases: int = 1  # passes over a row that must finish before its outputs can be computed
    column_sums: int = 0  # dweight, dbias, the bias gradient of the layer before
    sums_need_row_pass: bool = False  # a column sum consumes dx, so it cannot run beside the rows
    segments: int = 1  # samples or heads whose column sums are kept apart
    transposed_bytes: int = 0  # the part of `element_bytes` that is contiguous from row to row
    dynamic_rows: bool = False  # `rows` is only the first size seen
    dynamic_width: bool = False

    @property
    def element_bytes(self) -> int:
        return sum(self.loads) + sum(self.stores)

    @property
    def widest_vector(self) -> int:
        """The elements in 16 bytes of the widest tensor."""
        return 16 // max(self.loads + self.stores, default=4)

    @property
    def vector(self) -> int:
        """The most elements that a lane can load at once. Rows start at multiples of the width."""
        return self.widest_vector if self.transposed_bytes else math.gcd(self.widest_vector, self.width)

    @property
    def bytes(self) -> int:
        return self.rows * self.width * self.element_bytes

    def partial_bytes(self, programs: int) -> int:
        """The fp32 partials of its column sums, with `programs` for each segment."""
        return programs * self.segments * self.width * self.column_sums * 4

    @classmethod
    def forward(cls, op: str, rows: int, width: int, itemsize: int) -> Problem:
        """A plain "layer_norm" with weight and bias, or "rms_norm" with a weight."""
        count = 2 if op == "layer_norm" else 1
        return cls(rows, width, (itemsize,), (itemsize,), 1, count, (1,) * count)

    @classmethod
    def backward(cls, op: str, rows: int, width: int, itemsize: int) -> Problem:
        count = 2 if op == "layer_norm" else 1
        return cls(rows, width, (itemsize, itemsize), (itemsize,), 2, 1, (count,), column_sums=count)
