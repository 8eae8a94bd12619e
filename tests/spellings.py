"""Norms as model libraries write them. Each takes (x, weight, bias), and is free to ignore the last two."""

import torch
import torch.nn.functional as F

EPS = 1e-6


def rstd(x, dim=-1):
    return torch.rsqrt(x.float().pow(2).mean(dim, keepdim=True) + EPS)


def llama(x, w, b=None):
    h = x.to(torch.float32)
    return w * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


def gemma(x, w, b=None):
    return (x.float() * rstd(x) * (1.0 + w.float())).type_as(x)


def t5(x, w, b=None):
    return w * (x * rstd(x)).to(w.dtype)


def layer_norm(x, w=None, b=None):
    return F.layer_norm(x, x.shape[-1:], w, b)


def grouped(x, w, b):
    h = (x.float() * F.silu(x.flip(0).float())).unflatten(-1, (2, -1))
    return w * (h * rstd(h)).flatten(-2).to(x.dtype)


def cohere(x, w, b):
    h = x.float()
    mean = h.mean(-1, keepdim=True)
    return (w.float() * ((h - mean) * torch.rsqrt((h - mean).pow(2).mean(-1, keepdim=True) + EPS))).to(x.dtype)


def deberta(x, w, b):
    h = x.float()
    mean = h.mean(-1, keepdim=True)
    return w * ((h - mean) / torch.sqrt((h - mean).pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype) + b


def with_var(x, w, b):
    return (x - x.mean(-1, keepdim=True)) * torch.rsqrt(x.var(-1, keepdim=True, unbiased=False) + EPS) * w


def mean_of_squares(x, w, b):
    h = x.float()
    mean = h.mean(-1, keepdim=True)
    return ((h - mean) * torch.rsqrt(((h * h).mean(-1, keepdim=True) - mean**2).clamp(min=0) + EPS)).to(x.dtype) * w


def channels_first(x, w, b):
    h = x.transpose(1, 2).contiguous()
    variance, mean = torch.var_mean(h, dim=1, unbiased=False, keepdim=True)
    return (h - mean) * torch.rsqrt(variance + EPS) * w[:, None] + b[:, None]


def rms_channels_first(x, w, b):
    h = x.transpose(1, 2).contiguous()
    return h / torch.sqrt(torch.mean(h**2, dim=1, keepdim=True) + EPS) * w[:, None]


RMS = {
    "functional": lambda x, w, b: F.rms_norm(x, w.shape, w, EPS),
    "functional_default_eps": lambda x, w, b: F.rms_norm(x, w.shape),
    "aten": lambda x, w, b: torch.ops.aten.rms_norm(x, w.shape, w, EPS),
    "llama": llama,
    "olmo2": lambda x, w, b: (w * (x.float() * rstd(x))).to(x.dtype),
    "gemma": gemma,
    "t5": t5,
    "power": lambda x, w, b: (x.float() * torch.pow(x.float().pow(2).mean(-1, keepdim=True) + EPS, -0.5)).type_as(x),
    "rounded_statistic": lambda x, w, b: x * rstd(x).to(x.dtype),
    "division": lambda x, w, b: w * x / torch.sqrt(torch.mean(torch.square(x), -1, keepdim=True) + EPS),
    "weight_first": lambda x, w, b: (w * x) * (EPS + (x * x).mean(-1, keepdim=True)).rsqrt(),
    "sum_and_unsqueeze": lambda x, w, b: x * (x.pow(2).sum(-1) / x.shape[-1] + EPS).rsqrt().unsqueeze(-1),
    "gate_after": lambda x, w, b: (llama(x, w) * F.silu(x.flip(0).float())).to(x.dtype),
    "gate_before_in_groups": grouped,
    "eps_outside_the_root": lambda x, w, b: w * x / (x.norm(dim=-1, keepdim=True) * x.shape[-1] ** -0.5 + EPS),
    "l2": lambda x, w, b: F.normalize(x, dim=-1) * x.shape[-1] ** 0.5 * w + b,
    "channels_first": rms_channels_first,
    "weight_before_norm": lambda x, w, b: (lambda h: h * rstd(h))(x * (1 + w)).to(x.dtype),
}
LAYER = {
    "functional": layer_norm,
    "no_bias": lambda x, w, b: layer_norm(x, w),
    "no_weight": lambda x, w, b: layer_norm(x, None, b),
    "no_affine": lambda x, w, b: layer_norm(x),
    "aten": lambda x, w, b: torch.ops.aten.layer_norm(x, w.shape, w, b, 1e-3),
    "native": lambda x, w, b: torch.native_layer_norm(x, w.shape, w, b, 1e-12)[0],
    "upcast": lambda x, w, b: layer_norm(x.float(), w.float(), b.float()).to(x.dtype),
    "one_plus_weight": lambda x, w, b: layer_norm(x, w + 1, b),
    "cohere": cohere,
    "deberta": deberta,
    "var": with_var,
    "mean_of_squares": mean_of_squares,
    "unbiased": lambda x, w, b: w * x * torch.rsqrt(x.var(-1, keepdim=True) + EPS),
    "eps_outside_the_root": lambda x, w, b: w * (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + EPS) + b,
    "channels_first": channels_first,
}
LOOK_ALIKES = {
    "weight_norm": lambda x, w, b: torch._weight_norm(x, w[:3, None, None]),
    "statistic_alone": lambda x, w, b: rstd(x),
    "across_the_batch": lambda x, w, b: x * rstd(x, 0),
    "another_tensors_statistic": lambda x, w, b: x.sin() * rstd(x.cos()),
    "global_response": lambda x, w, b: x * (x.norm(dim=1, keepdim=True) / x.norm(dim=1, keepdim=True).mean(-1, True)),
}


# Interleaved rotary embeddings


def stacked(y, cos, sin):
    even, odd = y.unflatten(-1, (-1, 2)).unbind(-1)
    return y * cos + torch.stack([-odd, even], -1).flatten(-2) * sin


def assigned(y, cos, sin):
    even, odd = y.unflatten(-1, (-1, 2)).unbind(-1)
    turned = torch.empty_like(y)
    turned[..., 0::2] = even * cos[..., 0::2] - odd * sin[..., 1::2]
    turned[..., 1::2] = even * sin[..., 1::2] + odd * cos[..., 0::2]
    return turned
