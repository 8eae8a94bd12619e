"""A plan: the strategy of a kernel, and the launch configs to try."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .strategies.base import Strategy


def next_power_of_2(number: float) -> int:
    return 1 << (max(1, math.ceil(number)) - 1).bit_length()


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


@dataclass(frozen=True)
class LaunchConfig:
    rows: int  # in one step of a program
    num_warps: int


@dataclass(frozen=True)
class FinishConfig(LaunchConfig):
    """Of code that adds up partial results."""

    columns: int

    def blocks(self, width: int) -> int:
        return -(-width // self.columns)


@dataclass(frozen=True)
class RegisterMode:
    """A trade of registers for resident warps."""

    per_lane: int  # fp32 values
    warps_per_core: int
    large_grf: bool = False  # Intel's large register file


@dataclass(frozen=True)
class Plan:
    """All but `configs` is fixed when the code is generated, and shared by the configs."""

    strategy: Strategy
    tile_width: int  # the columns of one load
    tiles: int  # that cover a row
    configs: tuple[LaunchConfig, ...]  # best guess first
    warp_size: int
    strided: bool = False  # lanes run along the rows
    vector: int | None = None  # a cap on the elements that a lane loads at once
    hoist: bool = False  # keep the weights in registers from step to step
    prefetch: bool = False  # load the next step's data before working on this one's
    registers: RegisterMode = RegisterMode(0, 0)
    programs: int | None = None  # that stride over the rows of a segment; None launches one for each step

    sum_stages: int = 0  # of the column sums; 0 without any
    finishing: FinishConfig | None = None
    segment_finishing: FinishConfig | None = None  # in its place for the sums of one segment, which have fewer partials

    chunks: int = 1  # programs that share a row while it is reduced
    last_steps: int = 1  # tiles for each program of a pass that only stores
    combining: FinishConfig | None = None  # of the chunks' results, unless one program has all that it needs
    folds_combining: bool = False  # each later pass combines for itself, which saves a launch

    unroll: int = 1  # tiles in one step of a loop over columns. They share their accumulators
    stages: int = 1  # steps that Triton keeps in flight through shared memory
    evicts_stores: bool = False  # the outputs make room in the cache for what is still to be read again

    # A symbolic width may get launches that it leaves idle at run time.
    otherwise: Plan | None = None  # for the widths that the tiles do not cover, or that are less aligned
    parts_copies: bool = False  # a loop's aligned and unaligned copies are kernels of their own

    @property
    def steps(self) -> int:
        return -(-self.tiles // self.unroll)

    @property
    def overlaps(self) -> bool:
        """Whether a step's loads are on their way while the step before is worked on."""
        return self.prefetch or self.stages > 1

    @property
    def step_width(self) -> int:
        return self.tile_width * self.unroll

    @property
    def name(self) -> str:
        label = "strided" if self.strided and self.strategy.label == "resident" else self.strategy.label
        if not self.sum_stages:
            return f"{label}_rows"
        stages = "one_stage" if self.sum_stages == 1 else "two_stage"
        return stages if label == "resident" else f"{label}_{stages}"

    def finishing_of(self, per_segment: bool) -> FinishConfig:
        config = (per_segment and self.segment_finishing) or self.finishing
        assert config is not None
        return config

    def __str__(self) -> str:
        config = self.configs[0]
        parts = (
            f"{counted(config.rows, 'row')} a step in {counted(self.tiles, 'tile')} of {self.tile_width} columns",
            f"{counted(config.num_warps, 'warp')} of {self.warp_size} lanes",
            self.chunks > 1 and f"{self.chunks} programs a row",
            self.programs and counted(self.programs, "program"),
            self.registers.large_grf and "large register file",
            self.otherwise and f"{self.otherwise.name} for other widths",
        )
        return f"{self.name}: {', '.join(part for part in parts if part)}"
