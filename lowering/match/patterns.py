"""Find norms by their structure in the joint forward and backward graph, and tag their reductions.

Every spelling has become functional ATen by now. Nothing is rewritten: a tag only tells the scheduler
where to start a row group, so a match can change how a graph is compiled but not what it computes.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor.pattern_matcher import (
    Arg,
    CallFunction,
    Match,
    PatternMatcherPass,
    register_graph_pattern,
)
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .tags import Norm, Reduces

aten, prims = torch.ops.aten, torch.ops.prims

_CASTS = {prims.convert_element_type.default, aten.alias.default, aten.clone.default, aten.detach.default}
_VIEWS = {aten.view.default, aten.reshape.default, aten.unsqueeze.default, aten.expand.default}
_RESHAPES = {aten.view.default, aten.reshape.default, aten._unsafe_view.default}
_MULTIPLY = {aten.mul.Tensor, aten.mul.Scalar}
_DIVIDE = {aten.div.Tensor, aten.div.Scalar}
_GUARDS = {aten.add.Tensor, aten.add.Scalar, aten.clamp_min.default, aten.maximum.default}
_SUMS = {aten.sum.dim_IntList, aten.mean.dim}
_VARIANCES = {aten.var_mean.correction, aten.var.correction}
_numbers = itertools.count()


@dataclass(frozen=True)
class Found:
    norm: Norm
    data: Node  # what is normalized, before any cast or centring
    statistic: Node  # the reduction under the root
    root: Node
    scaled: tuple[Node, ...]  # the products of the data and the root

    @property
    def value(self) -> torch.Tensor:
        return self.statistic.args[0].meta["val"]


def find_norms(graph: Graph) -> list[Found]:
    found: list[Found] = []
    patterns = PatternMatcherPass(pass_name="xpu_norm")

    def on_root(match: Match, *_: Any) -> None:
        if norm := _norm_under(match.output_node()):
            found.append(norm)

    roots = [CallFunction(op, Arg()) for op in (aten.rsqrt.default, aten.sqrt.default)]
    roots += [CallFunction(aten.pow.Tensor_Scalar, Arg(), exponent) for exponent in (-0.5, 0.5)]
    for root in roots:
        register_graph_pattern(root, pass_dict=patterns)(on_root)
    patterns.apply(graph)
    return sorted({each.statistic: each for each in found}.values(), key=lambda each: each.root)


def reductions_of(graph: Graph, norms: list[Found]) -> dict[Node, Norm]:
    """Each norm's statistic, and the row sums that autograd derived from its nodes, with the tag for each."""
    reductions = {}
    by_sequence: dict[int, list[Found]] = {}
    for found in norms:
        for reduction in _forward_reductions(found):
            reductions[reduction] = found.norm
        for node in (found.root, *found.scaled, *_between(found)):
            by_sequence.setdefault(node.meta.get("seq_nr", -1), []).append(found)
    by_sequence.pop(-1, None)
    for node in (node for target in _SUMS for node in graph.find_nodes(op="call_function", target=target)):
        for found in by_sequence.get(node.meta.get("seq_nr"), []):
            if node.meta.get("partitioner_tag") == "is_backward" and (reduces := _backward_role(node, found)):
                reductions[node] = dataclasses.replace(found.norm, reduces=reduces, is_backward=True)
    return reductions


def _backward_role(node: Node, found: Found) -> Reduces | None:
    if _reduces_like(node, found):
        return found.norm.reduces
    if "group_norm" not in _spelling(node) or 0 in _dims(node):
        return None
    # ATen's backward sums each channel of each sample, and then the channels of each group.
    is_of_elements = _are_equal(node.args[0].meta["val"].numel(), found.value.numel())
    if is_of_elements and not (found.norm.group_rows == 1 and statically_known_true(_width(node) == 1)):
        return Reduces.ROW
    return Reduces.ROWS if found.norm.group_rows > 1 else None


def _norm_under(root: Node) -> Found | None:
    """Match `data * rsqrt(mean(data ** 2) + eps)`, or its variant with a variance, an L2 norm or a division."""
    statistic = _statistic_under(root.args[0])
    if statistic is None or "weight_norm" in _spelling(root):
        return None
    data = statistic.args[0] if statistic.target in _VARIANCES else _squared(uncast(statistic.args[0]))
    if data is None:
        return None
    uncentred = _uncentred(data)
    scaled = tuple(node for node, other in _scalings(root) if _derives_from(other, uncentred))
    if not scaled:
        return None
    operands = (each for node in scaled for each in node.all_input_nodes)
    is_centred = statistic.target in _VARIANCES or any(
        _uncentred(each) is not uncast(each) for each in (data, *operands)
    )
    kind, group_rows = _kind(statistic, uncentred, scaled, is_centred)
    if kind is None:
        return None
    shape = tuple(str(size) for size in statistic.args[0].meta["val"].shape)
    reduces = Reduces.GROUP if group_rows > 1 else Reduces.ROW
    norm = Norm(next(_numbers), kind, shape, _dims(statistic), *_whereabouts(root), group_rows, reduces)
    return Found(norm, uncentred, statistic, root, scaled)


def _kind(statistic: Node, data: Node, scaled: tuple[Node, ...], is_centred: bool) -> tuple[str | None, int]:
    """By the dimensions that the statistic covers. With it, how many channels share one."""
    shape, dims, spelling = statistic.args[0].meta["val"].shape, _dims(statistic), _spelling(statistic)
    rank, row_norm = len(shape), "layer_norm" if is_centred else "rms_norm"
    is_trailing = bool(dims) and dims == tuple(range(rank - len(dims), rank))
    if is_trailing and ("layer_norm" in spelling or "rms_norm" in spelling):
        return row_norm, 1
    if is_centred and dims[:1] == (0,) and len(dims) == rank - 1:
        # ATen's InstanceNorm is a BatchNorm of one sample, which has the channels of all.
        return "instance_norm" if rank > 2 and statically_known_true(shape[0] == 1) else "batch_norm", 1
    if is_trailing and dims[0] == 2:
        channels = shape[2] if "group_norm" in spelling else _channels_of_a_group(data, scaled)
        if channels is not None:
            # Without positions, or with a symbolic group, a whole group is one row.
            has_rows = isinstance(channels, int) and not statically_known_true(_width(statistic) == channels)
            return "group_norm", channels if has_rows else 1
        if is_centred and rank > 3:
            return "instance_norm", 1
    return row_norm if is_trailing or (len(dims) == 1 and dims != (0,)) else None, 1


def _channels_of_a_group(data: Node, scaled: tuple[Node, ...]) -> Any:
    """Of a norm on `x.view(samples, groups, ...)` whose result is viewed as `x` again."""
    if data.target not in _RESHAPES:
        return None
    image, groups = data.args[0].meta["val"].shape, data.meta["val"].shape[:2]
    results = (user for node in scaled for each in (node, *node.users) if uncast(each) is node for user in each.users)
    is_viewed_back = any(each.target in _RESHAPES and _are_equal(each.meta["val"].shape, image) for each in results)
    is_split = len(image) > 2 and _are_equal(image[0], groups[0]) and statically_known_true(image[1] % groups[1] == 0)
    return image[1] // groups[1] if is_viewed_back and is_split else None


def _spelling(node: Node) -> str:
    return str(node.meta.get("original_aten"))


def _are_equal(first: Any, second: Any) -> bool:
    return statically_known_true(sym_eq(first, second))


def _width(reduction: Node) -> Any:
    return math.prod(reduction.args[0].meta["val"].shape[dim] for dim in _dims(reduction))


def uncast(node: Any) -> Any:
    while isinstance(node, Node) and node.target in _CASTS:
        node = node.args[0]
    return node


def _is_scalar(value: Any) -> bool:
    example = value.meta.get("val") if isinstance(value, Node) else value
    return not isinstance(example, torch.Tensor) or statically_known_true(example.numel() == 1)


def _statistic_under(node: Any, depth: int = 8) -> Node | None:
    """The reduction behind casts, views, eps, a division by the width and the subtraction of a squared mean."""
    if not isinstance(node, Node) or node.op != "call_function" or not depth:
        return None
    if node.target in _SUMS | _VARIANCES:
        return node
    operands = node.args[:1]
    if node.target in _GUARDS | _MULTIPLY and _is_scalar(node.args[0]):
        operands = node.args[:2]
    elif node.target in _GUARDS | _MULTIPLY | _DIVIDE:
        operands = operands if _is_scalar(node.args[1]) else ()
    elif node.target is aten.sub.Tensor:
        mean = _squared(uncast(node.args[1])) if isinstance(node.args[1], Node) else None
        operands = operands if _statistic_under(mean, depth - 1) else ()
    elif node.target not in _CASTS | _VIEWS and not (node.target.__name__ == "getitem" and node.args[1] == 0):
        return None
    return next(filter(None, (_statistic_under(operand, depth - 1) for operand in operands)), None)


def _squared(node: Node) -> Node | None:
    if node.target is aten.permute.default:  # vmap moves its dimension late
        return _squared(uncast(node.args[0]))
    if node.target is aten.pow.Tensor_Scalar and node.args[1] == 2:
        base = node.args[0]
        return base.args[0] if base.target is aten.abs.default else base
    if node.target is aten.mul.Tensor and _uncentred(node.args[0]) is _uncentred(node.args[1]):
        return node.args[0]
    return None


def _uncentred(node: Any) -> Any:
    """`x` of `x - mean(x)`; anything else without its casts."""
    node = uncast(node)
    if isinstance(node, Node) and node.target is aten.sub.Tensor:
        mean = _statistic_under(node.args[1])
        if mean is not None and uncast(mean.args[0]) is uncast(node.args[0]):
            return uncast(node.args[0])
    return node


def _dims(reduction: Node) -> tuple[int, ...]:
    rank = reduction.args[0].meta["val"].dim()
    dims = reduction.args[1] if len(reduction.args) > 1 else reduction.kwargs.get("dim")
    return tuple(sorted(dim % rank for dim in dims or range(rank))) if rank else ()


def _scalings(node: Node, depth: int = 5) -> Iterator[tuple[Node, Node]]:
    """Each product or quotient of `node`, with its other operand."""
    for user in node.users if depth else ():
        others = [other for other in user.all_input_nodes if other is not node and not _is_scalar(other)]
        if user.meta.get("partitioner_tag") == "is_backward":
            continue
        if user.target in _MULTIPLY | _DIVIDE and others:
            yield user, others[0]
        elif user.target in _CASTS | _VIEWS | _GUARDS | _MULTIPLY | _DIVIDE | {aten.reciprocal.default}:
            yield from _scalings(user, depth - 1)


def _derives_from(node: Node, data: Node, depth: int = 3) -> bool:
    node = uncast(node)
    if node is data or not depth:
        return node is data
    is_affine = node.target in _MULTIPLY | _VIEWS | {aten.sub.Tensor, aten.permute.default}
    return is_affine and any(_derives_from(each, data, depth - 1) for each in node.all_input_nodes)


def _between(found: Found) -> list[Node]:
    """An explicit broadcast of the root, whose gradient is the row sum."""
    return [each for node in found.scaled for each in node.all_input_nodes if each.target is aten.expand.default]


def _forward_reductions(found: Found) -> Iterator[Node]:
    yield found.statistic
    views = [found.data]
    for node in views:
        views += (user for user in node.users if user.target in _CASTS)
        yield from (user for user in node.users if user.target in _SUMS and _reduces_like(user, found))


def _reduces_like(node: Node, found: Found) -> bool:
    """The same rows as the norm's. A broadcast's gradient also sums over leading dimensions of size 1."""
    shape = node.args[0].meta["val"].shape
    if not _are_equal(shape, found.value.shape):
        return False
    return all(statically_known_true(shape[dim] == 1) for dim in set(_dims(node)) ^ set(found.norm.dims))


def module_ids(node: Node) -> tuple[int, ...]:
    """Of the modules around `node`, the innermost last. Dynamo keys a second call of one as "id@1"."""
    keys = (key.partition("@")[0] for key in node.meta.get("nn_module_stack", {}))
    return tuple(int(key) for key in keys if key.isdecimal())


def _whereabouts(node: Node) -> tuple[str, tuple[int, ...], str]:
    """The module's path and ids, and the innermost source line outside torch."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    names = re.findall(r"\w+", stack[-1][0].partition("]")[2]) if stack else []  # after L['self']
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    outside = [frame for frame in frames if not frame[0].startswith(torch.__path__[0] + os.sep)]
    path = ".".join(name for name in names if name not in ("_modules", "__dict__"))
    return path, module_ids(node), ":".join((outside or frames)[-1]) if frames else ""
