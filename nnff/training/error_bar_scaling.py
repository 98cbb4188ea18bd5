"""The last step of calibration, once the parameters and the covariance are final."""

from dataclasses import replace

import numpy as np

from nnff.evaluation.metrics import FrameErrors
from nnff.models.potential import Potential
from nnff.training.plan import Plan
from nnff.uncertainty.calibration import (
    compute_energy_ratios,
    estimate_energy_scale,
    estimate_energy_std_threshold,
    estimate_force_factor,
)
from nnff.uncertainty.error_bars import Uncertainty, compute_raw_energy_std


def rescale_error_bars(
    plan: Plan,
    potential: Potential,
    uncertainty: Uncertainty,
    trained_indices: np.ndarray,
    held_out_errors: FrameErrors | None,
) -> Uncertainty:
    """Pool the energy scales of the training and of the validation frames.

    The validation frames alone are too few, with one energy each. If they have been
    trained on by now, `held_out_errors` are their errors from just before.
    """
    rule, samples = plan.hyperparameters.calibration, uncertainty.posterior_samples
    earlier = plan.initial_model.uncertainty if plan.is_fine_tuning else None
    order = np.random.default_rng(0).permutation(trained_indices)
    if earlier is None and len(plan.validation_indices):
        # A few validation frames can all be easy, but unseen frames are on average no
        # easier than training frames.
        batch = plan.loader.load_batch(plan.take_atoms(order, rule.atom_count // 2))
        factor = estimate_force_factor(potential, uncertainty, batch, rule)
        uncertainty = _scale_force_std(uncertainty, max(factor, 1))
    if earlier is not None and len(trained_indices) < rule.min_energy_frame_count:
        prior_scale: float | None = earlier.energy_scale
        threshold = earlier.energy_std_threshold
    else:
        batch = plan.loader.load_batch(plan.take_atoms(order, rule.energy_atom_count))
        raw_std = compute_raw_energy_std(potential, batch.structures, samples)
        threshold = estimate_energy_std_threshold(raw_std, batch, rule)
        ratios = compute_energy_ratios(potential, batch, raw_std)
        prior_scale = estimate_energy_scale(ratios, batch, rule)
        prior_scale = prior_scale and rule.unseen_energy_ratio * prior_scale
    if not prior_scale:
        return uncertainty
    uncertainty = replace(uncertainty, energy_std_threshold=threshold)
    if not len(plan.validation_indices):
        force_ratio = 1.0 if earlier else rule.unseen_force_ratio
        return replace(
            _scale_force_std(uncertainty, force_ratio), energy_scale=prior_scale
        )

    order = np.random.default_rng(0).permutation(plan.validation_indices)
    batch = plan.loader.load_batch(plan.take_atoms(order, rule.energy_atom_count))
    residuals, weight = None, int(np.count_nonzero(~np.isnan(batch.labels.energies)))
    if held_out_errors is not None and weight > 1:
        by_index = dict(
            zip(held_out_errors.indices, held_out_errors.energy_errors, strict=True)
        )
        residuals = np.array([by_index[index] for index in batch.indices])
        # The closing refit of the energies has removed their common offset since.
        residuals = (residuals - np.nanmedian(residuals)) * (
            weight / (weight - 1)
        ) ** 0.5
    if held_out_errors is not None:
        weight -= 1
    raw_std = compute_raw_energy_std(potential, batch.structures, samples)
    ratios = compute_energy_ratios(potential, batch, raw_std, residuals)
    held_out_scale = estimate_energy_scale(ratios, batch, rule) or prior_scale
    variance = np.average(
        [prior_scale**2, held_out_scale**2],
        weights=[rule.energy_prior_weight, max(weight, 0)],
    )
    return replace(uncertainty, energy_scale=float(variance**0.5))


def _scale_force_std(uncertainty: Uncertainty, factor: float) -> Uncertainty:
    return replace(
        uncertainty,
        force_scale=factor * uncertainty.force_scale,
        typical_force_std=factor * uncertainty.typical_force_std,
        force_floor=factor * uncertainty.force_floor,
    )
