"""The input.data of n2p2 and RuNNer, in whatever units its author chose.

dpdata's reader needs a cell and one formula for the whole file. It and ASE's assume
atomic units.
"""

import re
from collections.abc import Iterator

from nnff.data.checks import build_frame, make_frame_error
from nnff.data.elements import parse_symbols
from nnff.data.frames import Frame
from nnff.data.metadata import Metadata
from nnff.data.readers.interface import FormatReader
from nnff.data.readers.text import iterate_blocks, parse_rows
from nnff.data.source import Source
from nnff.data.units import make_missing_units_error

_KEYWORDS = ("atom", "lattice", "energy", "charge", "comment")
# RuNNer 2 may list other columns on the `begin` line.
_DEFAULT_COLUMNS = ["position(3)", "element", "charge", "atom_energy", "forces(3)"]
_HEADER = re.compile(
    r"(?:\s|(?:[#!]|comment).*\n)*+begin[ \t]*(?:\n|$|set=|position)", re.I
)


def read_n2p2(source: Source) -> Iterator[Frame]:
    if source.units is None:
        raise make_missing_units_error(source.name)
    for source_location, rows in iterate_blocks(source, "begin", "end"):
        yield source.convert_units(_parse_frame(rows, source_location))


def _parse_frame(rows: list[list[str]], source_location: str) -> Frame:
    lines: dict[str, list[list[str]]] = {keyword: [] for keyword in _KEYWORDS}
    for keyword, *words in rows[1:]:
        if keyword.lower() not in lines:
            problem = f"{keyword[:40]!r} is not one of {', '.join(_KEYWORDS)}"
            raise make_frame_error(source_location, problem)
        lines[keyword.lower()].append(words)

    force_offset, number_count = _parse_layout(rows[0][1:], source_location)
    atoms = lines["atom"]
    table = parse_rows(
        [row[:3] + row[4:] for row in atoms], number_count, "an atom", source_location
    )
    cell = parse_rows(lines["lattice"], 3, "lattice", source_location)
    energy = parse_rows(lines["energy"], 1, "energy", source_location)
    charge = parse_rows(lines["charge"], 1, "charge", source_location)
    return build_frame(
        source_location,
        parse_symbols([row[3] for row in atoms], source_location),
        table[:, :3],
        cell if len(cell) else None,
        len(cell) > 0,
        energy=energy if len(energy) else None,
        forces=None
        if force_offset is None
        else table[:, force_offset : force_offset + 3],
        metadata=Metadata({"charge": float(charge[0, 0])} if len(charge) else {}),
    )


def _parse_layout(words: list[str], source_location: str) -> tuple[int | None, int]:
    """Return the offset of the forces among an atom's numbers, and their count."""
    columns = [word.lower() for word in words if "=" not in word] or _DEFAULT_COLUMNS
    if not re.fullmatch(r"positions?\(3\) (element|symbol)s?", " ".join(columns[:2])):
        problem = (
            f"the columns {' '.join(columns)[:60]!r} do not begin 'position(3) element'"
        )
        raise make_frame_error(source_location, problem)
    force_offset, number_count = None, 3
    for column in columns[2:]:
        if re.fullmatch(r"forces?\(3\)", column):
            force_offset = number_count
        width = re.search(r"\(([0-9]{1,4})\)$", column)
        number_count += int(width[1]) if width else 1
    return force_offset, number_count


READER = FormatReader(
    "n2p2",
    lambda header: _HEADER.match(header.text),
    read_n2p2,
    aliases=("runner", "runnerdata"),
    accepts_units=True,
)
