"""Checks that training has improved on the initial model."""

import numpy as np

from nnff.evaluation.metrics import predict_batch
from nnff.training.loop import TrainingRun
from nnff.training.statistics import NEGLIGIBLE_FORCE


def describe_missing_improvement(run: TrainingRun, trained_indices: np.ndarray) -> str:
    """Return an error message if the current parameters are no better, and else ""."""
    plan, limits = run.plan, run.plan.hyperparameters.evaluation
    # A trained model may already fit the new frames, so it must only not get worse.
    is_warm_start = plan.initial_model.guard is not None
    max_ratio = limits.max_warm_start_ratio if is_warm_start else 1.0
    frame_sets = {"training": trained_indices}
    if (
        not is_warm_start
        and len(plan.validation_indices) >= limits.min_validation_frames
    ):
        frame_sets["validation"] = plan.validation_indices
    for name, indices in frame_sets.items():
        order = np.random.default_rng(0).permutation(indices)
        frame_count = len(plan.take_atoms(order, limits.check_atom_count))
        ratio = _compute_error_ratio(
            run, order[: max(frame_count, limits.min_validation_frames)]
        )
        if ratio >= max_ratio:
            return (
                f"Training failed: the model is no better than its starting point. Its "
                f"error on the {name} frames is {ratio:.3g} times that without "
                "training. Check that the labels belong to their structures (nnff "
                "inspect), or allow more --epochs or --max-time."
            )
    return ""


def _compute_error_ratio(run: TrainingRun, indices: np.ndarray) -> float:
    """Return the current error of the frames over the initial one."""
    plan, potential = run.plan, run.trainer.potential
    batch = plan.loader.load_batch(indices)
    initial_parameters = potential.parameters.new_tensor(plan.initial_model.parameters)
    initial = predict_batch(
        potential.with_parameters(initial_parameters), batch
    ).compute_frame_errors()
    current = predict_batch(potential, batch).compute_frame_errors()
    force_rms = np.sqrt(batch.average_by_frame(batch.labels.forces**2))
    has_weight = batch.sample_weights > 0
    has_forces = has_weight & (force_rms > NEGLIGIBLE_FORCE)
    is_converged = run.trainer.fits_within_one_epoch and run.progress.epoch > 0

    baseline = initial.force_rmse
    if is_converged and plan.initial_model.guard is None:
        # Random initial forces are worse than none, and unlearning them is no fit.
        force_scale = plan.initial_model.architecture.energy_scale
        min_rms = plan.hyperparameters.evaluation.min_label_fraction * force_scale
        baseline = np.where(
            force_rms > min_rms, np.minimum(baseline, force_rms), baseline
        )
    ratios = _compare_errors(current.force_rmse, baseline, has_forces)
    # The first updates may improve only the energies. Later, the forces must improve.
    if plan.settings.energy_weight and not (is_converged and has_forces.mean() >= 0.5):
        ratios += _compare_errors(
            abs(current.energy_errors), abs(initial.energy_errors), has_weight
        )
    return min(ratios, default=0.0)


def _compare_errors(
    errors: np.ndarray, baseline: np.ndarray, mask: np.ndarray
) -> list[float]:
    """Return the median ratio, which ignores outliers, and the ratio of the sums."""
    errors, baseline = errors[mask & (baseline > 0)], baseline[mask & (baseline > 0)]
    if not len(errors):
        return []
    return [float(np.median(errors / baseline)), float(errors.sum() / baseline.sum())]
