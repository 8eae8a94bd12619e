"""Every difference between the supported releases of torch (2.11 to 2.16) and of Intel's Triton."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch._inductor import config, utils
from torch._inductor.runtime.triton_heuristics import FixedGrid
from torch._inductor.virtualized import V

from ..heuristics import DeviceProfile, Plan


def share_stream(scheduler: Any, first: Any, second: Any) -> bool:
    """Whether two nodes run on one stream and allocate from one pool. torch 2.11 has one of each."""
    tables = (getattr(scheduler, name, {}) for name in ("node_to_stream", "node_to_mempool"))
    return all(table.get(first) == table.get(second) for table in tables)


def inherit_stream(scheduler: Any, fused: Any, member: Any) -> None:
    for name in ("node_to_stream", "node_to_mempool"):
        if member in (table := getattr(scheduler, name, {})):
            table[fused] = table[member]


def grid_as_arguments() -> dict[str, Any]:
    return FixedGrid.setup_grid_as_args()


def is_batch_invariant() -> bool:
    return getattr(config, "batch_invariant", False)


def wants_eager_reduction_order() -> bool:
    return getattr(config, "strict_reduction", False)


def nests_reductions() -> bool:
    """Whether stock fuses work on blocks of a row's columns into the row's kernel."""
    return getattr(config.triton, "nested_reduction", False)


def default_numerics() -> dict[str, Any]:
    defaults = {"batch_invariant": False, "deterministic": False, "numerics": "default"}
    return {name: value for name, value in defaults.items() if hasattr(config, name)}


def group_norm_keeps_layout(device_type: str) -> bool:
    """Whether a channels-last GroupNorm stays so."""
    return device_type == "cuda" and torch.__version__ >= "2.15"


def usable(profile: DeviceProfile) -> DeviceProfile:
    """`profile`, less what this graph's kernels cannot ask for."""
    # The C++ wrapper, and so AOTInductor, builds SPIR-V as it loads it, with no flag for the register mode.
    is_built_bare = profile.is_intel and V.graph.cpp_wrapper and utils.XPU_KERNEL_FORMAT == "spv"
    return replace(profile, has_large_grf=False) if is_built_bare else profile


def backend_options(device_type: str, plan: Plan, is_small: bool) -> dict[str, Any]:
    """The plan's sub-group size and register mode, as `triton.compile` takes them.

    A kernel that `is_small` only finishes partial results, and has a config of its own.
    """
    if device_type != "xpu":
        # A grid of one wave counts on all of its programs being resident at once.
        return {"maxnreg": plan.registers.per_lane} if plan.sum_stages and not is_small else {}
    # Intel's names since Triton 3.6, the release of torch 2.11. "default" is the small register file, with a
    # rebuild for the large one should the kernel spill after all. More than 32 warps could not launch then.
    mode = "256" if plan.registers.large_grf else "128" if any(c.num_warps > 32 for c in plan.configs) else "default"
    return {"warp_size": plan.warp_size, "grf_mode": "default" if is_small else mode}
