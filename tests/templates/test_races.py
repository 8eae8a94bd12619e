"""On Intel a barrier does not order global memory between lanes. So no launch may load what it has stored."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
from harness import DEVICE, STRATEGIES, backend, check, compare, forced, randn
from spellings import layer_norm

from inductor_xpu_norm.bench.cases import Case

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="it watches the interpreter's loads and stores")


@contextlib.contextmanager
def watching_memory():
    """Gives the names of the launches that were watched."""
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    launch, load, store = (
        GridExecutor.__call__,
        InterpreterBuilder.create_masked_load,
        InterpreterBuilder.create_masked_store,
    )
    names, stored = [], set()

    def addresses(pointers, mask):
        return set(pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].tolist())

    def on_launch(executor, *arguments, **keywords):
        names.append(executor.fn.__name__)
        stored.clear()
        return launch(executor, *arguments, **keywords)

    def on_load(builder, pointers, mask, *rest):
        assert "xpu_norm" not in names[-1] or stored.isdisjoint(addresses(pointers, mask)), "a load of its own store"
        return load(builder, pointers, mask, *rest)

    def on_store(builder, pointers, value, mask, *rest):
        stored.update(addresses(pointers, mask))
        return store(builder, pointers, value, mask, *rest)

    check(layer_norm, randn(1, 8, grad=False))  # so that the interpreter's own patches come first
    launch = GridExecutor.__call__
    with (
        mock.patch.object(GridExecutor, "__call__", on_launch),
        mock.patch.object(InterpreterBuilder, "create_masked_load", on_load),
        mock.patch.object(InterpreterBuilder, "create_masked_store", on_store),
    ):
        yield names


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("name", ["ln_amp 20x70 fp32", "gn_add_silu 2x6x70 fp32"])
def test_no_launch_loads_what_it_stored(name, strategy):
    case = Case.parse(name)

    def function(x, *rest):  # the product leaves an input that an output can take over
        return case.function(x @ torch.eye(70, dtype=x.dtype), *rest)

    with watching_memory() as launched, forced(strategy):
        outcome = check(function, *case.inputs("cpu"))
    assert sum("xpu_norm" in each for each in launched) >= 2
    assert not any("barrier" in each.source for kernel in outcome.kernels for each in kernel.rendering.launches)


def test_nor_at_an_odd_symbolic_width():
    with watching_memory() as launched:
        compare(
            torch.compile(layer_norm, backend=backend("arc-b580"), dynamic=True),
            layer_norm,
            [randn(700, 37), randn(37)],
        )
    assert any("xpu_norm_backward" in each for each in launched)
