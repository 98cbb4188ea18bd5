"""The training loop, shared by every model family and optimizer."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from nnff.errors import DivergenceError
from nnff.model import Model
from nnff.models.prediction import predict_observables
from nnff.storage.container import Tree
from nnff.training.epoch_evaluation import (
    EpochEvaluation,
    encode_errors,
    evaluate_epoch,
)
from nnff.training.plan import Plan
from nnff.training.progress import TrainingProgress
from nnff.training.stopping import check_divergence
from nnff.training.time_budget import Clock, TimeBudget
from nnff.training.trainers import create_trainer

HistoryRow = dict[str, Any]

MIN_LAST_BATCH_FRACTION = 1 / 3  # a smaller remainder joins the preceding batch


class TrainingRun:
    """The state of a run, all of which is saved in a checkpoint."""

    def __init__(self, plan: Plan, clock: Clock, reserved_seconds: float = 0.0) -> None:
        """`reserved_seconds` is the time that the caller needs after finalization."""
        self.plan, self.clock = plan, clock
        self.trainer = create_trainer(plan)
        self.time_budget = TimeBudget(plan, clock, reserved_seconds)
        self.progress = TrainingProgress()
        self.history: list[HistoryRow] = []
        self.best_model, self.best_score = plan.initial_model, np.inf

    def iterate_updates(self) -> Iterator[HistoryRow | None]:
        """Train, and yield after each update: a history row if it ended an epoch."""
        plan, progress = self.plan, self.progress
        max_epochs = plan.settings.epochs or np.inf
        if not self.history:
            yield self.record_evaluation()
        self.time_budget.start_schedule(progress)
        while progress.epoch < max_epochs and not self._should_stop():
            order = self.plan.shuffle_frames(progress.epoch)
            atom_offsets = np.append(0, plan.dataset.sizes[order].cumsum())
            while progress.frame_offset < len(order):
                batch_end = self._find_batch_end(atom_offsets)
                indices = order[progress.frame_offset : batch_end]
                time_fraction = self.time_budget.request_update(
                    plan.count_atoms(indices),
                    progress,
                    self.count_holdout_passes(),
                    self.trainer.count_pending_atoms(progress),
                )
                if time_fraction is None:
                    return
                epoch_fraction = progress.fractional_epoch / max_epochs
                progress.completed_fraction = max(epoch_fraction, time_fraction)
                self._train_on_frames(indices)
                progress.frame_offset = batch_end
                progress.fractional_epoch = progress.epoch + float(
                    atom_offsets[batch_end] / atom_offsets[-1]
                )
                if batch_end < len(order):
                    yield None
            progress.epoch += 1
            progress.frame_offset = 0
            yield self.record_evaluation()

    def count_holdout_passes(self) -> int:
        """Return the number of passes over the held-out frames during finalization."""
        if self.time_budget.is_overdue:
            return 0
        return self.trainer.count_holdout_passes(self.progress)

    def get_trained_indices(self) -> np.ndarray:
        """Return the frames trained on so far, or a sample of the first ones."""
        if self.progress.epoch:
            return self.plan.training_indices
        order = self.plan.shuffle_frames(0)
        atom_count = self.plan.hyperparameters.evaluation.initial_atom_count
        sample = self.plan.take_atoms(order, atom_count)
        return np.union1d(sample, order[: self.progress.frame_offset])

    def record_evaluation(self) -> HistoryRow:
        """Evaluate the parameters, append a history row, and track the best model."""
        plan, indices = self.plan, self.get_trained_indices()
        start_seconds = self.clock.elapsed_seconds
        evaluation = evaluate_epoch(plan, self.trainer.potential, indices)
        if self.history:
            self.time_budget.record_evaluation(
                self.clock.elapsed_seconds - start_seconds,
                plan.count_atoms(indices) + plan.count_atoms(plan.validation_indices),
            )
            # Fine-tuning on very different frames can raise only validation errors.
            force_rmse = evaluation.training_errors.force_rmse or np.inf
            has_learned = force_rmse < (self.history[0]["train_force_rmse"] or 0)
            was_trained = plan.initial_model.guard is not None
            if not (was_trained and has_learned and np.isfinite(evaluation.score)):
                check_divergence(
                    evaluation.score,
                    self.history[0]["score"],
                    plan.hyperparameters.stopping,
                )
        elif plan.settings.max_time:  # the first evaluation includes compilation
            self._time_prediction(indices)
        if not self.history:  # the untrained model is kept only until an epoch ends
            self.best_model = evaluation.model
        elif evaluation.score <= self.best_score:
            self.best_model, self.best_score = evaluation.model, evaluation.score
        self.history.append(self._create_history_row(evaluation))
        return self.history[-1]

    def state_dict(self) -> Tree:
        return {
            "progress": self.progress.state_dict(self.clock.elapsed_seconds),
            "parameters": self.trainer.potential.parameters.cpu().numpy(),
            "trainer": self.trainer.state_dict(),
            "history": self.history,
            "best_model": self.best_model.as_tree(),
            "best_score": self.best_score,
        }

    def load_state_dict(self, state: Tree) -> None:
        self.progress = TrainingProgress.from_state_dict(state["progress"])
        self.trainer.set_parameters(state["parameters"])
        self.trainer.load_state_dict(state["trainer"])
        self.history = state["history"]
        self.best_model = Model.from_tree(state["best_model"])
        self.best_score = state["best_score"]

    def _should_stop(self) -> bool:
        rows = self.history[: self.progress.epoch + 1]
        return self.trainer.should_stop([row["score"] for row in rows])

    def _find_batch_end(self, atom_offsets: np.ndarray) -> int:
        frame_offset, frame_count = self.progress.frame_offset, len(atom_offsets) - 1
        if batch_size := self.plan.settings.batch_size:
            return min(frame_offset + batch_size, frame_count)
        atom_count = self.trainer.choose_batch_atom_count(self.progress)
        atom_end = atom_offsets[frame_offset] + atom_count
        if atom_end + MIN_LAST_BATCH_FRACTION * atom_count >= atom_offsets[-1]:
            return frame_count
        return int(atom_offsets.searchsorted(atom_end))

    def _train_on_frames(self, indices: np.ndarray) -> None:
        start_seconds = self.clock.elapsed_seconds
        self.trainer.step(self.plan.loader.load_batch(indices), self.progress)
        if not torch.isfinite(self.trainer.potential.parameters).all():
            raise DivergenceError("its parameters are no longer finite")
        if self.progress.update_count:  # the first update includes compilation
            self.time_budget.record_update(
                self.clock.elapsed_seconds - start_seconds,
                self.plan.count_atoms(indices),
            )
        self.progress.update_count += 1

    def _time_prediction(self, indices: np.ndarray) -> None:
        start_seconds = self.clock.elapsed_seconds
        batch = self.plan.loader.load_batch(indices)
        predict_observables(self.trainer.potential, batch.structures)
        self.time_budget.record_prediction(
            self.clock.elapsed_seconds - start_seconds, self.plan.count_atoms(indices)
        )

    def _create_history_row(self, evaluation: EpochEvaluation) -> HistoryRow:
        progress = self.progress
        epoch = (
            round(progress.fractional_epoch, 3)
            if progress.frame_offset
            else progress.epoch
        )
        return {
            "epoch": epoch,
            "seconds": round(progress.previous_seconds + self.clock.elapsed_seconds, 2),
            **encode_errors(evaluation.training_errors, prefix="train_"),
            **encode_errors(evaluation.validation_errors, prefix="valid_"),
            "score": evaluation.score,
        }
