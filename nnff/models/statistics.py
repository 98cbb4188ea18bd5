"""The statistics of a data set that a new model is initialized from."""

from typing import NamedTuple

import numpy as np

from nnff.basis.splines import INTERVAL_COUNT, compute_knots
from nnff.graph.structures import StructureBatch


class DatasetStatistics(NamedTuple):
    atomic_numbers: np.ndarray  # (element_count,) ascending
    cutoff: float  # Å
    min_pair_distances: np.ndarray  # (element_count, element_count) Å; inf if unseen
    sample: StructureBatch  # has every element
    reference_energies: np.ndarray  # (element_count,) eV
    energy_scale: float  # eV
    is_mixed: bool  # whether enough of the forces are in frames with unlike neighbors

    @property
    def element_count(self) -> int:
        return len(self.atomic_numbers)

    def compute_coordination(self, shell_ratio: float) -> float:
        """Return the mean count of neighbors within `shell_ratio` times the nearest."""
        sample, centers = self.sample, self.sample.center_indices
        distances = np.linalg.norm(sample.pair_vectors, axis=1)
        nearest = np.full(sample.center_count, np.inf)
        np.minimum.at(nearest, centers, distances)
        is_in_shell = distances < shell_ratio * nearest[centers]
        return np.count_nonzero(is_in_shell) / sample.center_count

    def compute_pair_densities(self) -> np.ndarray:
        """Return (pair_type_count, knot_count) the mean neighbor count at each knot."""
        knot_count = len(compute_knots(self.cutoff))
        distances = np.linalg.norm(self.sample.pair_vectors, axis=1)
        nearest_knots = (distances * (INTERVAL_COUNT / self.cutoff) + 1.5).astype(int)
        pair_counts = np.bincount(
            self.sample.get_pair_types(self.element_count) * knot_count + nearest_knots,
            minlength=self.element_count**2 * knot_count,
        )
        atom_counts = np.bincount(self.sample.species, minlength=self.element_count)
        center_counts = atom_counts.clip(min=1).repeat(self.element_count)
        return pair_counts.reshape(-1, knot_count) / center_counts[:, None]
