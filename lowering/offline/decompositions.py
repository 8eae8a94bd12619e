"""Ops that are traced differently on the CPU, as a GPU has them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.decomposition import select_decomp_table
from torch.fx import GraphModule

from .. import compat

aten = torch.ops.aten


def _bernoulli(like: torch.Tensor, p: float = 0.5, *, generator: Any = None) -> torch.Tensor:
    """Inductor decomposes this on a GPU only, and expects that it has been by the time it lowers for one."""
    return (torch.rand_like(like, dtype=torch.float32) < p).to(like.dtype)


def _layer_norm(x: torch.Tensor, *args: Any) -> tuple[torch.Tensor, ...]:
    """On the CPU the statistics are rounded to the input's dtype. On a GPU they stay in fp32."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    result, mean, rstd = torch._refs.native_layer_norm(wide, *args)
    return result.to(x.dtype), mean, rstd


def _group_norm(
    x: torch.Tensor, weight: Any, bias: Any, samples: int, channels: int, positions: int, groups: int, eps: float
) -> tuple[torch.Tensor, ...]:
    """On the CPU the weight and the bias are folded into the statistics, which only a GroupNorm without them avoids."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    result, mean, rstd = torch._refs.native_group_norm(wide, None, None, samples, channels, positions, groups, eps)
    shape = [channels] + [1] * (x.dim() - 2)
    result = result if weight is None else result * weight.view(shape)
    result = result if bias is None else result + bias.view(shape)
    return result.to(x.dtype), mean.to(x.dtype), rstd.to(x.dtype)


def _batch_norm(decomposition: Callable[..., Any], x: torch.Tensor, *args: Any) -> tuple[torch.Tensor, ...]:
    """As for a LayerNorm, the statistics stay in fp32."""
    result, *statistics = decomposition(x.to(torch.promote_types(x.dtype, torch.float32)), *args)
    return result.to(x.dtype), *statistics


def as_on_a_gpu() -> dict[Any, Callable[..., Any]]:
    """Inductor's table of decompositions, with those."""
    table = select_decomp_table()
    batch_norms = (
        aten.native_batch_norm.default,
        aten._native_batch_norm_legit.no_stats,
        aten._native_batch_norm_legit_functional.default,
    )
    return table | {
        aten.bernoulli.p: _bernoulli,
        aten.native_layer_norm.default: _layer_norm,
        aten.native_group_norm.default: _group_norm,
        **{op: functools.partial(_batch_norm, table[op]) for op in batch_norms},
    }


def copy_before_group_norms(module: GraphModule, device_type: str) -> None:
    """Where a GPU's GroupNorm takes only contiguous tensors, it copies others first. The CPU's does not."""
    if compat.group_norm_keeps_layout(device_type):
        return
    for node in module.graph.find_nodes(op="call_function", target=torch.nn.functional.group_norm):
        with module.graph.inserting_before(node):
            copy = module.graph.call_method("contiguous", node.args[:1])
        copy.meta = dict(node.meta)
        node.update_arg(0, copy)
    module.recompile()
