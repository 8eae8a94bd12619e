"""The real norm classes of transformers, timm and diffusers, and PyTorch's own samples. `make test-long`."""

import copy
import importlib

import pytest
import torch
from harness import DEVICE, FLOATS, Compiled, backend, check, randn
from torch.utils._pytree import tree_flatten, tree_unflatten

from inductor_xpu_norm.lowering import decisions

pytestmark = pytest.mark.slow
WIDTH = 48
ROWS, IMAGES = (2, 7, WIDTH), (2, WIDTH, 4, 6)
CLASSES = [
    *(
        (f"transformers.models.{family}.modeling_{family}.{name}", ROWS, {})
        for family, name in [
            ("llama", "LlamaRMSNorm"),
            ("olmo2", "Olmo2RMSNorm"),
            ("gemma", "GemmaRMSNorm"),
            ("gemma3n", "Gemma3nRMSNorm"),
            ("t5", "T5LayerNorm"),
            ("imagegpt", "ImageGPTLayerNorm"),
            ("qwen3_next", "Qwen3NextRMSNormGated"),
            ("cohere", "CohereLayerNorm"),
            ("deberta", "DebertaLayerNorm"),
            ("nemotron", "NemotronLayerNorm1P"),
            ("olmo", "OlmoLayerNorm"),
        ]
    ),
    ("transformers.models.zamba2.modeling_zamba2.Zamba2RMSNormGated", ROWS, {"group_size": 16}),
    ("transformers.models.vitdet.modeling_vitdet.VitDetLayerNorm", IMAGES, {}),
    (
        "transformers.models.convnext.modeling_convnext.ConvNextLayerNorm",
        IMAGES,
        {"data_format": "channels_first"},
    ),
    *((f"timm.layers.norm.{name}", ROWS, {}) for name in ("LayerNorm", "RmsNorm", "RmsNormFp32")),
    *((f"timm.layers.norm.{name}", IMAGES, {}) for name in ("LayerNorm2d", "LayerNormExp2d", "RmsNorm2d")),
    *(
        (f"diffusers.models.normalization.{name}", ROWS, {"eps": 1e-6})
        for name in ("RMSNorm", "MochiRMSNorm", "FP32LayerNorm")
    ),
    ("diffusers.models.autoencoders.autoencoder_kl_wan.WanRMS_norm", IMAGES, {}),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("path", "shape", "options"), CLASSES, ids=[each[0].rpartition(".")[2] for each in CLASSES])
def test_library_class(path, shape, options, dtype):
    module, _, name = path.rpartition(".")
    norm = getattr(importlib.import_module(module), name)((WIDTH,) if "ImageGPT" in name else WIDTH, **options)
    names, gates = [name for name, _ in norm.named_parameters()], "Gated" in name

    def function(*tensors):
        parameters = dict(zip(names, tensors[1 + gates :], strict=True))
        return torch.func.functional_call(norm, parameters, tensors[: 1 + gates])

    shapes = [shape] * (1 + gates) + [each.shape for each in norm.parameters()]
    assert len(check(function, *(randn(*each, dtype=dtype) for each in shapes)).matched) == 1


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", ["nn.functional.layer_norm", "nn.functional.rms_norm"])
@torch._inductor.config.patch(unroll_reductions_threshold=2)  # most samples are too narrow for a reduction
def test_opinfo_samples(name, dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    info, templated = next(op for op in op_db if op.name == name), 0
    for sample in info.sample_inputs(DEVICE, dtype, requires_grad=True):
        options = {"eps": 1e-5} | sample.kwargs  # the default of rms_norm depends on the dtype
        torch._dynamo.reset()
        outcome = check(
            lambda *inputs, options=options: info.op(*inputs, **options),
            sample.input,
            *sample.args,
            templated=False,
            slack=8,
            scale=1,  # the gradient of a row of one is zero
        )
        assert outcome.kernels or not sample.input.numel() or torch.Size(sample.args[0]).numel() == 1
        templated += bool(outcome.kernels)
    assert templated >= 3


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", ["group_norm", "instance_norm", "batch_norm"])
@torch._inductor.config.patch(unroll_reductions_threshold=2)
def test_opinfo_samples_of_images(name, dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    info = next(op for op in op_db if op.name == f"nn.functional.{name}" and not op.variant_test_name)
    templated = 0
    for sample in info.sample_inputs(DEVICE, dtype, requires_grad=True):
        leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))

        def function(*leaves, structure=structure):
            x, arguments, options = tree_unflatten(leaves, structure)
            return info.op(x, *arguments, **options)

        torch._dynamo.reset()
        templated += bool(check(function, *leaves, templated=False, slack=16, scale=1, dynamic=False).kernels)
    assert templated >= 3


def published(name):
    torch.manual_seed(0)
    if name.startswith("timm/"):
        import timm

        return timm.create_model(name.removeprefix("timm/"), pretrained=True).train(), torch.randn(4, 3, 64, 64), 20
    import transformers

    # Its feature encoder has the GroupNorm; a layer of the rest is enough for the interpreter.
    model = transformers.Wav2Vec2Model.from_pretrained(name, num_hidden_layers=1)
    return model.eval(), torch.randn(1, 2000), 5


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "facebook/wav2vec2-base-960h"])
def test_published_weights_give_eagers_results_and_gradients(name):
    model, x, norms = published(name)

    def results(dtype, device, compiles):
        own = copy.deepcopy(model).to(device, dtype)
        output = (torch.compile(own, backend=backend()) if compiles else own)(x.to(device, dtype))
        output = output if isinstance(output, torch.Tensor) else output[0]
        output.sin().sum().backward()
        gradients = torch.cat([each.grad.flatten() for each in own.parameters() if each.grad is not None])
        return [each.detach().cpu().double() for each in (output, gradients, *own.buffers())]

    with decisions.recording() as made, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        ours = results(torch.float32, DEVICE, True)
    assert len({norm.number for kernel in Compiled(made).kernels for norm in kernel.norms}) == norms
    for got, want in zip(ours, results(torch.float64, "cpu", False), strict=True):
        assert (got - want).norm() <= 2e-3 * want.norm()
