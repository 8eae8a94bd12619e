"""What the heuristics know about a kernel: a norm in one direction, with whatever was fused into it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

# Tuning files hold these names.
_DIRECTIONS, _SIZES = ("forward", "backward"), ("small", "large")
_FAMILIES = ("rows", "wide rows", "strided rows", "images", "channels-last images")
KINDS = [f"the {way} of {size} {family}" for way in _DIRECTIONS for size in _SIZES for family in _FAMILIES]
_WIDE, _LARGE = 8192, 2**24  # columns; bytes moved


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
    transposed_stores: int = 0  # the part of that which is written
    dynamic_rows: bool = False  # `rows` is only the first size seen
    first_rows: int = 0  # that size, where the planner has put a larger one in its place
    dynamic_width: bool = False
    group_rows: int = 1  # neighbouring rows that share a statistic: the channels of a GroupNorm's group
    block: int = 1  # neighbouring columns that share a value, and so a tile
    over_positions: bool = False  # the columns are an image's positions, so a symbolic width may grow a thousandfold
    sample_values: int = 0  # loaded like elements, but from the cache: a sample's scale, a whole group's weights
    row_values: int = 1  # such as the mean: one for each row, used by all of its columns
    costly_ops: int = 0  # exponentials, divisions and the like, for each element
    ends_in_reduction: bool = False  # no output of the elements waits for the last phase
    alignment: int = 16  # contiguous runs start at multiples of this many elements
    batch_invariant: bool = False  # a row's results must not depend on how many rows there are

    @property
    def passes(self) -> int:
        """Over a row that does not stay in registers."""
        return self.phases + (not self.ends_in_reduction)

    @property
    def is_transposing(self) -> bool:
        return 0 < self.transposed_bytes < self.element_bytes

    @property
    def element_bytes(self) -> int:
        return sum(self.loads) + sum(self.stores)

    @property
    def widest_vector(self) -> int:
        """The elements in 16 bytes of the widest tensor."""
        return 16 // max(self.loads + self.stores, default=4)

    @property
    def vector(self) -> int:
        """The most elements that a lane can load at once."""
        return math.gcd(self.widest_vector, self.alignment)

    @property
    def is_aligned(self) -> bool:
        """Whether a lane can load 16 bytes at once."""
        return self.vector == self.widest_vector

    @property
    def bytes(self) -> int:
        return self.rows * self.width * self.element_bytes

    def kind(self, is_backward: bool) -> str:
        """One of `KINDS`."""
        if self.over_positions:
            family = "channels-last images" if self.transposed_bytes else "images"
        else:
            family = "strided rows" if self.transposed_bytes else "wide rows" if self.width > _WIDE else "rows"
        return f"the {_DIRECTIONS[is_backward]} of {_SIZES[self.bytes >= _LARGE]} {family}"

    def partial_bytes(self, programs: int) -> int:
        """The fp32 partials of its column sums, with `programs` for each segment."""
        return programs * self.segments * self.width * self.column_sums * 4

    @classmethod
    def forward(cls, op: str, rows: int, width: int, itemsize: int) -> Problem:
        """A plain "layer_norm" with weight and bias, or "rms_norm" with a weight."""
        count, crossings = (2, (1, 2)) if op == "layer_norm" else (1, (1,))
        sizes = (itemsize,)
        return cls(rows, width, sizes, sizes, 1, count, crossings, row_values=count, alignment=math.gcd(width, 16))

    @classmethod
    def backward(cls, op: str, rows: int, width: int, itemsize: int) -> Problem:
        count, row_values = (2, 5) if op == "layer_norm" else (1, 2)
        plain = cls.forward(op, rows, width, itemsize)
        changes = {"live_values": 2, "column_values": 1, "column_sums": count, "row_values": row_values}
        return replace(plain, loads=(itemsize, itemsize), row_reductions=(count,), **changes)  # type: ignore[arg-type]

    @classmethod
    def of_image(
        cls, op: str, shape: tuple[int, ...], itemsize: int, groups: int, channels_last: bool, is_backward: bool
    ) -> Problem:
        """A plain "group_norm", "instance_norm" or "batch_norm" with weight and bias. `shape` starts with N and C."""
        samples, channels, positions = *shape[:2], math.prod(shape[2:])
        rows, width = (channels, samples * positions) if op == "batch_norm" else (samples * channels, positions)
        plain = (cls.backward if is_backward else cls.forward)("layer_norm", rows, width, itemsize)
        is_transposed = channels_last or positions == 1
        return replace(
            plain,
            column_values=0,
            column_sums=0,
            transposed_bytes=plain.element_bytes * is_transposed,
            transposed_stores=itemsize * is_transposed,
            group_rows=channels // groups if op == "group_norm" else 1,
            over_positions=True,
            row_values=3 if op == "group_norm" and is_backward else 4,
            alignment=math.gcd(16, channels if is_transposed else positions),
        )
