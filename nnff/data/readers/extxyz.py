"""Extended XYZ in the dialects of ASE, QUIP, MACE, GPUMD and OVITO, and plain XYZ."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnff.data.checks import check_atom_count, make_frame_error
from nnff.data.elements import map_types_to_elements, parse_symbols
from nnff.data.extxyz_constraints import extract_constraints
from nnff.data.labels.finder import Record, label_records
from nnff.data.readers.extxyz_comment import parse_comment
from nnff.data.readers.interface import FormatReader, Header
from nnff.data.readers.text import (
    check_last_number,
    get_uncompressed_name,
    make_truncation_error,
    open_text,
    parse_rows,
    parse_table,
)
from nnff.data.source import ReadResult, Source
from nnff.errors import InputError

MAX_COLUMNS = 100_000
CP2K_COMMENT = re.compile(r"\s*i = *(\d{1,18}),(?: time = *\S+,)? E = *(-?\d+\.\d+)")
_PLAIN_PROPERTIES = "species:S:1:pos:R:3"
_PROPERTY = re.compile(r"([^:]+):([RISL]):([0-9]{1,9})(?::|\Z)", re.I)
_COLUMN_DTYPES = {"R": float, "I": np.int64, "S": object, "L": object}
_COLUMN_NAMES = {
    **dict.fromkeys(("species", "symbols", "element"), "species"),
    **dict.fromkeys(("pos", "positions", "position"), "pos"),
    **dict.fromkeys(("z", "numbers"), "Z"),
}
_PERIODIC, _NON_PERIODIC = np.ones(3, dtype=bool), np.zeros(3, dtype=bool)
_CELL_KEYS = ("lattice", "cell", "box", "supercell", "unit_cell", "unitcell")
_CELL_LIKE_KEY = re.compile(r"(lattice|cell|box)([-_ ]?[a-z0-9]+)?")
_BOOLEANS = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}


class FrameText(NamedTuple):
    source_location: str
    comment: str
    atom_lines: list[str]
    vector_lines: list[str]  # "VEC1 x y z": the cell, as ADF writes it


def iterate_xyz_frames(path: Path) -> Iterator[FrameText]:
    """Yield the lines of each frame. Blank lines and # comments may separate frames."""
    frame = None
    frame_index = 0
    with open_text(path) as file:
        for line in file:
            text = line.strip()
            if not text or text.startswith("#"):
                continue
            if frame and text.startswith("VEC"):
                frame.vector_lines.append(text)
                continue
            if frame:
                yield frame
            source_location = f"{path}, frame {frame_index}"
            atom_count = _parse_atom_count(text, source_location)
            lines = list(islice(file, atom_count + 1))
            if len(lines) <= atom_count:
                evidence = f"{max(len(lines) - 1, 0)} of {atom_count} atoms"
                raise make_truncation_error(source_location, evidence)
            frame = FrameText(source_location, lines[0], lines[1:], [])
            frame_index += 1
    if frame:
        yield frame


def read_extxyz(source: Source) -> Iterator[ReadResult]:
    frames = iterate_xyz_frames(source.path)
    return label_records((_parse_frame(frame, source) for frame in frames), source)


def _parse_atom_count(text: str, source_location: str) -> int:
    if "\0" in text:
        raise InputError(
            f"{source_location}: not UTF-8 text. Save the file as UTF-8, or if it is "
            "compressed, end its name in .gz, .bz2 or .xz."
        )
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise InputError(
            f"{source_location}: expected the number of atoms, but found "
            f"{text[:40]!r}. Check that line, and the atom count of the previous frame."
        )
    check_atom_count(int(text), source_location)
    return int(text)


def _parse_frame(frame: FrameText, source: Source) -> Record:
    source_location = frame.source_location
    check_last_number(frame.atom_lines, source_location)
    info = parse_comment(frame.comment, source_location)
    keys = {key.lower(): key for key in info}
    if "properties" in keys:
        properties = str(info.pop(keys["properties"]))
    else:
        properties = _describe_plain_frame(frame, info, source)
    arrays = _parse_columns(frame.atom_lines, properties, source_location)
    numbers = _extract_numbers(arrays, source, source_location)

    cell, pbc = _extract_cell(frame, info, keys)
    if "pbc" in keys:
        pbc_text = str(info.pop(keys["pbc"]))
        if (stated_pbc := _parse_pbc(pbc_text)) is None:
            problem = f'pbc is {pbc_text[:40]!r}, not like "T T F"'
            raise make_frame_error(source_location, problem)
        pbc = stated_pbc
    constraints = extract_constraints(arrays, info, source_location)
    return Record(
        numbers, arrays.pop("pos"), cell, pbc, info, arrays, constraints=constraints
    )


def _describe_plain_frame(
    frame: FrameText, info: dict[str, Any], source: Source
) -> str:
    """Return the columns of a frame without `Properties`, and complete its `info`."""
    if CP2K_COMMENT.match(frame.comment):
        info.clear()
        source.reject_labels(
            frame.source_location,
            "this is a trajectory of CP2K, with energies in hartree and no cell. Give "
            "the run's log, and nnff reads the files beside it.",
        )
    words = frame.atom_lines[0].split()
    has_vectors = len(words) == 7 and all(map(_is_number, words[4:]))
    comment = str(info.get("comment", ""))
    # The text form of MD17 has only the energy on the comment line, and force columns.
    if has_vectors and "." in comment and _is_number(comment):
        if source.units is not None:
            info["energy"] = float(info.pop("comment"))
            return f"{_PLAIN_PROPERTIES}:forces:R:3"
        source.reject_labels(
            frame.source_location,
            "the comment line holds only a number, as in MD17, and no units are "
            "stated. Give them, as in --units kcal/mol,angstrom.",
        )
    return (
        f"{_PLAIN_PROPERTIES}:columns_5_to_7:R:3" if has_vectors else _PLAIN_PROPERTIES
    )


def _is_number(word: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", word, re.ASCII))


@lru_cache(maxsize=64)
def _parse_properties(properties: str) -> tuple[np.dtype, dict[str, str]] | str:
    """Return the dtype of a line and the type letter of each column, or a problem."""
    if _PROPERTY.sub("", properties):
        return f"Properties={properties[:60]} is not a list of NAME:TYPE:COUNT"
    columns = _PROPERTY.findall(properties)
    if not all(int(width) > 0 for _, _, width in columns) or (
        sum(int(width) for _, _, width in columns) > MAX_COLUMNS
    ):
        return f"Properties must list from 1 to {MAX_COLUMNS:,} columns"
    fields, letters = [], {}
    for name, letter, width in columns:
        if _COLUMN_NAMES.get(name.lower()) not in letters:
            name = _COLUMN_NAMES.get(name.lower(), name)
        if name in letters:
            return f"Properties lists {name} twice"
        letters[name] = letter.upper()
        shape = (int(width),) if int(width) > 1 else ()
        fields.append((name, _COLUMN_DTYPES[letter.upper()], shape))
    if "pos" not in letters:
        return "Properties lists no column pos"
    return np.dtype(fields), letters


def _parse_columns(
    lines: list[str], properties: str, source_location: str
) -> dict[str, np.ndarray]:
    layout = _parse_properties(properties)
    if isinstance(layout, str):
        raise make_frame_error(source_location, layout)
    dtype, letters = layout
    table = parse_table(lines, dtype, source_location)
    arrays = {name: table[name] for name in letters}
    for name, letter in letters.items():
        if letter == "L":
            words = np.char.lower(arrays[name].astype(str))
            arrays[name] = np.isin(words, ("t", "true", "1"))
    return arrays


def _extract_numbers(
    arrays: dict[str, np.ndarray], source: Source, source_location: str
) -> np.ndarray:
    species, numbers = arrays.pop("species", None), arrays.pop("Z", None)
    if numbers is not None and numbers.ndim == 1:
        return numbers
    if species is None:
        species = arrays.get("type")
    if species is None or species.ndim != 1:
        raise make_frame_error(
            source_location, "Properties lists no column species:S:1"
        )
    symbols = species.tolist()
    if species.dtype == object and not symbols[0].isdigit():
        return parse_symbols(symbols, source_location)
    # LAMMPS and OVITO write numbered types, which could pass for atomic numbers.
    types = parse_rows(
        [list(map(str, symbols))], len(symbols), "species", source_location
    )
    return map_types_to_elements(
        types[0], source.options.elements, source_location, first_type=1
    )


def _extract_cell(
    frame: FrameText, info: dict[str, Any], keys: dict[str, str]
) -> tuple[Any, np.ndarray]:
    """Return the cell, and the periodicity that it implies."""
    if frame.vector_lines:
        rows = [line.split()[1:] for line in frame.vector_lines]
        vectors = parse_rows(rows, 3, "VEC", frame.source_location)
        padding = np.zeros((max(3 - len(vectors), 0), 3))
        return np.vstack([vectors, padding]), np.arange(3) < len(vectors)
    for name in _CELL_KEYS:
        value = info.get(keys.get(name, ""))
        if isinstance(value, np.ndarray) and value.size == 9:
            return info.pop(keys[name]).reshape(3, 3), _PERIODIC
        if name == "lattice" and value is not None:  # the diagonal of the cell
            if np.size(value) != 3 or not isinstance(value, np.ndarray):
                problem = f"Lattice is {str(value)[:60]!r}, not 9 numbers"
                raise make_frame_error(frame.source_location, problem)
            return np.diag(info.pop(keys[name]).ravel()), _PERIODIC
    if "pbc" not in keys:
        for name in filter(_CELL_LIKE_KEY.fullmatch, keys):
            value = info[keys[name]]
            if isinstance(value, np.ndarray) and value.size in (3, 6, 9):
                raise InputError(
                    f"{frame.source_location}: the key {keys[name]} may hold a cell, "
                    'in an unknown form. Write the vectors as Lattice="9 numbers", or '
                    'mark a molecule with pbc="F F F".'
                )
    return None, _NON_PERIODIC


@lru_cache(maxsize=64)
def _parse_pbc(text: str) -> np.ndarray | None:
    words = re.findall(r"\w+", text.lower())
    if len(words) == 1 and re.fullmatch("[tf]{3}", words[0]):
        words = list(words[0])
    if len(words) not in (1, 3) or not all(word in _BOOLEANS for word in words):
        return None
    return np.full(3, [_BOOLEANS[word] for word in words])


def _matches_header(header: Header) -> bool:
    has_keys = re.match(r"\s*\d+\s*\n.*(?:Lattice|Properties)\s*=", header.text, re.I)
    name = get_uncompressed_name(header.path).lower()
    return bool(has_keys) or name.endswith((".xyz", ".extxyz"))


READER = FormatReader(
    "extxyz", _matches_header, read_extxyz, aliases=("xyz",), accepts_units=True
)
