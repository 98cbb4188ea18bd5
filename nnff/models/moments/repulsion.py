"""Below the shortest training distance, ZBL repulsion replaces the learned energy."""

from dataclasses import dataclass

import numpy as np
from ase.data import covalent_radii
from ase.units import Bohr, Hartree

from nnff.basis.splines import compute_knots, compute_smoothstep

# The universal screening function of Ziegler, Biersack and Littmark (1985).
_SCREENING_AMPLITUDES = np.array([0.18175, 0.50986, 0.28022, 0.02817])
_SCREENING_EXPONENTS = np.array([3.19980, 0.94229, 0.40290, 0.20162])


@dataclass(frozen=True, kw_only=True)
class ShortRangeModel:
    """The first four fields are fractions of a pair type's inner distance."""

    clamp_start: float = 0.95  # the learned part responds less and less to distance,
    clamp_end: float = 0.72  # and from here on not at all
    repulsion_start: float = 0.92  # the repulsion grows from zero
    repulsion_end: float = 0.68  # to its full strength
    unseen_bond_fraction: float = 0.9  # of the covalent radii, for an unseen pair type
    max_cutoff_fraction: float = 0.7  # the upper bound of an inner distance

    def compute_inner_distances(
        self, atomic_numbers: np.ndarray, min_pair_distances: np.ndarray, cutoff: float
    ) -> np.ndarray:
        """Return (pair_type_count, 1) the shortest distance that is learned, Å."""
        radii = covalent_radii[atomic_numbers]
        defaults = self.unseen_bond_fraction * (radii[:, None] + radii)
        inner = np.where(np.isfinite(min_pair_distances), min_pair_distances, defaults)
        return inner.clip(max=self.max_cutoff_fraction * cutoff).reshape(-1, 1)

    def clamp_distances(
        self, distances: np.ndarray, inner_distances: np.ndarray
    ) -> np.ndarray:
        """Return the distances that the learned part sees: smoothly bounded below."""
        start = self.clamp_start * inner_distances
        width = (self.clamp_start - self.clamp_end) * inner_distances
        t = ((start - distances) / width).clip(0, 1)
        return np.maximum(distances, start) - width * (t - t**3 + t**4 / 2)

    def compute_repulsion_splines(
        self, atomic_numbers: np.ndarray, inner_distances: np.ndarray, cutoff: float
    ) -> np.ndarray:
        """Return (pair_type_count, knot_count) half of each pair's energy, eV."""
        z1, z2 = (z.reshape(-1, 1) for z in np.meshgrid(atomic_numbers, atomic_numbers))
        r = compute_knots(cutoff)
        r = np.maximum(r, r[2] * 0.5 ** (2 - r / r[2]).clip(0))  # stays above zero
        screening_length = 0.8854 * Bohr / (z1**0.23 + z2**0.23)
        decays = np.exp(-(r / screening_length)[..., None] * _SCREENING_EXPONENTS)
        screening = decays @ _SCREENING_AMPLITUDES
        switch = compute_smoothstep(
            (self.repulsion_start - r / inner_distances)
            / (self.repulsion_start - self.repulsion_end)
        )
        return Hartree * Bohr * z1 * z2 / r * screening * switch / 2
