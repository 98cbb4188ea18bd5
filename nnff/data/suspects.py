"""Labels that look wrong, judged without a model."""

import numpy as np

from nnff.data.composition import fit_reference_energies
from nnff.data.frames import Frame
from nnff.data.outliers import find_outliers

FORCE_OUTLIER_RATIO = 10.0  # to the typical force RMS
MIN_SUSPECT_FORCE = 5.0  # eV/Å; a smaller RMS is never suspect
MIN_ENERGY_GAP = 0.4  # eV/atom; nor is an energy that has others this near
COMPRESSED_RATIO = (
    0.8  # of the sum of covalent radii; closer atoms explain large labels
)
MIN_GROUP_SIZE = 20  # frames of one config_type that are compared among themselves
Suspects = dict[int, str]  # frame index -> reason


def describe_net_force(frame: Frame) -> str | None:
    """Without an external field forces sum to zero; zeroing fixed atoms breaks that."""
    if frame.forces is None:
        return None
    net_force = float(np.linalg.norm(frame.forces.sum(axis=0)))
    if net_force > 0.1 + 0.25 * np.linalg.norm(frame.forces):
        return f"forces sum to {net_force:.3g} eV/Å, not zero"
    return None


def find_suspect_forces(force_rms: np.ndarray, distance_ratios: np.ndarray) -> Suspects:
    """`distance_ratios` is each frame's minimum pair distance, in covalent radii."""
    magnitudes = np.where(
        force_rms > 0, force_rms, np.nan
    )  # zero by symmetry, or absent
    is_suspect = find_outliers(
        magnitudes, ratio=FORCE_OUTLIER_RATIO, floor=MIN_SUSPECT_FORCE
    )
    is_suspect &= distance_ratios >= COMPRESSED_RATIO
    return {
        index: f"force RMS of {force_rms[index]:.3g} eV/Å, no atoms close"
        for index in np.flatnonzero(is_suspect).tolist()
    }


def find_suspect_energies(
    energies: np.ndarray,  # (frame_count,) eV/atom, NaN where there is no label
    element_counts: np.ndarray,  # (frame_count, element_count)
    group_ids: np.ndarray,  # (frame_count,) equal where config_type is
    distance_ratios: np.ndarray,
) -> Suspects:
    """Find energies that a gap separates from the rest, after a composition fit."""
    atom_counts = element_counts.sum(axis=1)
    # Isolated atoms and tiny clusters rightly lie a cohesive energy above the rest.
    indices = np.flatnonzero(~np.isnan(energies) & (atom_counts > 3))
    if len(indices) < 5:
        return {}
    compositions = element_counts[indices] / atom_counts[indices, None]
    _, residuals = fit_reference_energies(compositions, energies[indices])
    sides = _find_separated_tails(residuals)
    _, groups, sizes = np.unique(
        group_ids[indices], return_inverse=True, return_counts=True
    )
    for members in np.split(np.argsort(groups), np.cumsum(sizes)[:-1]):
        if len(members) >= MIN_GROUP_SIZE:
            sides[members] = _find_separated_tails(residuals[members])
    is_suspect = (sides < 0) | (
        (sides > 0) & (distance_ratios[indices] >= COMPRESSED_RATIO)
    )
    return {
        index: f"energy {residual:+.3g} eV/atom from its composition's"
        for index, residual in zip(
            indices[is_suspect].tolist(), residuals[is_suspect], strict=True
        )
    }


def _find_separated_tails(energies: np.ndarray) -> np.ndarray:
    """Return -1 or 1 for energies below or above a wide gap in a 5% tail, else 0."""
    order = np.argsort(energies)
    ascending = energies[order]
    tail_size = max(len(ascending) // 20, 1)
    bulk_width = ascending[-1 - tail_size] - ascending[tail_size]
    gap_indices = np.flatnonzero(
        np.diff(ascending) > max(MIN_ENERGY_GAP, bulk_width / 2)
    )
    sides = np.zeros(len(ascending))
    for gap_index in gap_indices:
        if gap_index < tail_size:
            sides[order[: gap_index + 1]] = -1
        elif gap_index >= len(ascending) - 1 - tail_size:
            sides[order[gap_index + 1 :]] = 1
    return sides
