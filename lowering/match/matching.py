"""The joint-graph pass: decide which of the norms found are ours, and tag them."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .. import compat, decisions, profiles
from . import patterns
from .hints import hints_for
from .patterns import Found
from .tags import TAG

COMPUTED_IN_FP32 = (torch.float32, torch.float16, torch.bfloat16)


def match_norms(module: GraphModule, is_trusted: Callable[[torch.device], bool]) -> bool:
    """Whether any was tagged. `is_trusted` says if the templates have passed their self-check on a device."""
    accepted = []
    for found in patterns.find_norms(module.graph):
        reason = _reason_to_decline(found, is_trusted)
        decisions.record(decisions.Matched(found.norm, declined=reason))
        if reason is None:
            accepted.append(found)
    # All is worked out before the graph is touched, so an error leaves nothing behind.
    hints, reductions = hints_for(accepted), patterns.reductions_of(module.graph, accepted)
    for node, norm in reductions.items():
        node.meta[TAG] = norm
    for hint in hints:
        hint.attach()
    if accepted:
        counters["inductor_xpu_norm"]["matched"] += len(accepted)
    return bool(accepted)


def _reason_to_decline(found: Found, is_trusted: Callable[[torch.device], bool]) -> str | None:
    value = found.value
    device = profiles.target_of(value.device)
    width = math.prod(value.shape[dim] for dim in found.norm.dims)
    if not profiles.is_supported(device):
        return f"it runs on {'ROCm' if device.type == 'cuda' else device.type}"
    if getattr(inductor_config, f"{device.type}_backend") != "triton":
        return "Inductor's backend for this device is not Triton"
    if not inductor_config.triton.codegen_upcast_to_fp32:
        return "Inductor is set to compute in half precision"
    if compat.wants_eager_reduction_order():
        return "Inductor is set to reduce in eager's order"
    if found.norm.over_positions and compat.is_batch_invariant():
        return "Inductor is set to be batch-invariant"
    if value.dtype not in COMPUTED_IN_FP32:
        return f"it computes in {value.dtype}"
    if statically_known_true(value.numel() == 0):
        return "it is empty"
    if statically_known_true(width < inductor_config.unroll_reductions_threshold):
        return "it is so narrow that Inductor unrolls it into pointwise code"
    if not is_trusted(device):
        return "the templates failed their self-check on this device"
    return None
