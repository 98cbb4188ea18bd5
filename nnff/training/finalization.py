"""The end of a run: the final parameters, their error bars, and the model's record."""

from dataclasses import replace
from functools import partial

import numpy as np

from nnff.evaluation.metrics import compute_errors
from nnff.evaluation.plots import ParityPlot
from nnff.models.guard import ExtrapolationGuard
from nnff.models.guard.blending import BlendingGuard
from nnff.training.epoch_evaluation import (
    ERROR_KEYS,
    EpochEvaluation,
    encode_errors,
    evaluate_epoch,
)
from nnff.training.error_bar_scaling import rescale_error_bars
from nnff.training.improvement import describe_missing_improvement
from nnff.training.loop import TrainingRun
from nnff.training.trainers.base import FinalFit
from nnff.uncertainty.extrapolation.guard_fitting import fit_guard


def finalize_run(
    run: TrainingRun, parity_plot: ParityPlot, has_diverged: bool = False
) -> EpochEvaluation:
    """Return the evaluation of the final model, which includes the run's record."""
    plan, trainer, trained_indices = run.plan, run.trainer, run.get_trained_indices()
    # A covariance belongs to the last parameters, which are its estimate from all data.
    is_best = has_diverged or not trainer.has_covariance
    if is_best:
        trainer.set_parameters(run.best_model.parameters)
    last_validation = {key: run.history[-1][f"valid_{key}"] for key in ERROR_KEYS}
    fit, failure, held_out_errors = FinalFit(), "", None
    if not has_diverged:
        is_interrupted = plan.process_group.all_reduce_any(run.clock.is_interrupted)
        was_incomplete = not is_interrupted and trainer.complete_updates(run.progress)
        failure = describe_missing_improvement(run, trained_indices)
        pass_count = run.count_holdout_passes()
        if pass_count or was_incomplete:
            # These are the last predictions for frames that have not been trained on.
            errors, held_out_errors = compute_errors(
                trainer.potential,
                plan.loader.iterate_batches(plan.validation_indices),
                [partial(parity_plot.add_prediction, "validation")]
                if pass_count
                else [],
            )
            if was_incomplete:
                last_validation = encode_errors(errors)
        fit = trainer.finalize_model(run.progress, trained_indices, pass_count)
    uncertainty = fit.uncertainty and rescale_error_bars(
        plan,
        trainer.potential,
        fit.uncertainty,
        trained_indices,
        held_out_errors if fit.has_fitted_validation else None,
    )
    if fit.has_fitted_validation:
        trained_indices = np.union1d(trained_indices, plan.split.buffer_indices)

    evaluation = evaluate_epoch(
        plan,
        trainer.potential,
        trained_indices,
        parity_plot,
        fit.has_fitted_validation,
        _fit_final_guard(run, trained_indices, fit.has_fitted_validation),
    )
    training, validation = evaluation.training_errors, evaluation.validation_errors
    record = evaluation.model.record | {
        "training": {"frames": training.frames} | encode_errors(training),
        "validation": {"frames": validation.frames} | encode_errors(validation),
        "last_validation": last_validation | {"frames": validation.frames},
        "absorbed": fit.has_fitted_validation,
        "saved_epoch": _find_saved_epoch(run, is_best),
        "history": run.history,
    }
    if not plan.is_fine_tuning:
        record["refit"] = _describe_refit(run)
    model = replace(
        evaluation.model,
        uncertainty=uncertainty,
        covariance=fit.covariance and fit.covariance | {"frames": plan.stored_frames},
        record=record,
    )
    return evaluation._replace(model=model, failure=failure)


def _fit_final_guard(
    run: TrainingRun, trained_indices: np.ndarray, has_fitted_validation: bool
) -> ExtrapolationGuard | None:
    """Return None where the model keeps a `RangeGuard`."""
    plan, potential = run.plan, run.trainer.potential
    previous = plan.initial_model.guard
    # An earlier `RangeGuard` does not say enough about the frames that it covers.
    if not potential.descriptor_size or not isinstance(previous, BlendingGuard | None):
        return None
    indices = trained_indices
    if has_fitted_validation:
        indices = np.union1d(indices, plan.validation_indices)
    force_scale = plan.hyperparameters.statistics.energy_to_force_scale
    force_mae = min(
        row["train_force_mae"] or force_scale * (row["train_energy_mae"] or 0)
        for row in run.history
    )
    return fit_guard(
        potential, plan.loader, indices, force_mae, plan.hyperparameters.guard, previous
    )


def _describe_refit(run: TrainingRun) -> dict[str, float]:
    """Return the size of the data, and what it took to nearly reach the best score."""
    plan = run.plan
    max_score = plan.hyperparameters.fine_tuning.converged_score_ratio * run.best_score
    row = next(
        (row for row in run.history if row["score"] <= max_score), run.history[0]
    )
    indices = np.append(plan.training_indices, plan.holdout_indices)
    return {
        "atom_count": plan.count_atoms(indices),
        "added_atom_count": 0,  # by later updates of the filter
        "processed_atom_count": row["epoch"] * plan.count_atoms(plan.training_indices),
        "seconds": row["seconds"],
    }


def _find_saved_epoch(run: TrainingRun, is_best: bool) -> float:
    rows = [row for row in run.history if not is_best or row["score"] == run.best_score]
    return rows[-1]["epoch"] if rows else 0
