"""Shapes, names and durations as people type them. This module must not import torch: `plan` answers at once."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from pathlib import Path

MAX_ELEMENTS = 2**48  # far above any device's memory

ITEMSIZES = {"bf16": 2, "fp16": 2, "fp32": 4}
_DTYPES = {
    "bf16": ("bfloat16",),
    "fp16": ("float16", "half", "f16"),
    "fp32": ("float32", "float", "f32"),
}
_UNITS = {
    1: ("", "s", "sec", "secs", "second", "seconds"),
    60: ("m", "min", "mins", "minute", "minutes"),
    3600: ("h", "hour", "hours"),
}
ROW_OPS = {"layer_norm": ("ln",), "rms_norm": ("rms",)}
_OPS = ROW_OPS | {"group_norm": ("gn",), "instance_norm": ("in",), "batch_norm": ("bn",)}


def parse_name(text: str, choices: Mapping[str, tuple[str, ...]], what: str) -> str:
    """The key of `choices` that `text` spells, whatever its case, separators or `torch.` prefix."""

    def bare(name: str) -> str:
        return re.sub(r"^(torch\.)?(nn\.)?|[\s_-]", "", name.strip().lower())

    for name, aliases in choices.items():
        if bare(text) in map(bare, (name, *aliases)):
            return name
    raise ValueError(f"unknown {what} {text!r}; choose from {', '.join(choices)}")


def parse_dtype(text: str) -> str:
    return parse_name(text, _DTYPES, "dtype")


def parse_op(text: str) -> str:
    return parse_name(text, _OPS, "op")


def parse_shape(text: str) -> tuple[int, ...]:
    bare = re.sub(r"^(torch\.)?size", "", text.strip().lower()).strip("[]() ,")
    sizes = re.split(r"\s*[x\u00d7*,]\s*|\s+", bare)
    if not all(re.fullmatch(r"[0-9]{1,18}", size) and int(size) for size in sizes):
        raise ValueError(f"bad shape {text!r}; give positive sizes, as in 128,197,384 or 128x197x384")
    shape = tuple(map(int, sizes))
    if math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(f"shape {text!r} has more than 2^48 elements")
    return shape


def parse_seconds(text: str) -> float:
    """From "90", "90s", "5m" or "1.5 min"."""
    number, unit = re.fullmatch(r"\s*([0-9]{0,9}\.?[0-9]{1,9})?\s*(.*?)\s*", text, re.DOTALL).groups()  # type: ignore[union-attr]
    seconds = next((seconds for seconds, names in _UNITS.items() if unit.lower() in names), None)
    if number is None or seconds is None:
        raise ValueError(f"bad duration {text!r}; give seconds or minutes, as in 90s or 5m")
    return float(number) * seconds


def check_writable(*paths: Path | None) -> None:
    """Before the work that they are for."""
    for path in filter(None, paths):
        if not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
        if path.is_dir():
            raise ValueError(f"cannot write {path}: it is a folder")
