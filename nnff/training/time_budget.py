"""The wall time of a command, and the cost model that keeps it within `max_time`."""

import time
from dataclasses import dataclass, field

import numpy as np

from nnff.training.plan import Plan
from nnff.training.progress import TrainingProgress


@dataclass
class Clock:
    """Wall time of one command. A signal handler may set `is_interrupted`."""

    start_time: float = field(default_factory=time.monotonic)
    is_interrupted: bool = False

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time


class TimeBudget:
    """Decides before each update whether there is time for it and for finalization."""

    def __init__(self, plan: Plan, clock: Clock, reserved_seconds: float) -> None:
        """`reserved_seconds` is the time that the caller needs after finalization."""
        self._plan, self._clock = plan, clock
        self._hyperparameters = plan.hyperparameters.time
        self._reserved_seconds = reserved_seconds
        self._update_cost = self._evaluation_cost = 0.0  # seconds per atom
        self._schedule_start_seconds = self._schedule_start_fraction = 0.0
        self.is_overdue = False  # finalization has no time for the held-out frames

    def start_schedule(self, progress: TrainingProgress) -> None:
        """Map the remaining time to the part of the schedule that is not completed."""
        self._schedule_start_seconds = self._clock.elapsed_seconds
        if progress.completed_fraction < self._hyperparameters.max_resumed_fraction:
            self._schedule_start_fraction = progress.completed_fraction

    def record_update(self, seconds: float, atom_count: int) -> None:
        cost = seconds / atom_count
        limit = self._hyperparameters.max_update_cost_growth * self._update_cost
        self._update_cost = min(cost, limit or cost)

    def record_evaluation(self, seconds: float, atom_count: int) -> None:
        self._evaluation_cost = seconds / atom_count

    def record_prediction(self, seconds: float, atom_count: int) -> None:
        ratio = self._hyperparameters.evaluation_cost_in_predictions
        self.record_evaluation(ratio * seconds, atom_count)

    def request_update(
        self,
        atom_count: int,
        progress: TrainingProgress,
        holdout_pass_count: int,
        pending_atom_count: float,
    ) -> float | None:
        """Return the used fraction of the time, or None if training must stop.

        `pending_atom_count` must be trained on again if training stops now.
        All ranks get the same result. Only an interrupt denies the first update.
        """
        max_time = self._plan.settings.max_time
        remaining_seconds = np.inf
        if max_time is not None:
            remaining_seconds = (
                max_time - self._clock.elapsed_seconds - self._reserved_seconds
            )
            remaining_seconds -= self._estimate_finalization_seconds(
                progress, holdout_pass_count
            )
            remaining_seconds -= pending_atom_count * self._update_cost
        overrun_seconds, delay_seconds, spent_seconds, is_interrupted = (
            self._plan.process_group.all_reduce_max(
                atom_count * self._update_cost - remaining_seconds,
                -remaining_seconds,
                self._clock.elapsed_seconds - self._schedule_start_seconds,
                self._clock.is_interrupted,
            )
        )
        if is_interrupted or (overrun_seconds > 0 and progress.update_count):
            max_delay_seconds = self._hyperparameters.max_overrun_fraction * (
                max_time or np.inf
            )
            self.is_overdue = delay_seconds > max_delay_seconds
            return None
        if max_time is None:
            return 0.0
        start = self._schedule_start_fraction
        return start + (1 - start) * spent_seconds / (
            spent_seconds + max(-overrun_seconds, 1e-9)
        )

    def _estimate_finalization_seconds(
        self, progress: TrainingProgress, holdout_pass_count: int
    ) -> float:
        plan, costs = self._plan, self._hyperparameters
        validation_atoms = plan.count_atoms(plan.validation_indices)
        trained_atoms = min(progress.fractional_epoch, 1) * plan.epoch_atom_count
        evaluated_atoms = validation_atoms + trained_atoms
        evaluation_cost = (
            self._evaluation_cost
            or costs.evaluation_cost_in_updates * self._update_cost
        )
        seconds = costs.final_evaluation_count * evaluated_atoms * evaluation_cost
        if holdout_pass_count:
            refit_atoms = min(
                evaluated_atoms, plan.hyperparameters.ekf.energy_refit_atoms
            )
            seconds += costs.refit_cost_in_evaluations * refit_atoms * evaluation_cost
            # Each pass and the energy refit factorize the information matrix once.
            holdout_atoms = plan.count_atoms(plan.holdout_indices)
            parameter_count = len(plan.initial_model.parameters)
            factorization_atoms = min(
                parameter_count / costs.parameters_per_factorization_atom,
                holdout_atoms,
            )
            atom_count = holdout_pass_count * (holdout_atoms + factorization_atoms)
            seconds += (atom_count + factorization_atoms) * self._update_cost
        if plan.blocks:
            # Calibration needs only Jacobian rows; early updates mostly factorize.
            pair_type_count = len(plan.initial_model.elements) ** 2
            evaluation_count = costs.jacobian_cost_in_evaluations
            evaluation_count += costs.jacobian_cost_per_pair_type * pair_type_count
            row_cost = min(self._update_cost, evaluation_count * evaluation_cost)
            calibration_atoms = plan.hyperparameters.calibration.atom_count
            seconds += min(validation_atoms, calibration_atoms) * row_cost
        return seconds
