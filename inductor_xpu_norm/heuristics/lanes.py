"""How Triton deals a step's elements out to lanes. It fills the contiguous axis first."""

from __future__ import annotations

import math
from typing import NamedTuple

from .plans import LaunchConfig, Plan, next_power_of_2
from .problems import Problem


class Layout(NamedTuple):
    vector: int  # elements in one load of a lane
    lanes: int  # of a warp, that share a row
    warps: int  # that share a row
    rows: float  # of which one lane holds elements


def elements_per_lane(plan: Plan, config: LaunchConfig) -> float:
    """In one tile."""
    return config.rows * plan.tile_width / (config.num_warps * plan.warp_size)


def layout(problem: Problem, plan: Plan, config: LaunchConfig) -> Layout:
    vector = min(problem.vector, max(1, int(elements_per_lane(plan, config))))
    everyone = config.num_warps * plan.warp_size
    if problem.transposed_bytes * 2 > problem.element_bytes or problem.is_transposing:
        is_padded = plan.strategy.holds_groups and next_power_of_2(problem.group_rows) != problem.group_rows
        vector = min(config.rows, math.gcd(vector, problem.group_rows) if is_padded else vector)
        along, lanes = (max(1, each // (config.rows // vector)) for each in (everyone, plan.warp_size))
    else:
        along = min(everyone, max(1, plan.tile_width // vector))
        lanes = min(along, plan.warp_size)
    return Layout(vector, lanes, max(1, along // lanes), max(1.0, config.rows * along / everyone))
