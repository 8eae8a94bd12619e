"""Reports that can be sent: what they were measured on, and nothing about who measured."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from ..lowering import profiles
from ..printing import format_table


def environment(device: torch.device) -> dict[str, Any]:
    import triton

    properties = torch.get_device_module(device).get_device_properties(device)
    versions = {
        "driver": profiles.driver_of(device),
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "inductor-xpu-norm": __version__,
    }
    return {"device": properties.name, "versions": versions}


def heading(report: dict[str, Any]) -> str:
    return ", ".join([report["device"], *(f"{name} {version}" for name, version in report["versions"].items())])


def as_json(report: dict[str, Any], **layout: Any) -> str:
    return json.dumps(_anonymous(report), **layout)


def as_markdown(report: dict[str, Any], header: Sequence[str], rows: list[list[str]], notes: Sequence[str]) -> str:
    """A fenced block, so that no name or message in it is taken for markup."""
    text = _anonymous("\n".join([heading(report), "", format_table(header, rows), "", *notes]))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text.strip()}\n{fence}\n"


def _anonymous(value: Any) -> Any:
    """An error's message may hold paths: the home folder, or Inductor's cache, which is named after the user."""
    if isinstance(value, dict):
        return {key: _anonymous(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_anonymous, value))
    if isinstance(value, str):
        home = Path.home()
        return re.sub(
            r"torchinductor_[^/\\\s]+", "torchinductor", value.replace(str(home), "~") if home.name else value
        )
    return value
