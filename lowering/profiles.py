"""Which device a graph is compiled for, and that device's profile."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Iterator

import torch

from .. import heuristics, tuning_file
from ..heuristics import DeviceProfile

_offline: contextvars.ContextVar[DeviceProfile | None] = contextvars.ContextVar("offline_profile", default=None)
_assumed: list[DeviceProfile] = []


@contextlib.contextmanager
def pretending(profile: DeviceProfile) -> Iterator[None]:
    """Compile CPU tensors as if they were on the device of `profile`."""
    token = _offline.set(profile)
    try:
        yield
    finally:
        _offline.reset(token)


@contextlib.contextmanager
def assuming(profile: DeviceProfile) -> Iterator[None]:
    """Plan for a real device as if `profile` were its own. It holds on every thread: autograd has one of its own."""
    _assumed.append(profile)
    try:
        yield
    finally:
        _assumed.pop()


def is_offline() -> bool:
    return _offline.get() is not None


def target_of(device: torch.device) -> torch.device:
    profile = _offline.get()
    return torch.device(profile.device_type, 0) if profile and device.type == "cpu" else device


def is_supported(device: torch.device) -> bool:
    return device.type == "xpu" or (device.type == "cuda" and not torch.version.hip)


def gpus() -> list[torch.device]:
    """This machine's supported devices, Intel's first."""
    devices = (torch.device(kind, i) for kind in ("xpu", "cuda") for i in range(getattr(torch, kind).device_count()))
    return list(filter(is_supported, devices))


def driver_of(device: torch.device) -> str:
    properties = torch.get_device_module(device).get_device_properties(device)
    return str(getattr(properties, "driver_version", f"for CUDA {torch.version.cuda}"))


def profile_of(device: torch.device) -> DeviceProfile:
    if pretended := _assumed[-1] if _assumed else _offline.get():
        return pretended
    return tuning_file.tuned(built_in(device), present)


def present() -> tuple[DeviceProfile, ...]:
    return tuple(map(built_in, gpus()))


@functools.cache
def built_in(device: torch.device) -> DeviceProfile:
    if device.type == "xpu":
        return heuristics.profile_from_xpu(torch.xpu.get_device_properties(device))
    return heuristics.profile_from_cuda(torch.cuda.get_device_properties(device))
