"""Detects forces that the structures rule out, whatever the other labels are."""

import numpy as np

from nnff.data.dataset import Dataset
from nnff.training.data_checks.length_units import bound_bond_ratio
from nnff.training.data_checks.messages import create_refusal, get_source_name
from nnff.training.data_checks.surrogate import BASIS_SIZE, SurrogatePredictions

MIN_FORCE_CORRELATION = 0.8
MAX_BOND_RATIO = 1.2  # the energy of a stretched bond is concave
MIN_ATOMS_PER_SPLINE = 30  # fewer do not determine the surrogate's second derivative
MIN_CONCAVE_FRACTION = 0.9
MAX_FRAME_COUNT = 50


def check_curvature(dataset: Dataset, sample: SurrogatePredictions) -> None:
    """Refuse forces that drive bonded atoms away from their equilibrium positions.

    At ordinary bond lengths, the Laplacian of the energy is positive.
    """
    frames = sample.select_frames(
        sample.is_asymmetric & (sample.force_correlations > MIN_FORCE_CORRELATION)
    )
    spline_count = sample.descriptors.shape[1] // BASIS_SIZE
    if (
        frames.atom_counts.sum() < MIN_ATOMS_PER_SPLINE * spline_count
        or np.mean(frames.laplacians < 0) < MIN_CONCAVE_FRACTION
    ):
        return
    structures = [dataset[index] for index in frames.indices[:MAX_FRAME_COUNT]]
    if np.median(list(map(bound_bond_ratio, structures))) < MAX_BOND_RATIO:
        raise create_refusal(
            f"{get_source_name(structures[0])}: the forces are inconsistent with "
            "stable matter: they pull close atoms together, and push distant ones "
            "apart. Probably the forces are gradients, with the opposite sign "
            "(multiply by -1)."
        )
