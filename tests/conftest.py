"""Tests run on the GPU where there is one, and otherwise on its generated code in Triton's interpreter."""

import os
import tempfile
from unittest import mock

import pytest

os.environ["INDUCTOR_XPU_NORM_STRICT"] = "1"
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
os.environ.pop("INDUCTOR_XPU_NORM_ENABLED", None)
_cache = tempfile.TemporaryDirectory(prefix="xpu-norm-tests-", ignore_cleanup_errors=True)
os.environ["TORCHINDUCTOR_CACHE_DIR"] = _cache.name
os.environ["INDUCTOR_XPU_NORM_TUNING"] = os.path.join(_cache.name, "tuning.json")  # never the user's

import torch  # noqa: E402

HAS_GPU = torch.cuda.is_available() or torch.xpu.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def fresh_compiler():
    import inductor_xpu_norm
    from inductor_xpu_norm.lowering import decisions

    assert inductor_xpu_norm.install()
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    torch.manual_seed(0)
    with decisions.uncached():
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture
def device_or_stand_in():
    """Without a GPU both sides run in the interpreter, and the times are made up from which kernels they have."""
    from harness import backend

    from inductor_xpu_norm.bench import comparison, sharing, steps

    if HAS_GPU:
        yield
        return
    offline, seen = backend(), {}

    def measure(step, device):
        step()
        is_ours = seen.setdefault(step, len(seen)) % 2  # stock goes first
        kernels = {"triton_xpu_norm": (1, 1), "triton_poi": (1, 1)} if is_ours else {"triton_red": (4, 2)}
        return {
            "gpu_ms": sum(ms for ms, _ in kernels.values()),
            "wall_ms": 9,
            "launches": 2,
            "peak_gib": 1,
            "kernels": kernels,
        }

    with (
        mock.patch("torch._inductor.compile", offline),
        mock.patch.object(comparison, "_device_of"),
        mock.patch.object(sharing, "environment", lambda _: {"device": "a GPU", "versions": {}}),
        mock.patch.object(steps, "measure", measure),
        mock.patch.object(steps, "ROUNDS", 2),
    ):
        yield
