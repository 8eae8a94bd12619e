"""Respell what follows a row norm, so that it has one loop iteration for each of the norm's elements.

These only move data: each result keeps its arithmetic and its strides. They act on a graph that is about to compile,
so a norm that is handed back takes them with it.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from typing import Any

import torch
from torch._inductor.lowering import fallbacks
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true, sym_eq

from .hints import INLINED
from .nearby import is_pointwise, reachable, tensor_inputs
from .tags import TAG, graphs_in, tagged

aten, prims = torch.ops.aten, torch.ops.prims

_DEPTH = 16  # from a norm's reduction to the end of a rotary embedding
_ALONG_A_DIM = {
    *(aten.select.int, aten.slice.Tensor, aten.unbind.int, aten.cat.default),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims),
}
_VIEWS = {aten.view.default, aten.reshape.default, aten.permute.default}
# Keys of a node's metadata
_OF_THE_VALUE = ("val", "tensor_meta", "eager_input_vals")
_ORIGIN = ("original_aten", "stack_trace", "nn_module_stack", "custom", "low_precision_pointwise_barrier")


def respell(module: GraphModule) -> None:
    for graph in graphs_in(module):
        norms = ((node, node.meta[TAG]) for node in tagged(graph))
        rows = (node for node, norm in norms if not norm.is_backward and norm.dims == (len(norm.shape) - 1,))
        after = {node for row in rows for node in reachable(row, _DEPTH, upstream=False)}
        has_changed = False
        for node in sorted({user for each in after for user in each.users} - {graph.output_node()}):
            if node.users and node.target is aten.cat.default:
                has_changed |= _concatenate_last(node)
            elif node.target is aten.copy.default:
                has_changed |= any([_interleave(user) for user in [*node.users]])  # noqa: C419
        if has_changed:
            graph.eliminate_dead_code()
            graph.owning_module.recompile()


def _concatenate_last(cat: Node) -> bool:
    """Turn `f(cat(a, b))` into `cat(f(a), f(b))`, as where text and image tokens meet before a rotary embedding."""
    pieces, whole = cat.args[0], _value(cat)
    dim = _argument(cat, "dim") % whole.dim()
    is_plain = all((_value(each).dtype, _value(each).dim()) == (whole.dtype, whole.dim()) for each in pieces)
    if dim == whole.dim() - 1 or not is_plain or free_unbacked_symbols(whole):
        return False
    dims = {cat: dim}  # of each value that can be computed in pieces
    for node in sorted(reachable(cat, _DEPTH, upstream=False)):
        if (kept := _dim_after(node, dims)) is not None:
            dims[node] = kept
    sizes = [user for user in cat.users if user.target is aten.sym_size.int]
    ends = [node for node in dims if node.users.keys() - {*dims, *sizes}]
    if len(ends) != 1 or (end := ends[0]) is cat or not _is_stored_anyway(end):
        return False
    for size in sizes:
        with cat.graph.inserting_before(size):
            terms = [_length(each, size.args[1]) for each in (pieces if size.args[1] == dim else pieces[:1])]
            size.replace_all_uses_with(functools.reduce(functools.partial(_add, size, operator.add), terms))
    with cat.graph.inserting_before(end):
        lengths = [_length(piece, dim) for piece in pieces]
        parts = {cat: pieces}
        for node in (each for each in dims if cat < each <= end):
            for operand in (each for each in tensor_inputs(node) if each not in dims):
                if (along := _dim_of_operand(operand, node, dims[node])) is not None:
                    split = _add(operand, aten.split_with_sizes.default, operand, lengths, along)
                    parts[operand] = [_add(operand, operator.getitem, split, i) for i in range(len(pieces))]
                else:
                    parts.pop(operand, None)
            parts[node] = [_piece_of(node, parts, i, dims[node], length) for i, length in enumerate(lengths)]
        _replace(end, _add(cat, aten.cat.default, parts[end], dims[end]))
    return True


def _dim_after(node: Node, dims: dict[Node, int]) -> int | None:
    """Where the concatenated dimension is in `node`, if no position along it depends on another."""
    inside = [each for each in node.all_input_nodes if each in dims]
    if not inside:
        return None
    source, dim = _value(inside[0]), dims[inside[0]]
    if node.target is operator.getitem:
        return dim
    if is_pointwise(node) and isinstance(value := _value(node), torch.Tensor):
        kept = {dims[each] + value.dim() - _value(each).dim() for each in inside}
        return min(kept) if len(kept) == 1 and _has_same(value.shape[min(kept)], source.shape[dim]) else None
    if node.target is aten.view.default:
        return dim if _has_same(_value(node).shape[: dim + 1], source.shape[: dim + 1]) else None
    if node.target in _ALONG_A_DIM and all(dims.get(each) == dim for each in tensor_inputs(node)):
        own, rank = _argument(node, "dim"), source.dim() + (node.target is aten.unsqueeze.default)
        return dim if all(each % rank > dim for each in ([own] if isinstance(own, int) else own)) else None
    return None


def _dim_of_operand(operand: Node, user: Node, dim: int) -> int | None:
    """None where it is broadcast along `dim` of `user`."""
    value = _value(operand)
    along = dim + value.dim() - _value(user).dim()
    return None if along < 0 or _has_same(value.shape[along], 1) else along


def _piece_of(node: Node, parts: dict[Node, list[Node]], number: int, dim: int, length: Node | int) -> Node:
    arguments, keywords = map_arg((node.args, node.kwargs), lambda each: parts[each][number] if each in parts else each)
    if node.target is aten.view.default:
        return _add(node, aten.reshape.default, arguments[0], [*arguments[1][:dim], length, *arguments[1][dim + 1 :]])
    return _add(node, node.target, *arguments, **keywords)


def _is_stored_anyway(node: Node) -> bool:
    """No loop could take it in, as attention and the graph's outputs cannot."""
    return isinstance(_value(node), torch.Tensor) and all(
        _is_stored_anyway(user) if user.target in _VIEWS else user.op == "output" or user.target in fallbacks
        for user in node.users
    )


def _interleave(second: Node) -> bool:
    """Turn `out[..., 0::2] = a; out[..., 1::2] = b` into a choice between `a` and `b` for each column."""
    scatters = (second.args[0], second) if second.target is aten.slice_scatter.default else ()
    halves = {_argument(each, "start") or 0: each.args[1] for each in scatters if _fills_every_other_column(each)}
    if set(halves) != {0, 1}:
        return False
    whole = _value(second)
    with second.graph.inserting_before(second):
        # The copies into slices of `out` only cast. Their sources stand in, so that nothing reads `out`.
        cast = (_add(halves[i], prims.convert_element_type.default, halves[i].args[1], whole.dtype) for i in (0, 1))
        even, odd = [_add(second, aten.unsqueeze.default, each, -1) for each in cast]
        places = _add(
            second, prims.iota.default, 2, start=0, step=1, dtype=torch.int64, device=whole.device, requires_grad=False
        )
        pairs = _add(second, aten.where.self, _add(second, aten.eq.Scalar, places, 0), even, odd)
        shape = [*(_length(even, dim) for dim in range(whole.dim() - 1)), whole.shape[-1]]
        _replace(second, _add(second, aten.reshape.default, pairs, shape))
    for node in (pairs, *reachable(pairs, 3, upstream=True)):
        node.meta[INLINED] = True
    return True


def _fills_every_other_column(node: Node) -> bool:
    if node.target is not aten.slice_scatter.default or (copy := node.args[1]).target is not aten.copy.default:
        return False
    whole, half = _value(node), _value(copy.args[1])
    return (
        (_argument(node, "dim") % whole.dim(), _argument(node, "step")) == (whole.dim() - 1, 2)
        and isinstance(whole.shape[-1], int)
        and whole.shape[-1] % 2 == 0
        and half.device == whole.device
        and not free_unbacked_symbols(whole)
        and _has_same(half.shape, (*whole.shape[:-1], whole.shape[-1] // 2))
    )


def _value(node: Node) -> Any:
    return node.meta["val"]


def _has_same(first: Any, second: Any) -> bool:
    return statically_known_true(sym_eq(first, second))


def _argument(node: Node, name: str) -> Any:
    position, declared = next(each for each in enumerate(node.target._schema.arguments) if each[1].name == name)
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, declared.default_value)


def _length(node: Node, dim: int) -> Node | int:
    size = _value(node).shape[dim]
    return size if isinstance(size, int) else _add(node, aten.sym_size.int, node, dim)


def _add(like: Node, target: Any, *arguments: Any, **keywords: Any) -> Node:
    """A node with the origin of `like`."""
    node = like.graph.call_function(target, arguments, keywords)
    values, named = map_arg((arguments, keywords), _value)
    with torch._guards.detect_fake_mode([_value(like)]) or contextlib.nullcontext():
        value = target(*values, **named)
    is_copy = target is like.target
    origin = {key: each for key, each in like.meta.items() if key not in _OF_THE_VALUE and (is_copy or key in _ORIGIN)}
    node.meta = origin | {"val": value}
    return node


def _replace(old: Node, new: Node) -> None:
    """Unless a later view or a library call could see other strides."""
    strides = zip(_value(old).shape, _value(old).stride(), _value(new).stride(), strict=True)
    if all(_has_same(size, 1) or _has_same(before, after) for size, before, after in strides):
        old.replace_all_uses_with(new)
