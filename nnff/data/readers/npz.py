"""NumPy archives as rMD17, sGDML (MD17, MD22) and NequIP lay them out."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nnff.data.checks import check_frame_count
from nnff.data.labels.finder import Record, label_records
from nnff.data.labels.keys import parse_label_key
from nnff.data.labels.stated_units import get_unit_subject
from nnff.data.readers.interface import FormatReader
from nnff.data.readers.text import decompress_file, translate_library_errors
from nnff.data.source import ReadResult, Source
from nnff.data.units import find_unit_factor, make_missing_units_error
from nnff.errors import InputError

# The accepted names of each array, in lower case and in order of preference.
_NAMES = {
    "numbers": ("nuclear_charges", "z", "atomic_numbers", "numbers"),
    "positions": ("coords", "r", "positions", "pos", "coordinates"),
    "cell": ("lattice", "cell", "cells", "box", "lattices"),
    "pbc": ("pbc", "pbcs"),
    "energy": ("energies", "e", "energy"),
    "forces": ("forces", "f", "force"),
}
_RMD17_UNITS = {"energy_unit": "kcal/mol", "length_unit": "angstrom"}


def read_npz(source: Source) -> Iterator[ReadResult]:
    arrays = _load_arrays(source)
    return label_records(_iterate_records(arrays, source), source)


def _load_arrays(source: Source) -> dict[str, np.ndarray]:
    essential_names = {name for names in _NAMES.values() for name in names}
    arrays = {}
    with (
        decompress_file(source.path) as path,
        translate_library_errors(source.name, "a NumPy archive of plain arrays"),
        np.load(path, allow_pickle=False) as archive,
    ):
        for name in archive:
            try:
                arrays[name] = np.asarray(archive[name])
            except ValueError:  # a pickled extra, such as a dict of settings
                if name.lower() in essential_names:
                    raise
    return arrays


def _iterate_records(arrays: dict[str, np.ndarray], source: Source) -> Iterator[Record]:
    keys = {name.lower(): name for name in arrays}
    roles = {
        role: next(keys[name] for name in names if name in keys)
        for role, names in _NAMES.items()
        if not keys.keys().isdisjoint(names)
    }
    if (
        "numbers" not in roles
        or "positions" not in roles
        or arrays[roles["positions"]].ndim != 3
    ):
        raise InputError(
            f"{source.name}: expected atomic numbers (z) and positions (R) of shape "
            f"(frames, atoms, 3). Found: {', '.join(arrays) or 'nothing'}. Convert it "
            "to extended XYZ."
        )
    positions = arrays[roles["positions"]]
    frame_count = len(positions)
    check_frame_count(frame_count, source.name)

    def broadcast_array(
        role: str, shape: tuple[int, ...], default: Any = None
    ) -> np.ndarray:
        array = arrays[roles[role]] if role in roles else default
        if role == "cell" and array.shape[-1:] == (9,):
            array = array.reshape(*array.shape[:-1], 3, 3)
        is_valid = array.shape in (shape, (1, *shape), (frame_count, *shape))
        if not is_valid or array.dtype.kind not in "biuf":
            raise InputError(
                f"{source.name}: {roles[role]} is {array.dtype} of shape "
                f"{array.shape}; expected numbers of shape {shape} or "
                f"{(frame_count, *shape)}."
            )
        return np.broadcast_to(array, (frame_count, *shape))

    numbers = broadcast_array("numbers", positions.shape[1:2])
    cells = broadcast_array("cell", (3, 3), np.zeros((3, 3)))
    if roles.get("cell") == "lattice" and arrays["lattice"].shape == (3, 3):
        cells = cells.transpose(0, 2, 1)  # sGDML's vectors are columns
    pbc = broadcast_array("pbc", (3,), np.full(3, cells.any()))
    labels = _find_labels(arrays, roles, source)
    units = _find_units(arrays, roles, source)
    for index in range(frame_count):
        info = {name: array[index] for name, array in labels.items()} | units
        yield Record(
            numbers[index], positions[index], cells[index], pbc[index], info, {}
        )


def _find_labels(
    arrays: dict[str, np.ndarray], roles: dict[str, str], source: Source
) -> dict[str, np.ndarray]:
    """Prefer the usual array of a label: rMD17 also has superseded `old_forces`."""
    named_keys = {key.lower() for key in source.labels.keys.values()}
    labels = {}
    for name, array in arrays.items():
        key = parse_label_key(name)
        if name.lower() in named_keys or (key and key.quantity not in roles):
            labels[name] = array
    for label in ("energy", "forces"):
        if label in roles and label not in source.labels.keys:
            labels[label] = arrays[roles[label]]
    for name, array in labels.items():
        if array.shape[:1] != arrays[roles["positions"]].shape[:1]:
            raise InputError(
                f"{source.name}: {roles.get(name, name)} has shape {array.shape}, for "
                f"{len(arrays[roles['positions']])} frames. Write the archive again."
            )
    return labels


def _find_units(
    arrays: dict[str, np.ndarray], roles: dict[str, str], source: Source
) -> dict[str, str]:
    units = {}
    for name, array in arrays.items():
        if get_unit_subject(name) is not None and array.size == 1:
            value = array.item()
            units[name] = (
                value.decode(errors="replace")
                if isinstance(value, bytes)
                else str(value)
            )
    # sGDML stores any text that its user gives, even none.
    for name, quantity in (("e_unit", "energy"), ("r_unit", "length")):
        if name in units and find_unit_factor(units[name], quantity) is None:
            del units[name]
    if source.units is not None or any(
        get_unit_subject(name) in ("", "energy") for name in units
    ):
        return units
    if (roles["numbers"], roles["positions"]) == ("nuclear_charges", "coords"):
        return _RMD17_UNITS | units
    raise make_missing_units_error(source.name)


READER = FormatReader(
    "npz",
    lambda header: header.magic.startswith(b"PK\x03\x04"),
    read_npz,
    accepts_units=True,
)
