"""What generated code depends on besides the graph. Inductor's cache keys and the self-check's verdict hold it."""

from __future__ import annotations

import functools
import hashlib
import importlib
import os
from pathlib import Path

import torch

from . import profiles


@functools.cache
def of_source() -> str:
    digest = hashlib.sha256()
    for file in source_files():
        digest.update(file.read_bytes())
    return digest.hexdigest()


def source_files() -> list[Path]:
    """Every file that decides what code is generated."""
    packages = (
        importlib.import_module(f"inductor_xpu_norm.{name}") for name in ("lowering", "heuristics", "templates")
    )
    files = (file for package in packages for file in sorted(Path(package.__path__[0]).rglob("*")))
    return [file for file in files if file.suffix in (".py", ".jinja", ".json")]


def of_device(device: torch.device) -> str:
    import triton

    properties = torch.get_device_module(device).get_device_properties(device)
    driver = getattr(properties, "driver_version", torch.version.cuda)
    kernel_format = os.environ.get("TORCHINDUCTOR_XPU_KERNEL_FORMAT")
    versions = str(torch.__version__), triton.__version__, driver, kernel_format
    return repr((properties.name, profiles.profile_of(device), *versions))
