"""The index algebra, against plain integers: whatever it rewrites must have the same value at every element."""

import itertools
import math
from unittest import mock

import pytest
import sympy
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._inductor.sizevars import SizeVarAllocator
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from inductor_xpu_norm.lowering.fuse.axes import Axes
from inductor_xpu_norm.lowering.fuse.digits import RowSpace, is_mixed_radix

ROW, COLUMN = sympy.symbols("row column", integer=True, nonnegative=True)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
radices = st.lists(st.integers(2, 4), min_size=1, max_size=3)
sizes = st.sampled_from([2, 3, 4, 6, 8, 12])


@pytest.fixture(autouse=True, scope="module")
def graph():
    with V.set_graph_handler(mock.Mock(sizevars=SizeVarAllocator())):
        yield


def space_of(rows, width):
    return RowSpace(sympy.Integer(rows), sympy.Integer(width))


def values(space, index):
    spelled = space.spell_out(sympy.S(index), {Axes.ROW: ROW, Axes.COLUMN: COLUMN})
    elements = itertools.product(map(sympy.Integer, range(space.rows)), map(sympy.Integer, range(space.width)))
    return [int(spelled.xreplace({ROW: row, COLUMN: column})) for row, column in elements]


@seeded
@given(sizes, sizes, st.integers(0, 12), st.integers(0, 3), st.integers(0, 13), sizes)
def test_a_quotient_and_a_remainder_are_exact_or_refused(rows, width, row_step, column_step, offset, divisor):
    space = space_of(rows, width)
    index = space.row * row_step + space.column * column_step + offset
    if divided := space.divmod(index, sympy.Integer(divisor)):
        got = list(zip(*(values(space, each) for each in divided), strict=True))
        assert got == [divmod(each, divisor) for each in values(space, index)]


@seeded
@given(sizes, sizes, st.integers(0, 7), sizes, sizes, st.booleans())
def test_a_normal_form_has_the_value_of_its_index(rows, width, shift, divisor, length, of_rows):
    space = space_of(rows, width)
    position = (space.row if of_rows else space.row * width + space.column) + shift
    index = ModularIndexing(position, divisor, length) * 5 + FloorDiv(position, length)
    assert values(space, space.normalize(index)) == [
        each // divisor % length * 5 + each // length for each in values(space, position)
    ]


@seeded
@given(radices, radices)
def test_coordinates_put_together_again_have_one_spelling(row_sizes, column_sizes):
    space, box = (
        space_of(math.prod(row_sizes), math.prod(column_sizes)),
        [*map(sympy.Integer, row_sizes + column_sizes)],
    )
    flat = space.row * space.width + space.column
    coordinates = space.unflatten(flat, box)
    assert all(map(space.counts_to, coordinates, box))
    assert space.normalize(sum(each * math.prod(box[place + 1 :]) for place, each in enumerate(coordinates))) == flat


@seeded
@given(st.lists(st.tuples(st.integers(1, 6), st.integers(2, 3)), min_size=1, max_size=3))
def test_mixed_radix_means_each_number_once(pieces):
    total = math.prod(length for _, length in pieces)
    numbers = sorted(map(sum, itertools.product(*(range(0, step * length, step) for step, length in pieces))))
    assert is_mixed_radix([tuple(map(sympy.Integer, each)) for each in pieces], total) == (
        numbers == list(range(total))
    )
