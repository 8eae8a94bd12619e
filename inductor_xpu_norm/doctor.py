"""`inductor-xpu-norm doctor`: is the plugin live here, and if not, what is the fix?"""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import platform
import shutil
import sys
import warnings
from collections.abc import Iterator, Mapping

import torch

from . import __version__, config, tuning_file
from .autoload import INDUCTOR

_OLDEST, _NEWEST = (2, 11), (2, 16)
_INTEL_TRITONS = ("triton-xpu", "pytorch-triton-xpu")
_IPEX = "intel-extension-for-pytorch"


def installed_versions() -> dict[str, str]:
    """From package metadata: importing a stale intel-extension-for-pytorch ends the process."""
    versions: dict[str, str] = {}
    for name in ("torch", "triton", *_INTEL_TRITONS, _IPEX):
        for distribution in importlib.metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    return versions


def installation_faults(
    versions: Mapping[str, str], environment: Mapping[str, str], is_xpu_build: bool
) -> Iterator[str]:
    release = tuple(int(part) for part in versions["torch"].split(".")[:2])
    if not _OLDEST <= release <= _NEWEST:
        yield f"torch {versions['torch']} is not supported. Fix: install a release from 2.11 to 2.16."
    if environment.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        yield "Autoload is off. Fix: unset TORCH_DEVICE_BACKEND_AUTOLOAD, or call inductor_xpu_norm.install()."
    intel = next((name for name in _INTEL_TRITONS if name in versions), None)
    if is_xpu_build and "triton" in versions:
        yield (
            "PyPI's Triton is installed over Intel's. Fix: pip uninstall triton, then pip install --force-reinstall "
            f"{f'{intel}=={versions[intel]}' if intel else 'triton-xpu'} --index-url https://download.pytorch.org/whl/xpu"
        )
    if _IPEX in versions:
        yield f"{_IPEX} supports no torch after 2.10, and torch loads it at import. Fix: pip uninstall {_IPEX}"


def missing_tools(system: str, environment: Mapping[str, str]) -> Iterator[str]:
    """What Inductor itself needs on XPU."""

    def lacks(*names: str) -> bool:
        return not any(shutil.which(name, path=environment.get("PATH")) for name in names)

    if system == "Windows":
        if lacks(environment.get("CXX", "cl")):
            yield "Inductor needs MSVC. Fix: install Visual Studio's C++ build tools, and run vcvars64.bat first."
        return
    if lacks(environment.get("CXX", "g++"), "clang++", "icpx"):
        yield "Intel's Triton needs a C++ compiler. Fix: install the package g++."
    if lacks("ocloc") and environment.get("TORCHINDUCTOR_XPU_KERNEL_FORMAT") != "spv":
        yield "Inductor needs Intel's offline compiler, ocloc. Fix: install the package intel-ocloc."


def run(_: argparse.Namespace) -> int:
    versions = installed_versions() | {"torch": str(torch.__version__)}
    print(f"inductor-xpu-norm {__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(", ".join(f"{name} {version}" for name, version in versions.items()))
    faults = list(installation_faults(versions, os.environ, torch.version.xpu is not None))
    if torch.version.xpu is not None:
        faults += missing_tools(platform.system(), os.environ)

    importlib.import_module(INDUCTOR)
    hooks = sys.modules.get(f"{__package__}.lowering.hooks")
    is_live = hooks is not None and hooks.is_installed()
    print(f"hook: {'live' if is_live else 'not live'}")
    if not config.enabled:
        faults.append("The plugin is switched off. Fix: unset INDUCTOR_XPU_NORM_ENABLED.")
    if not is_live and not faults:
        faults.append("Importing Inductor did not install the hook. Fix: reinstall the package with pip.")
    faults += _check_devices()
    print("", *(f"PROBLEM: {fault}" for fault in faults) if faults else ["No problems found."], sep="\n")
    return int(bool(faults))


def _check_devices() -> Iterator[str]:
    from .lowering import profiles
    from .lowering.verify import selfcheck

    if not (devices := profiles.gpus()):
        print("devices: no Intel or NVIDIA GPU. `plan`, `demo` and `explain(..., device=...)` work without one.")
    if fault := tuning_file.checked(tuning_file.path(), profiles.present())[1]:
        warnings.filterwarnings("ignore", ".*built-in profile")  # it is reported here
        yield fault
    for device in devices:
        properties = torch.get_device_module(device).get_device_properties(device)
        profile = profiles.profile_of(device)
        driver = profiles.driver_of(device)
        print(f"{device}: {properties.name}, driver {driver}; profile {profile.name}, {profile.cores} cores")
        tuning = tuning_file.path() if profile.is_tuned else "none; `inductor-xpu-norm tune` measures this card"
        print(f"{device}: tuning: {tuning}", *(f"  left to stock: {kind}" for kind in profile.left_to_stock), sep="\n")
        outcome = selfcheck.verdict(device, again=True)
        print(f"{device}: self-check {outcome}")
        if outcome != selfcheck.PASSED:
            yield f"Norms on {device} stay with stock Inductor. Please report this output."
