"""What generated kernels import: a decorator that hands a plan's shortlist to Inductor's autotuner."""

from __future__ import annotations

from typing import Any

from torch._inductor.runtime import triton_heuristics
from torch._inductor.runtime.hints import HeuristicType
from torch._inductor.runtime.triton_compat import OutOfResources


class Autotuner(triton_heuristics.CachingAutotuner):
    def _create_compile_options(self, cfg: Any, compile_meta: dict[str, Any]) -> dict[str, Any]:
        # torch 2.11 and 2.12 drop the sub-group size and the register mode.
        return super()._create_compile_options(cfg, compile_meta) | compile_meta.get("backend_options", {})


class XpuAutotuner(Autotuner):
    """Skips a config that fails to build. Not every release does that for the errors of Intel's Triton."""

    compile_results: list[Any]
    launchers: list[Any]

    def _precompile_config(self, cfg: Any, **options: Any) -> Any:
        try:
            return super()._precompile_config(cfg, **options)
        except Exception as error:
            raise _skippable(error) from error

    def _make_launchers(self) -> None:
        # SPIR-V is built to native code here, so this is where a config fails in that kernel format.
        candidates, launchers, failure = self.compile_results, [], None
        if len(candidates) < 2 or self.launchers:
            return super()._make_launchers()
        built = []
        for candidate in candidates:
            self.compile_results, self.launchers = [candidate], []
            try:
                super()._make_launchers()
            except Exception as error:
                failure = error
            else:
                built.append(candidate)
                launchers += self.launchers
        self.compile_results, self.launchers = built or candidates, launchers
        if failure is not None and not launchers:
            raise failure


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
