"""Trace a row group into a `RowProgram`.

Inductor prints each pointwise op, so the arithmetic is exactly stock's. Loads, stores and reductions are ours.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch._inductor import metrics
from torch._inductor.codegen.common import CSEVariable
from torch._inductor.codegen.simd import constant_repr
from torch._inductor.codegen.simd_kernel_features import SIMDKernelFeatures
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.codegen.triton_utils import should_unwrap_unspec_arg
from torch._inductor.ops_handler import WrapperHandler
from torch._inductor.utils import sympy_index_symbol, triton_type, upcast_compute_type
from torch._inductor.virtualized import V

from ...heuristics.plans import next_power_of_2
from ..fuse.axes import Axes
from ..fuse.groups import RowGroup
from ..fuse.placements import Placement, Role, paired
from .indices import COORDINATES, MASKS, Indices
from .ops import Address, BoundsCheck, Code, Compute, Load, Op, Statement, Store, operand
from .program import COLUMN_OPERANDS, ColumnSum, RowProgram
from .reductions import KINDS, HalfMoments, Moments, Reduction, Sum
from .signature import describe_arguments

_TEMPLATE_OPERANDS = {"xindex": Axes.ROW, "xmask": Axes.ROW} | dict.fromkeys(COLUMN_OPERANDS, Axes.COLUMN)
# These need the whole tile, or print code that depends on its shape.
_UNSUPPORTED_OPS = {"scan", "sort", "bucketize", "frexp", "dot", "device_assert_async", "rand_eager"}
_HALF = (torch.float16, torch.bfloat16)


class Unsupported(Exception):
    """The templates cannot express what `placement` computes."""

    def __init__(self, reason: str, placement: Placement | None = None) -> None:
        super().__init__(reason)
        self.placement = placement


class _Printer(TritonKernel):
    def create_cse_var(self, name: str, *args: Any, **kwargs: Any) -> CSEVariable:
        return super().create_cse_var(operand(name), *args, **kwargs)


def _name(value: object) -> str:
    (name,) = Code.of(value).operands
    return name


def trace(group: RowGroup, removed: set[str]) -> tuple[RowProgram, TritonKernel]:
    """The group's program, which does not store `removed` buffers, and the kernel object that printed it."""
    rows, width = group.space.rows, group.space.width
    features = SIMDKernelFeatures(group.nodes, rows, width)
    with V.graph.set_current_device(group.device):
        printer = _Printer(
            {"x": rows, "r0_": width},
            features=features,
            override_persistent_reduction=False,
            override_cooperative_reduction=False,
        )
        metrics.generated_kernel_count -= 1  # kernels are counted when they are launched
        with printer:
            tracer = _Tracer(V.get_ops_handler(), printer, group, removed)
            with V.set_ops_handler(tracer):
                for placement in group.placements:
                    tracer.run(placement)
            program = tracer.program()
    _check_updates_of_rows(program, group)
    return program, printer


def _check_updates_of_rows(program: RowProgram, group: RowGroup) -> None:
    """One lane updates a running statistic, and other warps may see either value. So only stores of rows may use it."""
    updates = (each for each in group.placements if each.mutates and each.axes is Axes.ROW)
    updated = {access.buffer for each in updates for access in each.accesses if access.is_store}
    real_name = V.graph.scheduler.mutation_real_name
    pointers = {each.name for each in program.arguments if real_name.get(each.value, each.value) in updated}
    if any(isinstance(op, Load) and op.address.pointer in pointers for op in program.needed_for(program.column_roots)):
        raise Unsupported("its elements read a statistic that it updates")


class _Tracer(WrapperHandler):
    def __init__(self, inner: Any, printer: TritonKernel, group: RowGroup, removed: set[str]) -> None:
        super().__init__(inner)
        self._printer, self._group, self._space, self._removed = printer, group, group.space, removed
        self._placement = group.placements[0]
        self._mask: CSEVariable | None = None
        self._indices = Indices(printer, group)
        self._stored: dict[str, tuple[CSEVariable, bool]] = {}  # with whether it is a value of blocks
        self._ops: dict[str, Op] = {}
        self._halves: set[CSEVariable] = set()  # in fp32, with the value of a load in half precision
        self._statements: list[Statement] = []
        self._reductions: dict[tuple[type[Reduction], str], tuple[CSEVariable, ...]] = {}
        self._sums: dict[str, tuple[str, bool, list[Statement]]] = {}

    def run(self, placement: Placement) -> None:
        self._placement, self._indices.is_per_block = placement, placement.role is Role.PER_BLOCK
        body = placement.loop.body
        if unsupported := _UNSUPPORTED_OPS & {*body.op_counts, *(node.target for node in body.get_nodes())}:
            raise Unsupported(f"it is fused with {min(unsupported)}", placement)
        body(placement.coordinates)

    def program(self) -> RowProgram:
        phases: dict[int, list[Reduction]] = {}
        for (kind, value), results in self._reductions.items():
            reduction = kind(value, tuple(map(_name, results)))
            phases.setdefault(self._ops[value].phase, []).append(reduction)
        return RowProgram(
            rows=self._indices.rows(),
            width=self._indices.width(),
            group_rows=int(self._space.group_rows),
            block=self._group.block,
            rows_size=self._space.rows,
            width_size=self._space.width,
            may_store_early=not any(each.mutates and each.axes is Axes.ELEMENT for each in self._group.placements),
            index_type=self._printer.index_dtype,
            segments=self._indices.segments(),
            ops=self._ops,
            phases=tuple(tuple(phases[number]) for number in sorted(phases)),
            statements=tuple(self._statements),
            sums=tuple(
                ColumnSum(value, result, per_segment, tuple(stores))
                for result, (value, per_segment, stores) in self._sums.items()
            ),
            arguments=describe_arguments(self._printer, self._indices.arguments),
        )

    # Recording

    def _dependencies(self, printed: str) -> tuple[tuple[str, ...], Axes]:
        operands, axes = dict.fromkeys(Code.of(printed).operands), Axes.NONE
        for name in operands:
            axes |= self._ops[name].axes if name in self._ops else _TEMPLATE_OPERANDS[name]
        return tuple(name for name in operands if name in self._ops), axes

    def _record_printed(self, kind: str, address: Address | None = None) -> None:
        """Turn what Inductor has printed for one op into ops of the program."""
        for line in self._printer.compute.getvalue().splitlines():
            target, _, code = line.partition(" = ")
            variable = self._printer.cse.varname_map.get("".join(Code.of(target).operands))
            if str(variable) != target or "BLOCK" in code:
                raise Unsupported(f"Inductor printed a line that a template cannot repeat: {line}", self._placement)
            inputs, axes = self._dependencies(code)
            phase = max((self._ops[each].phase for each in inputs), default=0)
            common = (_name(target), inputs, axes, phase, variable.dtype == torch.float32)
            self._ops[_name(target)] = Load(*common, address) if address else Compute(*common, kind, Code.of(code))
        self._printer.compute.clear()

    def _define(self, code: str, dtype: torch.dtype, kind: str = "", address: Address | None = None) -> CSEVariable:
        self._record_printed("")
        value = self._printer.cse.generate(self._printer.compute, code, dtype=dtype, shape=(1, 1))
        self._record_printed(kind, address)
        return value

    def _result_of(self, value: CSEVariable, axes: Axes) -> CSEVariable:
        result = self._printer.cse.newvar(dtype=torch.float32, shape=(1, 1))
        self._ops[_name(result)] = Op(_name(result), (_name(value),), axes, self._ops[_name(value)].phase + 1, True)
        return result

    def _default(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = getattr(self._inner, name)(*args, **kwargs)
        self._record_printed(name)
        if name == "to_dtype" and args[0] in self._halves and result.dtype == torch.float32:
            self._halves.add(result)
        return result

    # Indexing

    def _tensor_of(self, index: sympy.Expr, axes: Axes = Axes.NONE) -> str:
        """`index` as a tensor that varies at least with `axes`."""
        code = self._indices.print(index)
        varies = self._dependencies(code)[1]
        missing = [f"0*{name}" for axis, name in self._indices.coordinates.items() if axis & axes & ~varies]
        if not (varies or missing):
            missing = [f"tl.zeros([1, 1], {self._printer.index_dtype})"]
        return " + ".join([code, *missing])

    def _mask_for(self, code: str) -> str:
        masks = [str(self._mask)] if self._mask is not None else []
        axes = self._dependencies(" ".join([code, *masks]))[1]
        own = self._indices.masks
        return " & ".join([*(name for axis, name in own.items() if axis & axes), *masks]) or "None"

    def index_expr(self, index: sympy.Expr, dtype: torch.dtype) -> CSEVariable:
        dtype = upcast_compute_type(dtype)
        if dtype in (torch.int32, torch.int64):
            dtype = self._printer.get_index_dtype_as_torch_dtype()
        return self.value_expr(index, dtype)

    def value_expr(self, index: sympy.Expr, dtype: torch.dtype) -> CSEVariable:
        dtype = upcast_compute_type(dtype)
        return self._define(f"({self._tensor_of(sympy.S(index))}).to({triton_type(dtype)})", dtype)

    def indirect_indexing(
        self, value: CSEVariable, size: sympy.Expr, check: bool = True, wrap_neg: bool = True
    ) -> sympy.Symbol:
        # Offsets are computed in the type of their terms, and a pooling's positions come as int8.
        if value.dtype.itemsize < (dtype := self._printer.get_index_dtype_as_torch_dtype()).itemsize:
            value = self._define(f"{value}.to({triton_type(dtype)})", dtype)
        if wrap_neg:
            value = self._define(
                f"tl.where({value} < 0, {value} + ({self._indices.print(size)}), {value})", value.dtype
            )
        symbol = sympy_index_symbol(str(value))
        if check and torch._inductor.config.assert_indirect_indexing:
            self.check_bounds(symbol, size, True, True)
        return symbol

    def check_bounds(self, index: sympy.Expr, size: sympy.Expr, lower: bool, upper: bool) -> None:
        if lower or upper:
            position = self._tensor_of(index)
            mask = self._mask_for(position)
            code = self._printer.indirect_assert(
                position,
                "0" if lower else None,
                self._indices.print(size) if upper else None,
                mask != "None" and mask,
            )
            self._add_statement(BoundsCheck(*self._dependencies(code), Code.of(code)))

    # Memory

    @contextlib.contextmanager
    def _masked_by(self, mask: CSEVariable) -> Iterator[CSEVariable]:
        outer = self._mask
        self._mask = mask if outer is None else self._define(f"{mask} & {outer}", torch.bool)
        yield self._mask
        self._mask = outer

    def masked(self, mask: CSEVariable, body: Callable[[], CSEVariable], other: Any) -> CSEVariable:
        with self._masked_by(mask) as active:
            value = body()
        filler = constant_repr(bool(other) if value.dtype == torch.bool else other)
        return self._define(f"tl.where({active}, {value}, tl.full([1, 1], {filler}, {value}.dtype))", value.dtype)

    def load_seed(self, name: str, offset: int) -> CSEVariable:
        pointer = self._printer.args.input(name)
        offset_name = self._printer.args.seed_offset("load_seed_offset", offset)
        return self._load(Address(pointer, Code.of(offset_name), Code.of(None)), torch.int64)

    def _address(self, pointer: str, index: sympy.Expr, offset: str, mask: str) -> Address:
        is_direct = not self._dependencies(offset)[0]
        is_transposed = is_direct and self._space.is_transposed(self._indices.normalized(index))
        return Address(pointer, Code.of(offset), Code.of(mask), is_transposed)

    def _load(self, address: Address, dtype: torch.dtype) -> CSEVariable:
        return self._define(f"tl.load({address.print(operand)})", dtype, address=address)

    def load(self, name: str, index: sympy.Expr) -> CSEVariable:
        real_name, normal_form = V.graph.scheduler.mutation_real_name.get(name, name), self._indices.normalized(index)
        if pair := paired(self._space, real_name, normal_form):
            mask, self._mask = self._mask, None  # both columns are in bounds
            both, self._mask = self.load(name, pair[0]), mask
            return self._define(f"of_pair({both}, {COORDINATES[Axes.COLUMN]}, {pair[1]})", both.dtype, "of_pair")
        proved = [each for each in self._placement.accesses if each.buffer == real_name]
        if any(each.is_paired for each in proved) and all(each.index != normal_form for each in proved):
            raise Unsupported("it reads a pair of columns at an index that has no normal form", self._placement)
        if real_name in self._stored:  # the group has proved that the load names the element just stored
            value, is_per_block = self._stored[real_name]
            if is_per_block and not self._indices.is_per_block:
                return self._define(f"spread_blocks({value}, {operand('rblock')}, {self._group.block})", value.dtype)
            return value
        pointer, dtype = self._printer.args.input(name), V.graph.get_dtype(name)
        if should_unwrap_unspec_arg(name):  # a CPU scalar, passed by value
            dtype = upcast_compute_type(dtype)
            return self._define(f"tl.full([1, 1], {pointer}, {triton_type(dtype)})", dtype)
        offset = self._tensor_of(index)
        value = self._load(self._address(pointer, index, offset, self._mask_for(offset)), dtype)
        if dtype in _HALF:
            value = self._define(f"{value}.to(tl.float32)", torch.float32)
            self._halves.add(value)
        return self._define(f"{value}.to(tl.int1)", dtype) if dtype == torch.bool else value

    def store(self, name: str, index: sympy.Expr, value: CSEVariable, mode: str | None = None) -> None:
        if mode not in (None, "atomic_add"):
            raise Unsupported(f"it is fused with a {mode} store", self._placement)
        self._stored[V.graph.scheduler.mutation_real_name.get(name, name)] = value, self._indices.is_per_block
        if name in self._removed:
            return
        offset = self._tensor_of(index, self._placement.axes)
        mask = self._mask_for(offset)
        if self._placement.role in (Role.PER_GROUP, Role.GROUP_REDUCTION, Role.SUM_OF_ROWS):
            mask += f" & ({COORDINATES[Axes.ROW]} % {self._space.group_rows} == 0)"
        address = self._address(self._printer.args.output(name), index, offset, mask)
        dependencies = self._dependencies(address.print(operand, str(value)))
        self._add_statement(Store(*dependencies, address, _name(value), is_atomic=bool(mode)))

    def store_reduction(self, name: str, index: sympy.Expr, value: CSEVariable) -> None:
        self.store(name, index, value)

    def _add_statement(self, statement: Statement) -> None:
        target = self._statements
        if self._placement.axes is Axes.COLUMN and self._sums_behind(statement):
            target = self._sums[self._sums_behind(statement)[0]][2]
        elif self._placement.role is Role.AFTER_COLUMN_SUM:
            raise Unsupported("a column sum feeds an index check", self._placement)
        if statement not in target:
            target.append(statement)

    def _sums_behind(self, statement: Statement) -> list[str]:
        pending, found = set(statement.inputs), []
        for op in reversed(self._ops.values()):
            if op.name in pending and op.name in self._sums:
                found.append(op.name)
            elif op.name in pending:
                pending.update(op.inputs)
        return found

    def reduction(self, dtype: torch.dtype, src_dtype: torch.dtype, reduction_type: str, value: Any) -> Any:
        if reduction_type not in KINDS or upcast_compute_type(src_dtype) != torch.float32:
            raise Unsupported(f"it is fused with a {reduction_type} of {src_dtype}", self._placement)
        if value.dtype != torch.float32:
            value = self._define(f"{value}.to(tl.float32)", torch.float32)
        if self._placement.role is Role.COLUMN_SUM:
            result = self._result_of(value, Axes.COLUMN)
            self._sums[_name(result)] = (_name(value), self._placement.segment is not None, [])
            return result
        if self._placement.role is Role.SUM_OF_ROWS:
            return self._sum_of_group(str(value))
        kind, count = KINDS[reduction_type], self._space.width
        if self._placement.role is Role.BLOCK_REDUCTION:
            self._indices.is_per_block = True  # for the store that follows
            blocks = f"in_blocks({value}, {COORDINATES[Axes.COLUMN]}, {self._group.block})"
            return self._define(f"{kind.function}({blocks}, 2)", torch.float32)
        if kind is Moments and value in self._halves and count.is_Integer and count <= HalfMoments.MOST:
            kind = HalfMoments
        if (key := (kind, _name(value))) not in self._reductions:
            self._reductions[key] = tuple(self._result_of(value, Axes.ROW) for _ in range(kind.result_count))
        results = self._reductions[key]
        if self._placement.role is Role.GROUP_REDUCTION:
            results = (self._sum_of_group(str(results[0])),) if kind is Sum else self._moments_of_group(*results)
            count *= self._space.group_rows
        return (*results, self.value_expr(count, torch.float32)) if issubclass(kind, Moments) else results[0]

    # Groups: each row is reduced alone, and the rest is arithmetic on values of rows.

    def _sum_of_group(self, code: str) -> CSEVariable:
        slots = next_power_of_2(int(self._space.group_rows))
        return self._define(f"sum_groups(tl.where({MASKS[Axes.ROW]}, {code}, 0.0), {slots})", torch.float32)

    def _moments_of_group(self, row_mean: CSEVariable, row_m2: CSEVariable) -> tuple[CSEVariable, CSEVariable]:
        share, width = 1 / int(self._space.group_rows), self.value_expr(self._space.width, torch.float32)
        centre = self._sum_of_group(f"{row_mean} * {share}")
        mean = self._define(f"{centre} + {self._sum_of_group(f'{row_mean} - {centre}')} * {share}", torch.float32)
        return mean, self._sum_of_group(f"{row_m2} + {width} * ({row_mean} - {mean}) * ({row_mean} - {mean})")
