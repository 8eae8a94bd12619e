"""Ops that are traced differently on the CPU, as a GPU has them."""

from __future__ import annotations

from typing import Any

import torch


def _bernoulli(like: torch.Tensor, p: float = 0.5, *, generator: Any = None) -> torch.Tensor:
    """Inductor decomposes this on a GPU only, and expects that it has been by the time it lowers for one."""
    return (torch.rand_like(like, dtype=torch.float32) < p).to(like.dtype)


def _layer_norm(x: torch.Tensor, *args: Any) -> tuple[torch.Tensor, ...]:
    """On the CPU the statistics are rounded to the input's dtype. On a GPU they stay in fp32."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    result, mean, rstd = torch._refs.native_layer_norm(wide, *args)
    return result.to(x.dtype), mean, rstd


AS_ON_A_GPU = {torch.ops.aten.bernoulli.p: _bernoulli, torch.ops.aten.native_layer_norm.default: _layer_norm}
