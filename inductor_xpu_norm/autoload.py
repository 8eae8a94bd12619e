"""The `torch.backends` entry point. It runs at the tail of `import torch`, so it must not import torch."""

from __future__ import annotations

import importlib.util
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# The module that the first `torch.compile` imports. Named here, since `import torch` must not need `lowering`.
INDUCTOR = "torch._inductor.compile_fx"


def install() -> bool:
    """Hook into Inductor now, and say whether the hooks are live. Calling it again changes nothing."""
    try:
        importlib.import_module(INDUCTOR)
        from .lowering import hooks

        hooks.install()
    except Exception as error:  # a broken plugin must leave stock Inductor usable
        if _is_strict():
            raise
        warnings.warn(
            f"inductor-xpu-norm is off, and stock Inductor is untouched: {error!r}. "
            "Please report this with the output of `inductor-xpu-norm doctor`.",
            stacklevel=2,
        )
        return False
    return True


def _is_strict() -> bool:
    from . import config

    return config.strict


class _InstallAfterInductor:
    """An import finder that waits for Inductor, which takes most of a second to import."""

    def __init__(self) -> None:
        self._delegating = False

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != INDUCTOR or self._delegating:
            return None
        self._delegating = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._delegating = False
        execute = spec.loader.exec_module

        def execute_then_install(module: ModuleType) -> None:
            execute(module)
            install()

        spec.loader.exec_module = execute_then_install
        return spec


def arm() -> None:
    """Arrange for `install` to run once Inductor has been imported."""
    if INDUCTOR in sys.modules:
        install()
    elif not any(isinstance(finder, _InstallAfterInductor) for finder in sys.meta_path):
        sys.meta_path.insert(0, _InstallAfterInductor())
