"""Settings, used like `torch._inductor.config`: assign to them, or wrap a compilation in `patch`."""

import os
import sys
import warnings
from typing import TYPE_CHECKING

from torch.utils._config_module import install_config_module


def _switch(variable: str, default: bool) -> bool:
    text = os.environ.get(variable, "").strip().lower()
    if text in ("1", "true", "on", "yes"):
        return True
    if text in ("0", "false", "off", "no"):
        return False
    if text:
        warnings.warn(f"{variable}={text!r} is neither 0 nor 1; using {int(default)}", stacklevel=2)
    return default


# Off, Inductor generates exactly the code that it generates without the plugin.
enabled: bool = _switch("INDUCTOR_XPU_NORM_ENABLED", True)

# Raise the plugin's internal errors, instead of warning and compiling with stock Inductor.
strict: bool = _switch("INDUCTOR_XPU_NORM_STRICT", False)

# Check the templates against eager on first use of an NVIDIA GPU, as is always done on an Intel one.
self_check_cuda: bool = _switch("INDUCTOR_XPU_NORM_SELF_CHECK_CUDA", False)

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    def patch(**changes: bool) -> AbstractContextManager[None]: ...


install_config_module(sys.modules[__name__])
