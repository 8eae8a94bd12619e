"""A step of a real model under `torch.compile`: GPU time, wall time, launches, peak memory and compile time."""

from __future__ import annotations

import copy
import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import config
from ..lowering import decisions
from . import agreement, steps
from .image_models import DIFFUSERS, UNet3d
from .workers import Result, Worker

# A few layers of each, at their real widths.
_TRANSFORMERS: dict[str, dict[str, int]] = {
    "gpt2": {"n_layer": 6},
    "llama": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 4,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "qwen3": {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 6,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    "gemma3_text": {
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 6,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
    },
    "bert": {"num_hidden_layers": 6, "max_position_embeddings": 1024},
    "olmo2": {
        "hidden_size": 1536,
        "intermediate_size": 4096,
        "num_hidden_layers": 4,
        "num_attention_heads": 12,
    },
}
TIMM_MODELS = ("vit_small_patch16_224", "gmlp_s16_224", "swin_tiny_patch4_window7_224", "convnext_tiny")
GROUPS = {
    "yardstick": (*TIMM_MODELS, "gpt2", "llama", "qwen3", "gemma3_text"),
    "untuned": ("mixer_s16_224", "bert", "olmo2", "dit"),
    "images": ("sd_vae_decoder", "sd15_unet", "resnetv2_50d_gn", "resnet50", "unet3d"),
}
_VOCABULARY = 8192


def select(words: list[str]) -> list[str]:
    names = [name for word in words or ["yardstick"] for name in GROUPS.get(word.lower(), (word.lower(),))]
    ours = [*GROUPS, *_TRANSFORMERS, *DIFFUSERS, "unet3d"]
    for name in names:
        library = (
            "transformers"
            if name in _TRANSFORMERS
            else "diffusers"
            if name in DIFFUSERS
            else "torch"
            if name == "unet3d"
            else "timm"
        )
        if importlib.util.find_spec(library) is None:
            raise ValueError(f"model {name!r} needs {library}: pip install {library}")
        if library == "timm" and not importlib.import_module("timm").is_model(name):
            raise ValueError(f"unknown model {name!r}; give a timm name, or {', '.join(ours)}")
    return list(dict.fromkeys(names))


def build(name: str) -> tuple[nn.Module, dict[str, Tensor], bool]:
    """The model with random weights, its inputs, and whether it runs under autocast."""
    torch.manual_seed(0)
    if name in _TRANSFORMERS:
        import transformers

        special = {"bos_token_id": 1, "eos_token_id": 2}
        settings = transformers.AutoConfig.for_model(
            name, vocab_size=_VOCABULARY, use_cache=False, **special, **_TRANSFORMERS[name]
        )
        model = transformers.AutoModel.from_config(settings).bfloat16()
        return model, {"input_ids": torch.randint(_VOCABULARY, (8, 1024))}, False
    if name in DIFFUSERS:
        return *DIFFUSERS[name](), False
    if name == "unet3d":
        return UNet3d(), {"x": torch.randn(2, 1, 96, 96, 96)}, True
    import timm

    model = timm.create_model(name)
    for weight in model.parameters():
        if weight.dim() > 1 and not weight.any():  # a zero classifier would make the output and every gradient zero
            nn.init.normal_(weight, std=0.02)
    batch = 128 if name == "vit_small_patch16_224" else 64
    return model, {"x": torch.randn(batch, *model.pretrained_cfg["input_size"])}, True


@dataclass(frozen=True)
class ModelJob:
    name: str
    peer: str  # "stock" or "plugin"
    training: bool

    def prepare(self, worker: Worker) -> Callable[[], Result]:
        with worker.away_from_device():  # a first step is mostly the loading of libraries
            return self._first_step(worker)

    def _first_step(self, worker: Worker) -> Callable[[], Result]:
        model, inputs, autocast = build(self.name)
        compiled = torch.compile(model.to(worker.device).train(self.training), dynamic=False)
        inputs = {name: tensor.to(worker.device) for name, tensor in inputs.items()}
        step = functools.partial(_step, model, compiled, inputs, autocast)
        with config.patch(enabled=self.peer == "plugin"), decisions.uncached(), decisions.recording() as made:
            samples = agreement.samples(model, step)
        facts = {
            "compile_s": worker.compile_seconds,
            "samples": samples,
            "exact_samples": _samples_in_fp32(model, inputs) if self.peer == "stock" else [],
            "norms": sum(isinstance(each, decisions.Matched) for each in made),
            "left_to_stock": sum(not isinstance(each, decisions.Templated) and bool(each.declined) for each in made),
        }
        model.zero_grad()
        rounds: list[Result] = []

        def best_so_far() -> Result:
            rounds.append(steps.measure(step, worker.device))
            model.zero_grad()
            wall = {"wall_ms": min(each["wall_ms"] for each in rounds)}
            return min(rounds, key=lambda each: each["gpu_ms"]) | wall | facts

        return best_so_far


def _step(
    model: nn.Module,
    forward: Callable[..., Any],
    inputs: dict[str, Tensor],
    autocast: bool,
    gradient_of: Callable[[Tensor], Tensor] = Tensor.detach,
) -> Tensor:
    model.zero_grad()
    device = next(model.parameters()).device
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast), torch.set_grad_enabled(model.training):
        output = forward(**inputs)
    output = output if isinstance(output, Tensor) else output[0]
    if model.training:
        output.backward(gradient_of(output))
    return output


def _samples_in_fp32(model: nn.Module, inputs: dict[str, Tensor]) -> agreement.Samples:
    exact = copy.deepcopy(model).float()
    inputs = {name: each.float() if each.is_floating_point() else each for name, each in inputs.items()}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return agreement.samples(exact, functools.partial(_step, exact, exact, inputs, False))
