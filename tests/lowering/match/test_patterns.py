import pytest
import torch
from harness import FLOATS, check, generate, randn
from spellings import LAYER, LOOK_ALIKES, RMS, layer_norm

SPELLINGS = [("rms_norm", name, f) for name, f in RMS.items()] + [("layer_norm", name, f) for name, f in LAYER.items()]


def operands(dtype=torch.float32, weights=None):
    return randn(3, 7, 48, dtype=dtype), randn(48, dtype=weights or dtype), randn(48, dtype=weights or dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("kind", "name", "function"), SPELLINGS, ids=[f"{kind}-{name}" for kind, name, _ in SPELLINGS])
def test_every_spelling_runs_as_a_template(kind, name, function, dtype):
    if name == "functional_default_eps" and dtype != torch.float32:
        dtype = torch.float16
    outcome = check(function, *operands(dtype))
    assert [norm.kind for norm in outcome.matched] == [kind]
    assert torch._dynamo.utils.counters["inductor_xpu_norm"]["matched"] == 1


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_left_alone(name):
    outcome = check(LOOK_ALIKES[name], *operands(), templated=False)
    assert not outcome.decisions


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("module", [torch.nn.LayerNorm, torch.nn.RMSNorm])
def test_modules_over_several_dimensions(module, dtype):
    norm = module((6, 8), eps=1e-5)
    names = [name for name, _ in norm.named_parameters()]

    def function(x, *parameters):
        return torch.func.functional_call(norm, dict(zip(names, parameters, strict=True)), x)

    outcome = check(function, randn(70, 6, 8, dtype=dtype), *(randn(6, 8, dtype=dtype) for _ in names))
    assert {kernel.problem.width for kernel in outcome.kernels} == {48}


@pytest.mark.parametrize("name", ["llama", "gemma", "olmo2"])
def test_fp32_weights_on_half_precision_data(name):
    check(RMS[name], *operands(torch.bfloat16, weights=torch.float32))


def test_inference():
    with torch.inference_mode():
        outcome = check(layer_norm, *(each.detach() for each in operands()))
    assert outcome.strategies == ["resident_rows"]


@pytest.mark.parametrize(
    ("x", "reason"),
    [
        (torch.zeros(4, 64, dtype=torch.float64), "it computes in torch.float64"),
        (torch.zeros(4, 3), "it is so narrow that Inductor unrolls it into pointwise code"),
    ],
)
def test_declined_norms_record_why(x, reason):
    sources, outcome = generate(layer_norm, x)
    assert outcome.declined == [reason]
    assert "xpu_norm" not in sources[0]


def test_a_match_knows_its_module_and_line():
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Sequential(torch.nn.LayerNorm(32)))
    _, outcome = generate(lambda x: model(x), torch.zeros(4, 32))
    (norm,) = outcome.matched
    assert norm.module == "1.0"
    assert "test_patterns.py:" in norm.source
