"""The arguments of a traced row group, and the metadata that Inductor's launcher wants with a kernel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._inductor.codegen.common import ArgName, SizeArg
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.codegen.triton_utils import config_of, signature_to_meta
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V

from .program import Argument

RUN = "rrun"  # the argument for the length of a contiguous run of columns, where that is symbolic


def describe_arguments(printer: TritonKernel, sizes: dict[str, sympy.Expr]) -> tuple[Argument, ...]:
    """Inductor's, then our own `sizes`."""
    names, values, signature, _ = printer.args.python_argdefs()
    for name, size in sizes.items():
        names.append(ArgName(name))
        values.append(size)
        signature.append(SizeArg(name, size))
    types = signature_to_meta(signature, size_dtype=printer.index_dtype, argdefs=names)
    attributes = config_of(signature)
    return tuple(
        Argument(
            name.name,
            # A size of 1 is left to run time: it may be a seed offset, which differs between layers.
            "i32" if types[name.name] == "constexpr" else types[name.name],
            aligned=["tt.divisibility", 16] in attributes.get((position,), []),
            value=value,
        )
        for position, (name, value) in enumerate(zip(names, values, strict=True))
    )


@dataclass(frozen=True)
class KernelEnvironment:
    """What stock Inductor puts around each of a graph's kernels."""

    imports: str
    triton_meta: dict[str, Any]
    inductor_meta: dict[str, Any]

    @classmethod
    def of(cls, device: torch.device) -> KernelEnvironment:
        with V.graph.set_current_device(device):
            triton_meta = {"device": DeviceProperties.create(device), **TritonKernel.triton_meta_common()}
            inductor_meta = TritonKernel.inductor_meta_common()
        triton_meta["launch_pdl"] = False  # our kernels have no instruction that waits for their predecessor
        inductor_meta["optimize_mem"] = V.graph.is_inference or V.graph.is_backward
        inductor_meta.pop("coordinate_descent_tuning", None)  # it would break what candidates must share
        return cls(TritonKernel.gen_common_triton_imports().strip(), triton_meta, inductor_meta)
