"""Standard cells, supercells and vacuum."""

import warnings

import numpy as np
import spglib
from ase import Atoms

SYMMETRY_TOLERANCE = 0.02  # Å
MIN_VACUUM = 6.0  # Å; a periodic direction with such a gap is treated as open


def get_cell_heights(atoms: Atoms) -> np.ndarray:
    """Return the (3,) distances between opposite faces of the cell, Å."""
    return 1 / atoms.cell.complete().reciprocal().lengths()


def get_repeats(atoms: Atoms, min_height: float) -> np.ndarray:
    """Return the smallest (3,) repeats that make every height at least `min_height`."""
    return np.ceil(min_height / get_cell_heights(atoms) - 1e-6).astype(int)


def scale_structure(atoms: Atoms, factor: float) -> Atoms:
    """Return a copy with every length multiplied by `factor`."""
    scaled = atoms.copy()
    scaled.set_cell(atoms.cell.array * factor)
    scaled.positions = atoms.positions * factor
    return scaled


def open_vacuum_directions(atoms: Atoms) -> Atoms:
    """Return a copy that is whole and not periodic across each gap of MIN_VACUUM.

    A molecule or a slab from a plane-wave code is periodic only by convention.
    """
    atoms = atoms.copy()
    for axis in np.flatnonzero(atoms.pbc):
        coordinates = atoms.get_scaled_positions(wrap=False)[:, axis]
        wrapped = np.sort(coordinates % 1)
        gaps = np.diff(wrapped, append=wrapped[0] + 1)
        if gaps.max() * get_cell_heights(atoms)[axis] >= MIN_VACUUM:
            gap_center = wrapped[gaps.argmax()] + gaps.max() / 2
            images = np.floor(coordinates - gap_center)
            atoms.positions -= images[:, None] * atoms.cell[axis]
            atoms.pbc[axis] = False
    return atoms


def standardize_cell(crystal: Atoms, *, primitive: bool) -> Atoms:
    """Return the primitive or the conventional cell, in the standard orientation."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of its error reporting
        standard = spglib.standardize_cell(
            (crystal.cell.array, crystal.get_scaled_positions(), crystal.numbers),  # type: ignore[arg-type]
            to_primitive=primitive,
            symprec=SYMMETRY_TOLERANCE,
        )
    if standard is None:  # atoms closer than the tolerance
        return crystal.copy()
    cell, scaled_positions, numbers = standard
    return Atoms(numbers, scaled_positions=scaled_positions, cell=cell, pbc=True)
