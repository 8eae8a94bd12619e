"""The ways in which people call `torch.compile`."""

import functools

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, Compiled, backend, check, compare, python, randn
from spellings import layer_norm, llama
from torch._dynamo.utils import counters
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from inductor_xpu_norm.lowering import decisions


def block(x, w, b, m):
    h = x + F.gelu(layer_norm(x, w, b)) @ m / 8
    return llama(h, w), h


def operands(rows=20):
    return randn(3, rows, 48), randn(48), randn(48), randn(48, 48)


def templated():
    return counters["inductor_xpu_norm"]["templated"]


def test_dynamic_true():
    check(block, *operands(), dynamic=True, slack=4)


def test_an_unbacked_row_count():
    def function(x, w, b):
        return layer_norm(x[x[:, 0].detach() > 0], w, b)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(function, randn(30, 48), randn(48), randn(48), fullgraph=True)


def test_a_graph_break():
    def function(x, w, b, m):
        y = layer_norm(x, w, b)
        torch._dynamo.graph_break()
        return llama(y, w)

    assert len(check(function, *operands()).kernels) == 4


def test_blocks_compiled_one_by_one_share_their_code():
    blocks = [torch.nn.Sequential(torch.nn.Linear(48, 48), torch.nn.LayerNorm(48)).to(DEVICE) for _ in range(3)]
    x, shared = randn(20, 48), backend()
    eager = functools.reduce(lambda h, each: each(h), blocks, x)
    ours = functools.reduce(lambda h, each: torch.compile(each, backend=shared)(h), blocks, x)
    torch.testing.assert_close(ours, eager)
    assert counters["inductor_xpu_norm"]["matched"] == 1


@pytest.mark.parametrize("selective", [False, True])
def test_activation_checkpointing(selective):
    def keep_products(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE

    options = (
        {"context_fn": functools.partial(create_selective_checkpoint_contexts, keep_products)} if selective else {}
    )
    compiled = torch.compile(
        lambda *inputs: checkpoint(block, *inputs, use_reentrant=False, **options), backend=backend()
    )
    compare(compiled, block, operands(), slack=4)
    assert counters["inductor_xpu_norm"]["matched"] == 2 and templated() >= 4


@pytest.mark.parametrize("transform", ["grad", "vmap", "jvp"])
def test_torch_func(transform):
    def function(x, w):
        if transform == "grad":
            return torch.func.grad(lambda t: llama(t, w).sin().sum())(x)
        if transform == "vmap":
            return torch.func.vmap(llama, in_dims=(1, None))(x, w)
        return torch.func.jvp(lambda t: llama(t, w), (x,), (x.cos(),))

    check(function, randn(3, 9, 48, grad=False), randn(48, grad=False), slack=4, fullgraph=True)


def test_compiled_autograd():
    compiler, inputs = torch.compile(backend=backend()), operands()
    want = torch.autograd.grad(block(*inputs)[0].sin().sum(), inputs)
    loss = torch.compile(block, backend=backend())(*inputs)[0].sin().sum()
    with torch._dynamo.compiled_autograd._enable(compiler):
        loss.backward()
    torch.testing.assert_close([each.grad for each in inputs], want, rtol=1e-3, atol=1e-3)
    assert templated() >= 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {"triton.cudagraphs": True},
        {"max_autotune": True, "max_autotune_gemm_backends": "ATEN", "coordinate_descent_tuning": True},
        {"cpp_wrapper": True},
        {"combo_kernels": True},
    ],
    ids=["reduce-overhead", "max-autotune", "cpp_wrapper", "combo_kernels"],
)
def test_modes_that_need_a_device(options):
    compiled = torch.compile(block)
    for _ in range(3):
        torch.compiler.cudagraph_mark_step_begin()
        with torch._inductor.config.patch(options):  # as `options=`, cpp_wrapper misses a lazy backward in 2.11
            compare(compiled, block, operands(300), slack=8)
    assert templated() >= 6


@pytest.mark.gpu
@pytest.mark.parametrize("setting", ["triton.cudagraphs", "max_autotune", "cpp_wrapper"])
def test_the_idle_launches_of_a_symbolic_width(setting):
    randn(2).sin().sum().backward()  # gives autograd's thread a CUDA context, which the C++ wrapper needs
    compiled = torch.compile(layer_norm, dynamic=True)
    with torch._inductor.config.patch({setting: True}), decisions.recording() as made:
        for width in (768, 768, 768, 1001, 1001, 1001, 512):
            torch.compiler.cudagraph_mark_step_begin()
            compare(compiled, layer_norm, [randn(9000, width), randn(width)])
    assert {each.direction for each in Compiled(made).kernels if each.plan.otherwise} == {"forward", "backward"}


@pytest.mark.gpu
def test_an_aot_package_serves_every_symbolic_width(tmp_path):
    class Norm(torch.nn.Module):
        def forward(self, x):
            return layer_norm(x)

    width = torch.export.Dim("width", min=8)
    exported = torch.export.export(Norm(), (randn(9000, 768, grad=False),), dynamic_shapes=({1: width},))
    with decisions.recording() as made:
        package = torch._inductor.aoti_compile_and_package(exported, package_path=str(tmp_path / "norm.pt2"))
    assert Compiled(made).kernels[0].plan.otherwise
    loaded = torch._inductor.aoti_load_package(package)
    for x in (randn(9000, each, grad=False) for each in (768, 1001, 4096)):
        torch.testing.assert_close(loaded(x), layer_norm(x))


@pytest.mark.gpu
def test_freezing():
    model, x = (
        torch.nn.Sequential(torch.nn.Linear(48, 48), torch.nn.LayerNorm(48)).to(DEVICE).eval(),
        randn(20, 48),
    )
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        torch.testing.assert_close(torch.compile(model)(x), model(x))
    assert templated() == 1


@pytest.mark.gpu
def test_an_aot_package_loads_without_the_plugin(tmp_path):
    model, x = torch.nn.LayerNorm(384).to(DEVICE), randn(300, 384, grad=False)
    exported = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("rows")},))
    torch._inductor.aoti_compile_and_package(exported, package_path=str(tmp_path / "norm.pt2"))
    assert templated() == 1
    torch.export.save(exported, tmp_path / "exported.pt2")
    torch.save((x[:77], model(x[:77])), tmp_path / "io.pt")
    code = """
import sys
sys.modules["inductor_xpu_norm"] = None
import torch, torch._inductor.codecache
x, want = torch.load("io.pt")
torch.testing.assert_close(torch._inductor.aoti_load_package("norm.pt2")(x), want)
torch.testing.assert_close(torch.export.load("exported.pt2").module()(x), want)
"""
    python(code, cwd=tmp_path, TORCH_DEVICE_BACKEND_AUTOLOAD=0)


@pytest.mark.skipif(not hasattr(torch._inductor.config, "batch_invariant"), reason="this torch has no such setting")
@pytest.mark.parametrize("width", [200, 40000])
def test_batch_invariant_gives_a_row_the_same_bits_in_any_batch(width):
    x, w, gradient = randn(70, width), randn(width), randn(70, width, grad=False)

    def first_row(rows):
        torch._dynamo.reset()
        some = x[:rows].detach().requires_grad_()
        with torch._inductor.config.patch(batch_invariant=True):
            y = torch.compile(layer_norm, backend=backend())(some, w)
            return y[0], torch.autograd.grad(y, some, gradient[:rows])[0][0]

    one, two, many = map(first_row, (1, 2, 70))
    assert all(map(torch.equal, one + two, many + many)) and templated() >= 6
