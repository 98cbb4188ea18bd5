"""Validation at the boundary: each frame passes through here once, then is trusted."""

from functools import lru_cache
from typing import Any

import numpy as np
from ase.data import chemical_symbols
from ase.stress import full_3x3_to_voigt_6_stress

from nnff.data.frames import Frame
from nnff.data.metadata import Metadata
from nnff.errors import InputError

MAX_ATOMS = 1_000_000  # in one frame
MAX_FRAMES = 100_000_000  # in one data set
MAX_LENGTH = 1e8  # Å; beyond it a double no longer resolves a bond to 1e-8 Å
MAX_LABEL = 1e15  # squares of labels stay finite, even in single precision
MIN_CELL_HEIGHT = 0.1  # Å; a thinner periodic cell has too many images to search
_NO_METADATA = Metadata()


def make_frame_error(source_location: str, problem: str) -> InputError:
    return InputError(f"{source_location}: {problem}. Correct or remove the frame.")


def check_atom_count(atom_count: int, source_location: str) -> None:
    if not 1 <= atom_count <= MAX_ATOMS:
        raise make_frame_error(
            source_location,
            f"{atom_count:,} atoms, but a frame holds from 1 to {MAX_ATOMS:,}",
        )


def check_frame_count(frame_count: int, source_location: str) -> None:
    if frame_count > MAX_FRAMES:
        raise InputError(
            f"{source_location}: more than the limit of {MAX_FRAMES:,} frames. Use a "
            "sample."
        )


def validate_array(
    value: Any,
    shape: tuple[int, ...],
    name: str,
    source_location: str,
    max_magnitude: float = MAX_LABEL,
) -> np.ndarray:
    """Return a float64 copy of `value`, which must hold finite numbers."""
    array = _convert_to_array(value, name, source_location)
    if array.shape != shape and not (shape == () and array.size == 1):
        raise make_frame_error(
            source_location, f"{name} has shape {array.shape}; expected {shape}"
        )
    array = array.astype(np.float64, order="C", subok=False)
    if not shape:
        array = array.reshape(())
    if (
        np.vdot(array, array) <= max_magnitude**2
    ):  # several times faster than the maximum
        return array
    magnitude = np.abs(array).max(initial=0)
    if not magnitude <= max_magnitude:
        actual = "NaN" if np.isnan(magnitude) else f"{magnitude:g}"
        raise make_frame_error(
            source_location,
            f"{name} holds {actual}, which is not a usable finite number",
        )
    return array


def validate_scalar(value: Any, name: str, source_location: str) -> float:
    if isinstance(value, float) and abs(value) <= MAX_LABEL:
        return float(value)
    return float(validate_array(value, (), name, source_location))


def validate_tensor(value: Any, name: str, source_location: str) -> np.ndarray:
    """Return xx yy zz yz xz xy of a tensor that has six or nine components."""
    components = _convert_to_array(value, name, source_location).ravel()
    if len(components) not in (6, 9):
        raise make_frame_error(
            source_location, f"{name} is {str(value)[:40]!r}, not 6 or 9 numbers"
        )
    components = validate_array(components, components.shape, name, source_location)
    if len(components) == 6:
        return components
    return full_3x3_to_voigt_6_stress(components.reshape(3, 3))


def build_frame(
    source_location: str,
    numbers: Any,
    positions: Any,
    cell: Any = None,
    pbc: Any = False,
    *,
    energy: Any = None,
    forces: Any = None,
    stress: Any = None,
    virial: Any = None,
    weight: Any = 1.0,
    config_type: str = "",
    metadata: Metadata = _NO_METADATA,
) -> Frame:
    """Return a validated frame that owns its arrays.

    `virial` is -volume · stress in eV, and is used where `stress` is None.
    """
    numbers = _validate_atomic_numbers(numbers, source_location)
    shape = (len(numbers), 3)
    positions = validate_array(
        positions, shape, "positions", source_location, MAX_LENGTH
    )
    if cell is None:
        cell = np.zeros((3, 3))
    else:
        cell = validate_array(cell, (3, 3), "the cell", source_location, MAX_LENGTH)
    pbc = np.array([pbc] * 3 if isinstance(pbc, bool) else pbc, dtype=bool)
    volume = compute_periodic_volume(cell, pbc, source_location)

    if energy is not None:
        energy = validate_scalar(energy, "energy", source_location)
    if forces is not None:
        forces = validate_array(forces, shape, "forces", source_location)
    if not volume:
        stress = None
    elif stress is not None:
        stress = validate_tensor(stress, "stress", source_location)
    elif virial is not None:
        stress = -validate_tensor(virial, "virial", source_location) / volume
    weight = validate_scalar(weight, "weight", source_location)
    if weight < 0:
        raise make_frame_error(source_location, f"the weight, {weight:g}, is negative")
    return Frame(
        numbers,
        positions,
        cell,
        pbc,
        energy=energy,
        forces=forces,
        stress=stress,
        weight=weight,
        config_type=config_type,
        source_location=source_location,
        metadata=metadata,
    )


def compute_periodic_volume(
    cell: np.ndarray, pbc: np.ndarray, source_location: str
) -> float:
    """Return the volume that a stress refers to, or 0 where there is none."""
    volume = _compute_volume(np.asarray(cell, float).tobytes(), tuple(pbc.tolist()))
    if volume is None:
        raise InputError(
            f"{source_location}: the frame is periodic, but its cell is missing or "
            'flat. Give the cell vectors, or mark a molecule with pbc="F F F".'
        )
    return volume


@lru_cache(maxsize=1)  # consecutive frames usually share their cell
def _compute_volume(cell_bytes: bytes, pbc: tuple[bool, ...]) -> float | None:
    if not any(pbc):
        return 0.0
    cell = np.frombuffer(cell_bytes).reshape(3, 3)
    volume = abs(float(np.linalg.det(cell)))
    # The height is the smallest singular value, which is at least 2 volume / |cell|².
    if 2 * volume > MIN_CELL_HEIGHT * np.vdot(cell, cell):
        return volume
    if np.linalg.svd(cell[list(pbc)], compute_uv=False)[-1] < MIN_CELL_HEIGHT:
        return None
    return volume if volume > MIN_CELL_HEIGHT**3 else 0.0


def _convert_to_array(value: Any, name: str, source_location: str) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:  # rows of unequal length
        array = np.array(None)
    if array.dtype.kind not in "iuf":
        raise make_frame_error(
            source_location, f"{name} is {str(value)[:40]!r}, not numbers"
        )
    return array


def _validate_atomic_numbers(value: Any, source_location: str) -> np.ndarray:
    numbers = _convert_to_array(value, "the atomic number", source_location).ravel()
    check_atom_count(len(numbers), source_location)
    for number in set(numbers.tolist()):
        if not 1 <= number < len(chemical_symbols) or number % 1:
            raise InputError(
                f"{source_location}: an atom has atomic number {number}, which is no "
                "element. Name its element, or remove dummy atoms."
            )
    return numbers.astype(np.int64)
