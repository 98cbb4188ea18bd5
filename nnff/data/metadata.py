"""What a structure carries besides geometry and labels: the inputs of a DFT run.

Training ignores it. It is kept so that frames are written out as they came in.
"""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ase import Atoms
from ase.constraints import dict2constraint
from ase.io import jsonio


@dataclass(frozen=True, eq=False)
class Metadata:
    """Plain values only, so that every one of them can be stored."""

    info: Mapping[str, Any] = field(default_factory=dict)  # charge, spin, ...
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)  # one row per atom
    constraints: tuple[dict[str, Any], ...] = ()  # as ASE's `todict` gives them

    def __bool__(self) -> bool:
        return bool(self.info or self.arrays or self.constraints)

    @property
    def nbytes(self) -> int:
        """The approximate size in memory."""
        item_count = len(self.info) + len(self.arrays) + 4 * len(self.constraints)
        return 200 * item_count + sum(array.nbytes for array in self.arrays.values())

    def apply_to(self, atoms: Atoms) -> None:
        atoms.info.update(copy.deepcopy(self.info))
        for name, array in self.arrays.items():
            atoms.set_array(name, array)
        atoms.set_constraint([dict2constraint(item) for item in self.constraints])

    def to_json(self) -> str:
        """Return "" for empty metadata."""
        if not self:
            return ""
        arrays = {name: array.tolist() for name, array in self.arrays.items()}
        return jsonio.encode([dict(self.info), arrays, self.constraints])

    @classmethod
    def from_json(cls, text: str) -> "Metadata":
        if not text:
            return cls()
        info, arrays, constraints = json.loads(text, object_hook=jsonio.object_hook)
        arrays = {name: np.array(rows) for name, rows in arrays.items()}
        return cls(info, arrays, tuple(constraints))


def copy_plain_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return copies of the values that JSON can hold, and omit all others."""
    copies: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, str | int | float):
            copies[name] = value
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biufU":
            copies[name] = value.copy()
        elif isinstance(value, np.ndarray) and value.dtype.kind == "O":
            if all(isinstance(item, str) for item in value.flat):
                copies[name] = value.astype(str)
        elif isinstance(value, list | tuple | dict):
            try:
                copies[name] = json.loads(json.dumps(value, default=_convert_to_list))
            except (TypeError, ValueError):
                continue
    return copies


def describe_constraints(atoms: Atoms) -> tuple[dict[str, Any], ...]:
    """Return the constraints of `atoms` that ASE can serialize."""
    descriptions = {}
    for index, constraint in enumerate(atoms.constraints):
        try:
            descriptions[str(index)] = constraint.todict()
        except (AttributeError, NotImplementedError):  # a user's own class
            continue
    return tuple(copy_plain_values(descriptions).values())


def _convert_to_list(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} is not JSON serializable")
