"""Fits energies as a mixture of two groups, which differ only in their energy zero."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import orth
from scipy.special import chdtri

MAX_ITERATIONS = 10
NOISE_CONFIDENCE = 0.999
BLOCK_COUNT = 5  # of consecutive frames; each boundary gives an initial assignment
FRAMES_PER_OFFSET = 3  # that a group needs for each parameter of its offset
OUTLIER_DEVIATIONS = 6.0  # median absolute deviations


class Mixture(NamedTuple):
    is_shifted: np.ndarray  # (frame_count,) whether a frame is in the second group
    is_outlier: np.ndarray  # whether it fits neither group
    offsets: np.ndarray  # of the second group, at each frame's composition
    residuals: np.ndarray  # from the fit of the first group
    noise: float  # upper bound of the standard deviation within the groups

    @property
    def separation(self) -> float:
        """The typical offset, in standard deviations."""
        return float(np.median(abs(self.offsets))) / self.noise


def fit_mixtures(
    energies: np.ndarray,
    compositions: np.ndarray,
    trends: np.ndarray,
    frame_indices: np.ndarray,
    min_size: float,
) -> Iterator[Mixture]:
    """Yield local optima of energies = (compositions, trends) β + is_shifted · offsets.

    The offset is the same for every atom, or else has one value for each element.
    """
    element_basis = orth(compositions, rcond=1e-8)
    shared_design = orth(np.hstack([element_basis, trends]), rcond=1e-8)
    assignments = []
    for basis in element_basis, shared_design:
        residuals = energies - basis @ (energies @ basis)
        assignments.append(residuals > 0)
    boundaries = np.quantile(frame_indices, np.arange(1, BLOCK_COUNT) / BLOCK_COUNT)
    assignments += [frame_indices > boundary for boundary in boundaries]

    offset_designs = [np.ones((len(energies), 1))]
    if element_basis.shape[1] > 1:
        offset_designs.append(element_basis)
    for offset_design in offset_designs:
        group_size = max(min_size, FRAMES_PER_OFFSET * offset_design.shape[1])
        for is_shifted in assignments:
            mixture = _refine_assignment(
                energies, shared_design, offset_design, is_shifted, group_size
            )
            if mixture:
                yield mixture


def _refine_assignment(
    energies: np.ndarray,
    shared_design: np.ndarray,
    offset_design: np.ndarray,
    is_shifted: np.ndarray,
    min_size: float,
) -> Mixture | None:
    """Alternate between least squares and assigning each frame to the nearer group."""
    is_outlier = np.zeros(len(energies), bool)
    shared_count = shared_design.shape[1]
    for _ in range(MAX_ITERATIONS):
        design = np.hstack([shared_design, is_shifted[:, None] * offset_design])
        coefficients = np.linalg.lstsq(design[~is_outlier], energies[~is_outlier])[0]
        residuals = energies - shared_design @ coefficients[:shared_count]
        offsets = offset_design @ coefficients[shared_count:]
        errors = np.minimum(abs(residuals), abs(residuals - offsets))
        previous = is_shifted, is_outlier
        is_shifted = abs(residuals - offsets) < abs(residuals)
        is_outlier = errors > OUTLIER_DEVIATIONS * np.median(errors)
        if np.array_equal(previous, (is_shifted, is_outlier)):
            break
    group_sizes = np.bincount(is_shifted[~is_outlier], minlength=2)
    dof = group_sizes.sum() - design.shape[1]
    if group_sizes.min() < min_size or dof < design.shape[1]:
        return None
    quantile = chdtri(dof, NOISE_CONFIDENCE)  # of the chi-squared distribution
    noise = np.sqrt(np.sum(errors[~is_outlier] ** 2) / quantile) + 1e-12
    return Mixture(is_shifted, is_outlier, offsets, residuals, float(noise))
