"""The file in which `tune` keeps what it has measured. `docs/tuning.md` has its format.

It is data: only numbers within bounds, and names from fixed lists, get from it into a profile.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import platformdirs

from .heuristics import DeviceProfile, cost, problems
from .heuristics.cost import Costs

FORMAT_VERSION = 1
_MAX_BYTES = 2**20  # a card takes 2 KB
_BANDWIDTHS = 1, 1e6  # GB/s
_UPGRADE = "Fix: upgrade inductor-xpu-norm, or run `inductor-xpu-norm tune --reset`."


class Unusable(ValueError):
    """The file is damaged, or is not ours."""


class Newer(Unusable):
    """A later release wrote the file."""


@dataclass(frozen=True)
class Tuning:
    """Of one model of card."""

    device: str  # its profile's name
    cores: int
    bandwidth_gbs: float
    costs: Costs
    left_to_stock: tuple[str, ...]
    measured_with: dict[str, str]  # versions, for people to read

    @classmethod
    def of(cls, profile: DeviceProfile, versions: dict[str, str]) -> Tuning:
        return cls(profile.name, profile.cores, profile.bandwidth_gbs, profile.costs, profile.left_to_stock, versions)

    def is_for(self, profile: DeviceProfile) -> bool:
        return (self.device, self.cores) == (profile.name, profile.cores)

    def applied_to(self, profile: DeviceProfile) -> DeviceProfile:
        measured = {"bandwidth_gbs": self.bandwidth_gbs, "costs": self.costs, "left_to_stock": self.left_to_stock}
        return dataclasses.replace(profile, **measured, is_tuned=True)  # type: ignore[arg-type]


def path() -> Path:
    if chosen := os.environ.get("INDUCTOR_XPU_NORM_TUNING", "").strip():
        return Path(chosen).expanduser()
    return platformdirs.user_data_path("inductor-xpu-norm", appauthor=False) / "tuning.json"


def tuned(profile: DeviceProfile, present: Callable[[], tuple[DeviceProfile, ...]] = tuple) -> DeviceProfile:
    """`profile` with its tuning, if it has one. A file that is for none of the `present` cards is warned about."""
    try:
        status = (file := path()).stat()
    except OSError:
        return profile
    tunings = _read_once(file, (status.st_ino, status.st_mtime_ns, status.st_size), present())
    return next((each.applied_to(profile) for each in tunings if each.is_for(profile)), profile)


@functools.lru_cache(8)
def _read_once(file: Path, _state: object, present: tuple[DeviceProfile, ...]) -> list[Tuning]:
    tunings, fault = checked(file, present)
    if fault:
        warnings.warn(f"inductor-xpu-norm uses its built-in profile. {fault}", stacklevel=2)
    return tunings


def checked(file: Path, present: tuple[DeviceProfile, ...]) -> tuple[list[Tuning], str | None]:
    """Its tunings; or none, and what is wrong with it and the fix."""
    try:
        tunings = read(file)
    except Newer as error:
        return [], f"{error}. {_UPGRADE}"
    except Unusable as error:
        return [], f"{error}. Fix: run `inductor-xpu-norm tune`, or `inductor-xpu-norm tune --reset`."
    if tunings and present and not any(each.is_for(profile) for each in tunings for profile in present):
        cards = ", ".join(f"{each.device[:80]!r} with {each.cores} cores" for each in tunings[:3])
        return [], f"{file} is for another card: {cards}. Fix: run `inductor-xpu-norm tune` on this one."
    return tunings, None


def read(file: Path) -> list[Tuning]:
    """Nothing, if there is no such file."""
    try:
        with file.open("rb") as opened:
            content = json.loads(opened.read(_MAX_BYTES))
        version = _of_type(int, content, "format_version")
        if version == FORMAT_VERSION:
            return [_tuning_from(each) for each in _of_type(list, content, "cards")]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise Unusable(f"{file} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise Unusable(f"{file} is damaged, or no tuning file: {str(error)[:200]}") from None
    if version > FORMAT_VERSION:
        raise Newer(f"{file} has format version {version}, and this release reads {FORMAT_VERSION}")
    raise Unusable(f"{file} is damaged: there is no format version {version}")


def _tuning_from(record: Any) -> Tuning:
    costs, kinds = _of_type(dict, record, "costs"), _of_type(list, record, "left_to_stock")
    if unknown := [*(name for name in costs if name not in cost.NAMES), *(k for k in kinds if k not in problems.KINDS)]:
        raise ValueError(f"unknown name {unknown[0]!r}")
    return Tuning(
        device=_of_type(str, record, "device"),
        cores=_of_type(int, record, "cores"),
        bandwidth_gbs=_number(record, "bandwidth_gbs", *_BANDWIDTHS),
        # A cost that is younger than the file keeps its built-in value.
        costs=dataclasses.replace(
            cost.H100_COSTS, **{name: _number(costs, name, *cost.range_of(name)) for name in costs}
        ),
        left_to_stock=tuple(kinds),
        measured_with=_of_type(dict, record, "measured_with"),
    )


def _of_type(kind: type, record: Any, key: str) -> Any:
    if not isinstance(record, dict) or type(record.get(key)) is not kind:
        raise ValueError(f"{key} is missing, or is no {kind.__name__}")
    return record[key]


def _number(record: dict[str, Any], key: str, least: float, most: float) -> float:
    if type(record.get(key)) not in (int, float) or not least / 2 <= record[key] <= most * 2:
        raise ValueError(f"{key} is no number from {least:.3g} to {most:.3g}")
    return float(record[key])


def check_replaceable() -> None:
    """Before anything is measured."""
    file = path()
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with _locked(file):
            _kept_from(file)
    except OSError as error:
        raise ValueError(f"cannot write {file}: {error.strerror}") from None


def save(tuning: Tuning) -> None:
    """Beside the tunings of other cards. A reader sees the old file or the new one."""
    file = path()
    file.parent.mkdir(parents=True, exist_ok=True)
    with _locked(file):
        others = [each for each in _kept_from(file) if (each.device, each.cores) != (tuning.device, tuning.cores)]
        content = {"format_version": FORMAT_VERSION, "cards": [*map(dataclasses.asdict, (*others, tuning))]}
        draft = file.with_name(f"{file.name}.draft")
        with draft.open("w", encoding="utf-8") as opened:
            opened.write(json.dumps(content, indent=1) + "\n")
            opened.flush()
            os.fsync(opened.fileno())
        draft.replace(file)


def remove() -> bool:
    """Whether there was a file."""
    try:
        path().unlink()
    except FileNotFoundError:
        return False
    except OSError as error:
        raise ValueError(f"cannot remove {path()}: {error.strerror}") from None
    return True


def _kept_from(file: Path) -> list[Tuning]:
    if file.is_dir():
        raise ValueError(f"cannot write {file}: it is a folder")
    try:
        return read(file)
    except Newer as error:
        raise ValueError(f"{error}. {_UPGRADE}") from None
    except Unusable:
        return []


def _locked(file: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(file.with_name(f"{file.name}.lock"))
