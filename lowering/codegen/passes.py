"""A program whose passes over the rows are launches of their own: what each stores, and what it reads back."""

from __future__ import annotations

import functools
from dataclasses import replace

from ..fuse.axes import Axes
from ..trace.ops import Address, Code, Compute, Load, Op, Statement, Store, operand
from ..trace.program import RowProgram

_FLOAT_SIZES = {"*fp32": 4, "*fp16": 2, "*bf16": 2}


class Passes:
    def __init__(self, program: RowProgram) -> None:
        self._program = program
        self.last = program.passes - 1

    @functools.cached_property
    def carried(self) -> list[str]:
        """The values that wait in the `row_values` workspace for later launches."""
        program = self._program
        earlier = [name for phase in program.phases[:-1] for reduction in phase for name in reduction.results]
        return list(dict.fromkeys([*program.row_values, *earlier])) if self.last else []

    def carried_from(self, phase: int) -> list[str]:
        """Those that are stored once the results of `phase` are known."""
        return [name for name in self.carried if max(0, self._program.ops[name].phase - 1) == phase]

    def place_of(self, name: str, row: str = "xindex") -> str:
        return f"{self.carried.index(name)} * {self._program.rows} + {row}"

    @functools.cached_property
    def stored_early(self) -> list[Store]:
        """Outputs, such as a residual sum, that later passes read back in place of their larger terms."""
        program = self._program
        sizes = {each.name: _FLOAT_SIZES.get(each.type, 0) for each in program.arguments}

        def pays(store: Store) -> bool:
            later = program.needed_for(self._roots_after(program.phase_of(store)))
            terms = [op for op in program.needed_for([store.value]) if isinstance(op, Load) and op.axes is Axes.ELEMENT]
            is_fewer = 0 < sizes[store.address.pointer] < sum(sizes[op.address.pointer] for op in terms)
            return is_fewer and program.ops[store.value].is_fp32 and program.ops[store.value] in later

        stores = (each for each in program.column_statements if isinstance(each, Store) and not each.is_atomic)
        early = (each for each in stores if each.inputs == (each.value,) and program.phase_of(each) < self.last)
        return list({each.value: each for each in early if program.may_store_early and pays(each)}.values())

    def stored_early_in(self, number: int) -> list[Store]:
        return [store for store in self.stored_early if self._program.phase_of(store) == number]

    def statements_in(self, number: int) -> list[Statement]:
        if number < self.last:
            return [*self.stored_early_in(number)]
        return [each for each in self._program.column_statements if each not in self.stored_early]

    def is_read_after(self, store: Store, load: Load) -> bool:
        """Whether a pass after that of `store` runs `load`."""
        if store not in self.stored_early:
            return False
        number = self._program.phase_of(store)
        others = (name for each in self._program.column_statements if each is not store for name in each.inputs)
        return load in self.program_of(number + 1, False).needed_for([*self._roots_after(number), *others])

    def program_of(self, number: int, reads_row_values: bool) -> RowProgram:
        """The program of one launch, in which what earlier launches have stored is a load."""
        stored = {each.value: each.address for each in self.stored_early if self._program.phase_of(each) < number}
        for name in (name for phase in range(number * reads_row_values) for name in self.carried_from(phase)):
            stored[name] = Address(
                "row_values", Code.of(self.place_of(name, operand("xindex"))), Code.of(operand("xmask"))
            )
        ops: dict[str, Op] = {}
        for name, op in self._program.ops.items():
            if name in stored:
                raw = f"{name}_stored"
                ops[raw] = Load(raw, (), op.axes, op.phase, False, stored[name])
                op = Compute(
                    name, (raw,), op.axes, op.phase, True, "to_dtype", Code.of(f"{operand(raw)}.to(tl.float32)")
                )
            ops[name] = op
        return replace(self._program, ops=ops)

    def _roots_after(self, number: int) -> list[str]:
        program = self._program
        return [
            *(reduction.value for phase in program.phases[number + 1 :] for reduction in phase),
            *(name for each in program.column_statements for name in each.inputs if program.phase_of(each) > number),
            *(total.value for total in program.sums),
        ]
