"""Profiles, problems and plans as JSON values, and back. A sweep stores them, and a fit reads them."""

from __future__ import annotations

import dataclasses
from typing import Any

from .devices import Compiler, DeviceProfile
from .plans import FinishConfig, LaunchConfig, Plan, RegisterMode
from .problems import Problem
from .strategies import STRATEGIES

# There are many plans, so each is a bare list. Launches that are idle are not timed.
PLAN_FIELDS = [field.name for field in dataclasses.fields(Plan) if field.name not in ("otherwise", "parts_copies")]


def of(value: Problem | DeviceProfile) -> dict[str, Any]:
    """Without the fields that have their defaults, or the costs, which are what a fit finds."""
    defaults = {field.name: field.default for field in dataclasses.fields(value)}
    return {key: each for key, each in dataclasses.asdict(value).items() if key != "costs" and each != defaults[key]}


def of_plan(plan: Plan) -> list[Any]:
    return [plan.strategy.name, *dataclasses.astuple(plan)[1 : len(PLAN_FIELDS)]]


def problem_from(record: dict[str, Any]) -> Problem:
    return Problem(**_frozen(record))


def profile_from(record: dict[str, Any]) -> DeviceProfile:
    return dataclasses.replace(DeviceProfile(**_frozen(record)), compiler=Compiler(**record["compiler"]))


def plan_from(fields: list[str], record: list[Any]) -> Plan:
    values = dict(zip(fields, record, strict=True))
    values["strategy"] = STRATEGIES[values["strategy"]]
    values["configs"] = tuple(LaunchConfig(*each) for each in values["configs"])
    values["registers"] = RegisterMode(*values["registers"])
    for name in ("finishing", "segment_finishing", "combining"):
        values[name] = values[name] and FinishConfig(*values[name])
    return Plan(**values)


def _frozen(record: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in record.items()}
