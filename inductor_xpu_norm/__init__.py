"""Fused normalization templates for `torch.compile`.

`import torch` imports this package, so nothing here imports torch until it is asked for.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from .autoload import install

if TYPE_CHECKING:
    from . import config
    from .bench.comparison import compare
    from .lowering.offline.backend import offline_backend
    from .report import explain

__version__ = "0.1.0"
__all__ = ["compare", "config", "explain", "install", "offline_backend"]

# Python started in a clone finds this folder before the installed package. There, two subpackages stand beside it.
# That makes this package a part of itself, which must not go on: TORCH_LOGS walks every subpackage.
if "." not in __name__ and not os.path.isdir(os.path.join(__path__[0], "lowering")):
    __path__.append(os.path.dirname(__path__[0]))

_HOMES = {"compare": ".bench.comparison", "explain": ".report", "offline_backend": ".lowering.offline.backend"}


def __getattr__(name: str) -> Any:
    if name == "config":
        return importlib.import_module(".config", __name__)
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
