"""Fill the gaps that keep Triton's interpreter from running Inductor's kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from triton.runtime import interpreter

# The interpreter has no libdevice. Most of its functions have a namesake in torch.
_LIBDEVICE = (
    "acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor fmod "
    "hypot isinf isnan lgamma log log10 log1p log2 nextafter pow rsqrt signbit sin sinh sqrt tan tanh trunc"
)


@functools.cache
def patch_interpreter() -> None:
    for name in _LIBDEVICE.split():
        setattr(triton_helpers.libdevice, name, _through_torch(getattr(torch, name)))
    triton_helpers.libdevice.nearbyint = _through_torch(torch.round)
    _round_casts_to_nearest()
    _allow_scalars_as_loop_bounds()
    _give_atomics_dense_operands()
    interpreter.ReduceOps.generic_reduce = _reduce_by_halves
    # Masked lanes hold anything, as on a GPU, and numpy would warn about what is computed from them.
    run = interpreter.GridExecutor.__call__
    interpreter.GridExecutor.__call__ = np.errstate(all="ignore")(run)


def _through_torch(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def call(*operands: Any) -> Any:
        data = function(*(torch.tensor(each.handle.data if hasattr(each, "handle") else each) for each in operands))
        dtype = tl.int1 if data.dtype == torch.bool else operands[0].dtype
        is_block = any(len(getattr(each, "shape", ())) for each in operands)
        return tl.tensor(
            interpreter.TensorHandle(data.numpy(), dtype),
            tl.block_type(dtype, list(data.shape)) if is_block else dtype,
        )

    return call


def _round_casts_to_nearest() -> None:
    """The interpreter truncates where a GPU rounds."""
    stock = interpreter.InterpreterBuilder.cast_impl

    def cast(self: Any, source: Any, target: Any) -> Any:
        if target.scalar == tl.bfloat16 and source.dtype.scalar != tl.bfloat16:
            rounded = torch.tensor(source.data).bfloat16().view(torch.uint16)
            return interpreter.TensorHandle(rounded.numpy(), target.scalar)
        if source.dtype.scalar == tl.bfloat16 and target.scalar == tl.float32:
            return interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), target.scalar)
        return stock(self, source, target)

    interpreter.InterpreterBuilder.cast_impl = cast


def _allow_scalars_as_loop_bounds() -> None:
    """Triton 3.6 calls int() on an array of one element, which numpy 2.4 rejects."""
    stock = interpreter._patch_lang_tensor

    def patch_tensor(tensor: Any, scope: Any) -> None:
        stock(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor


def _give_atomics_dense_operands() -> None:
    """The interpreter ignores their strides, so it reads past a mask or a value that is broadcast from one element."""
    stock = interpreter.InterpreterBuilder.create_atomic_rmw

    def create_atomic_rmw(self: Any, op: Any, pointers: Any, values: Any, mask: Any, *ordering: Any) -> Any:
        dense = (interpreter.TensorHandle(each.data.copy(), each.dtype) for each in (pointers, values, mask))
        return stock(self, op, *dense, *ordering)

    interpreter.InterpreterBuilder.create_atomic_rmw = create_atomic_rmw


def _reduce_by_halves(self: Any, operands: tuple[Any, ...]) -> list[Any]:
    """A tree of whole-array steps, as on a GPU. The interpreter's own makes one Python call an element."""
    axis = self.axis or 0
    arrays = [each.handle.data if self.axis is not None else each.handle.data.ravel() for each in operands]
    while arrays[0].shape[axis] > 1:
        halves = zip(*(np.split(array, 2, axis) for array in arrays), strict=True)
        tensors = [
            self.to_tensor(part, each.dtype) for half in halves for part, each in zip(half, operands, strict=True)
        ]
        combined = self.combine_fn.fn(*tensors)
        arrays = [each.handle.data for each in (combined if isinstance(combined, tuple) else (combined,))]
    if not self.keep_dims:
        arrays = [array.squeeze(axis) for array in arrays]
    elif self.axis is None:
        arrays = [array.reshape([1] * len(operands[0].shape)) for array in arrays]
    return [self.to_tensor(array, each.dtype) for array, each in zip(arrays, operands, strict=True)]
