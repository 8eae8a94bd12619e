"""Tables and progress bars for the terminal."""

from __future__ import annotations

import io
import shutil
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """In ASCII, which every Windows code page can print. Cells are text: brackets in them are not markup."""
    table = Table(*header, box=box.MARKDOWN, show_edge=False, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*map(Text, row))
    output = io.StringIO()
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 220
    Console(file=output, width=width, force_jupyter=False, force_terminal=False).print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def progress_bar() -> Progress:
    return Progress(console=Console(stderr=True), transient=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(format_table(header, rows))
