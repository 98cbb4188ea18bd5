"""Adapts the reference energies of a model to labels with another energy zero."""

from dataclasses import replace

import numpy as np
from scipy.linalg import null_space

from nnff.data.composition import fit_reference_energies
from nnff.data.dataset import Dataset
from nnff.evaluation.metrics import predict_batch
from nnff.graph.batches import BatchLoader
from nnff.model import Model
from nnff.training.hyperparameters import FineTuningHyperparameters
from nnff.training.statistics import (
    compute_compositions,
    find_isolated_atoms,
    take_atoms,
)
from nnff.uncertainty.error_bars import compute_calibrated_std


def refit_energy_zero(
    model: Model,
    dataset: Dataset,
    hyperparameters: FineTuningHyperparameters,
) -> tuple[Model, list[str]]:
    """Return the model with the energy zero of `dataset`, and notes on any change.

    The zero changes only if most frames have an energy error that neither their force
    error nor their error bar explains, since novel frames have real energy errors.
    """
    atomic_numbers = model.architecture.atomic_numbers
    loader = BatchLoader(dataset, atomic_numbers, model.cutoff)
    order = np.random.default_rng(0).permutation(len(dataset))
    if not np.isin(dataset.elements, atomic_numbers).all():
        is_known = [np.isin(dataset[k].numbers, atomic_numbers).all() for k in order]
        order = order[is_known]
    isolated = find_isolated_atoms(dataset, loader, order)
    order = take_atoms(
        dataset, order[~np.isin(order, isolated)], hyperparameters.zero_sample_atoms
    )
    order = np.array(
        [k for k in order if dataset[k].energy is not None and dataset[k].weight > 0]
    )
    if not len(order):
        return model, []
    batch = loader.load_batch(order)
    potential = model.create_potential()
    prediction = predict_batch(potential, batch)
    errors = prediction.compute_frame_errors()
    tolerances = hyperparameters.min_zero_offset
    tolerances += hyperparameters.zero_tolerance_length * np.nan_to_num(
        errors.force_rmse
    )
    is_extrapolating = prediction.per_atom.extrapolation_scores[:, None] > 1
    tolerances += hyperparameters.extrapolation_tolerance * batch.average_by_frame(
        is_extrapolating
    )
    if model.uncertainty is not None:
        energy_std, _ = compute_calibrated_std(
            potential, batch.structures, model.uncertainty
        )
        tolerances += (
            hyperparameters.zero_tolerance_stds
            * energy_std
            / batch.structures.atom_counts
        )

    # The frames that the model knows best give the most accurate offsets.
    is_familiar = tolerances <= hyperparameters.familiar_tolerance_ratio * np.median(
        tolerances
    )
    if np.mean((abs(errors.energy_errors) > tolerances)[is_familiar]) <= 0.5:
        return model, []
    element_count = len(model.elements)
    compositions = compute_compositions(batch.structures, element_count)
    offsets, _ = fit_reference_energies(
        compositions[is_familiar], -errors.energy_errors[is_familiar]
    )
    # Other frames, then isolated atoms, determine the offsets that remain open.
    determined = compositions[is_familiar]
    for indices in order[~is_familiar], isolated:
        if len(indices) and (basis := null_space(determined, rcond=1e-8)).size:
            batch = loader.load_batch(indices)
            compositions = compute_compositions(batch.structures, element_count)
            residuals = (
                predict_batch(potential, batch).residuals.energies
                - compositions @ offsets
            )
            design = (compositions @ basis).round(8)
            if design.any():
                offsets = offsets + basis @ fit_reference_energies(design, residuals)[0]
            determined = np.vstack([determined, compositions])

    reference_energies = model.architecture.reference_energies + offsets
    architecture = replace(model.architecture, reference_energies=reference_energies)
    changes = ", ".join(
        f"{symbol} {offset:+.6g}"
        for symbol, offset in zip(model.elements, offsets, strict=True)
    )
    note = (
        "The labels have another energy zero than the initial model. The new model has "
        f"theirs: its energies are offset by {changes} eV per atom."
    )
    return replace(model, architecture=architecture), [note]
