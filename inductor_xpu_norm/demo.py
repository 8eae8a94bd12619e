"""`inductor-xpu-norm demo`: train a small transformer through the plugin, beside eager."""

from __future__ import annotations

import argparse
import copy
import importlib.util
import os
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .heuristics import profile_named
from .lowering.profiles import gpus

_WIDTH, _HEADS, _VOCABULARY, _STEPS = 96, 3, 32, 3
_TOLERANCE = 1e-3


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(_WIDTH)
        self.attention = nn.Linear(_WIDTH, 3 * _WIDTH)
        self.mlp_norm = nn.RMSNorm(_WIDTH, eps=1e-6)
        self.mlp = nn.Sequential(nn.Linear(_WIDTH, 2 * _WIDTH), nn.GELU(), nn.Linear(2 * _WIDTH, _WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        heads = self.attention(self.attention_norm(x)).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        return x + self.mlp(self.mlp_norm(x))


def _train(model: nn.Module, forward: Callable[[Tensor], Tensor], tokens: Tensor) -> list[float]:
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.2), []
    for _ in range(_STEPS):
        optimizer.zero_grad()
        loss = F.cross_entropy(forward(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def run(options: argparse.Namespace) -> int:
    gpu = next(iter(gpus()), None)
    profile = profile_named(options.device or "max-1550") if options.device or not gpu else None
    if profile:
        if not all(map(importlib.util.find_spec, ("triton", "numpy"))):
            raise ValueError("without a GPU, the demo needs Triton's interpreter: pip install triton numpy")
        os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
        print(f"Generating the code for {profile.name}, and running it on the CPU in Triton's interpreter.\n")
    else:
        print(f"Training on {torch.get_device_module(gpu).get_device_name()}.\n")
    from . import install, offline_backend
    from .lowering import decisions
    from .lowering.offline.dry_run import DryRun
    from .printing import print_table
    from .report import Report

    install()
    torch.manual_seed(0)
    device = "cpu" if profile else gpu
    layers = (
        nn.Embedding(_VOCABULARY, _WIDTH),
        _Block(),
        _Block(),
        nn.LayerNorm(_WIDTH),
        nn.Linear(_WIDTH, _VOCABULARY),
    )
    model = nn.Sequential(*layers).to(device)
    twin, tokens = copy.deepcopy(model), torch.randint(_VOCABULARY, (2, 13), device=device)
    with decisions.uncached(), decisions.recording() as made:
        losses = _train(
            model, torch.compile(model, backend=offline_backend(profile) if profile else "inductor"), tokens
        )
    eager_losses, report = _train(twin, twin, tokens), Report.of(DryRun(made))

    print(report, end="\n\n")
    steps = enumerate(zip(losses, eager_losses, strict=True))
    print_table(
        ("step", "loss", "in eager", "difference"),
        ((str(i), f"{a:.6f}", f"{b:.6f}", f"{abs(a - b):.1e}") for i, (a, b) in steps),
    )
    pairs = zip(model.parameters(), twin.parameters(), strict=True)
    difference = torch.stack([(ours - eager).abs().max() for ours, eager in pairs]).max().item()
    templated = sum(bool(norm.forward and norm.backward) for norm in report.norms)
    print(f"\nLargest difference from eager in any weight: {difference:.1e}")
    return int(templated != 5 or not difference < _TOLERANCE)
