"""Text dumps of LAMMPS, of the styles atom and custom. Atoms are sorted by id."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import IO

import numpy as np
from ase.data import atomic_masses

from nnff.data.checks import (
    build_frame,
    check_atom_count,
    make_frame_error,
    validate_array,
)
from nnff.data.elements import map_types_to_elements, parse_symbols
from nnff.data.frames import Frame
from nnff.data.metadata import Metadata, copy_plain_values
from nnff.data.readers.interface import FormatReader
from nnff.data.readers.text import (
    is_last_number_truncated,
    open_text,
    parse_rows,
    parse_table,
)
from nnff.data.source import Omission, OmittedFrame, ReadResult, Source
from nnff.data.units import parse_units_option
from nnff.errors import InputError

MASS_TOLERANCE = 0.03  # u; the closest standard masses, Ar and Ca, are 0.13 apart
_ITEM_LINE_COUNTS = {
    "UNITS": 1,
    "TIMESTEP": 1,
    "TIME": 1,
    "NUMBER OF ATOMS": 1,
    "BOX BOUNDS": 3,
}
_ITEM = re.compile(rf"\s*ITEM: ({'|'.join(_ITEM_LINE_COUNTS)}|ATOMS)\b(.*)")
_UNIT_STYLES = {
    "metal": "eV,angstrom",
    "real": "kcal/mol,angstrom",
    "electron": "hartree,bohr",
}
_COORDINATE_SUFFIXES = ("", "u", "s", "su")  # wrapped, unwrapped, and the same scaled
_TEXT_COLUMNS = ("element", "typelabel", "type")
# The words after an item's name, and the lines below it.
Items = dict[str, tuple[list[str], list[str]]]


def read_dump(source: Source) -> Iterator[ReadResult]:
    items: Items = {}  # UNITS is given once, so each frame updates the previous items
    frame_index = 0
    with open_text(source.path) as file:
        for is_complete in _read_frame_items(file, items, source):
            if is_complete:
                yield _parse_frame(items, source, source.locate_frame(frame_index))
            else:  # as a crashed or running simulation leaves it
                yield OmittedFrame(frame_index, Omission.TRUNCATED)
            frame_index += 1


def _read_frame_items(file: IO[str], items: Items, source: Source) -> Iterator[bool]:
    """Update `items` for each frame, and yield whether the file holds all of it."""
    frame_index, is_within_frame = 0, False
    for line in file:
        if not line.strip():
            continue
        is_within_frame = True
        if not line.endswith("\n"):
            break
        source_location = source.locate_frame(frame_index)
        match = _ITEM.match(line)
        if match is None:
            raise make_frame_error(
                source_location,
                f"expected an ITEM of a dump, but found {line.strip()[:40]!r}",
            )
        line_count = _ITEM_LINE_COUNTS.get(match[1])
        if line_count is None:
            line_count = _parse_integer(items, "NUMBER OF ATOMS", source_location)
            check_atom_count(line_count, source_location)
        lines = list(islice(file, line_count))
        names = match[2].split()
        if len(lines) < line_count or not _is_complete(lines, match[1], len(names)):
            break
        items[match[1]] = (names, lines)
        if match[1] == "ATOMS":
            yield True
            frame_index, is_within_frame = frame_index + 1, False
    if is_within_frame:
        yield False


def _is_complete(lines: list[str], item_name: str, column_count: int) -> bool:
    """An editor may have removed the last line end of the file."""
    if lines[-1].endswith("\n"):
        return True
    has_all_columns = item_name == "ATOMS" and len(lines[-1].split()) == column_count
    return has_all_columns and not is_last_number_truncated(lines)


def _parse_integer(items: Items, name: str, source_location: str) -> int:
    match = (
        re.match(r"\s*([0-9]{1,18})\s", items[name][1][0]) if name in items else None
    )
    if match is None:
        raise make_frame_error(
            source_location, f"ITEM: {name} is missing or no integer"
        )
    return int(match[1])


def _parse_frame(items: Items, source: Source, source_location: str) -> Frame:
    names, lines = items["ATOMS"]
    if not names or len(set(names)) < len(names):
        raise make_frame_error(
            source_location, "ITEM: ATOMS must name each column once"
        )
    dtype = np.dtype(
        [(name, object if name in _TEXT_COLUMNS else float) for name in names]
    )
    table = parse_table(lines, dtype, source_location)
    if "id" in names:
        table = table[np.argsort(table["id"], kind="stable")]
    columns = {name: table[name] for name in names}
    cell, origin, pbc = _parse_box(items, source_location)
    numbers = _extract_numbers(columns, source, source_location)
    positions = _extract_positions(columns, cell, origin, source_location)
    forces = _extract_vectors(columns, ["fx", "fy", "fz"])
    for name in ("id", "type"):
        if name in columns and np.all(np.abs(columns[name]) < 2**53):
            columns[name] = columns[name].astype(np.int64)
    if "q" in columns:
        columns["initial_charges"] = columns.pop("q")
    info = {"timestep": _parse_integer(items, "TIMESTEP", source_location)}
    metadata = Metadata(info, copy_plain_values(columns))
    frame = build_frame(
        source_location, numbers, positions, cell, pbc, forces=forces, metadata=metadata
    )
    if "UNITS" not in items:
        return source.convert_units(frame)
    style = items["UNITS"][1][0].strip()
    if style not in _UNIT_STYLES:
        raise InputError(
            f"{source_location}: the dump has the units {style[:40]!r}. Write it in "
            f"the units {', '.join(_UNIT_STYLES)}."
        )
    return parse_units_option(_UNIT_STYLES[style]).convert_frame(frame)


def _parse_box(
    items: Items, source_location: str
) -> tuple[np.ndarray, np.ndarray, list[bool]]:
    """Return the cell, its origin and the periodicity."""
    if "BOX BOUNDS" not in items:
        raise make_frame_error(source_location, "ITEM: BOX BOUNDS is missing")
    words, lines = items["BOX BOUNDS"]
    column_count = 4 if "abc" in words else 3 if "xy" in words else 2
    table = parse_rows(
        [line.split() for line in lines], column_count, "BOX BOUNDS", source_location
    )
    table = validate_array(table, table.shape, "BOX BOUNDS", source_location)
    boundaries = [word for word in words if re.fullmatch("[pfsm]{2}", word)]
    pbc = [word == "pp" for word in boundaries] if len(boundaries) == 3 else [True] * 3
    if (
        "abc" in words
    ):  # a general triclinic box: one vector and one origin component a row
        return table[:, :3], table[:, 3], pbc
    xy, xz, yz = table[:, 2] if "xy" in words else (0.0, 0.0, 0.0)
    # The bounds enclose the tilted box.
    lower = table[:, 0] - [min(0, xy, xz, xy + xz), min(0, yz), 0]
    upper = table[:, 1] - [max(0, xy, xz, xy + xz), max(0, yz), 0]
    return (
        np.diag(upper - lower) + np.array([[0, 0, 0], [xy, 0, 0], [xz, yz, 0]]),
        lower,
        pbc,
    )


def _extract_vectors(
    columns: dict[str, np.ndarray], names: list[str]
) -> np.ndarray | None:
    if not all(name in columns for name in names):
        return None
    return np.column_stack([columns.pop(name) for name in names])


def _extract_positions(
    columns: dict[str, np.ndarray],
    cell: np.ndarray,
    origin: np.ndarray,
    source_location: str,
) -> np.ndarray:
    coordinates = {
        suffix: _extract_vectors(columns, [axis + suffix for axis in "xyz"])
        for suffix in _COORDINATE_SUFFIXES
    }
    for suffix, values in coordinates.items():
        if values is not None:
            values = validate_array(values, values.shape, "positions", source_location)
            return values @ cell + origin if "s" in suffix else values
    raise InputError(
        f"{source_location}: the dump has no positions. Add x y z to its columns."
    )


def _extract_numbers(
    columns: dict[str, np.ndarray], source: Source, source_location: str
) -> np.ndarray:
    elements = source.options.elements
    names = columns.pop("element", None)
    labels = columns.pop("typelabel", None)
    if (
        "type" in columns and not columns["type"][0].isdigit()
    ):  # dump_modify types labels
        labels = columns.pop("type")
    types = None
    if "type" in columns:
        words = columns["type"].tolist()
        types = columns["type"] = parse_rows(
            [words], len(words), "type", source_location
        )[0]

    # Without `dump_modify element`, LAMMPS names every type C.
    is_default_name = names is not None and types is not None and set(names) == {"C"}
    if names is not None and not (
        is_default_name and (elements or len(set(columns["type"])) > 1)
    ):
        return parse_symbols(names.tolist(), source_location)
    if labels is not None and (types is None or elements is None):
        return parse_symbols(labels.tolist(), source_location)
    if elements is None and "mass" in columns:
        masses, inverse = np.unique(columns["mass"], return_inverse=True)
        is_match = np.abs(masses[:200, None] - atomic_masses[1:95]) < MASS_TOLERANCE
        if len(masses) <= 200 and np.all(is_match.sum(axis=1) == 1):
            source.add_note("the elements are inferred from the masses.")
            return (is_match.argmax(axis=1) + 1)[inverse]
    if types is None:
        raise InputError(
            f"{source_location}: the dump has neither types nor elements. Add type to "
            "its columns."
        )
    return map_types_to_elements(types, elements, source_location, first_type=1)


READER = FormatReader(
    "lammps-dump",
    lambda header: _ITEM.match(header.text),
    read_dump,
    aliases=("lammps-dump-text", "dump", "lammpstrj"),
    accepts_units=True,
)
