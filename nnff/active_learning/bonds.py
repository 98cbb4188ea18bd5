"""Covalent bonds, and geometries of a molecule that preserve them without a model."""

from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from ase.neighborlist import natural_cutoffs, neighbor_list

from nnff.validation.cells import open_vacuum_directions
from nnff.validation.molecules import BOND_LENGTH_FACTOR, iterate_rotors

NONMETALS = {1, 2, 5, 6, 7, 8, 9, 10, 15, 16, 17, 18, 33, 34, 35, 36, 52, 53, 54, 86}
# A bond below this fraction of the sum of the covalent radii is a multiple bond.
MIN_SINGLE_BOND_RATIO = 0.93
# A torsion may bring two atoms within this much more than their covalent radii, in Å.
MIN_CONTACT_GAP = 1.1
# The std of a bond's strain at 1000 K, and of an atom's other displacements, in Å.
THERMAL_STRAIN, THERMAL_DISPLACEMENT = 0.04, 0.09
PROJECTION_STEP_COUNT = 30


class CovalentBonds(NamedTuple):
    """The bonds between nonmetals. Each is listed in both directions."""

    first: np.ndarray  # (bond_count,) atom indices
    second: np.ndarray
    shifts: np.ndarray  # (bond_count, 3) in lattice vectors
    lengths: np.ndarray  # (bond_count,) Å

    def compute_vectors(self, atoms: Atoms) -> np.ndarray:
        vectors = atoms.positions[self.second] - atoms.positions[self.first]
        return vectors + self.shifts @ atoms.cell.array

    def compute_max_strain(self, atoms: Atoms) -> float:
        lengths = np.linalg.norm(self.compute_vectors(atoms), axis=1)
        return float(abs(lengths / self.lengths - 1).max(initial=0))


def find_covalent_bonds(atoms: Atoms) -> CovalentBonds:
    radii = natural_cutoffs(atoms, mult=BOND_LENGTH_FACTOR)
    bonds = CovalentBonds(*neighbor_list("ijSd", atoms, radii))
    is_nonmetal = np.isin(atoms.numbers, list(NONMETALS))
    is_covalent = is_nonmetal[bonds.first] & is_nonmetal[bonds.second]
    return CovalentBonds(*(column[is_covalent] for column in bonds))


def is_molecule(atoms: Atoms) -> bool:
    """Whether `atoms` is unconstrained, covalently bonded, and surrounded by vacuum."""
    if atoms.constraints or open_vacuum_directions(atoms).pbc.any():
        return False
    return len(find_covalent_bonds(atoms).lengths) > 0


def create_conformer(molecule: Atoms, rng: np.random.Generator) -> Atoms:
    """Rotate about each single bond by a random angle, unless atoms would overlap.

    Short dynamics does not cross a torsional barrier of many kT.
    """
    whole = atoms = open_vacuum_directions(molecule)
    radii = covalent_radii[whole.numbers]
    radius_sums, distances = np.add.outer(radii, radii), whole.get_all_distances()
    is_single = distances > MIN_SINGLE_BOND_RATIO * radius_sums
    min_distances = np.minimum(radius_sums + MIN_CONTACT_GAP, 0.99 * distances)
    for rotor in iterate_rotors(whole):
        if is_single[rotor.first, rotor.second]:
            twisted = rotor.rotate_fragment(atoms, rng.uniform(0, 360))
            if (twisted.get_all_distances() >= min_distances).all():
                atoms = twisted
    conformer = molecule.copy()
    conformer.positions += atoms.positions - whole.positions
    return conformer


def displace_molecule(
    molecule: Atoms, amplitude: float, rng: np.random.Generator
) -> Atoms:
    """Return a copy with `amplitude` times the thermal displacements of 1000 K.

    Angles are much softer than bonds, so the lengths are projected onto their own
    random targets.
    """
    bonds, atoms = find_covalent_bonds(molecule), molecule.copy()
    bonds = CovalentBonds(*(column[bonds.first < bonds.second] for column in bonds))
    strains = THERMAL_STRAIN * rng.normal(size=len(bonds.lengths)).clip(-2, 2)
    targets = bonds.lengths * (1 + amplitude * strains)
    noise = rng.normal(size=(len(atoms), 3)).clip(-2, 2)
    atoms.positions += amplitude * THERMAL_DISPLACEMENT * noise
    for _ in range(PROJECTION_STEP_COUNT):
        vectors = bonds.compute_vectors(atoms)
        excess = 1 - targets / np.linalg.norm(vectors, axis=1)
        steps = excess[:, None] * vectors / 4  # stable for any usual valence
        np.add.at(atoms.positions, bonds.first, steps)
        np.subtract.at(atoms.positions, bonds.second, steps)
    return atoms
