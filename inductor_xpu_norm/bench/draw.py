"""`bench --random`: cases that nobody has chosen, from the ranges that real models have."""

from __future__ import annotations

import math
import random

from .cases import Case
from .kinds import KINDS

MAX_CASES = 10_000
_ELEMENTS = 2**12, 2**26  # of one tensor
_SHARES = {
    **{"ln": 6, "rms": 5, "add_rms": 4, "ln_amp": 1, "sandwich": 1, "gated": 1, "adaln": 2, "ln_nchw": 1},
    **{"channel_rms_silu": 1, "qk_rope": 1, "add_rms_fp8": 1, "add_rms_fp8_blocks": 1},
    **{"gn_silu": 2, "gn_time_silu": 1, "gn_add_silu": 1, "in_lrelu": 1, "bn_relu": 2},
}


def draw(count: int, seed: int) -> list[Case]:
    """A longer draw starts with the shorter one."""
    if count > MAX_CASES:
        raise ValueError(f"--random takes at most {MAX_CASES} cases")
    dice, cases = random.Random(seed), dict[Case, None]()
    while len(cases) < count:
        cases[_case(dice)] = None
    return list(cases)


def _between(dice: random.Random, low: float, high: float, step: int = 1) -> int:
    """Each doubling is as likely as any other."""
    return step * max(1, round(math.exp(dice.uniform(math.log(low), math.log(high))) / step))


def _case(dice: random.Random) -> Case:
    (kind,) = dice.choices(list(_SHARES), list(_SHARES.values()))
    dtype = "fp32" if kind == "ln_amp" else dice.choice(["bf16", "bf16", "bf16", "fp16", "fp32"])
    elements = max(_between(dice, *_ELEMENTS) for _ in range(2))  # large ones matter more
    dynamic = "dyn" * (dice.random() < 0.1)
    if "channel" in KINDS[kind].operands:
        channels, high, wide = _between(dice, 32, 1280, 32), _between(dice, 7, 256), _between(dice, 7, 256)
        batch = max(2 if kind == "bn_relu" else 1, min(256, elements // (channels * high * wide)))
        return Case(kind, (batch, channels, high, wide), dtype, dynamic, "random", dice.random() < 0.5)
    step = 128 if "fp8" in kind else dice.choice([1, 8, 64, 64, 128, 128, 256, 256])
    width = dice.choice([64, 128, 128, 256]) if kind == "qk_rope" else _between(dice, 64, 32768, step)
    rows, batch = max(1, elements // width), _between(dice, 1, 16)
    shapes = {"qk_rope": (1, -(-rows // (2 * batch)), 2 * batch, width), "adaln": (batch, -(-rows // batch), width)}
    return Case(kind, shapes.get(kind, (rows, width)), dtype, dynamic, "random")
