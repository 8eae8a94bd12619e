"""Pure functions from a device profile and a problem to a plan. They import the standard library alone."""

from .devices import PROFILES, DeviceProfile, profile_from_cuda, profile_from_xpu, profile_named
from .explaining import described, reasons
from .planner import WIDE_SHORTLIST, NoPlan, candidates, plan, with_runners_up
from .plans import FinishConfig, LaunchConfig, Plan, RegisterMode
from .problems import Problem
from .schedules import Extent, Kernel
from .strategies import STRATEGIES

__all__ = [
    "PROFILES",
    "STRATEGIES",
    "WIDE_SHORTLIST",
    "DeviceProfile",
    "Extent",
    "FinishConfig",
    "Kernel",
    "LaunchConfig",
    "NoPlan",
    "Plan",
    "Problem",
    "RegisterMode",
    "candidates",
    "described",
    "plan",
    "profile_from_cuda",
    "profile_from_xpu",
    "profile_named",
    "reasons",
    "with_runners_up",
]
