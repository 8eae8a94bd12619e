"""Device profiles: the numbers to which one set of rules is applied.

Intel's figures come from its documentation, oneDNN's device tables and posted property dumps or spec lists.
None of them was measured by this project.
"""

from __future__ import annotations

import difflib
import re
from dataclasses import dataclass, replace
from typing import Any

from .cost import H100_COSTS, Costs

KIB, MIB = 2**10, 2**20
_COPY_SHARE = 0.895  # of an H100's nominal bandwidth, which a plain copy reaches


@dataclass(frozen=True)
class Compiler:
    """The registers that a vendor's compiler takes beyond the data, for each lane. Set by where builds spill."""

    scalars: float = 18  # pointers, masks and loop counters
    partial_pointers: float = 0  # which stay live across a loop with column sums
    temporaries: float = 0  # for each element in flight
    look_ahead: float = 0  # more of those, up to this many, the longer the code that it can schedule
    streamed: float = 0.4  # the part of a loop's tile that it works on at once
    keeps_packed: bool = False  # it holds a loaded element both as it came and in fp32
    address: float = 0  # for each load that is not a whole vector
    gather: float = 0  # for each weight that is looked up by the element, in a layout of its own
    costly_op: float = 0  # for each exponential or division of an element in flight
    row_value: float = 0  # for each one of each of a lane's rows, beyond what the strategy holds
    # In a loop over columns, for each element of a tile
    early_load: float = 0  # for each that waits for a later tile, beyond its bytes
    second_layout: float = 0
    hoisted: float = 0  # not for each element: what it keeps of one loop's addresses through the others


_INTEL = Compiler(
    partial_pointers=3,
    temporaries=1,
    look_ahead=0.5,
    streamed=1,
    keeps_packed=True,
    address=0.3,
    gather=2,
    row_value=0.6,
    early_load=1.3,
    costly_op=0.4,
    second_layout=2,
    hoisted=26,
)


@dataclass(frozen=True)
class DeviceProfile:
    name: str
    device_type: str  # "xpu" or "cuda"
    architecture: str  # as the vendor's compiler names it
    cores: int  # Xe-cores (sub-slices), or streaming multiprocessors
    engines_per_core: int  # vector engines (EUs), or warp schedulers
    warps_per_engine: int  # hardware threads, with the small register file on Intel
    register_bytes: int  # the width of one register; a hardware thread has 128, or 256 in the large mode
    warp_sizes: tuple[int, ...]
    shared_bytes: int  # for one work-group
    cache_bytes: int  # last level
    bandwidth_gbs: float
    has_fp64: bool = True
    has_large_grf: bool = True  # Intel's large register file can be asked for
    max_group_size: int = 1024
    shortlist: int = 4  # configs that the autotuner times: the rules are only modelled on Intel
    waves: int | None = 2  # bounds a grid without column sums; None leaves the blocks to the hardware scheduler
    copies_asynchronously: bool = False  # Triton can stream loads through shared memory
    compiler: Compiler = _INTEL
    costs: Costs = H100_COSTS  # on any other device, an assumption
    left_to_stock: tuple[str, ...] = ()  # kinds of problem that `tune` found stock to be faster on
    is_tuned: bool = False

    @property
    def engines(self) -> int:
        return self.cores * self.engines_per_core

    @property
    def is_intel(self) -> bool:
        return self.device_type == "xpu"


_MAX = DeviceProfile("max-1550", "xpu", "pvc", 64, 8, 8, 64, (16, 32), 128 * KIB, 204 * MIB, 1638)  # one stack
_A770 = DeviceProfile("arc-a770", "xpu", "dg2", 32, 16, 8, 32, (16, 32), 64 * KIB, 16 * MIB, 560, has_fp64=False)
_B580 = DeviceProfile("arc-b580", "xpu", "bmg", 20, 8, 8, 64, (16, 32), 128 * KIB, 18 * MIB, 456)
_H100 = DeviceProfile(
    "h100",
    "cuda",
    "sm_90",
    132,
    4,
    16,
    128,
    (32,),
    227 * KIB,
    50 * MIB,
    3000,
    shortlist=1,
    waves=None,
    copies_asynchronously=True,
    compiler=Compiler(partial_pointers=8),
)

# Integrated parts share the system's memory, so their bandwidth is that of the fastest memory they take.
_140V = replace(_B580, name="arc-140v", architecture="lnl", cores=8, cache_bytes=8 * MIB, bandwidth_gbs=136)
_B390 = replace(_140V, name="arc-b390", architecture="ptl", cores=12, cache_bytes=16 * MIB, bandwidth_gbs=154)
_METEOR_LAKE = replace(
    _A770, name="meteor-lake", architecture="mtl", cores=8, cache_bytes=4 * MIB, bandwidth_gbs=120, has_fp64=True
)
_INTEGRATED = (_140V, _B390, _METEOR_LAKE)

_BY_PCI_ID = {
    0x0BD5: _MAX,
    0x0BDA: replace(_MAX, name="max-1100", cores=56, cache_bytes=108 * MIB, bandwidth_gbs=1229),
    0x56A0: _A770,
    0x56A1: replace(_A770, name="arc-a750", cores=28, bandwidth_gbs=512),
    0xE20B: _B580,
    0xE20C: replace(_B580, name="arc-b570", cores=18, cache_bytes=13 * MIB, bandwidth_gbs=380),
    0xE211: replace(_B580, name="arc-b60"),
    0x64A0: _140V,
    0x7D51: replace(_METEOR_LAKE, name="arc-140t", cache_bytes=8 * MIB, bandwidth_gbs=134),
    0x7D55: _METEOR_LAKE,
    0xB080: _B390,
}
PROFILES = {profile.name: profile for profile in (*_BY_PCI_ID.values(), _H100)}

# Each family, from the first version of Intel's graphics IP that belongs to it
_FAMILIES = {
    (12, 0): _METEOR_LAKE,
    (12, 55): _A770,
    (12, 60): _MAX,
    (12, 70): _METEOR_LAKE,
    (20, 0): _B580,
    (20, 4): _140V,
    (30, 0): _B390,
}


def profile_named(text: str) -> DeviceProfile:
    """Accepts "arc-b580" as well as "Arc B580", "B580" and "Intel(R) Arc(TM) Pro B60 Graphics"."""

    def bare(name: str) -> str:
        return re.sub(r"\((r|tm)\)|intel|nvidia|graphics|data center|gpu|arc|pro|max|[^a-z0-9]", "", name.lower())

    names = {bare(name): name for name in PROFILES}
    if bare(text) in names:
        return PROFILES[names[bare(text)]]
    nearest = "".join(
        f" The nearest is {names[each]}." for each in difflib.get_close_matches(bare(text), names, 1, 0.5)
    )
    raise ValueError(f"unknown device {text!r}; choose from {', '.join(PROFILES)}.{nearest}")


def profile_from_xpu(properties: Any) -> DeviceProfile:
    """The profile of `torch.xpu.get_device_properties(...)`. Counts are queried: one name covers several."""
    cores = properties.gpu_subslice_count
    return replace(
        _BY_PCI_ID.get(properties.device_id) or _unlisted(properties),
        cores=cores,
        engines_per_core=max(1, properties.gpu_eu_count // cores),
        warp_sizes=tuple(size for size in (16, 32) if size in properties.sub_group_sizes),
        shared_bytes=properties.local_mem_size,
        has_fp64=properties.has_fp64,
        max_group_size=min(1024, properties.max_work_group_size),
    )


def _unlisted(properties: Any) -> DeviceProfile:
    """Its family's numbers, scaled by the cores."""
    version = divmod(properties.architecture >> 22, 256)
    if (12, 0) <= version < (100, 0):
        family = _FAMILIES[max(first for first in _FAMILIES if first <= version)]
    else:  # it is newer than the SYCL runtime. Parts that offer 8 lanes have the narrow registers
        family = _A770 if 8 in properties.sub_group_sizes else _B580
    cores, discrete = properties.gpu_subslice_count, _B580 if family in _INTEGRATED else family
    is_integrated = getattr(properties, "is_integrated_gpu", family in _INTEGRATED)  # from torch 2.14
    shared_memory_gbs = min(family.bandwidth_gbs, _B390.bandwidth_gbs)
    return replace(
        family,
        name=properties.name,
        cache_bytes=getattr(properties, "last_level_cache_size", 0) or family.cache_bytes * cores // family.cores,
        bandwidth_gbs=shared_memory_gbs if is_integrated else discrete.bandwidth_gbs * cores / discrete.cores,
    )


def profile_from_cuda(properties: Any) -> DeviceProfile:
    """The profile of `torch.cuda.get_device_properties(...)`."""
    cores = properties.multi_processor_count
    return replace(
        _H100,
        name="h100" if "H100" in properties.name else properties.name,
        copies_asynchronously=properties.major >= 8,
        architecture=f"sm_{properties.major}{properties.minor}",
        cores=cores,
        warps_per_engine=properties.max_threads_per_multi_processor // (32 * _H100.engines_per_core),
        shared_bytes=properties.shared_memory_per_block_optin,
        cache_bytes=properties.L2_cache_size,
        bandwidth_gbs=round(_COPY_SHARE * 2 * properties.memory_clock_rate * properties.memory_bus_width / 8e6, -1),
    )
