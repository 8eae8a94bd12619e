"""What generated kernels import: a decorator that hands a plan's shortlist to Inductor's autotuner."""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor.runtime import triton_heuristics
from torch._inductor.runtime.hints import HeuristicType
from torch._inductor.runtime.triton_compat import OutOfResources

IDLE_GRID = (1, 2, 1)  # real grids have one dimension


class Autotuner(triton_heuristics.CachingAutotuner):
    def _create_compile_options(self, cfg: Any, compile_meta: dict[str, Any]) -> dict[str, Any]:
        # torch 2.11 and 2.12 drop the sub-group size and the register mode.
        return super()._create_compile_options(cfg, compile_meta) | compile_meta.get("backend_options", {})


class XpuAutotuner(Autotuner):
    """Skips a config that fails to build, to load or to launch.

    If none is left, the error comes while the graph is still compiling, and stock Inductor can take over.
    """

    compile_results: list[Any]
    launchers: list[Any]

    def _create_compile_meta(self, cfg: Any) -> dict[str, Any]:
        meta = super()._create_compile_meta(cfg)
        return meta | {"cc": _without_block_loads(meta["cc"])}

    def _precompile_config(self, cfg: Any, **options: Any) -> Any:
        try:
            return super()._precompile_config(cfg, **options)
        except Exception as error:
            raise _skippable(error) from error

    def _make_launchers(self) -> None:
        if self.launchers:
            return
        working, failure = [], None
        for candidate in (candidates := self.compile_results):
            self.compile_results, self.launchers = [candidate], []
            try:
                super()._make_launchers()  # SPIR-V is built to native code here
                self._launch_idle(self.launchers[0])
            except Exception as error:
                failure = error
            else:
                working.append((candidate, self.launchers[0]))
        self.compile_results, self.launchers = (
            [each for each, _ in working] or candidates,
            [each for _, each in working],
        )
        if failure is not None and not working:
            raise failure

    def _launch_idle(self, launcher: Any) -> None:
        """The driver only checks a work-group's size and memory at launch. On this grid our kernels return at once."""
        device = torch.device(self.device_props.type, self.device_props.index)
        interface, unused = self.get_device_interface(), torch.empty(16, device=device)
        kinds = [kind for kind in self.triton_meta["signature"].values() if kind != "constexpr"]
        arguments = [unused if kind.startswith("*") else 0 if kind[0] in "iu" else 0.0 for kind in kinds]
        with interface.device(device.index):
            launcher(*arguments, *IDLE_GRID, stream=interface.get_raw_stream(unused.device.index))


def _without_block_loads(device: dict[str, Any]) -> dict[str, Any]:
    """The description of an Intel GPU for Triton, as one without 2D block loads.

    From 3.7 Intel's Triton takes those for plain pointers. Of a weight that is broadcast over rows it loads one row
    and copies it across lanes, which it can do for some tile widths only.
    """
    import triton

    backend = triton.compiler.make_backend(triton.backends.compiler.GPUTarget("xpu", device, 32))
    # The backend's properties hold the driver's extensions, and a mark that keeps it from asking for them again.
    return device | getattr(backend, "properties", {}) | {"has_subgroup_2d_block_io": False, "has_2d_block_io": False}


def _skippable(error: Exception) -> Exception:
    """The one error that makes every release try the next config. Intel's Triton raises others."""
    return OutOfResources(1, 0, f"a build that succeeds ({type(error).__name__}: {error})")


def shortlist(
    configs: list[dict[str, int]], filename: str, triton_meta: dict[str, Any], inductor_meta: dict[str, Any]
) -> Any:
    is_xpu = triton_meta["device"].type == "xpu"
    return triton_heuristics.cached_autotune(
        None,
        [triton_heuristics.config_from_dict(config) for config in configs],
        triton_meta=triton_meta,
        inductor_meta=inductor_meta,
        heuristic_type=HeuristicType.FIXED,
        filename=filename,
        caching_autotuner_cls=XpuAutotuner if is_xpu else Autotuner,
    )
