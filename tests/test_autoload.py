"""Activation by installation, in new processes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from harness import python

LIVE = """
import sys
hooks = sys.modules.get("inductor_xpu_norm.lowering.hooks")
print(hooks is not None and hooks.is_installed())
"""


def test_importing_torch_arms_the_hook_and_imports_nothing_heavy(tmp_path):
    code = """
import sys, torch
assert "inductor_xpu_norm.autoload" in sys.modules
assert not {"torch._inductor", "torch._dynamo", "triton", "jinja2", "inductor_xpu_norm.lowering"} & set(sys.modules)
import torch._inductor.compile_fx
from torch._inductor import config
assert not any(getattr(config, name) for name in dir(config) if "custom" in name and name.endswith("_pass"))
"""
    assert python(code + LIVE, cwd=tmp_path).stdout.strip() == "True"


def test_install_serves_where_autoload_is_off(tmp_path):
    code = f"import torch._inductor.compile_fx\n{LIVE}\nimport inductor_xpu_norm\ninductor_xpu_norm.install()\n{LIVE}"
    assert python(code, cwd=tmp_path, TORCH_DEVICE_BACKEND_AUTOLOAD=0).stdout.split() == ["False", "True"]


def test_python_started_in_a_clone_finds_the_whole_package():
    clone = Path(__file__).resolve().parents[1]
    code = (
        "from inductor_xpu_norm import lowering, templates; print(*lowering.__path__, *templates.__path__, sep='\\n')"
    )
    without_installed_packages = [sys.executable, "-S", "-E", "-c", code]
    found = subprocess.check_output(without_installed_packages, cwd=clone, text=True)
    assert found.splitlines() == [str(clone / "lowering"), str(clone / "templates")]


@pytest.mark.parametrize("parameters", ["something_new, nodes", "nodes, something_new=None"])
def test_changed_hook_points_leave_stock_whole(tmp_path, parameters):
    code = f"""
import inductor_xpu_norm, torch._inductor.compile_fx as compile_fx
from torch._inductor.scheduler import Scheduler
Scheduler.fuse_nodes = lambda self, {parameters}: nodes
before = compile_fx.joint_graph_passes
assert not inductor_xpu_norm.install()
assert compile_fx.joint_graph_passes is before
"""
    result = python(code + LIVE, cwd=tmp_path, TORCH_DEVICE_BACKEND_AUTOLOAD=0, INDUCTOR_XPU_NORM_STRICT=0)
    assert result.stdout.strip() == "False"
    assert result.stderr.count("inductor-xpu-norm is off") == 1 and "fuse_nodes" in result.stderr


@pytest.mark.gpu
def test_caches_hit_across_processes_and_miss_when_the_plugin_changes(tmp_path):
    code = """
import json, torch
from harness import DEVICE
from torch._dynamo.utils import counters
from torch._inductor.async_compile import AsyncCompile
AsyncCompile.wait_pool_ready()
model, x = torch.nn.LayerNorm(384).to(DEVICE), torch.randn(4096, 384, device=DEVICE, requires_grad=True)
with torch.profiler.profile() as profile:
    (ours,) = torch.autograd.grad(torch.compile(model)(x), x, x.detach().cos())
    torch.accelerator.synchronize()
torch.testing.assert_close(ours, torch.autograd.grad(model(x), x, x.detach().cos())[0])
print(json.dumps([counters["aot_autograd"]["autograd_cache_hit"], any("xpu_norm" in e.key for e in profile.events())]))
"""

    def run(**environment):
        settings = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache", "TORCHINDUCTOR_COMPILE_THREADS": 2}
        return json.loads(python(code, cwd=tmp_path, **settings, **environment).stdout)

    assert [run(), run(), run(INDUCTOR_XPU_NORM_ENABLED=0)] == [[0, True], [1, True], [0, False]]
