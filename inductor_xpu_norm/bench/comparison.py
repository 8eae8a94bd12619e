"""`compare`: the user's own model, with and without the plugin."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .. import config
from ..autoload import install
from ..harmless import keeping_state, module_of, own_copies
from ..lowering import profiles
from ..printing import format_table
from . import sharing, steps

_HEADER = ("", "stock", "plugin")


@dataclass(frozen=True)
class Times:
    """Of one step, in ms, for each round."""

    rounds: tuple[float, ...]

    @property
    def median(self) -> float:
        return median(self.rounds)

    def __str__(self) -> str:
        return f"{self.median:.3f} ({min(self.rounds):.3f} to {max(self.rounds):.3f})"


@dataclass(frozen=True)
class Side:
    gpu_ms: Times
    wall_ms: Times
    norm_ms: float  # in our kernels, or in those of stock's that they replace
    launches: int
    peak_gib: float


@dataclass(frozen=True)
class Comparison:
    environment: dict[str, Any]
    mode: str  # "training" or "inference"
    stock: Side
    plugin: Side
    # The largest difference in any tensor, over that tensor's largest value
    output_difference: float
    gradient_difference: float | None

    @property
    def speedup(self) -> float:
        """In GPU time."""
        return self.stock.gpu_ms.median / self.plugin.gpu_ms.median

    def to_json(self) -> str:
        return sharing.as_json(asdict(self), indent=1)

    def to_markdown(self) -> str:
        return sharing.as_markdown(self.environment, _HEADER, self._rows(), self._notes())

    def _rows(self) -> list[list[str]]:
        columns = {
            "GPU time, ms": "{0.gpu_ms}",
            "wall time, ms": "{0.wall_ms}",
            "in norm kernels, ms": "{0.norm_ms:.3f}",
            "launches": "{0.launches}",
            "peak memory, GiB": "{0.peak_gib:.3f}",
        }
        return [[name, cell.format(self.stock), cell.format(self.plugin)] for name, cell in columns.items()]

    def _notes(self) -> list[str]:
        gradients = "" if self.gradient_difference is None else f", gradients by {self.gradient_difference:.1e}"
        return [
            _verdict(f"GPU time in {self.mode}", self.stock.gpu_ms, self.plugin.gpu_ms),
            _verdict("Wall time", self.stock.wall_ms, self.plugin.wall_ms),
            f"Outputs differ by {self.output_difference:.1e} of their largest value{gradients}.",
            *["No kernel of ours ran. `inductor_xpu_norm.explain` says why."] * (not self.plugin.norm_ms),
        ]

    def __str__(self) -> str:
        return "\n".join([sharing.heading(self.environment), format_table(_HEADER, self._rows()), *self._notes()])

    __repr__ = __str__


def _verdict(what: str, stock: Times, plugin: Times) -> str:
    is_clear = max(plugin.rounds) < min(stock.rounds) or max(stock.rounds) < min(plugin.rounds)
    return f"{what}: {stock.median / plugin.median:.3f}x stock's speed{'' if is_clear else ', which is within noise'}."


def compare(model: Callable[..., Any], *inputs: Any, **keywords: Any) -> Comparison:
    """Compile `model(*inputs, **keywords)` with and without the plugin, and time both.

    A step includes the backward if the outputs need gradients; call it under `torch.no_grad()` for inference.
    It clears Dynamo's cache.
    """
    if not install():
        raise RuntimeError("the plugin does not support this torch; `inductor-xpu-norm doctor` says more")
    model = getattr(model, "_orig_mod", model)
    parameters = [*module_of(model).parameters()]
    device = _device_of([*_tensors((inputs, keywords)), *parameters])
    torch._dynamo.reset()
    try:
        results = []
        calls: list[Callable[..., Any]] = []
        for enabled in (False, True):
            compiled = torch.compile(model, backend=functools.partial(_compile, enabled))
            calls.append(functools.partial(_step, compiled, parameters, *own_copies((inputs, keywords))))
            with keeping_state(model):
                results.append([[each.detach().cpu() for each in part] for part in calls[-1](steps.random_gradient)])
        rounds: tuple[list[dict[str, Any]], ...] = [], []
        with keeping_state(model):
            for number in range(steps.ROUNDS):
                for side in (number % 2, 1 - number % 2):
                    rounds[side].append(steps.measure(calls[side], device))
    finally:
        torch._dynamo.reset()
    outputs, gradients = (_difference(*pair) for pair in zip(*results, strict=True))
    mode = "inference" if gradients is None else "training"
    return Comparison(sharing.environment(device), mode, *_sides(*rounds), outputs or 0.0, gradients)


def _tensors(tree: Any) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]


def _device_of(tensors: list[Tensor]) -> torch.device:
    device = next((each.device for each in tensors if profiles.is_supported(each.device)), None)
    if device is None:
        raise ValueError("compare times a GPU, and neither the model nor its inputs are on an XPU or CUDA device")
    return device


def _compile(enabled: bool, module: torch.fx.GraphModule, example_inputs: list[Any]) -> Any:
    with config.patch(enabled=enabled):
        return torch._inductor.compile(module, example_inputs)


def _step(
    compiled: Callable[..., Any],
    parameters: list[Tensor],
    inputs: Any,
    keywords: Any,
    gradient_of: Callable[[Tensor], Tensor] = Tensor.detach,
) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs, and the gradients of the parameters and inputs. No `.grad` is touched."""
    outputs = _tensors(compiled(*inputs, **keywords))
    sources = [each for each in outputs if each.requires_grad]
    wanted = [each for each in (*parameters, *_tensors((inputs, keywords))) if each.requires_grad]
    if not (sources and wanted):
        return outputs, []
    gradients = torch.autograd.grad(sources, wanted, [*map(gradient_of, sources)], allow_unused=True)
    return outputs, _tensors(gradients)


def _difference(stock: list[Tensor], plugin: list[Tensor]) -> float | None:
    pairs = [(theirs.double(), ours.double()) for theirs, ours in zip(stock, plugin, strict=True) if theirs.numel()]
    relative = [(ours - theirs).abs().max() / theirs.abs().max().clamp(min=1e-30) for theirs, ours in pairs]
    return torch.stack(relative).max().item() if relative else None


def _sides(stock: list[dict[str, Any]], plugin: list[dict[str, Any]]) -> tuple[Side, Side]:
    def spent(rounds: list[dict[str, Any]], word: str) -> float:
        return median(sum(ms for name, (ms, _) in each["kernels"].items() if word in name) for each in rounds)

    def side(rounds: list[dict[str, Any]], norm_ms: float) -> Side:
        gpu, wall = (Times(tuple(each[key] for each in rounds)) for key in ("gpu_ms", "wall_ms"))
        return Side(gpu, wall, norm_ms, rounds[-1]["launches"], rounds[-1]["peak_gib"])

    # Stock's names do not tell its norms. They are what its Triton kernels take beyond those that we leave to it.
    ours = spent(plugin, "xpu_norm")
    return side(stock, ours and ours + spent(stock, "triton") - spent(plugin, "triton")), side(plugin, ours)
