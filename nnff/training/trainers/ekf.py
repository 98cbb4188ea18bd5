"""`ekf`: the extended Kalman filter with every label as a separate measurement."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnff.config import Settings
from nnff.graph.batches import BatchLoader, LabelledBatch
from nnff.graph.structures import StructureBatch
from nnff.model import Model
from nnff.models.potential import Potential
from nnff.storage.container import Tree
from nnff.training.hyperparameters import Hyperparameters
from nnff.training.plan import Plan
from nnff.training.progress import TrainingProgress
from nnff.training.statistics import find_isolated_atoms
from nnff.training.stopping import should_stop_early
from nnff.training.trainers.base import (
    FinalFit,
    Trainer,
    create_initial_potential,
    create_noise_model,
    create_planned_filter,
    load_calibration_batch,
)
from nnff.uncertainty.posterior import Posterior


class EKFTrainer(Trainer):
    """Trains a `Posterior` from its prior.

    The filter retains a fixed fraction of the frames processed so far, so early
    linearizations decay while late ones are averaged. The prior is measured once per
    epoch, like a frame, so it does not decay relative to the data.
    """

    has_covariance = True
    inherits_covariance = True
    fits_within_one_epoch = True

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        potential = create_initial_potential(plan)
        self._hyperparameters = plan.hyperparameters.ekf
        self._prior_means = potential.parameters
        prior_std = potential.parameters.new_tensor(plan.initial_model.prior_std)
        self.posterior = Posterior(
            potential,
            create_planned_filter(plan, prior_std**-2),
            create_noise_model(plan),
            plan.hyperparameters,
            uncertainty=plan.initial_model.uncertainty if plan.is_fine_tuning else None,
        )

    @property
    def potential(self) -> Potential:
        return self.posterior.potential

    @potential.setter
    def potential(self, potential: Potential) -> None:
        self.posterior.potential = potential

    def choose_batch_atom_count(self, progress: TrainingProgress) -> float:
        """Batches grow with the window, until factorization is a minor cost."""
        rule, parameter_count = self._hyperparameters, len(self._prior_means)
        min_atoms = max(
            rule.min_batch_atoms, rule.min_batch_atoms_per_parameter * parameter_count
        )
        max_atoms = max(
            rule.max_batch_atoms, rule.max_batch_atoms_per_parameter * parameter_count
        )
        processed_atoms = progress.fractional_epoch * self.plan.epoch_atom_count
        window_atoms = self._get_window_fraction(progress) * processed_atoms
        return float(np.clip(window_atoms, min_atoms, max_atoms))

    def step(self, batch: LabelledBatch, progress: TrainingProgress) -> None:
        posterior, rule = self.posterior, self._hyperparameters
        # The batch size and the window length are in epochs.
        batch_fraction = len(batch.structures.species) / self.plan.epoch_atom_count
        window = self._get_window_fraction(progress) * (
            progress.fractional_epoch + batch_fraction
        )
        window += rule.initial_window_atoms / self.plan.epoch_atom_count
        forgetting_factor = float(np.exp(-batch_fraction / window))
        posterior.frame_multiplicity *= forgetting_factor
        posterior.frame_multiplicity += batch_fraction

        # While the window is shorter than an epoch, the prior information beyond
        # `batch_fraction` is centered on the current parameters, and damps the step.
        prior_fraction = max(batch_fraction, 1 - forgetting_factor)
        prior_residuals = self._prior_means - self.potential.parameters
        prior_residuals *= batch_fraction / prior_fraction
        prior_weight = min(max(progress.fractional_epoch, 1), rule.max_prior_weight)
        precisions = prior_weight * prior_fraction * posterior.filter.prior_precision
        posterior.apply_measurements(
            batch,
            weight=1.0,
            forgetting_factor=forgetting_factor,
            prior_measurement=(precisions, prior_residuals),
        )

    def should_stop(self, scores: Sequence[float]) -> bool:
        """The filter has no schedule to complete, so a timed run may also stop."""
        if self.plan.settings.max_time and not self.plan.settings.epochs:
            hyperparameters = self.plan.hyperparameters.stopping
            return should_stop_early(scores, self.atoms_per_parameter, hyperparameters)
        return super().should_stop(scores)

    def count_holdout_passes(self, progress: TrainingProgress) -> int:
        if not len(self.plan.holdout_indices):
            return 0
        return min(self._hyperparameters.max_holdout_passes, (progress.epoch + 1) // 2)

    def finalize_model(
        self,
        progress: TrainingProgress,
        trained_indices: np.ndarray,
        holdout_pass_count: int,
    ) -> FinalFit:
        posterior = self.posterior
        # Frames that were trained on would give too narrow error bars.
        if len(self.plan.validation_indices) or posterior.uncertainty is None:
            posterior.calibrate_std(load_calibration_batch(self.plan, trained_indices))
        if holdout_pass_count:
            # The filter's std falls much faster than the errors do, most of all for
            # correlated frames, which it takes for independent ones.
            displacements = 0, self._hyperparameters.probe_displacement
            with posterior.preserve_std(*map(self._create_probes, displacements)):
                self._fit_holdout_frames(progress, holdout_pass_count)
        self._fit_isolated_atoms()
        posterior.refresh_samples()
        state = posterior.state_dict()  # a collective call, complete only on the root
        return FinalFit(
            uncertainty=posterior.uncertainty,
            covariance=state if self.plan.process_group.is_root else None,
            has_fitted_validation=holdout_pass_count > 0,
        )

    def state_dict(self) -> Tree:
        return self.posterior.state_dict()

    def load_state_dict(self, state: Tree) -> None:
        self.posterior.load_state_dict(state)

    def _get_window_fraction(self, progress: TrainingProgress) -> float:
        """A timed run ends with the longest window, which averages over more frames."""
        rule, settings = self._hyperparameters, self.plan.settings
        is_timed = settings.max_time and not settings.epochs
        if is_timed and progress.completed_fraction > rule.averaging_start:
            return rule.window_fraction
        if self.potential.architecture.family.layer_count == 2:
            return rule.two_layer_window_fraction
        return rule.window_fraction

    def _fit_holdout_frames(self, progress: TrainingProgress, pass_count: int) -> None:
        """Train on the held-out frames, then refit the energies of all frames."""
        plan = self.plan
        held_out = np.random.default_rng(0).permutation(plan.holdout_indices)
        batch_atom_count = int(self.choose_batch_atom_count(progress))
        for pass_index in range(pass_count):
            weight = compute_pass_weight(pass_index, pass_count)
            for batch in plan.loader.iterate_batches(held_out, batch_atom_count):
                self.posterior.update_with_frames(batch, weight)
        if not plan.settings.energy_weight:
            return
        order = np.random.default_rng(0).permutation(
            np.append(plan.training_indices, held_out)
        )
        sample = plan.take_atoms(order, self._hyperparameters.energy_refit_atoms)
        self.posterior.refit_energies(plan.loader.iterate_batches(sample))

    def _create_probes(self, displacement: float) -> StructureBatch:
        plan, rule, rng = self.plan, self._hyperparameters, np.random.default_rng(0)
        frames = []
        for index in plan.take_atoms(
            rng.permutation(plan.training_indices), rule.probe_atom_count
        ):
            frame = plan.dataset[index]
            noise = rng.normal(0, displacement, frame.positions.shape)
            frames.append(replace(frame, positions=frame.positions + noise))
        architecture = plan.initial_model.architecture
        loader = BatchLoader(frames, architecture.atomic_numbers, architecture.cutoff)
        return loader.load_batch(range(len(frames))).structures

    def _fit_isolated_atoms(self) -> None:
        """Raise the weight of isolated atoms until their energies are reproduced."""
        plan = self.plan
        indices = find_isolated_atoms(plan.dataset, plan.loader, plan.training_indices)
        if len(indices) and plan.settings.energy_weight:
            for weight in self._hyperparameters.isolated_atom_weights:
                self.posterior.update_with_frames(
                    plan.loader.load_batch(indices), weight
                )


class FineTuningTrainer(EKFTrainer):
    """Continues from an earlier covariance, which represents all of its frames."""

    @classmethod
    def resolve_settings(
        cls,
        settings: Settings,
        model: Model,
        atom_count: int,
        hyperparameters: Hyperparameters,
    ) -> Settings:
        rule = hyperparameters.fine_tuning
        epoch_count = int(
            np.clip(rule.total_atom_count // atom_count, *rule.epoch_bounds)
        )
        return settings.with_values(epochs=settings.epochs or epoch_count)

    def choose_batch_atom_count(self, progress: TrainingProgress) -> float:
        if progress.epoch == 0:
            return self.plan.hyperparameters.fine_tuning.first_epoch_batch_atoms
        return super().choose_batch_atom_count(progress)

    def step(self, batch: LabelledBatch, progress: TrainingProgress) -> None:
        weight = compute_pass_weight(progress.epoch, self.plan.settings.epochs or 1)
        self.posterior.update_with_frames(batch, weight)

    def count_pending_atoms(self, progress: TrainingProgress) -> float:
        if progress.epoch + 1 >= (self.plan.settings.epochs or 1):
            return 0  # stopping would cost as much as completing the last epoch
        return min(progress.fractional_epoch, 1) * self.plan.epoch_atom_count

    def complete_updates(self, progress: TrainingProgress) -> bool:
        """Make one more pass, with the weight of all passes that did not run."""
        pass_count = self.plan.settings.epochs or 1
        order = self.plan.shuffle_frames(progress.epoch)
        batch_atom_count = int(self.choose_batch_atom_count(progress))
        for indices, completed_count in (
            (order[progress.frame_offset :], progress.epoch),
            (order[: progress.frame_offset], progress.epoch + 1),
        ):
            if 0 < completed_count < pass_count:
                weight = 1 - (completed_count / pass_count) ** 2
                for batch in self.plan.loader.iterate_batches(
                    indices, batch_atom_count
                ):
                    self.posterior.update_with_frames(batch, weight)
        return progress.epoch < pass_count


def compute_pass_weight(pass_index: int, pass_count: int) -> float:
    """The weights of all passes sum to 1, and favor the later linearizations."""
    return (2 * pass_index + 1) / pass_count**2
