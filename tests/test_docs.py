import re
from pathlib import Path

import pytest
import torch
from harness import DEVICE, backend

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if EXAMPLE.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_through_our_templates(page):
    scope = {"BACKEND": backend()}
    for code in EXAMPLE.findall(page.read_text()):
        if DEVICE == "cpu" or "offline_backend" not in code:
            exec(code.replace('"xpu"', repr(DEVICE)).replace('backend="inductor"', "backend=BACKEND"), scope)
    assert torch._dynamo.utils.counters["inductor_xpu_norm"]["templated"] > 0
