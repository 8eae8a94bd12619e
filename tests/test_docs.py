import re
import shlex
from importlib.metadata import metadata
from pathlib import Path

import pytest
import torch
from harness import DEVICE, backend

from inductor_xpu_norm import cli

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page.read_text() for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def blocks(language, text):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if blocks("python", text)])
def test_the_examples_run_through_our_templates(page, device_or_stand_in):
    scope = {"BACKEND": backend()}
    for code in blocks("python", PAGES[page]):
        if DEVICE == "cpu" or "offline_backend" not in code:
            exec(code.replace('"xpu"', repr(DEVICE)).replace('backend="inductor"', "backend=BACKEND"), scope)
    assert torch._dynamo.utils.counters["inductor_xpu_norm"]["templated"] > 0


def test_the_commands_parse_and_their_extras_exist():
    lines = [line for text in PAGES.values() for block in blocks("sh", text) for line in block.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines]
    used = {cli._parser().parse_args(words[1:]).command for words in commands if words[0] == "inductor-xpu-norm"}
    assert used >= {"doctor", "tune", "plan", "demo", "bench", "fit"}
    extras = {name for found in re.findall(r'"\.\[(.*?)\]"', "\n".join(lines)) for name in found.split(",")}
    assert "tune" in extras <= set(metadata("inductor-xpu-norm").get_all("Provides-Extra"))
