"""What makes a structure unphysical, judged by what training saw."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from ase import Atoms

from nnff.data.neighbors import PairFinder

ENERGY_TOLERANCE = 0.05  # eV/atom
COLLAPSED_DISTANCE_RATIO = 0.75  # of the shortest distance in training


@dataclass(frozen=True)
class Failure:
    check: str  # the name of the check that found it
    reason: str
    atoms: Atoms  # with no labels


@dataclass(frozen=True)
class Check:
    name: str
    trial_count: int
    failures: tuple[Failure, ...]


@dataclass(frozen=True)
class PhysicalBounds:
    atomic_numbers: np.ndarray  # (element_count,) ascending
    min_distances: np.ndarray  # (element_count, element_count) in training, Å
    min_site_energies: np.ndarray  # (element_count,) in training, eV; -inf if unknown
    # As `ExtrapolationGuard.count_undetermined_atoms`; None if the model has no guard.
    count_undetermined_atoms: Callable[[np.ndarray], np.ndarray] | None = None

    def get_species(self, atoms: Atoms) -> np.ndarray:
        return self.atomic_numbers.searchsorted(atoms.numbers)

    def has_undetermined_energy(self, atoms: Atoms) -> bool:
        """Return whether the energy of this composition has an unknown offset."""
        if self.count_undetermined_atoms is None:
            return False
        counts = np.bincount(
            self.get_species(atoms), minlength=len(self.atomic_numbers)
        )
        return bool(self.count_undetermined_atoms(counts[None])[0] > 0)

    def is_unseen_element(self, atoms: Atoms) -> bool:
        """Return whether `atoms` is one element that training had only in compounds."""
        return len(set(atoms.numbers)) == 1 and self.has_undetermined_energy(atoms)

    def compute_min_distance_ratio(self, atoms: Atoms) -> float:
        """Return the least ratio of a distance to `min_distances`, or 2 if larger."""
        pair_finder = PairFinder(2 * self.min_distances.max())
        pairs = pair_finder.find(atoms.positions, atoms.cell.array, atoms.pbc)
        species = self.get_species(atoms)
        limits = self.min_distances[species[pairs.centers], species[pairs.neighbors]]
        return float((np.linalg.norm(pairs.vectors, axis=1) / limits).min(initial=2))

    def diagnose_energy(self, atoms: Atoms, energy: float) -> str:
        """Return why the total `energy` is unphysical, or an empty string."""
        bound = self.min_site_energies[self.get_species(atoms)].mean()
        depth = bound - energy / len(atoms)
        if depth > ENERGY_TOLERANCE and not self.has_undetermined_energy(atoms):
            return f"{depth:.3f} eV/atom below the lowest site energies in training"
        return ""

    def diagnose_structure(self, atoms: Atoms) -> str:
        """Return why `atoms`, which has a calculator, is unphysical at no pressure."""
        ratio = self.compute_min_distance_ratio(atoms)
        if ratio < COLLAPSED_DISTANCE_RATIO:
            return f"a pair is at {ratio:.2f} of its shortest distance in training"
        return self.diagnose_energy(atoms, atoms.get_potential_energy())
