"""A plan: the strategy of a kernel, and the launch configs to try."""

from __future__ import annotations

import enum
from dataclasses import asdict, dataclass, field
from typing import Any


class Walk(enum.Enum):
    """How a program gets through a row."""

    RESIDENT = "resident"  # all at once, in registers
    REREAD = "reread"  # once for each phase, from the cache; the column sums stay in registers
    LOOPED = "looped"  # a tile at a time, once for each phase
    SPLIT = "split"  # one tile; other programs take the others


@dataclass(frozen=True)
class LaunchConfig:
    rows: int  # in one step of a program
    num_warps: int


@dataclass(frozen=True)
class RegisterMode:
    """A trade of registers for resident warps."""

    per_lane: int  # fp32 values
    warps_per_core: int
    large_grf: bool = False  # Intel's large register file


@dataclass(frozen=True)
class SumTile:
    """The tile with which column sums are finished."""

    rows: int
    columns: int
    num_warps: int

    def blocks(self, width: int) -> int:
        return -(-width // self.columns)


@dataclass(frozen=True)
class Plan:
    """All but `configs` is fixed when the code is generated, and shared by the configs."""

    walk: Walk
    tile_width: int
    tiles: int  # that cover a row
    configs: tuple[LaunchConfig, ...]  # best guess first
    programs: int | None  # that stride over the rows of a segment; None launches one for each step
    warp_size: int
    registers: RegisterMode
    sum_stages: int = 0  # 0 without column sums
    sum_tile: SumTile | None = None
    segment_tile: SumTile | None = None  # in its place for the sums of one segment, which have fewer partials
    strided: bool = False  # lanes run along the rows
    vector: int | None = None  # a cap on the elements that a lane loads at once
    hoist: bool = False  # keep the weights in registers from step to step
    prefetch: bool = False  # load the next step's rows before working on this one's
    reasons: tuple[tuple[str, str], ...] = field(default=(), compare=False)

    @property
    def strategy(self) -> str:
        walk = "strided" if self.strided and self.walk is Walk.RESIDENT else self.walk.value
        if not self.sum_stages:
            return f"{walk}_rows"
        stages = "one_stage" if self.sum_stages == 1 else "two_stage"
        return stages if walk == "resident" else f"{walk}_{stages}"

    def finishing_tile(self, per_segment: bool) -> SumTile:
        tile = (per_segment and self.segment_tile) or self.sum_tile
        assert tile is not None
        return tile

    def as_dict(self, rows: int) -> dict[str, Any]:
        """For JSON. `programs` counts those that take `rows` rows under the first config."""
        first = self.configs[0]
        sharing = self.tiles if self.walk is Walk.SPLIT else 1
        return {
            "strategy": self.strategy,
            "num_warps": first.num_warps,
            "warp_size": self.warp_size,
            "programs": sharing * (self.programs or -(-rows // first.rows)),
            "rows_per_step": first.rows,
            "tiles": self.tiles,
            "tile_width": self.tile_width,
            "large_grf": self.registers.large_grf,
            "configs": [asdict(config) for config in self.configs],
            "reasons": dict(self.reasons),
        }

    def __str__(self) -> str:
        config = self.configs[0]
        return (
            f"{self.strategy}: {config.rows} x ({self.tiles} x {self.tile_width}), "
            f"{config.num_warps} warps of {self.warp_size}"
            + (f", {self.programs} programs" if self.programs else "")
            + (", large GRF" if self.registers.large_grf else "")
        )
