"""Random graphs of one to four norms against float64. `make fuzz` runs many more than CI does."""

import contextlib
import os
import re
from traceback import format_exception
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, STRATEGIES, check, forced, randn
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from spellings import LAYER, RMS
from torch._inductor.exc import InductorError

from inductor_xpu_norm import config
from inductor_xpu_norm.bench.kinds import _gcd
from inductor_xpu_norm.lowering.codegen import render
from inductor_xpu_norm.lowering.fuse import cycles, groups
from inductor_xpu_norm.lowering.trace import reductions, tracer

# Steps go by name, so that the graph which Hypothesis prints for a failure can be pasted into `run`.
NORMS = {f"rms_{name}": RMS[name] for name in ("llama", "gemma", "t5", "functional", "division", "weight_before_norm")}
NORMS |= {f"layer_{name}": LAYER[name] for name in ("functional", "no_affine", "deberta", "cohere", "var")}
NORMS |= {
    "group": lambda x, w, b: F.group_norm(x.transpose(1, 2), _gcd(6, w.numel()), w, b).transpose(1, 2),
    "instance": lambda x, w, b: F.instance_norm(x) * w,
    "batch": lambda x, w, b: F.batch_norm(x.transpose(1, 2), None, None, w, b, True).transpose(1, 2),
}
# What the first input holds, from unit noise
DATA = {
    "noise": lambda x: x,
    "outlier": lambda x: x.index_fill(-1, torch.randint(x.shape[-1], (1,), device=x.device), 100),
    "first_outlier": lambda x: x.index_fill(-1, torch.zeros(1, dtype=torch.long, device=x.device), -300),
    "offset": lambda x: x + 8,
    "heavy_tails": lambda x: x**3,
}


def in_place(a, b, w):
    h = a * 2
    h[:, 1:].add_(b[:, :-1])
    return h


def square_transpose(a, b, w):
    flat = a.flatten(0, 1)
    return (flat + flat.t()).view_as(a) if flat.shape[0] == flat.shape[1] else a.flip(0)


def shifted_windows(a, b, w):
    window = 4 if a.shape[1] % 4 == 0 else 3 if a.shape[1] % 3 == 0 else 1
    return a.roll((1, -2), (0, 1)).unflatten(1, (-1, window)).transpose(1, 2).reshape(a.shape)


def interleaved(a, b, w):
    out = torch.empty_like(a)
    out[..., 0::2] = a[..., 0::2] * w[0::2] - b[..., 0::2]
    out[..., 1::2] = a[..., 1::2] + b[..., 1::2] * w[1::2]
    return out


# Each maps two earlier values and a parameter to a new value of the same shape.
NEIGHBOURS = {
    "add": lambda a, b, w: a + b,
    "gate": lambda a, b, w: a * torch.sigmoid(b),
    "gelu": lambda a, b, w: F.gelu(a + w),
    "scale": lambda a, b, w: a * w + b,
    "roll": lambda a, b, w: a.roll(1, 1) + b,
    "flip": lambda a, b, w: a.flip(-1) - b,
    "rotate_half": lambda a, b, w: torch.cat((-a[..., 3:], b[..., :3]), -1),
    "permute": lambda a, b, w: a.transpose(0, 1).contiguous().view_as(a) + b,
    "column_major": lambda a, b, w: a.transpose(1, 2).contiguous().transpose(1, 2),
    "modulate": lambda a, b, w: a * (1 + b[:, :1]) + b[:, -1:],
    "column_mean": lambda a, b, w: a - b.mean((0, 1)),
    "row_mean": lambda a, b, w: a + b.mean(-1, keepdim=True),
    "matmul": lambda a, b, w: a + (b @ torch.outer(w, w.flip(0))) / w.numel(),
    "softmax": lambda a, b, w: a + F.softmax(b, -1),
    "shifted_windows": shifted_windows,
    "in_place": in_place,
    "interleaved": interleaved,
    "joined_tokens": lambda a, b, w: torch.cat((a[:, 1:], b[:, :1]), 1) * w + b,
    "square_transpose": square_transpose,
}
_GRAPHS, _BATCH = (2000, 100) if DEVICE == "cpu" else (320, 20)
SHAPES = [(2, 3, 8), (1, 1, 40), (1, 9, 12), (3, 5, 17), (2, 12, 24), (2, 33, 48), (4, 8, 32), (1, 37, 130), (3, 3, 9)]


def steps(functions):
    return st.tuples(
        st.sampled_from([*functions]), st.integers(1, 3), st.integers(1, 5), st.integers(0, 1), st.booleans()
    )


graphs = st.fixed_dictionaries(
    {
        "blocks": st.lists(st.tuples(st.lists(steps(NEIGHBOURS), max_size=2), steps(NORMS)), min_size=1, max_size=4),
        "after": st.lists(steps(NEIGHBOURS), max_size=2),
        "shape": st.sampled_from(SHAPES),
        "dtype": st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float16]),
        "strategy": st.sampled_from([None, None, *STRATEGIES]),
        "data": st.sampled_from([*DATA]),
        "frozen": st.sampled_from([(), (), (1,), (2,), (2, 3), (0, 1, 2, 3)]),
        "dynamic": st.sampled_from([False, False, False, True]),
    }
)


def run(graph):
    program = [step for before, norm in graph["blocks"] for step in (*before, norm)] + graph["after"]

    if graph["shape"][:2] == (1, 1):  # one sample of one position has no batch
        program = [("layer_functional", *step[1:]) if step[0] == "batch" else step for step in program]

    def function(x, r, *parameters):
        values, outputs = [r, x], []
        for op, first, second, parameter, is_output in program:
            a, b = values[-min(first, len(values))], values[-min(second, len(values))]
            w = parameters[parameter]
            values.append(NORMS[op](a, w, parameters[1 - parameter]) if op in NORMS else NEIGHBOURS[op](a, b, w))
            outputs += [values[-1]] * is_output
        return values[-1], *outputs

    torch._dynamo.reset()
    torch.manual_seed(0)
    shapes = [graph["shape"]] * 2 + [graph["shape"][-1:]] * 2
    inputs = [randn(*shape, dtype=graph["dtype"], grad=i not in graph["frozen"]) for i, shape in enumerate(shapes)]
    inputs[0].data = DATA[graph["data"]](inputs[0].data)
    strategy = graph["strategy"] if not graph["dynamic"] else None
    with forced(strategy, 32 if graph["shape"][-1] < 128 else 64) if strategy else contextlib.nullcontext():
        return check(function, *inputs, templated=False, slack=6, scale=1, dynamic=graph["dynamic"], profile="max-1550")


def run_past_triton_faults(graph):
    """Triton 3.6 fails to build some of stock's own kernels. Under default settings, such a graph must still run."""
    try:
        return run(graph)
    except InductorError as error:
        if "PassManager::run failed" not in str(error) or "triton_xpu_norm" in "".join(format_exception(error)):
            raise
    with config.patch(strict=False), pytest.warns(match="stock Inductor compiles this graph"):
        return run(graph)


def explore(examples, start):
    kernels = []

    @seed(start)
    @settings(
        max_examples=examples,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    @given(graphs)
    def explore_one(graph):
        kernels.append(len(run_past_triton_faults(graph).kernels))

    explore_one()
    assert sum(map(bool, kernels)) > len(kernels) / 2, "most graphs should run through our templates"


@pytest.mark.parametrize("start", range(2))
def test_generated_graphs(start):
    explore(8, start)


@pytest.mark.slow
@pytest.mark.parametrize("start", range(100, 100 + int(os.environ.get("GRAPHS", _GRAPHS)) // _BATCH))
def test_many_generated_graphs(start):
    explore(_BATCH, start)


def graph_of(*program, shape=(4, 8, 32), strategy=None):
    *before, last = [(op, first, second, 0, True) for op, first, second in program]
    blocks = [([], step) for step in before]
    return {
        "blocks": blocks,
        "after": [last],
        "shape": shape,
        "dtype": torch.float32,
        "strategy": strategy,
        "data": "noise",
        "frozen": (),
        "dynamic": False,
    }


def test_a_weight_whose_gradient_is_two_column_sums_of_one_kernel():
    blocks = [
        ([("modulate", 1, 1, 0, False), ("gate", 1, 5, 1, False)], ("layer_deberta", 1, 5, 0, True)),
        ([("modulate", 3, 4, 1, True)], ("rms_weight_before_norm", 1, 4, 1, False)),
    ]
    assert run(graph_of(("add", 1, 1)) | {"blocks": blocks, "after": [], "frozen": (1,), "dynamic": True}).kernels


def render_without_masks(*arguments, stock=render._body, **context):
    return re.sub(r"tl\.where\(rmask_\w+,", "tl.where(True,", stock(*arguments, **context))


FAULTS = {
    "lost_group": (
        mock.patch.object(
            tracer._Tracer, "_sum_of_group", lambda self, code: self._define(f"1 * {code}", torch.float32)
        ),
        graph_of(("group", 1, 1), ("add", 1, 2)),
    ),
    "lost_term": (
        mock.patch.object(reductions.Reduction, "_fold", lambda self, into, value: f"{into} = {value}"),
        graph_of(("rms_llama", 1, 1), ("add", 1, 2), shape=(1, 37, 130), strategy="split"),
    ),
    "wrong_element": (
        mock.patch.object(groups.RowGroup, "_is_hazard_free", lambda *_: True),
        graph_of(("layer_functional", 1, 1), ("square_transpose", 1, 1)),
    ),
    "lost_mask": (
        mock.patch.object(render, "_body", render_without_masks),
        graph_of(("layer_functional", 1, 1), ("add", 1, 2), shape=(3, 5, 17), strategy="resident"),
    ),
    "cycle": (
        mock.patch.object(cycles.CycleChecker, "would_cycle", lambda *_: False),
        graph_of(("layer_functional", 1, 1), ("matmul", 1, 1)),
    ),
}


@pytest.mark.skipif(DEVICE != "cpu", reason="a planted fault may write out of bounds")
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name):
    fault, graph = FAULTS[name]
    assert run(graph).kernels
    with fault, pytest.raises(Exception):  # noqa: B017
        run(graph)
