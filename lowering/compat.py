"""Every difference between the supported releases of torch (2.11 to 2.16) and of Intel's Triton."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch._inductor.runtime.triton_heuristics import FixedGrid

if TYPE_CHECKING:
    from ..heuristics import Plan
    from .signature import KernelEnvironment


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


def backend_options(plan: Plan, environment: KernelEnvironment, large_registers: bool = True) -> dict[str, Any]:
    """Intel Triton's names since 3.6, the release of torch 2.11.

    "default" is the small register file, with a rebuild for the large one should the kernel spill after all.
    """
    if environment.triton_meta["device"].type != "xpu":
        return {}
    return {"warp_size": plan.warp_size, "grf_mode": "256" if plan.large_grf and large_registers else "default"}
