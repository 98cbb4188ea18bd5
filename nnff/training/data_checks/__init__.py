"""Checks before training that refuse data with wrong units or contradictory labels.

Each check refuses only on strong evidence, and passes if the data is inconclusive.
"""

import numpy as np

from nnff.config import Settings
from nnff.data.dataset import Dataset
from nnff.graph.batches import BatchLoader
from nnff.training.data_checks.energy_zeros import (
    check_isolated_atom_energies,
    describe_energy_zeros,
)
from nnff.training.data_checks.force_plausibility import check_curvature
from nnff.training.data_checks.label_scales import (
    check_force_scales,
    check_label_scales,
    check_placeholders,
)
from nnff.training.data_checks.messages import create_refusal
from nnff.training.data_checks.surrogate import SurrogatePredictions, fit_surrogate
from nnff.training.statistics import find_isolated_atoms, take_atoms

FITTED_ATOM_COUNT = 4_000
SAMPLE_FRAME_COUNT, SAMPLE_ATOM_COUNT = 300, 12_000
# A refusal examines more frames than the sample, in order to name them.
REPORTED_FRAME_COUNT, REPORTED_ATOM_COUNT = 2_000, 100_000
MAX_FRAME_ATOMS = 5_000  # bounds the memory of the design matrices


def check_labels(
    dataset: Dataset,
    loader: BatchLoader,
    atomic_numbers: np.ndarray,
    cutoff: float,
    settings: Settings,
) -> None:
    """Raise `InputError` if the labels that `settings` fit contradict each other."""
    has_energies = settings.energy_weight > 0 and dataset.coverage["energy"] > 0
    has_stresses = settings.stress_weight > 0 and dataset.coverage["stress"] > 0
    isolated = find_isolated_atoms(dataset, loader, np.arange(len(dataset)))
    order = np.random.default_rng(0).permutation(len(dataset))
    order = order[(dataset.sizes[order] <= MAX_FRAME_ATOMS) & ~np.isin(order, isolated)]
    order = np.array(
        [index for index in order[:REPORTED_FRAME_COUNT] if dataset[index].weight > 0]
    )
    if not len(order):
        return
    fitted_batch = next(loader.iterate_batches(order, FITTED_ATOM_COUNT))
    surrogate = fit_surrogate(fitted_batch, atomic_numbers, cutoff)

    def predict_sample(frame_count: int, atom_count: int) -> SurrogatePredictions:
        indices = take_atoms(dataset, order[:frame_count], atom_count)
        return surrogate.predict_frames(loader.iterate_batches(indices))

    sample = predict_sample(SAMPLE_FRAME_COUNT, SAMPLE_ATOM_COUNT)
    check_force_scales(dataset, sample)
    check_placeholders(dataset, sample, has_energies, has_stresses)
    check_label_scales(
        dataset, sample, surrogate.fitted_label, has_energies, has_stresses
    )
    check_curvature(dataset, sample)
    if has_energies:
        if description := describe_energy_zeros(dataset, sample):
            larger_sample = predict_sample(REPORTED_FRAME_COUNT, REPORTED_ATOM_COUNT)
            raise create_refusal(
                describe_energy_zeros(dataset, larger_sample) or description
            )
        check_isolated_atom_energies(
            [dataset[index] for index in isolated], sample, atomic_numbers
        )
