"""`rlekf`: the Kalman filter on the paper's schedule of scalar measurements."""

import numpy as np
import torch

from nnff.graph.batches import LabelledBatch
from nnff.graph.observables import Observables
from nnff.jacobian.rows import compute_parameter_gradient
from nnff.models.prediction import predict_observables
from nnff.storage.container import Tree
from nnff.training.plan import Plan
from nnff.training.progress import TrainingProgress
from nnff.training.trainers.base import (
    FinalFit,
    Trainer,
    create_initial_potential,
    create_planned_filter,
    load_calibration_batch,
)
from nnff.uncertainty.calibration import fit_calibration


class RLEKFTrainer(Trainer):
    """One energy and several force updates per batch; P₀ = I and R = block count."""

    has_covariance = True
    downweights_outliers = False
    repeats_small_frames = False

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.potential = create_initial_potential(plan)
        self.filter = create_planned_filter(
            plan, torch.ones_like(self.potential.parameters)
        )

    def choose_batch_atom_count(self, progress: TrainingProgress) -> float:
        return 1

    def step(self, batch: LabelledBatch, progress: TrainingProgress) -> None:
        rule = self.plan.hyperparameters.rlekf
        rng = np.random.default_rng([self.plan.settings.seed, 3, progress.update_count])
        measurement_count = 1 + rule.force_update_count
        noise_std = len(self.filter.block_sizes) ** 0.5
        for index in range(measurement_count):
            residuals = compute_total_residuals(
                batch, predict_observables(self.potential, batch.structures)
            )
            if index == 0:
                factors = compute_energy_factors(batch, residuals)
            else:
                factors = compute_force_factors(
                    batch, residuals, rule.atoms_per_force_update, rng
                )
            row = compute_parameter_gradient(self.potential, batch.structures, factors)
            residual = row.new_tensor([combine_residuals(factors, residuals)])
            measurement = self.plan.process_group.keep_on_root(
                row / noise_std, residual / noise_std
            )
            previous_count = measurement_count * progress.update_count + index
            forgetting_rate = (
                rule.initial_forgetting_rate
                * rule.forgetting_rate_decay**previous_count
            )
            step = self.filter.update([measurement], 1 - forgetting_rate)
            self.potential = self.potential.with_parameters(
                self.potential.parameters + step
            )

    def finalize_model(
        self,
        progress: TrainingProgress,
        trained_indices: np.ndarray,
        holdout_pass_count: int,
    ) -> FinalFit:
        hyperparameters = self.plan.hyperparameters.calibration
        samples = self.filter.draw_samples(hyperparameters.sample_count).cpu().numpy()
        batch = load_calibration_batch(self.plan, trained_indices)
        return FinalFit(
            fit_calibration(self.potential, batch, samples, hyperparameters)
        )

    def state_dict(self) -> Tree:
        return {"filter": self.filter.state_dict()}

    def load_state_dict(self, state: Tree) -> None:
        self.filter.load_state_dict(state["filter"])


def compute_total_residuals(
    batch: LabelledBatch, predicted: Observables
) -> Observables:
    """Return label - prediction, with total energies, and 0 for a missing label."""
    pairs = zip(batch.labels, predicted, strict=True)
    return Observables(*(np.nan_to_num(label - value) for label, value in pairs))


def compute_energy_factors(batch: LabelledBatch, residuals: Observables) -> Observables:
    """Return the factors of a measurement of the absolute energy residuals per atom."""
    factors = Observables(*map(np.zeros_like, residuals))
    frame_factors = np.sqrt(batch.sample_weights) / batch.structures.atom_counts
    factors.energies[:] = np.sign(residuals.energies) * frame_factors
    return factors


def compute_force_factors(
    batch: LabelledBatch,
    residuals: Observables,
    sample_size: int,
    rng: np.random.Generator,
) -> Observables:
    """Return the same for the mean absolute force residual of `sample_size` atoms."""
    factors = Observables(*map(np.zeros_like, residuals))
    atom_counts = batch.structures.atom_counts
    frame_factors = np.sqrt(batch.sample_weights) / atom_counts
    for offset, atom_count, factor in zip(
        batch.structures.frame_offsets, atom_counts, frame_factors, strict=True
    ):
        atoms = offset + rng.permutation(atom_count)[:sample_size]
        factors.forces[atoms] = (
            np.sign(residuals.forces[atoms]) * factor / (3 * len(atoms))
        )
    return factors


def combine_residuals(factors: Observables, residuals: Observables) -> float:
    """Return the scalar residual e: the mean over the B frames, times √B."""
    total = sum(np.vdot(*pair) for pair in zip(factors, residuals, strict=True))
    return float(total / np.sqrt(len(residuals.energies)))
