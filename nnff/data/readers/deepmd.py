"""DeePMD systems as raw text, npy or HDF5, alone or many together.

These are bare arrays, read here one frame at a time. dpdata loads a whole system, and
puts labels on the wrong frames where only some of its sets have them.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from nnff.data.checks import build_frame, check_atom_count, make_frame_error
from nnff.data.elements import map_types_to_elements
from nnff.data.frames import Frame
from nnff.data.readers.interface import FormatReader
from nnff.data.readers.nnff_store import HDF5_MAGIC
from nnff.data.readers.text import (
    check_last_number,
    decompress_file,
    iterate_library_items,
    make_truncation_error,
    open_text,
    parse_rows,
    translate_library_errors,
)
from nnff.data.source import Source
from nnff.errors import InputError

_ARRAY_NAMES = ("coord", "box", "energy", "force", "virial", "real_atom_types")
_HDF5_ROWS_PER_READ = 64
# The arrays of one set.NNN, each with one row per frame.
FrameSet = Mapping[str, Iterable[np.ndarray]]


class _System(NamedTuple):
    name: str
    types: np.ndarray
    type_names: Sequence[str]
    is_periodic: bool
    sets: Iterable[FrameSet]


def read_deepmd(source: Source) -> Iterator[Frame]:
    iterate_systems = (
        _iterate_directories if source.path.is_dir() else _iterate_hdf5_groups
    )
    for system in iterate_systems(source.path):
        yield from _read_system(system, source.options.elements)


def _iterate_directories(path: Path) -> Iterator[_System]:
    """Yield the system in `path`, or else every system below it."""
    directories = list(_find_system_directories(path, set()))
    if not directories:
        raise InputError(
            f"{path}: the directory holds no DeePMD system (no type.raw). For other "
            f"formats name the files, as in {path / '*.xyz'}."
        )
    for directory in directories:
        words = _read_words(directory / "type.raw")
        type_map = directory / "type_map.raw"
        yield _System(
            str(directory),
            types=parse_rows([words], len(words), "type.raw", str(directory))[0],
            type_names=_read_words(type_map) if type_map.exists() else [],
            is_periodic=not (directory / "nopbc").exists(),
            sets=_iterate_sets(directory),
        )


def _find_system_directories(directory: Path, visited: set[Path]) -> Iterator[Path]:
    if (directory / "type.raw").exists():
        yield directory
    elif directory.resolve() not in visited:  # links may form a loop
        visited.add(directory.resolve())
        for child in sorted(directory.iterdir()):
            if child.is_dir() and not child.name.startswith("."):
                yield from _find_system_directories(child, visited)


def _read_words(path: Path) -> list[str]:
    with open_text(path) as file:
        return file.read().split()


def _iterate_sets(directory: Path) -> Iterator[FrameSet]:
    # Where raw files were converted in place, DeePMD trains on the sets.
    set_directories = sorted(path for path in directory.glob("set.*") if path.is_dir())
    for set_directory in set_directories:
        paths = {name: set_directory / f"{name}.npy" for name in _ARRAY_NAMES}
        yield {name: _map_npy(path) for name, path in paths.items() if path.exists()}
    if not set_directories:
        paths = {name: directory / f"{name}.raw" for name in _ARRAY_NAMES}
        yield {
            name: _iterate_raw_rows(path)
            for name, path in paths.items()
            if path.exists()
        }


def _map_npy(path: Path) -> np.ndarray:
    with translate_library_errors(str(path), "a plain NumPy array"):
        return np.atleast_1d(np.load(path, mmap_mode="r", allow_pickle=False))


def _iterate_raw_rows(path: Path) -> Iterator[np.ndarray]:
    previous_line = ""
    with open_text(path) as file:
        for frame_index, line in enumerate(filter(str.strip, file)):
            source_location = f"{path}, frame {frame_index}"
            check_last_number([previous_line, line], source_location)
            words = line.split()
            yield parse_rows([words], len(words), "the line", source_location)
            previous_line = line


def _iterate_hdf5_groups(path: Path) -> Iterator[_System]:
    with decompress_file(path) as plain_path:
        with translate_library_errors(str(path), "HDF5"):
            file = h5py.File(plain_path, "r", driver="stdio", locking=False)
            members: list[str] = []
            file.visit(members.append)  # follows no links to other files
        with file:
            groups = [
                m.removesuffix("type.raw")
                for m in members
                if Path(m).name == "type.raw"
            ]
            if not groups:
                raise InputError(
                    f"{path}: this HDF5 file is neither a store of frames nor DeePMD "
                    "data. If it is a model, give the data instead."
                )
            for group in groups:
                name = f"{path}#{group.rstrip('/')}" if group else str(path)
                with translate_library_errors(name, "HDF5"):
                    system = _open_hdf5_system(file[group or "/"], name)
                yield system


def _open_hdf5_system(group: h5py.Group, name: str) -> _System:
    check_atom_count(group["type.raw"].size, name)
    sets = [
        {
            array: iterate_library_items(
                _iterate_hdf5_rows(member[f"{array}.npy"]), name, "HDF5"
            )
            for array in _ARRAY_NAMES
            if f"{array}.npy" in member
        }
        for key, member in sorted(group.items())
        if key.startswith("set.")
    ]
    return _System(
        name,
        types=np.ravel(group["type.raw"]).astype(float),
        type_names=list(group["type_map.raw"].asstr())
        if "type_map.raw" in group
        else [],
        is_periodic="nopbc" not in group,
        sets=sets,
    )


def _iterate_hdf5_rows(table: h5py.Dataset) -> Iterator[np.ndarray]:
    for start in range(0, len(table), _HDF5_ROWS_PER_READ):
        yield from table[start : start + _HDF5_ROWS_PER_READ]


def _read_system(system: _System, elements: str | None) -> Iterator[Frame]:
    atom_count = len(system.types)
    check_atom_count(atom_count, system.name)
    shapes = {
        "coord": (atom_count, 3),
        "box": (3, 3),
        "energy": (),
        "force": (atom_count, 3),
        "virial": (3, 3),
        "real_atom_types": (atom_count,),
    }
    frame_index = 0
    for frame_set in system.sets:
        arrays = {
            n: rows for n, rows in frame_set.items() if system.is_periodic or n != "box"
        }
        if "coord" not in arrays or (system.is_periodic and "box" not in arrays):
            raise InputError(
                f"{system.name}: coord or box is missing. Supply it, or mark a system "
                "without a cell by an empty file nopbc."
            )
        for rows in zip_longest(*arrays.values()):
            source_location = f"{system.name}, frame {frame_index}"
            values = {
                name: _reshape_row(row, shapes[name], name, source_location)
                for name, row in zip(arrays, rows, strict=True)
            }
            # In the mixed layout each frame has its own types, and -1 is padding.
            types = values.get("real_atom_types", system.types)
            is_real = types != -1
            yield build_frame(
                source_location,
                map_types_to_elements(
                    types[is_real],
                    elements,
                    source_location,
                    type_names=system.type_names,
                ),
                values["coord"][is_real],
                values.get("box"),
                system.is_periodic,
                energy=values.get("energy"),
                forces=values["force"][is_real] if "force" in values else None,
                virial=values.get("virial"),
            )
            frame_index += 1


def _reshape_row(
    row: np.ndarray | None, shape: tuple[int, ...], name: str, source_location: str
) -> np.ndarray:
    if row is None:
        raise make_truncation_error(
            source_location, f"{name} has fewer frames than the other arrays"
        )
    row = np.asarray(row)
    if row.size != math.prod(shape) or row.dtype.kind not in "iuf":
        raise make_frame_error(
            source_location,
            f"{name} has {row.size} values, not {math.prod(shape)} numbers. It may be "
            "cut off, or not match type.raw",
        )
    return row.reshape(shape)


READER = FormatReader(
    "deepmd",
    lambda header: header.path.is_dir() or header.magic.startswith(HDF5_MAGIC),
    read_deepmd,
)
