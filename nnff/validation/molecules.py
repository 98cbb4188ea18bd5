"""The bonds of a molecule, and its relaxed bond lengths and harmonic frequencies."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from ase import Atoms, units
from ase.calculators.calculator import BaseCalculator
from ase.neighborlist import natural_cutoffs, neighbor_list
from ase.vibrations import VibrationsData
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from nnff.validation.ensemble import Ensemble, compute_std
from nnff.validation.relaxation import attach_calculator

DISPLACEMENT = 0.005  # Å
BOND_LENGTH_FACTOR = 1.2  # times the sum of the covalent radii
MIN_STIFFNESS = 0.01  # eV/Å²; softer modes do not count towards a bond length's std


@dataclass(frozen=True)
class MolecularProperties:
    bonds: np.ndarray  # (bond_count, 2) atom indices
    bond_lengths: np.ndarray  # (bond_count,) Å
    bond_lengths_std: np.ndarray | None
    frequencies: np.ndarray  # (3N - 6 or 3N - 5,) 1/cm; a negative one is imaginary
    frequencies_std: np.ndarray | None


def find_bonds(atoms: Atoms) -> np.ndarray:
    """Return the (bond_count, 2) indices of bonded atoms, the lower index first."""
    cutoffs = natural_cutoffs(atoms, mult=BOND_LENGTH_FACTOR)
    pairs = np.column_stack(neighbor_list("ij", atoms, cutoffs))
    return np.unique(pairs[pairs[:, 0] < pairs[:, 1]], axis=0)


class Rotor(NamedTuple):
    """A bond that is in no ring, and has further atoms on both sides."""

    first: int  # atom indices
    second: int
    is_rotated: np.ndarray  # (atom_count,) whether an atom is on the side of `second`

    def rotate_fragment(self, molecule: Atoms, angle: float) -> Atoms:
        """Return a copy with one side rotated about the bond by `angle` degrees."""
        fragment, twisted = molecule[self.is_rotated], molecule.copy()
        center = molecule.positions[self.first]
        fragment.rotate(angle, molecule.positions[self.second] - center, center=center)
        twisted.positions[self.is_rotated] = fragment.positions
        return twisted


def label_fragments(bonds: np.ndarray, atom_count: int) -> np.ndarray:
    """Return the (atom_count,) index of each atom's connected component."""
    graph = coo_array((np.ones(len(bonds)), bonds.T), (atom_count, atom_count))
    return connected_components(graph, directed=False)[1]


def iterate_rotors(molecule: Atoms) -> Iterator[Rotor]:
    bonds = find_bonds(molecule)
    for bond_index, (first, second) in enumerate(bonds):
        fragments = label_fragments(np.delete(bonds, bond_index, axis=0), len(molecule))
        fixed, rotated = (fragments == fragments[end] for end in (first, second))
        if not fixed[second] and fixed.sum() > 1 and rotated.sum() > 1:
            yield Rotor(first, second, rotated)


def compute_molecular_properties(
    calculator: BaseCalculator, molecule: Atoms, ensemble: Ensemble | None = None
) -> MolecularProperties:
    bonds, hessian = find_bonds(molecule), compute_hessian(calculator, molecule)
    compliance = np.linalg.pinv(
        hessian, rcond=MIN_STIFFNESS / max(abs(hessian).max(), 1), hermitian=True
    )

    def measure_bonds(positions: np.ndarray) -> np.ndarray:
        return np.linalg.norm(positions[bonds[:, 0]] - positions[bonds[:, 1]], axis=1)

    def measure_bonds_after_newton_step(member: BaseCalculator) -> np.ndarray:
        forces = attach_calculator(molecule, member).get_forces()
        step = (compliance @ forces.ravel()).reshape(-1, 3)
        return measure_bonds(molecule.positions + step)

    def compute_member_frequencies(member: BaseCalculator) -> np.ndarray:
        return _compute_frequencies(molecule, compute_hessian(member, molecule))

    return MolecularProperties(
        bonds=bonds,
        bond_lengths=measure_bonds(molecule.positions),
        bond_lengths_std=compute_std(ensemble, measure_bonds_after_newton_step),
        frequencies=_compute_frequencies(molecule, hessian),
        frequencies_std=compute_std(ensemble, compute_member_frequencies),
    )


def compute_hessian(calculator: BaseCalculator, atoms: Atoms) -> np.ndarray:
    """Return the (3N, 3N) second derivatives of the energy, eV/Å²."""
    displaced = attach_calculator(atoms, calculator)

    def compute_forces(step: np.ndarray) -> np.ndarray:
        displaced.positions = atoms.positions + step.reshape(-1, 3)
        return displaced.get_forces().ravel()

    steps = DISPLACEMENT * np.eye(3 * len(atoms))
    rows = np.array([compute_forces(-step) - compute_forces(step) for step in steps])
    return (rows + rows.T) / (4 * DISPLACEMENT)


def _compute_frequencies(molecule: Atoms, hessian: np.ndarray) -> np.ndarray:
    """Return the frequencies without those of translation and rotation."""
    energies = VibrationsData.from_2d(molecule, hessian).get_energies()
    frequencies = (energies.real - energies.imag) / units.invcm
    moments = molecule.get_moments_of_inertia()
    rigid_mode_count = 3 + np.count_nonzero(moments > 1e-4 * max(moments.max(), 1))
    return np.sort(frequencies[np.argsort(abs(frequencies))[rigid_mode_count:]])
