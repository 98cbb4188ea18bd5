"""Evaluation between epochs: the errors of the parameters, and the resulting model."""

from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from nnff.data.outliers import compute_typical_magnitude
from nnff.evaluation.metrics import BatchPrediction, Errors, FrameErrors, compute_errors
from nnff.evaluation.plots import ParityPlot
from nnff.model import Model
from nnff.models.guard import ExtrapolationGuard
from nnff.models.guard.ranges import RangeGuard
from nnff.models.potential import Potential
from nnff.training.plan import Plan

# The stored keys of `Errors`, in a model's record and in the history.
ERROR_KEYS = (
    "energy_rmse",
    "energy_mae",
    "force_rmse",
    "force_mae",
    "stress_rmse",
    "stress_mae",
)


class EpochEvaluation(NamedTuple):
    model: Model
    training_errors: Errors
    validation_errors: Errors
    score: float  # eV/Å, on the validation frames if there are any; lower is better
    outliers: list[str]  # descriptions of frames that fit far worse than the others
    failure: str = ""  # of a final model, why it must not count as a success


def encode_errors(errors: Errors, prefix: str = "") -> dict[str, float | None]:
    return {prefix + key: getattr(errors, key) for key in ERROR_KEYS}


def evaluate_epoch(
    plan: Plan,
    potential: Potential,
    trained_indices: np.ndarray,
    parity_plot: ParityPlot | None = None,
    has_fitted_validation: bool = False,
    final_guard: ExtrapolationGuard | None = None,
) -> EpochEvaluation:
    """Evaluate the frames trained on, then the validation frames.

    With no `final_guard`, the model gets the ranges of the frames trained on as one.
    """
    initial_model = plan.initial_model
    guard = RangeGuard.create_empty(len(initial_model.elements))
    if isinstance(initial_model.guard, RangeGuard):  # it covers the earlier frames
        guard = deepcopy(initial_model.guard)
    model = replace(
        initial_model,
        parameters=potential.parameters.cpu().numpy().copy(),
        guard=final_guard or guard,
        uncertainty=None,
        covariance=None,
    )
    training_errors, training_frames = _evaluate_frames(
        plan, potential, trained_indices, guard, parity_plot, "training"
    )
    if has_fitted_validation:
        validation_errors, validation_frames = _evaluate_frames(
            plan,
            potential,
            plan.validation_indices,
            guard,
            None,  # the plot shows them as they were before they were fitted
            "validation",
        )
    else:
        guarded_potential = model.create_potential(
            plan.device, plan.settings.precision, plan.process_group
        )
        validation_errors, validation_frames = _evaluate_frames(
            plan,
            guarded_potential,
            plan.validation_indices,
            None,
            parity_plot,
            "validation",
        )
    scored_frames = (
        validation_frames if len(plan.validation_indices) else training_frames
    )
    all_frames = FrameErrors(*map(np.append, training_frames, validation_frames))
    limits = _compute_outlier_limits(plan, all_frames)
    return EpochEvaluation(
        model,
        training_errors,
        validation_errors,
        score=_compute_score(plan, scored_frames, *limits),
        outliers=_describe_outliers(plan, all_frames, *limits),
    )


def _evaluate_frames(
    plan: Plan,
    potential: Potential,
    indices: np.ndarray,
    guard: RangeGuard | None,
    parity_plot: ParityPlot | None,
    series_name: str,
) -> tuple[Errors, FrameErrors]:
    """Return the errors of the frames, and extend `guard` to cover them.

    The per-frame errors are absolute values, and NaN for labels of weight zero.
    """
    callbacks = []
    if guard is not None:
        callbacks.append(partial(_extend_guard, guard, plan.initial_model))
    if parity_plot is not None:
        callbacks.append(partial(parity_plot.add_prediction, series_name))
    errors, frames = compute_errors(
        potential, plan.loader.iterate_batches(indices), callbacks
    )
    has_weight = frames.sample_weights > 0
    has_energy_weight = has_weight & (plan.settings.energy_weight > 0)
    return errors, frames._replace(
        energy_errors=np.where(has_energy_weight, abs(frames.energy_errors), np.nan),
        force_rmse=np.where(has_weight, frames.force_rmse, np.nan),
    )


def _extend_guard(guard: RangeGuard, model: Model, prediction: BatchPrediction) -> None:
    species, per_atom = prediction.batch.structures.species, prediction.per_atom
    learned_energies = (
        per_atom.energies - model.architecture.reference_energies[species]
    )
    guard.include_atoms(species, per_atom.extrapolation_scores, learned_energies)


def _compute_outlier_limits(plan: Plan, errors: FrameErrors) -> tuple[float, float]:
    """Return the energy and force errors above which a frame is an outlier."""
    rule = plan.hyperparameters.evaluation
    energy_limit = rule.energy_outlier_ratio * compute_typical_magnitude(
        errors.energy_errors
    )
    force_limit = rule.force_outlier_ratio * compute_typical_magnitude(
        errors.force_rmse
    )
    return max(energy_limit, rule.energy_outlier_floor), max(
        force_limit, rule.force_outlier_floor
    )


def _compute_score(
    plan: Plan, errors: FrameErrors, energy_limit: float, force_limit: float
) -> float:
    """Combine energy and force errors, clipped so that no mislabelled frame decides."""
    rule = plan.hyperparameters.evaluation

    def compute_clipped_squares(values: np.ndarray, outlier_limit: float) -> np.ndarray:
        limit = min(
            rule.max_error_ratio * compute_typical_magnitude(values), outlier_limit
        )
        return np.nan_to_num(values.clip(max=limit) ** 2, posinf=np.inf)

    energy_mse = compute_clipped_squares(errors.energy_errors, energy_limit).mean()
    force_mse = np.average(
        compute_clipped_squares(errors.force_rmse, force_limit),
        weights=plan.dataset.sizes[errors.indices],
    )
    energy_weight = rule.energy_score_weight * plan.settings.energy_weight
    return float(np.sqrt(energy_weight**2 * energy_mse + force_mse))


def _describe_outliers(
    plan: Plan, errors: FrameErrors, energy_limit: float, force_limit: float
) -> list[str]:
    is_outlier = (errors.energy_errors > energy_limit) | (
        errors.force_rmse > force_limit
    )
    descriptions = []
    for row in sorted(np.flatnonzero(is_outlier), key=errors.indices.__getitem__):
        error_texts = [
            f"{error:.3g} {unit}"
            for error, unit in (
                (errors.energy_errors[row], "eV/atom in energy"),
                (errors.force_rmse[row], "eV/Å in forces"),
            )
            if not np.isnan(error)
        ]
        location = plan.dataset[errors.indices[row]].source_location
        descriptions.append(f"{location} is off by {' and '.join(error_texts)}")
    return descriptions
