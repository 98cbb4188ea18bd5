"""Numbers, tables and JSON as text."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

UNITS = {"energy": "meV/atom", "force": "meV/Å", "stress": "meV/Å³"}


def format_milli(value: float | None) -> str:
    """Format a value in eV as meV."""
    return "-" if value is None else f"{1000 * value:.2f}"


def format_byte_count(byte_count: float) -> str:
    for unit in "B", "KiB", "MiB":
        if byte_count < 1000:
            return f"{byte_count:.3g} {unit}"
        byte_count /= 1024
    return f"{byte_count:.3g} GiB"


def format_table(rows: Sequence[Sequence[object]], headers: Sequence[str]) -> str:
    """Align formatted cells: the first column to the left, the others to the right.

    A header may have several lines. Control characters in a cell are escaped.
    """
    from tabulate import tabulate

    return tabulate(
        [[escape_text(str(cell)) for cell in row] for row in rows],
        headers,
        tablefmt="plain",
        disable_numparse=True,
        colalign=["left"] + ["right"] * (len(headers) - 1) if rows else None,
    )


def escape_text(text: str) -> str:
    """Make text from a user's file safe to show in a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def print_json(value: dict[str, Any]) -> None:
    print(json.dumps(value, indent=2))


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(note, file=sys.stderr)
