"""Pure functions from a device profile and a problem to a plan. They import the standard library alone."""

from .devices import PROFILES, DeviceProfile, profile_from_cuda, profile_from_xpu, profile_named
from .planner import WIDE_SHORTLIST, candidates, plan
from .plans import LaunchConfig, Plan, RegisterMode, SumTile, Walk
from .problems import Problem
from .rules import has_few_rows

__all__ = [
    "PROFILES",
    "WIDE_SHORTLIST",
    "DeviceProfile",
    "LaunchConfig",
    "Plan",
    "Problem",
    "RegisterMode",
    "SumTile",
    "Walk",
    "candidates",
    "has_few_rows",
    "plan",
    "profile_from_cuda",
    "profile_from_xpu",
    "profile_named",
]
