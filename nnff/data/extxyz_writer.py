"""Formatting a frame as extended XYZ. ASE's writer would round to eight decimals."""

import json
import re
from typing import Any

import numpy as np
from ase.data import chemical_symbols
from ase.io.extxyz import key_val_str_to_dict
from ase.stress import voigt_6_to_full_3x3_stress

from nnff.data.extxyz_constraints import CONSTRAINTS_KEY, split_constraints
from nnff.data.frames import Frame
from nnff.data.labels.stress_check import HIGH_STRESS

_COLUMN_TYPES = {"f": "R", "i": "I", "u": "I", "b": "L", "U": "S"}
_PLAIN_NAME = re.compile(r"[\w.+/()-]+", re.ASCII)
_PLAIN_TEXT = re.compile(r"[\w .+/:()-]+", re.ASCII)


def format_frame(frame: Frame) -> str:
    """Return the frame's lines, with every digit of each number."""
    columns = {"pos": frame.positions}
    if frame.forces is not None:
        columns["forces"] = frame.forces
    for name, array in frame.metadata.arrays.items():
        columns[re.sub(r"[^\w.+/()-]", "_", name, flags=re.ASCII)] = array
    info = _collect_info(frame)
    move_mask, other_constraints = split_constraints(frame)
    if move_mask is not None:
        columns["move_mask"] = move_mask
    if other_constraints:
        info[CONSTRAINTS_KEY] = other_constraints

    properties = "species:S:1"
    words = [[f"{chemical_symbols[number]:2}" for number in frame.numbers.tolist()]]
    for name, array in columns.items():
        table = array.reshape(len(array), -1)
        if table.size:
            properties += f":{name}:{_COLUMN_TYPES[table.dtype.kind]}:{table.shape[1]}"
            words += map(_format_words, table.T)

    pairs = [f"Lattice={_format_value(frame.cell.ravel())}"] if frame.cell.any() else []
    pairs.append(f"Properties={properties}")
    for name, value in info.items():
        key = name if _PLAIN_NAME.fullmatch(name) else json.dumps(name)
        pairs.append(f"{key}={_format_value(value)}")
    rows = "\n".join(map(" ".join, zip(*words, strict=True)))
    return f"{len(frame.numbers)}\n{' '.join(pairs)}\n{rows}\n"


def _collect_info(frame: Frame) -> dict[str, Any]:
    info: dict[str, Any] = {}
    if frame.energy is not None:
        info["energy"] = float(frame.energy)
    if frame.stress is not None:
        info["stress"] = voigt_6_to_full_3x3_stress(frame.stress).ravel()
        if np.abs(frame.stress).max() > HIGH_STRESS:
            info["stress_unit"] = "eV/angstrom3"  # or it could be taken for GPa
    if frame.weight != 1:
        info["weight"] = float(frame.weight)
    if frame.config_type:
        info["config_type"] = frame.config_type
    return {**info, **frame.metadata.info, "pbc": frame.pbc}


def _format_words(values: np.ndarray) -> list[str]:
    if values.dtype.kind == "b":
        return ["T" if value else "F" for value in values.tolist()]
    if values.dtype.kind == "U":
        return ["_".join(value.split()) or "_" for value in values.tolist()]
    return list(map(repr, values.tolist()))


def _format_value(value: Any) -> str:
    """Spell `value` so that ASE reads it back with the same type."""
    if isinstance(value, str):
        if _PLAIN_TEXT.fullmatch(value) and "_JSON" not in value:
            text = f'"{value}"' if " " in value else value
            if isinstance(key_val_str_to_dict(f"key={text}")["key"], str):
                return text
    elif isinstance(value, int | float | np.generic):
        return _format_words(np.array([value]))[0]
    elif isinstance(value, np.ndarray):
        if value.ndim == 1 and len(value) > 1 and value.dtype.kind != "U":
            return f'"{" ".join(_format_words(value))}"'
        value = value.tolist()
    return json.dumps(f"_JSON {json.dumps(value)}")
