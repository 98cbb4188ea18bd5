"""Constraints in extended XYZ: ASE's column `move_mask`, and JSON for all others."""

import copy
from typing import Any

import numpy as np

from nnff.data.checks import make_frame_error, validate_array
from nnff.data.frames import Frame

CONSTRAINTS_KEY = "ase_constraints"


def split_constraints(frame: Frame) -> tuple[np.ndarray | None, list[dict[str, Any]]]:
    """Return the column `move_mask`, and the constraints that it leaves out."""
    movable = np.ones((len(frame.numbers), 3), dtype=bool)
    others = []
    for constraint in frame.metadata.constraints:
        arguments = constraint["kwargs"]
        if constraint["name"] == "FixAtoms":
            movable[arguments["indices"]] = False
        elif constraint["name"] == "FixCartesian":
            movable[arguments["a"]] &= ~np.array(arguments["mask"], dtype=bool)
        else:
            others.append(constraint)
    if movable.all():
        return None, others
    is_isotropic = (movable == movable[:, :1]).all()
    return movable[:, 0] if is_isotropic else movable, others


def extract_constraints(
    arrays: dict[str, np.ndarray], info: dict[str, Any], source_location: str
) -> tuple[dict[str, Any], ...]:
    """Remove the constraints from a frame's columns and keys, and return them."""
    constraints = []
    if CONSTRAINTS_KEY in info:
        others = info.pop(CONSTRAINTS_KEY)
        if not isinstance(others, list) or not all(map(_is_constraint, others)):
            problem = f"{CONSTRAINTS_KEY} is not a list of constraints"
            raise make_frame_error(source_location, problem)
        constraints += copy.deepcopy(others)
    if "move_mask" in arrays:
        mask = arrays.pop("move_mask")
        mask = mask.astype(int) if mask.dtype == bool else mask
        shape = (len(mask), 3) if mask.ndim > 1 else (len(mask),)
        is_fixed = validate_array(mask, shape, "move_mask", source_location) == 0
        is_fixed = np.broadcast_to(is_fixed.reshape(len(mask), -1), (len(mask), 3))
        for axes in sorted(set(map(tuple, is_fixed[is_fixed.any(axis=1)].tolist()))):
            indices = np.flatnonzero((is_fixed == axes).all(axis=1)).tolist()
            if all(axes):
                constraints.append({"name": "FixAtoms", "kwargs": {"indices": indices}})
            else:
                arguments = {"a": indices, "mask": list(axes)}
                constraints.append({"name": "FixCartesian", "kwargs": arguments})
    return tuple(constraints)


def _is_constraint(item: Any) -> bool:
    """Whether `item` describes a constraint that `move_mask` cannot express."""
    if not isinstance(item, dict) or not isinstance(item.get("kwargs"), dict):
        return False
    return item.get("name") not in ("FixAtoms", "FixCartesian", None)
