"""Whether a model's output and gradients under the plugin are as right as stock's."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from . import steps
from .workers import Result

Samples = list[list[float]]  # of the output, then of each parameter's gradient

# On relative L2 distances: of the output, of all gradients, and of the worst among hundreds of them
_NEAR_STOCK = 0.05, 0.05, 0.2
_OVER_STOCKS_ERROR = 1.25, 1.25, 2


def samples(model: nn.Module, step: Callable[[Callable[[Tensor], Tensor]], Tensor]) -> Samples:
    torch.manual_seed(1)
    output = step(steps.random_gradient)
    # For a parameter that only an unused output depends on, eager has no gradient and a compiled model has zeros.
    gradients = (torch.zeros_like(each) if each.grad is None else each.grad for each in model.parameters())
    return [_sample(output, 4096), *(_sample(each, 64) for each in gradients if model.training)]


def _sample(tensor: Tensor, count: int) -> list[float]:
    """From all over the tensor, at places that depend only on its size."""
    places = torch.randint(max(1, tensor.numel()), (count,), generator=torch.Generator().manual_seed(0))
    return tensor.detach().take(places[: tensor.numel()].to(tensor.device)).tolist()


def _distances(first: Samples, second: Samples) -> list[float]:
    """Of the outputs, then of all gradients and of the worst one. Results that are all zero give NaN, a mismatch."""
    pairs = [(torch.tensor(ours), torch.tensor(theirs)) for ours, theirs in zip(first, second, strict=True)]
    errors, sizes = torch.tensor([[(ours - theirs).norm(), theirs.norm()] for ours, theirs in pairs]).T
    distances = [errors[0] / sizes[0]]
    if len(pairs) > 1:
        # Some gradients are nothing but rounding, such as that of a bias before a norm.
        scales = sizes[1:].clamp(min=sizes[1:][sizes[1:] != 0].nanmedian())
        distances += [errors[1:].norm() / sizes[1:].norm(), (errors[1:] / scales).max()]
    return [each.item() for each in distances]


def compare(plugin: Result, stock: Result) -> None:
    """Replace the samples in both results by their distances, and mark the plugin's if that is a mismatch.

    A deep ReLU network's gradients magnify rounding, so two right results can be far apart. Then fp32 decides.
    """
    (ours, _), (stocks, exact) = (
        [each.pop(key, []) for key in ("samples", "exact_samples")] for each in (plugin, stock)
    )
    if "error" in plugin or "error" in stock:
        return
    distances = plugin["distances"] = _distances(ours, stocks)
    our_errors = plugin["distances_from_fp32"] = _distances(ours, exact)
    errors = stock["distances_from_fp32"] = _distances(stocks, exact)
    is_same_step = errors[0] <= _NEAR_STOCK[0]  # with dropout, eager draws other masks
    plugin["relative_error"] = max(distances[:2])
    plugin["mismatch"] = not all(
        distance <= _NEAR_STOCK[place]
        or (is_same_step and our_errors[place] <= errors[place] * _OVER_STOCKS_ERROR[place])
        for place, distance in enumerate(distances)
    )
