"""Reductions along a row. Each prints its own steps, so that a template need not know its kind.

A loop over columns calls `start` and `accumulate`, which work within a lane. Whatever the lanes then hold, be it
elements, running values or other programs' results, goes through a `Gathering`, which crosses lanes.
"""

from __future__ import annotations

import abc
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar


@dataclass(frozen=True)
class Part:
    """What the lanes hold of their rows: an element each, or a reduction's results over `count` elements."""

    mask: str
    values: tuple[str, ...]
    count: str | None


@dataclass(frozen=True)
class Reduction(abc.ABC):
    value: str
    results: tuple[str, ...]
    result_count: ClassVar[int] = 1
    neutral: ClassVar[str] = "0.0"
    function: ClassVar[str] = "tl.sum"  # of a tile and an axis

    @property
    def running(self) -> tuple[str, ...]:
        return tuple(f"{name}_running" for name in self.results)

    @property
    def lanes(self) -> str:
        return f"{self.results[0]}_lanes"

    def start(self, shape: str) -> str:
        return "\n".join(f"{name} = tl.full({shape}, {self.neutral}, tl.float32)" for name in self.running)

    def accumulate(self, value: str, mask: str) -> str:
        """One step of a loop, in which `steps` counts from 1."""
        return self._fold(self.running[0], f"tl.where({mask}, {value}, {self.neutral})")

    def combine(self, part: Part, is_first: bool, count: str) -> str:
        """Take in a part, within each lane. All parts together hold `count` elements."""
        masked = f"tl.where({part.mask}, {self._term(part, count)}, {self.neutral})"
        return f"{self.lanes} = {masked}" if is_first else self._fold(self.lanes, masked)

    @classmethod
    @abc.abstractmethod
    def finish(cls, alike: dict[Any, list[Part]], count: str) -> list[str]:
        """Cross lanes, for all reductions of this kind at once."""

    @classmethod
    @abc.abstractmethod
    def crossings(cls, alike: int) -> list[int]:
        """For each time that `finish` crosses lanes, how many values travel together."""

    def _term(self, part: Part, count: str) -> str:
        return part.values[0]

    def _fold(self, into: str, value: str) -> str:
        return f"{into} += {value}"


def _sum_together(targets: Sequence[str], sources: Sequence[str]) -> str:
    """Sums that travel together pay for one set of barriers."""
    if len(sources) == 1:
        return f"{targets[0]} = tl.sum({sources[0]}, 1)[:, None]"
    return f"{', '.join(targets)} = tl.reduce(({', '.join(sources)}), 1, add_{len(sources)}, keep_dims=True)"


class Sum(Reduction):
    @classmethod
    def finish(cls, alike: dict[Sum, list[Part]], count: str) -> list[str]:
        return [_sum_together([each.results[0] for each in alike], [each.lanes for each in alike])]

    @classmethod
    def crossings(cls, alike: int) -> list[int]:
        return [alike]


class Max(Reduction):
    neutral = 'float("-inf")'
    helper = "triton_helpers.max"  # these keep a NaN
    function = f"{helper}2"

    def _fold(self, into: str, value: str) -> str:
        return f"{into} = {self.helper}imum({into}, {value})"

    @classmethod
    def finish(cls, alike: dict[Max, list[Part]], count: str) -> list[str]:
        return [f"{each.results[0]} = {cls.function}({each.lanes}, 1)[:, None]" for each in alike]

    @classmethod
    def crossings(cls, alike: int) -> list[int]:
        return [1] * alike


class Min(Max):
    neutral = 'float("inf")'
    helper = "triton_helpers.min"
    function = f"{helper}2"


class Moments(Reduction):
    """The mean and the sum of squared deviations, by the corrected two-pass algorithm.

    A plain sum gives a centre. The deviations from it give the variance, and their own mean corrects the centre.
    No element has a special role, an offset does not cancel, and a constant row is exact.
    """

    result_count = 2

    def accumulate(self, value: str, mask: str) -> str:
        mean, m2 = self.running
        return "\n".join(  # Welford's update
            [
                f"{mean}_delta = tl.where({mask}, {value} - {mean}, 0.0)",
                f"{mean} += {mean}_delta * (1.0 / steps)",
                f"{m2} += {mean}_delta * ({mean}_delta - {mean}_delta * (1.0 / steps))",
            ]
        )

    def _term(self, part: Part, count: str) -> str:
        return f"{part.values[0]} * ({part.count or 1.0} / ({count}))"  # divided first, so the sum cannot overflow

    @classmethod
    def finish(cls, alike: dict[Moments, list[Part]], count: str) -> list[str]:
        return [line for each, parts in alike.items() for line in each._correct(parts, count)]

    def _correct(self, parts: list[Part], count: str) -> list[str]:
        mean, m2 = self.results
        lines = [_sum_together([mean], [self.lanes]), f"{mean}_scale = safe_scale({mean})"]
        scale = f"{mean}_scale"
        for number, part in enumerate(parts):
            deviation, assign = f"{mean}_deviation", "+=" if number else "="
            weighted = f"{deviation} * {part.count}" if part.count else deviation
            within = f" + tl.where({part.mask}, {part.values[1]}, 0.0) * {scale} * {scale}" if part.count else ""
            lines += [
                f"{deviation} = tl.where({part.mask}, {part.values[0]} * {scale} - {mean} * {scale}, 0.0)",
                f"{mean}_lanes {assign} {weighted}",
                f"{m2}_lanes {assign} {weighted} * {deviation}{within}",
            ]
        return [
            *lines,
            _sum_together([f"{mean}_off", m2], [f"{mean}_lanes", f"{m2}_lanes"]),
            f"{mean}, {m2} = corrected({mean}, {mean}_off, {m2}, {scale}, 1.0 / ({count}))",
        ]

    @classmethod
    def crossings(cls, alike: int) -> list[int]:
        return [1, 2] * alike


class HalfMoments(Moments):
    """Of up to `MOST` values in half precision. Where they are nearly equal, their sum in fp32 is exact.

    So a resident row has no rounding to correct. Running values have all the bits of fp32, and do.
    """

    MOST = 2**13  # fp32 has this many times the precision of fp16

    def _term(self, part: Part, count: str) -> str:
        return super()._term(part, count) if part.count else f"{part.values[0]} * {1 / self.MOST}"

    def _correct(self, parts: list[Part], count: str) -> list[str]:
        if parts[0].count:
            return super()._correct(parts, count)
        mean, m2 = self.results
        lines = [_sum_together([mean], [self.lanes]), f"{mean} = exact_share({mean}, {count} / {self.MOST})"]
        for number, part in enumerate(parts):
            lines += [
                f"{mean}_deviation = tl.where({part.mask}, {part.values[0]} - {mean}, 0.0)",
                f"{m2}_lanes {'+=' if number else '='} {mean}_deviation * {mean}_deviation",
            ]
        return [*lines, _sum_together([m2], [f"{m2}_lanes"])]


KINDS: dict[str, type[Reduction]] = {"sum": Sum, "max": Max, "min": Min, "welford_reduce": Moments}  # Inductor's names


class Gathering:
    """The parts of rows of `count` elements, on their way to the results of one phase."""

    def __init__(self, count: str) -> None:
        self._count = count
        self._parts: dict[type[Reduction], dict[Reduction, list[Part]]] = defaultdict(dict)

    def add(self, reduction: Reduction, mask: str, values: Sequence[str], count: str | None = None) -> str:
        parts = self._parts[type(reduction)].setdefault(reduction, [])
        parts.append(Part(mask, tuple(values), count))
        return reduction.combine(parts[-1], len(parts) == 1, self._count)

    def finish(self) -> str:
        return "\n".join(line for kind, alike in self._parts.items() for line in kind.finish(alike, self._count))
