"""Switching off, cache keys, and stepping aside."""

import dataclasses
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from harness import DEVICE, backend, check, compare, generate, python, randn
from spellings import layer_norm, llama
from torch._inductor.codecache import FxGraphHashDetails

from inductor_xpu_norm import config
from inductor_xpu_norm.lowering import identity, scheduling
from inductor_xpu_norm.lowering.codegen import emit
from inductor_xpu_norm.lowering.match import matching, patterns
from inductor_xpu_norm.lowering.verify import selfcheck


def block(x, r, w, b):
    h = x + r
    return layer_norm(h, w, b), llama(h, w)


def operands(rows=40):
    return randn(rows, 64), randn(rows, 64), randn(64), randn(64)


def code_of(function, *inputs):
    torch._dynamo.reset()
    sources, _ = generate(function, *(each.detach().cpu().requires_grad_() for each in inputs))
    return [re.sub(r"^ *#.*\n", "", source, flags=re.MULTILINE) for source in sources]


def test_switched_off_gives_exactly_stocks_code():
    with config.patch(enabled=False):
        switched_off = code_of(block, *operands())
    hooked = [
        (torch._inductor.compile_fx, "joint_graph_passes"),
        (torch._inductor.graph.GraphLowering, "run"),
        (torch._inductor.scheduler.Scheduler, "fuse_nodes"),
    ]
    patches = [mock.patch.object(owner, name, getattr(owner, name).__wrapped__) for owner, name in hooked]
    with patches[0], patches[1], patches[2]:
        stock = code_of(block, *operands())
    assert switched_off == stock != code_of(block, *operands())
    assert not any("xpu_norm" in source for source in stock)


def test_cache_keys_follow_the_tags_and_our_source():
    module = torch.fx.symbolic_trace(lambda x: x + 1)

    def key():
        return getattr(FxGraphHashDetails(module, [torch.zeros(1)], {}, []), "inductor_xpu_norm", None)

    assert key() is None, "a graph without norms shares stock's entry"
    next(iter(module.graph.nodes)).meta[patterns.TAG] = "a norm"
    with mock.patch.object(identity, "of_source", lambda: "edited"):
        edited = key()
    assert None is not key() == key() != edited


def fails_in(direction, stock):
    def function(*args, **kwargs):
        if direction is None or torch._inductor.virtualized.V.graph.is_backward == (direction == "backward"):
            raise IndexError("planted")
        return stock(*args, **kwargs)

    return function


@pytest.mark.parametrize(
    ("owner", "name", "direction"),
    [
        (matching, "hints_for", None),
        (scheduling, "trace", "forward"),
        (scheduling, "trace", "backward"),
        (emit, "_call", "backward"),
    ],
)
def test_an_internal_error_gives_one_warning_and_stocks_results(owner, name, direction):
    with mock.patch.object(owner, name, fails_in(direction, getattr(owner, name))):
        with config.patch(strict=False), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            compare(torch.compile(block, backend=backend()), block, operands())
        (ours,) = (str(each.message) for each in caught if "inductor-xpu-norm" in str(each.message))
        assert "IndexError: planted" in ours and "Please report" in ours
        torch._dynamo.reset()
        with pytest.raises(Exception, match="planted"):
            check(block, *operands())


def test_a_users_mistake_gives_the_same_error():
    def error(enabled):
        torch._dynamo.reset()
        with config.patch(enabled=enabled), pytest.raises(RuntimeError) as raised:
            torch.compile(layer_norm, backend=backend())(randn(4, 64), randn(32))
        return type(raised.value), str(raised.value)

    assert error(True) == error(False)


def test_cpu_graphs_are_untouched():
    with mock.patch.object(patterns, "tag", wraps=patterns.tag) as tag:
        module = torch.fx.experimental.proxy_tensor.make_fx(llama, tracing_mode="fake")(
            torch.zeros(4, 64), torch.zeros(64), None
        )
        assert patterns.find_norms(module.graph)
        matching.match_norms(module, selfcheck.is_trusted)
    assert tag.call_args.args[1] == [] and not patterns.tags(module.graph)


def test_the_self_check_passes_and_can_fail():
    arguments = torch.device(DEVICE), backend("arc-b580"), ((20, 96),)
    assert selfcheck.compare_with_eager(*arguments) == selfcheck.PASSED
    torch._dynamo.reset()
    render = emit.render

    def with_a_wrong_width(program, *rest):
        return render(dataclasses.replace(program, width="64"), *rest)

    with mock.patch.object(emit, "render", with_a_wrong_width):
        assert "is off by" in selfcheck.compare_with_eager(*arguments)


def test_a_verdict_is_kept_and_a_mismatch_warns(tmp_path):
    child = mock.Mock(side_effect=[("it crashed", False), ("it is off by 0.4", True)])
    with (
        mock.patch.object(selfcheck, "_check_in_a_new_process", child),
        mock.patch.object(selfcheck, "cache_dir", lambda: tmp_path),
        mock.patch.object(identity, "of_device", str),
    ):
        device = torch.device("xpu", 7)
        assert [selfcheck.verdict(device) for _ in range(3)] == ["it crashed", *["it is off by 0.4"] * 2]
        with pytest.warns(UserWarning, match="failed its self-check on xpu:7.*off by 0.4"):
            assert not selfcheck.is_trusted(device)
    assert child.call_count == 2


@pytest.mark.gpu
def test_processes_that_start_together_share_one_self_check(tmp_path):
    code = """
import torch
from harness import check, randn
from spellings import layer_norm
check(layer_norm, randn(8, 64))
"""

    def start(number):
        (folder := tmp_path / str(number)).mkdir()
        settings = {
            "INDUCTOR_XPU_NORM_SELF_CHECK_CUDA": 1,
            "TORCHINDUCTOR_FX_GRAPH_CACHE": 0,
            "TORCH_LOGS": "inductor_xpu_norm",
        }
        return python(code, cwd=folder, TORCHINDUCTOR_CACHE_DIR=tmp_path / "cache", **settings).stderr

    with ThreadPoolExecutor(3) as threads:
        assert "".join(threads.map(start, range(3))).count("checking the templates") == 1
    assert [each.read_text() for each in tmp_path.glob("cache/inductor_xpu_norm/*.txt")] == ["passed"]
