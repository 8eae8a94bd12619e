"""The values and effects of a program. Each knows its operands, and is printed when a template asks for it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..fuse.axes import Axes

Naming = Callable[[str], str]  # from an operand to its name in the kernel, which depends on the column tile
_QUOTE = "`"  # is in no Python source


def operand(name: str) -> str:
    """How Inductor's printer is made to write an operand, so that `Code` can tell it from the text around it."""
    return f"{_QUOTE}{name}{_QUOTE}"


@dataclass(frozen=True)
class Code:
    """A Triton expression with holes for its operands."""

    parts: tuple[str, ...]  # text and operands in turn

    @classmethod
    def of(cls, printed: object) -> Code:
        return cls(tuple(str(printed).split(_QUOTE)))

    @property
    def operands(self) -> tuple[str, ...]:
        return self.parts[1::2]

    def print(self, name_of: Naming = str) -> str:
        return "".join(name_of(part) if position % 2 else part for position, part in enumerate(self.parts))


@dataclass(frozen=True)
class Address:
    pointer: str
    offset: Code
    mask: Code
    is_transposed: bool = False  # contiguous from row to row, not from column to column

    def print(self, name_of: Naming, *values: str) -> str:
        """The arguments of a load, or of a store of `values`."""
        return ", ".join([f"{self.pointer} + ({self.offset.print(name_of)})", *values, self.mask.print(name_of)])


@dataclass(frozen=True)
class Op:
    """A value. As it stands, the result of a reduction, which the templates define."""

    name: str
    inputs: tuple[str, ...]
    axes: Axes
    phase: int  # how many row reductions, one after another, it waits for
    is_fp32: bool

    @property
    def is_result(self) -> bool:
        return type(self) is Op


@dataclass(frozen=True)
class Compute(Op):
    kind: str  # Inductor's name of the op
    code: Code


@dataclass(frozen=True)
class Load(Op):
    address: Address


@dataclass(frozen=True)
class Statement:
    inputs: tuple[str, ...]
    axes: Axes

    def print(self, name_of: Naming) -> str:
        raise NotImplementedError


@dataclass(frozen=True)
class Store(Statement):
    address: Address
    value: str
    is_atomic: bool

    def print(self, name_of: Naming, options: str = "") -> str:
        arguments = self.address.print(name_of, name_of(self.value))
        return f"tl.atomic_add({arguments}, sem='relaxed')" if self.is_atomic else f"tl.store({arguments}{options})"


@dataclass(frozen=True)
class BoundsCheck(Statement):
    code: Code

    def print(self, name_of: Naming) -> str:
        return self.code.print(name_of)
