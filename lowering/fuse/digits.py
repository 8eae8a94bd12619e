"""Exact index algebra over the rows and columns of a norm.

Every index of a row group is written in *digits*, `(row // divisor) % length` or the same of the column.
An index that is linear in digits has one normal form, so two accesses touch the same element when their
normal forms are equal. That equality is the proof on which all of our fusion rests.
A rolled position has digits of its own, which makes shifted windows linear too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import sympy
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv, Identity, ModularIndexing

from .axes import Axes


class Digit(NamedTuple):
    axis: Axes
    divisor: sympy.Expr
    length: sympy.Expr
    roll: Roll | None = None  # what is divided, if that is not the row or the column itself


class Roll(NamedTuple):
    """`(position + shift) % length`, where `position` takes each value below `length` once. So does the roll."""

    position: sympy.Expr  # in digits of the row
    shift: sympy.Expr
    length: sympy.Expr


Terms = dict[Digit, sympy.Expr]  # the coefficient of each digit


@functools.lru_cache(4096)
def exact_quotient(dividend: sympy.Expr, divisor: sympy.Expr) -> sympy.Expr | None:
    quotient = sympy.S(dividend) / divisor
    if not quotient.is_number and not quotient.is_integer:
        quotient = sympy.cancel(quotient)
    return quotient if quotient.is_integer else None


def _equal(a: sympy.Expr, b: sympy.Expr) -> bool:
    return a == b or sympy.expand(a - b) == 0


def is_mixed_radix(pieces: Iterable[tuple[sympy.Expr, sympy.Expr]], total: sympy.Expr) -> bool:
    """Whether (step, length) pieces are the places of a mixed-radix number that counts to `total`."""
    remaining, step = list(pieces), sympy.S.One
    while remaining:
        piece = next((piece for piece in remaining if _equal(piece[0], step)), None)
        if piece is None:
            return False
        remaining.remove(piece)
        step *= piece[1]
    return _equal(step, total)


def _linear_terms(
    index: sympy.Expr, variables: Iterable[sympy.Symbol]
) -> tuple[dict[sympy.Symbol, sympy.Expr], sympy.Expr] | None:
    """The coefficient of each variable and the constant, or None if `index` is not linear in them."""
    wanted = set(variables)
    coefficients: dict[sympy.Symbol, sympy.Expr] = {}
    constant = sympy.S.Zero
    for term in sympy.Add.make_args(_distribute(index)):
        found = term.free_symbols & wanted
        if not found:
            constant += term
            continue
        variable = found.pop()
        coefficient = term / variable
        if coefficient.free_symbols & wanted:
            return None
        coefficients[variable] = coefficients.get(variable, 0) + coefficient
    return coefficients, constant


@functools.lru_cache(4096)
def _distribute(index: sympy.Expr) -> sympy.Expr:
    return sympy.expand_mul(index)


class RowSpace:
    """The `rows` x `width` elements over which a norm and its fused neighbours iterate.

    Each `group_rows` neighbouring rows share a statistic. A GroupNorm has a row for each sample and channel.
    """

    def __init__(self, rows: sympy.Expr, width: sympy.Expr, group_rows: int = 1) -> None:
        self.rows, self.width, self.group_rows = rows, width, sympy.Integer(group_rows)
        self._digits: dict[sympy.Symbol, Digit] = {}
        # Sympy is slow, and each layer of a model asks the same questions.
        for method in (self.symbol, self.axes, self.divmod, self.counts_to, self.normalize, self.stride):
            setattr(self, method.__name__, functools.cache(method))
        self.row = self.symbol(Digit(Axes.ROW, sympy.S.One, rows))
        self.column = self.symbol(Digit(Axes.COLUMN, sympy.S.One, width))
        self.group = self.symbol(Digit(Axes.ROW, self.group_rows, sympy.cancel(rows / group_rows)))
        self.member = self.symbol(Digit(Axes.ROW, sympy.S.One, self.group_rows))

    def size(self, axis: Axes) -> sympy.Expr:
        return self.rows if axis is Axes.ROW else self.width

    def symbol(self, digit: Digit) -> sympy.Expr:
        if digit.length == 1:
            return sympy.S.Zero
        whole = tuple(digit.roll) if digit.roll else digit.axis.name
        name = f"digit[{whole} {digit.divisor} {digit.length}]"
        symbol = sympy.Symbol(name, integer=True, nonnegative=True)
        self._digits[symbol] = digit
        return symbol

    def digits(self, index: sympy.Expr) -> list[Digit]:
        return [self._digits[s] for s in sorted(index.free_symbols, key=str) if s in self._digits]

    def axes(self, index: sympy.Expr) -> Axes:
        return functools.reduce(Axes.__or__, (digit.axis for digit in self.digits(index)), Axes.NONE)

    def is_per_element(self, index: sympy.Expr) -> bool:
        return self.axes(index) == self.axes(self.row + self.column)  # a lone row has no digit

    def terms(self, index: sympy.Expr) -> tuple[Terms, sympy.Expr] | None:
        linear = _linear_terms(index, self._digits)
        if linear is None:
            return None
        return {self._digits[symbol]: step for symbol, step in linear[0].items()}, linear[1]

    def divmod(self, index: sympy.Expr, divisor: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr] | None:
        """Quotient and remainder, both linear in digits, or None if they cannot be written that way."""
        linear = self.terms(index)
        if linear is None:
            return None
        terms, constant = linear
        if constant.is_Integer and divisor.is_Integer:
            quotient, remainder = constant // divisor, constant % divisor
        elif (whole := exact_quotient(constant, divisor)) is not None:
            quotient, remainder = whole, sympy.S.Zero
        else:
            return None
        largest = remainder
        for digit, step in terms.items():
            if (whole := exact_quotient(step, divisor)) is not None:
                quotient += whole * self.symbol(digit)
                continue
            if not step.is_nonnegative:
                return None
            low = exact_quotient(divisor, step)
            if low is not None and (high := exact_quotient(digit.length, low)) is not None:
                quotient += self.symbol(digit._replace(divisor=digit.divisor * low, length=high))
                digit = digit._replace(length=low)
            remainder += step * self.symbol(digit)
            largest += step * (digit.length - 1)
        slack = sympy.expand(divisor - 1 - largest)
        fits = slack >= 0 if slack.is_number else V.graph.sizevars.statically_known_geq(slack, 0)
        return (quotient, remainder) if fits else None

    def unflatten(self, index: sympy.Expr, sizes: Sequence[sympy.Expr]) -> list[sympy.Expr] | None:
        """The coordinates, in a row-major box of `sizes`, of the flat position `index`."""
        coordinates = []
        for size in reversed(sizes):
            if (divided := self.divmod(index, size)) is None:
                return None
            index, coordinate = divided
            coordinates.append(coordinate)
        return coordinates[::-1] if index == 0 else None

    def counts_to(self, index: sympy.Expr, total: sympy.Expr) -> bool:
        """Whether `index` takes each value below `total` once, as its digits run."""
        linear = self.terms(index)
        return (
            linear is not None
            and linear[1] == 0
            and is_mixed_radix([(c, d.length) for d, c in linear[0].items()], total)
        )

    def rotate(self, position: sympy.Expr, shift: sympy.Expr, length: sympy.Expr) -> sympy.Expr | None:
        """`(position + shift) % length`, or None if that is no roll."""
        position, is_static = self._merge_digits(position), shift.is_Integer and length.is_Integer
        if not is_static or self.axes(position) is not Axes.ROW or not self.counts_to(position, length):
            return None
        digit = self._digits.get(position)
        if digit and digit.roll and digit.roll.length == length:
            position, shift = digit.roll.position, digit.roll.shift + shift
        roll = Roll(position, shift % length, length)
        return self.symbol(Digit(Axes.ROW, sympy.S.One, length, roll)) if roll.shift else position

    def unrotated(self, digits: list[Digit]) -> list[Digit] | None:
        """`digits`, with those of each roll replaced by its position's. None if some roll is incomplete."""
        rolls = dict.fromkeys(digit.roll for digit in digits if digit.roll)
        for roll in rolls:
            if is_mixed_radix([(digit.divisor, digit.length) for digit in digits if digit.roll == roll], roll.length):
                return self.unrotated([digit for digit in digits if digit.roll != roll] + self.digits(roll.position))
        return None if rolls else digits

    def normalize(self, index: sympy.Expr) -> sympy.Expr:
        if not index.args or not self.digits(index):
            return index
        arguments = [self.normalize(argument) for argument in index.args]
        if isinstance(index, Identity):
            return arguments[0]
        if isinstance(index, FloorDiv | ModularIndexing) and not self.digits(arguments[1]):
            divided = self.divmod(arguments[0], arguments[1])
            if divided and isinstance(index, FloorDiv):
                return self._merge_digits(divided[0])
            if divided and (wrapped := self.divmod(divided[0], arguments[2])):
                return self._merge_digits(wrapped[1])
            if isinstance(index, ModularIndexing) and (rolled := self._as_part_of_a_roll(*arguments)) is not None:
                return rolled
        return self._merge_digits(index.func(*arguments))

    def _as_part_of_a_roll(self, shifted: sympy.Expr, divisor: sympy.Expr, length: sympy.Expr) -> sympy.Expr | None:
        """`shifted // divisor % length`, which wrapping at a multiple of `divisor * length` does not change."""
        shift, position = shifted.as_coeff_Add()
        period = sympy.Mul(*(digit.length for digit in self.digits(position)))
        if shift == 0 or exact_quotient(period, divisor * length) is None:
            return None
        rolled = self.rotate(position, shift, period)
        return None if rolled is None else self.normalize(ModularIndexing(rolled, divisor, length))

    def _merge_digits(self, index: sympy.Expr) -> sympy.Expr:
        """Join neighbouring digits whose coefficients line up, so that each index has one spelling."""
        if not isinstance(index, sympy.Add | sympy.Mul):
            return index
        parts = sympy.Add.make_args(_distribute(index))
        other = sympy.Add(*(part for part in parts if self.terms(part) is None))
        linear = self.terms(sympy.Add(*parts) - other)
        assert linear is not None
        terms, constant = linear
        while pair := next(self._joinable(terms), None):  # type: ignore[call-overload]
            low, high = pair
            del terms[high]
            step, joined = terms.pop(low), low._replace(length=low.length * high.length)
            terms[joined] = terms.get(joined, 0) + step
        return sympy.Add(other, constant, *(step * self.symbol(digit) for digit, step in terms.items()))

    @staticmethod
    def _joinable(terms: Terms) -> Iterable[tuple[Digit, Digit]]:
        for low, step in terms.items():
            for high, high_step in terms.items():
                if (
                    (low.axis, low.roll) == (high.axis, high.roll)
                    and _equal(high.divisor, low.divisor * low.length)
                    and _equal(high_step, step * low.length)
                ):
                    yield low, high

    def whole_pair(self, index: sympy.Expr, size: sympy.Expr) -> tuple[sympy.Expr, int] | None:
        """Where both columns of a pair read one of two neighbours: the index at which each reads its own, and which.

        None unless all of those lie in a buffer of `size`.
        """
        if (linear := self.terms(index)) is None or not linear[1].is_Integer or linear[1] < 0:
            return None
        terms, which = linear[0], int(linear[1] % 2)
        lowest = {digit.divisor: step for digit, step in terms.items() if digit.axis is Axes.COLUMN}
        if 1 in lowest or lowest.get(2) != 2 or not all(step.is_nonnegative for step in terms.values()):
            return None
        last = sympy.Add(linear[1] - which + 1, *(step * (digit.length - 1) for digit, step in terms.items()))
        if not V.graph.sizevars.statically_known_lt(sympy.expand(last), size):
            return None
        return self.normalize(index - which + self.symbol(Digit(Axes.COLUMN, sympy.S.One, sympy.Integer(2)))), which

    def stride(self, index: sympy.Expr, axis: Axes) -> int:
        """About how far `index` moves for one step along `axis`. For tuning only."""
        sizevars = V.graph.sizevars
        origin = {s: sympy.S.Zero for s in index.free_symbols if s in self._digits or s.name[:3] == "ind"}
        fastest = [d for d in self.digits(index) if d.axis is axis and d.divisor == 1]
        lowest = {self.symbol(d): sympy.S(self.stride(d.roll.position, axis) if d.roll else 1) for d in fastest}
        return abs(sizevars.optimization_hint(index.xreplace(origin | lowest) - index.xreplace(origin)))

    def is_transposed(self, index: sympy.Expr) -> bool:
        """Whether `index` is contiguous from row to row, not from column to column."""
        return self.axes(index) is Axes.ELEMENT and self.stride(index, Axes.COLUMN) > 1 == self.stride(index, Axes.ROW)

    def run(self, index: sympy.Expr, axis: Axes) -> sympy.Expr | None:
        """How many steps along `axis` are contiguous in `index`, if any is."""
        lengths = (digit.length for digit in self.digits(index) if digit.axis is axis and digit.divisor == 1)
        return next(lengths, None) if self.stride(index, axis) == 1 else None

    def spell_out(
        self, index: sympy.Expr, names: dict[Axes, sympy.Expr], size: Callable[[sympy.Expr], sympy.Expr] = sympy.S
    ) -> sympy.Expr:
        """Replace digits by the divisions and remainders of `names` that a kernel evaluates. `size` spells sizes."""

        def spelled(digit: Digit) -> sympy.Expr:
            whole, length = names[digit.axis], self.size(digit.axis)
            if digit.roll:
                position, shift, length = digit.roll
                whole = ModularIndexing(self.spell_out(position, names) + shift, 1, length)
            if _equal(digit.divisor * digit.length, length):
                return FloorDiv(whole, size(digit.divisor))
            return ModularIndexing(whole, size(digit.divisor), size(digit.length))

        if (linear := self.terms(index)) is not None:
            return sympy.Add(size(linear[1]), *(size(step) * spelled(digit) for digit, step in linear[0].items()))
        return index.xreplace({self.symbol(digit): spelled(digit) for digit in self.digits(index)})
