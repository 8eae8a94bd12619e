"""Make the virtual environment of `make demo` and `make test`, without replacing a torch that is installed."""

from __future__ import annotations

import argparse
import importlib.util
import subprocess
import venv
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--torch", help="install this requirement, whatever torch the calling Python has")
    options = parser.parse_args()
    venv.create(options.folder, with_pip=True, symlinks=True)
    python = str(options.folder / "bin" / "python")

    def ask(code: str) -> str:
        return subprocess.check_output([python, "-c", code], text=True).strip()

    def install(*requirements: str) -> None:
        subprocess.check_call([python, "-m", "pip", "install", "-q", *requirements])

    torch = importlib.util.find_spec("torch")
    if options.torch:
        install(options.torch)
    elif torch and torch.origin:
        # The caller's packages stay visible, behind the new environment's. Pip never changes them.
        site = Path(ask("import sysconfig; print(sysconfig.get_path('purelib'))"))
        (site / "borrowed.pth").write_text(f"{Path(torch.origin).parents[1]}\n")
        version = ask("import importlib.metadata as m; print(m.version('torch'))")
        if tuple(int(part) for part in version.split(".")[:2]) < (2, 11):
            raise SystemExit(f"torch {version} is too old, and was left alone. To test on another: make TORCH=torch")
    install("-e", ".[test,lint]")
    if ask("import importlib.util as u; print(u.find_spec('triton') is None)") == "True":
        install("triton>=3.6")  # a CPU build of torch brings none


if __name__ == "__main__":
    main()
