"""Norms as models spell them, each with its operands and the tensors that it must move."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _gcd(small: int, size: int) -> int:
    """Dynamo cannot trace `math.gcd` on Python 3.15."""
    return next(each for each in range(small, 0, -1) if small % each == 0 and size % each == 0)


def _unit_rms(x: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)


def ln(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def ln_amp(stream: Tensor, branch: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """A ViT block under autocast: a half-precision branch joins the stream, and the norm feeds a linear."""
    stream = stream + branch
    return ln(stream, weight, bias).to(branch.dtype), stream


def rms(x: Tensor, weight: Tensor) -> Tensor:
    """Llama's spelling."""
    return weight * _unit_rms(x).to(x.dtype)


def add_rms(stream: Tensor, branch: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    stream = stream + branch
    return rms(stream, weight), stream


def sandwich(branch: Tensor, stream: Tensor, after: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
    """Gemma 2 and 3: one norm after a branch, another before the next."""
    stream = stream + (_unit_rms(branch) * (1 + after.float())).to(branch.dtype)
    return (_unit_rms(stream) * (1 + before.float())).to(branch.dtype), stream


def gated(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    return rms(x * F.silu(gate), weight)


def adaln(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


def ln_nchw(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    centred = x - x.mean(1, keepdim=True)
    unit = centred / torch.sqrt(centred.pow(2).mean(1, keepdim=True) + 1e-6)
    return weight[:, None, None] * unit + bias[:, None, None]


def ln_windows(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Swin: the normalized pixels are rolled, and cut into windows of up to 7 x 7."""
    high, wide = (_gcd(7, size) for size in x.shape[1:3])
    rolled = ln(x, weight, bias).roll((-3, -3), (1, 2))
    return rolled.unflatten(2, (-1, wide)).unflatten(1, (-1, high)).transpose(2, 3).contiguous()


def ln_transposed(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """gMLP and MLP-Mixer: a linear layer over the tokens follows."""
    return ln(x, weight, bias).transpose(-1, -2).contiguous()


def ln_many(*operands: Tensor) -> tuple[Tensor, ...]:
    """Norms of their own inputs, as in a model's layers. They share the launch that finishes their sums."""
    return tuple(ln(*operands[start : start + 3]) for start in range(0, len(operands), 3))


def channel_rms_silu(x: Tensor, weight: Tensor) -> Tensor:
    """A video VAE's norm."""
    return F.silu(F.normalize(x, dim=1) * x.shape[1] ** 0.5 * weight.view(-1, *[1] * (x.dim() - 2)))


def _to_fp8(y: Tensor) -> tuple[Tensor, Tensor]:
    scale = y.float().abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return (y.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def add_rms_fp8(stream: Tensor, branch: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    """With one scale for each token."""
    y, stream = add_rms(stream, branch, weight)
    return *_to_fp8(y), stream


def add_rms_fp8_blocks(stream: Tensor, branch: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    """With one scale for each 128 columns, or as many as divide the width."""
    y, stream = add_rms(stream, branch, weight)
    return *_to_fp8(y.unflatten(-1, (-1, _gcd(128, y.shape[-1])))), stream


def _rotated(y: Tensor) -> Tensor:
    """Neighbouring columns of [batch, tokens, heads, width] turn as pairs. The heads then come first."""
    tokens, width, wide = y.shape[1], y.shape[-1], y.float()
    angle = torch.arange(tokens, device=y.device)[:, None, None] * torch.linspace(1, 1e-4, width, device=y.device)
    even, odd = wide.unflatten(-1, (-1, 2)).unbind(-1)
    turned = torch.stack([-odd, even], -1).flatten(-2)
    return (wide * angle.cos() + turned * angle.sin()).to(y.dtype).transpose(1, 2)


def qk_rope(x: Tensor, weight: Tensor) -> Tensor:
    """A diffusion transformer's norm of each head, and its rotary embedding."""
    return _rotated(rms(x, weight))


def gn_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A diffusion model's norm, in 32 groups or as many as divide the channels."""
    return F.silu(F.group_norm(x, _gcd(32, weight.shape[0]), weight, bias, 1e-6))


def gn_time_silu(x: Tensor, time: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The second norm of its ResNet block, which adds the time embedding first."""
    return gn_silu(x + time.view(*time.shape, *[1] * (x.dim() - 2)), weight, bias)


def gn_add_silu(x: Tensor, skip: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The first norm of the next block, after the residual sum."""
    x = x + skip
    return gn_silu(x, weight, bias), x


def _as_for_a_convolution(x: Tensor) -> Tensor:
    """In channels-last order, and so is its gradient."""
    last = x.movedim(1, -1)
    return last.flatten().view(last.shape).movedim(-1, 1)


def conv_gn_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Laid out as between two channels-last convolutions, whatever eager's GroupNorm would return."""
    return _as_for_a_convolution(gn_silu(_as_for_a_convolution(x), weight, bias))


def conv_gn_relu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    normalized = F.group_norm(_as_for_a_convolution(x), _gcd(32, weight.shape[0]), weight, bias)
    return _as_for_a_convolution(F.relu(normalized))


def in_lrelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.leaky_relu(F.instance_norm(x, weight=weight, bias=bias), 0.01)


def bn_relu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.relu(F.batch_norm(x, None, None, weight, bias, training=True))


@dataclass(frozen=True)
class Kind:
    function: Callable[..., Any]
    operands: tuple[str, ...]
    # Full-size tensors that must move in the case's dtype, and further bytes for each element, forward and backward.
    forward: tuple[int, int] = (2, 0)
    backward: tuple[int, int] = (3, 0)
    min_rank: int = 1
    trains: bool = True


KINDS = {
    kind.function.__name__: kind
    for kind in (
        Kind(ln, ("full", "width", "width")),
        Kind(ln_amp, ("full", "full_bf16", "width", "width"), (2, 4), (3, 4)),
        Kind(rms, ("full", "width")),
        Kind(add_rms, ("full", "full", "width"), (4, 0), (4, 0)),
        Kind(sandwich, ("full", "full", "width", "width"), (4, 0), (6, 0)),
        Kind(gated, ("full", "full", "width"), (3, 0), (5, 0)),
        Kind(adaln, ("full", "sample", "sample"), min_rank=3),
        Kind(ln_nchw, ("full", "channel", "channel"), min_rank=4),
        Kind(ln_windows, ("full", "width", "width"), min_rank=4),
        Kind(ln_transposed, ("full", "width", "width"), min_rank=2),
        Kind(ln_many, ("full", "width", "width") * 4, (8, 0), (12, 0)),
        Kind(channel_rms_silu, ("full", "channel"), min_rank=3),
        Kind(add_rms_fp8, ("full", "full", "width"), (3, 1), trains=False),
        Kind(add_rms_fp8_blocks, ("full", "full", "width"), (3, 1), trains=False),
        Kind(qk_rope, ("full", "width"), min_rank=4),
        Kind(gn_silu, ("full", "channel", "channel"), min_rank=3),
        Kind(gn_time_silu, ("full", "sample_channel", "channel", "channel"), min_rank=3),
        Kind(gn_add_silu, ("full", "full", "channel", "channel"), (4, 0), (4, 0), min_rank=3),
        Kind(conv_gn_silu, ("full", "channel", "channel"), min_rank=3),
        Kind(conv_gn_relu, ("full", "channel", "channel"), min_rank=3),
        Kind(in_lrelu, ("full", "channel", "channel"), min_rank=3),
        Kind(bn_relu, ("full", "channel", "channel"), min_rank=2),
    )
}
