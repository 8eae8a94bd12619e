"""Hints to the partitioner and to lowering, which keep a norm's kernels from doing more than they must.

They choose what is stored and how it is laid out. None changes what is computed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch._functorch.config
from torch._inductor import config
from torch._inductor.graph import GraphLowering
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols, statically_known_true
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from .nearby import REARRANGING, is_pointwise, reachable, tensor_inputs
from .patterns import Found, uncast
from .tags import TAG, tagged

aten = torch.ops.aten

_POLICY = "recompute"  # the partitioner's key
# Our own keys. Each holds the numbers of the norms that ask, and counts while one of those is tagged.
_MATERIALIZE, _BY_ROWS = "inductor_xpu_norm_materialize", "inductor_xpu_norm_by_rows"
INLINED = "inductor_xpu_norm_inlined"  # on half of a rotation, which Inductor would store for its many operands
_UNSPLIT = "inductor_xpu_norm_unsplit"
_INEXPRESSIBLE = {
    *(aten._softmax, aten._log_softmax, aten.argmax, aten.argmin, aten.max, aten.min, aten.sort, aten.bucketize),
    *(aten.cumsum, aten.cumprod, aten.cummax, aten.cummin, aten.logcumsumexp, aten.prod),
}
_WORTH_A_TABLE = 2**18  # the sines of fewer elements take less time than a launch
_ANGLES = {aten.sin.default, aten.cos.default}
_VIEWS = {aten.unsqueeze.default, aten.expand.default, aten.view.default, aten.slice.Tensor}


@dataclass(frozen=True)
class Hint:
    node: Node
    request: CheckpointPolicy | str
    asker: int

    def attach(self) -> None:
        if isinstance(self.request, CheckpointPolicy):
            self.node.meta[_POLICY] = self.request
        else:
            self.node.meta[self.request] = {*self.node.meta.get(self.request, ()), self.asker}


def hints_for(norms: list[Found]) -> list[Hint]:
    outputs = {node for found in norms for node in found.scaled}
    unstored: set[Node] = set()
    hints = [Hint(*each, found.norm.number) for found in norms for each in _requests(found, outputs, unstored)]
    tables = {found.norm.number: set(_rotary_tables(found)) for found in norms if not found.norm.over_positions}
    readers = Counter(table for each in tables.values() for table in each)
    for found in norms:
        is_small = statically_known_true(found.value.numel() < _WORTH_A_TABLE)
        own = (each for each in tables.get(found.norm.number, ()) if not is_small or readers[each] > 2)
        hints += (Hint(table, _MATERIALIZE, found.norm.number) for table in own)
    return hints


def _requests(found: Found, outputs: set[Node], unstored: set[Node]) -> Iterator[tuple[Node, CheckpointPolicy | str]]:
    if found.norm.over_positions:
        yield from ((node, CheckpointPolicy.MUST_RECOMPUTE) for node in _path_to_a_mask(found))
        return
    stream = _residual_stream(found, outputs)
    if stream and _is_trained(found):
        # The partitioner would save the normalized copy, or the terms of the sum.
        if not _may_be_handed_back(found):
            yield stream, CheckpointPolicy.MUST_SAVE
            yield from ((copy, CheckpointPolicy.MUST_RECOMPUTE) for copy in _normalized_copies(found))
    elif stream and _is_worth_storing(stream, unstored):
        yield stream, _MATERIALIZE
    elif stream:
        unstored.add(stream)
    if found.norm.dims == (found.value.dim() - 1,):
        yield from ((node, _BY_ROWS) for node in (found.data, *found.scaled))


def _path_to_a_mask(found: Found) -> list[Node]:
    """From a norm to the mask of the ReLU after it, if the backward needs nothing else of that ReLU.

    The partitioner would save the mask. The backward gets it for free from the norm's input, which it reads anyway.
    """
    if _is_users_choice(found.root) or len(found.scaled) != 1:
        return []
    path = [*_normalized_copies(found)][::-1]
    while path[-1].target is not aten.relu.default:
        if len(path[-1].users) != 1 or (
            not is_pointwise(step := next(iter(path[-1].users))) and step.target not in REARRANGING
        ):
            return []
        if (
            sum(statically_known_true(each.meta["val"].numel() == found.value.numel()) for each in tensor_inputs(step))
            > 1
        ):
            return []
        path.append(step)
    masks = [user for user in path[-1].users if user.meta.get("partitioner_tag") == "is_backward"]
    return path + masks if [mask.target for mask in masks] == [aten.le.Scalar] else []


def _is_users_choice(*nodes: Node) -> bool:
    return any(_POLICY in node.meta for node in nodes) or torch._functorch.config.activation_memory_budget < 1


def _may_be_handed_back(found: Found) -> bool:
    """Whether it borders on an op that the templates lack. What the partitioner was told cannot be taken back."""
    nearby = [node for start in (found.data, *found.scaled) for node in (start, *reachable(start, 6, upstream=False))]
    spellings = (user.meta.get("original_aten") for node in nearby for user in node.users)
    return any(getattr(op, "overloadpacket", None) in _INEXPRESSIBLE for op in spellings)


def _residual_stream(found: Found, norm_outputs: set[Node]) -> Node | None:
    """The sum that feeds the norm. Left alone, each norm adds up a growing chain of earlier branches again."""
    stream = found.data
    while stream.target is aten.permute.default:
        stream = uncast(stream.args[0])
    if stream.target is not aten.add.Tensor or _is_users_choice(stream, found.root):
        return None
    terms = tensor_inputs(stream)
    if len(terms) < 2 or not all(
        statically_known_true(each.meta["val"].numel() == found.value.numel()) for each in terms
    ):
        return None
    # A term that is itself a norm has its input saved anyway, so recomputing the sum saves memory.
    branches = [term for term in terms if uncast(term).target is not aten.add.Tensor]
    return None if any(norm_outputs.intersection(reachable(term, 3, upstream=True)) for term in branches) else stream


def _normalized_copies(found: Found) -> list[Node]:
    """The centred and the scaled data, which the backward gets from the stream and the statistics for free."""
    operands = [each for node in found.scaled for each in node.all_input_nodes]
    return [*found.scaled, *(node for node in operands if node.target is aten.sub.Tensor)]


def _is_trained(found: Found) -> bool:
    nearby = (found.root, *reachable(found.root, 3, upstream=False))
    return any(user.meta.get("partitioner_tag") == "is_backward" for node in nearby for user in node.users)


def _is_worth_storing(stream: Node, unstored: set[Node]) -> bool:
    """Without a backward. The terms of a sum that is not stored stay allocated, and are read again.

    That moves fewer bytes only where the branch is narrower than the stream, and only for every other sum.
    """
    value = stream.meta["val"]
    if not statically_known_true(value.stride(-1) == 1):
        return False
    sources = (each for node in (stream, *reachable(stream, 2, upstream=True)) for each in node.all_input_nodes)
    terms = (each.meta.get("val") for each in sources)
    is_branch_narrower = any(isinstance(each, torch.Tensor) and each.itemsize < value.itemsize for each in terms)
    return not is_branch_narrower or not unstored.isdisjoint(stream.all_input_nodes)


def _rotary_tables(found: Found) -> Iterator[Node]:
    """Sines, cosines or a concatenation that multiply the norm's output. Inlined, they are made again for each head."""
    for product in (node for scaled in found.scaled for node in reachable(scaled, 14, upstream=False)):
        for table in product.all_input_nodes if product.target is aten.mul.Tensor else ():
            while table.target in _VIEWS:
                table = table.args[0]
            value = table.meta.get("val")
            if not isinstance(value, torch.Tensor) or statically_known_true(value.numel() == found.value.numel()):
                continue
            sources = (table, *reachable(table, 3, upstream=True))
            is_joined = table.target is aten.cat.default and statically_known_true(
                value.numel() * 4 <= found.value.numel()
            )
            if is_joined or (is_pointwise(table) and any(node.target in _ANGLES for node in sources)):
                yield table


def settings_for(node: Node) -> dict[str, int]:
    """Of Inductor, while it lowers `node`."""
    if TAG in node.meta:  # it would split a few wide rows into two reductions, and unroll a sum over a few channels
        return {"split_reductions": False, "unroll_reductions_threshold": 2}
    if node.meta.get(_UNSPLIT):
        return {"split_reductions": False}
    if INLINED in node.meta:
        return {"realize_reads_threshold": 16, "realize_acc_reads_threshold": 16, "realize_opcount_threshold": 100}
    return {}


def apply_to_lowering(graph: GraphLowering) -> None:
    norms = [node.meta[TAG] for node in tagged(graph.module.graph)]
    numbers = {norm.number for norm in norms}
    for node in graph.module.graph.nodes:
        if numbers.intersection(node.meta.get(_MATERIALIZE, ())):
            node.meta["inductor_realize_to_strides"] = True
    _keep_lone_rows_whole(graph.module.graph)
    _lay_out_saved_rows(graph, {norm.shape for norm in norms if norm.dims == (len(norm.shape) - 1,)}, numbers)


def _keep_lone_rows_whole(graph: Graph) -> None:
    """Inductor splits a total as the reduction before it: into rows. It then fails on a total of one row."""
    widths: dict[Node, frozenset[str]] = {}  # of the norms of one row from which a node derives
    for node in graph.nodes:
        before = frozenset[str]().union(*(widths[each] for each in node.all_input_nodes))
        results = [each for each in tree_leaves(node.meta.get("val")) if isinstance(each, torch.Tensor)]
        is_total = bool(results) and statically_known_true(results[0].numel() == 1)
        counts = {str(each.meta["val"].numel()) for each in tensor_inputs(node)} if is_total else set()
        node.meta[_UNSPLIT] = not before.isdisjoint(counts)
        widths[node] = before | counts if TAG in node.meta else before


def _lay_out_saved_rows(graph: GraphLowering, by_rows: set[tuple[str, ...]], numbers: set[int]) -> None:
    """Have a norm's input saved with contiguous rows.

    Inductor gives a saved tensor eager's strides, or channels-last ones whatever its dimensions mean. After a
    patch embedding, that transposes the whole residual stream. The backward is told the strides chosen here.
    """
    is_subgraph = type(graph) is not GraphLowering
    if not config.keep_output_stride or graph.is_backward or graph.is_inference or is_subgraph:
        return
    output = graph.module.graph.output_node()
    for node in output.all_input_nodes if by_rows and "user_visible_output_idxs" in output.meta else ():
        value = node.meta.get("val")
        if not isinstance(value, torch.Tensor) or node in graph.user_visible_output_strides:
            continue
        if tuple(map(str, value.shape)) in by_rows:
            graph.nodes_prefer_channels_last.discard(node)
        # Other kinds of user may rely on eager's strides, which they read from this metadata.
        is_free = all(user is output or is_pointwise(user) or TAG in user.meta for user in node.users)
        is_asked = numbers.intersection(node.meta.get(_BY_ROWS, ()))
        if is_asked and is_free and is_pointwise(node) and not has_free_symbols(value):
            with value.fake_mode:
                node.meta["val"] = torch.empty(value.shape, dtype=value.dtype, device=value.device)
