"""Image and video models for `bench --models`, with random weights. Transformers are cut to a few layers."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor, nn

Built = tuple[nn.Module, dict[str, Tensor]]


def _noise(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape).to(dtype)


def dit() -> Built:
    from diffusers import DiTTransformer2DModel

    inputs = {"hidden_states": _noise(32, 4, 32, 32)}
    inputs |= {name: torch.randint(1000, (32,)) for name in ("timestep", "class_labels")}
    return DiTTransformer2DModel(num_layers=4).bfloat16(), inputs


def sd15_unet() -> Built:
    from diffusers import UNet2DConditionModel

    inputs = {
        "sample": _noise(8, 4, 64, 64, dtype=torch.float16),
        "timestep": torch.tensor(10),
        "encoder_hidden_states": _noise(8, 77, 768, dtype=torch.float16),
    }
    return UNet2DConditionModel(sample_size=64, cross_attention_dim=768, layers_per_block=1).half(), inputs


def sd_vae_decoder() -> Built:
    from diffusers.models.autoencoders.vae import Decoder

    decoder = Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512), layers_per_block=2)
    return decoder.bfloat16(), {"sample": _noise(1, 4, 128, 128)}


def flux() -> Built:
    from diffusers import FluxTransformer2DModel

    inputs = {
        "hidden_states": _noise(1, 4096, 64),
        "encoder_hidden_states": _noise(1, 512, 4096),
        "pooled_projections": _noise(1, 768),
        "timestep": torch.ones(1).bfloat16(),
        "img_ids": 64 * torch.rand(4096, 3),
        "txt_ids": torch.zeros(512, 3),
    }
    return FluxTransformer2DModel(num_layers=2, num_single_layers=4).bfloat16(), inputs


def wan() -> Built:
    from diffusers import WanTransformer3DModel

    inputs = {
        "hidden_states": _noise(1, 16, 5, 60, 104),
        "timestep": torch.ones(1),
        "encoder_hidden_states": _noise(1, 512, 4096),
    }
    return WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=4).bfloat16(), inputs


DIFFUSERS = {build.__name__: build for build in (dit, sd15_unet, sd_vae_decoder, flux, wan)}


class UNet3d(nn.Module):
    """As in medical segmentation: two convolutions a level, each with an InstanceNorm and a leaky ReLU."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()
        steps = list(itertools.pairwise(widths))
        self.down = nn.ModuleList([_level(1, widths[0], 1), *(_level(narrow, wide, 2) for narrow, wide in steps)])
        self.widen = nn.ModuleList(nn.ConvTranspose3d(wide, narrow, 2, 2) for narrow, wide in steps[::-1])
        self.up = nn.ModuleList(_level(2 * narrow, narrow, 1) for narrow, _ in steps[::-1])
        self.head = nn.Conv3d(widths[0], 4, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for level in self.down:
            skips.append(x := level(x))
        for widen, level, skip in zip(self.widen, self.up, skips[-2::-1], strict=True):
            x = level(torch.cat((widen(x), skip), 1))
        return self.head(x)


def _level(before: int, after: int, stride: int) -> nn.Module:
    def layers(channels: int, step: int) -> list[nn.Module]:
        return [nn.Conv3d(channels, after, 3, step, 1), nn.InstanceNorm3d(after, affine=True), nn.LeakyReLU()]

    return nn.Sequential(*layers(before, stride), *layers(after, 1))
