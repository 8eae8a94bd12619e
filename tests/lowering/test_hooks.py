"""Switching off, cache keys, and stepping aside."""

import contextlib
import dataclasses
import re
import types
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from harness import backend, check, compare, generate, randn
from spellings import layer_norm, llama
from torch._inductor.codecache import FxGraphHashDetails

from inductor_xpu_norm import config, offline_backend
from inductor_xpu_norm.lowering import decisions, hooks, identity, scheduling
from inductor_xpu_norm.lowering.codegen import emit
from inductor_xpu_norm.lowering.match import matching, patterns, tags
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


@contextlib.contextmanager
def without_hooks():
    with contextlib.ExitStack() as stack:
        for hook in hooks.hook_points():
            stack.enter_context(mock.patch.object(hook.owner, hook.name, getattr(hook.owner, hook.name).__wrapped__))
        yield


def test_switched_off_gives_exactly_stocks_code():
    with config.patch(enabled=False):
        switched_off = code_of(block, *operands())
    with without_hooks():
        stock = code_of(block, *operands())
    assert switched_off == stock != code_of(block, *operands())
    assert not any("xpu_norm" in source for source in stock)


def test_switched_off_the_wrappers_only_pass_through(monkeypatch):
    monkeypatch.setattr(hooks, "_has_matched", False)
    for hook in hooks.hook_points():
        owner = types.SimpleNamespace(function=lambda *args, **kwargs: (args, kwargs))
        dataclasses.replace(hook, owner=owner, name="function").install()
        with config.patch(enabled=False):
            assert owner.function(1, something_new=2) == ((1,), {"something_new": 2})


def test_a_backward_keeps_our_kernels_after_the_plugin_is_switched_off():
    offline = offline_backend("h100", execute=False)
    y = torch.compile(layer_norm, backend=offline)(torch.zeros(8, 64, requires_grad=True))
    with config.patch(enabled=False):
        y.sum().backward()
    assert "xpu_norm_backward" in offline.sources[1]


HANDED_BACK = {
    "few wide rows": (lambda x, r, w: llama(x, w).argmax(-1), (4, 16384)),
    "a residual stream": (lambda x, r, w: llama(llama(x + r, w).cumsum(-1) + x + r, w).argmax(-1), (64, 48)),
    "in training": (lambda x, r, w: llama(x + r, w).cumsum(-1), (64, 48)),
}


@pytest.mark.parametrize("name", HANDED_BACK)
def test_a_norm_that_is_handed_back_gets_stocks_code(name):
    function, shape = HANDED_BACK[name]
    inputs = [randn(*each, dtype=torch.bfloat16) for each in (shape, shape, shape[1:])]
    with decisions.recording() as made:
        ours = code_of(function, *inputs)
    with without_hooks():
        assert ours[0] == code_of(function, *inputs)[0]
    assert any(isinstance(each, decisions.HandedBack) for each in made)


def test_other_norms_stay_ours_when_one_is_handed_back():
    outcome = check(lambda x, w: llama(llama(x, w) @ x.t() @ x, w).argmax(-1), randn(8, 64, grad=False), randn(64))
    assert len(outcome.kernels) == len(outcome.declined) == 1


@pytest.mark.skipif(not hasattr(torch._inductor.config, "strict_reduction"), reason="this torch has no such setting")
@pytest.mark.parametrize("numerics", ["strict", "strict_reduction"])
def test_eagers_order_of_reduction_is_left_to_stock(numerics):
    _, outcome = generate(layer_norm, torch.zeros(8, 64), options={"numerics": numerics})
    assert outcome.declined == ["Inductor is set to reduce in eager's order"] and not outcome.kernels


def test_a_changed_file_in_any_folder_changes_the_key():
    files, read = identity.source_files(), Path.read_bytes
    assert {"match", "fuse", "trace", "codegen", "heuristics", "templates"} <= {file.parent.name for file in files}
    for edited in {file.parent: file for file in files}.values():
        with mock.patch.object(Path, "read_bytes", lambda file, edited=edited: read(file) + b" " * (file == edited)):
            changed = identity.of_source.__wrapped__()
        assert changed != identity.of_source.__wrapped__()


def test_cache_keys_follow_the_tags_and_our_source():
    module = torch.fx.symbolic_trace(lambda x: x + 1)

    def key():
        return getattr(FxGraphHashDetails(module, [torch.zeros(1)], {}, []), "inductor_xpu_norm", None)

    assert key() is None, "a graph without norms shares stock's entry"
    next(iter(module.graph.nodes)).meta[tags.TAG] = "a norm"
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


def test_a_fault_of_stocks_own_is_raised_as_without_us():
    def error(enabled):
        torch._dynamo.reset()
        with config.patch(enabled=enabled, strict=False), pytest.raises(Exception, match="planted") as raised:
            torch.compile(layer_norm, backend=backend())(randn(4, 64))
        return type(raised.value), str(raised.value)

    broken = mock.patch.object(torch._inductor.scheduler.Scheduler, "codegen", side_effect=IndexError("planted"))
    with broken as codegen, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert error(True) == error(False)
    assert codegen.call_count == 3, "with tags, without them, and with the plugin off"
    assert not any("inductor-xpu-norm" in str(each.message) for each in caught)


def test_cpu_graphs_are_untouched():
    module = torch.fx.experimental.proxy_tensor.make_fx(llama, tracing_mode="fake")(
        torch.zeros(4, 64), torch.zeros(64), None
    )
    assert patterns.find_norms(module.graph)
    assert not matching.match_norms(module, selfcheck.is_trusted) and not tags.tagged(module.graph)
