"""What generated code depends on besides the graph. Inductor's cache keys and the self-check's verdict hold it."""

from __future__ import annotations

import functools
import hashlib
import importlib.resources
import os

import torch

from . import profiles


@functools.cache
def of_source() -> str:
    digest = hashlib.sha256()
    for package in ("lowering", "heuristics", "templates"):
        for file in sorted(importlib.resources.files(f"inductor_xpu_norm.{package}").iterdir(), key=str):
            if file.name.endswith((".py", ".jinja")):
                digest.update(file.read_bytes())
    return digest.hexdigest()


def of_device(device: torch.device) -> str:
    import triton

    properties = torch.get_device_module(device).get_device_properties(device)
    driver = getattr(properties, "driver_version", torch.version.cuda)
    kernel_format = os.environ.get("TORCHINDUCTOR_XPU_KERNEL_FORMAT")
    versions = str(torch.__version__), triton.__version__, driver, kernel_format
    return repr((properties.name, profiles.profile_of(device), *versions))
