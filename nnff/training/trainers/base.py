"""The interface between the training loop and an optimizer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from nnff.config import Settings
from nnff.graph.batches import LabelledBatch
from nnff.model import Model
from nnff.models.potential import Potential
from nnff.optimizers.kalman import KalmanFilter
from nnff.storage.container import Tree
from nnff.training.hyperparameters import Hyperparameters
from nnff.training.plan import Plan
from nnff.training.progress import TrainingProgress
from nnff.training.stopping import has_plateaued
from nnff.uncertainty.error_bars import Uncertainty
from nnff.uncertainty.noise import NoiseModel


class FinalFit(NamedTuple):
    """What a trainer adds to the final model besides its parameters."""

    uncertainty: Uncertainty | None = None
    covariance: Tree | None = None
    has_fitted_validation: bool = False


class Trainer(ABC):
    has_covariance: ClassVar[bool] = False  # needs GMem and a block plan
    fits_within_one_epoch: ClassVar[bool] = False
    inherits_covariance: ClassVar[bool] = False  # continues from that of `--init`
    downweights_outliers: ClassVar[bool] = True
    repeats_small_frames: ClassVar[bool] = True
    divergence_remedy: ClassVar[str] = "--precision float64"

    potential: Potential  # with the current parameters, and without a guard

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        model = plan.initial_model
        # A `run_length_factor` below 1 makes the stopping rules end a run sooner.
        self.atoms_per_parameter = plan.epoch_atom_count / len(model.parameters)
        self.atoms_per_parameter /= model.architecture.family.run_length_factor

    @classmethod
    def resolve_settings(
        cls,
        settings: Settings,
        model: Model,
        atom_count: int,
        hyperparameters: Hyperparameters,
    ) -> Settings:
        """Fill in the optimizer's defaults for `model` and data of `atom_count`."""
        return settings

    @abstractmethod
    def choose_batch_atom_count(self, progress: TrainingProgress) -> float:
        """Return the target size of the next batch, which has at least one frame."""

    @abstractmethod
    def step(self, batch: LabelledBatch, progress: TrainingProgress) -> None:
        """Update `potential` with one batch."""

    def should_stop(self, scores: Sequence[float]) -> bool:
        """Whether to stop, given the scores before training and after each epoch."""
        if self.plan.settings.epochs or self.plan.settings.max_time:
            return False
        return has_plateaued(
            scores, self.atoms_per_parameter, self.plan.hyperparameters.stopping
        )

    def count_pending_atoms(self, progress: TrainingProgress) -> float:
        """Return the number of atoms that `complete_updates` would train on."""
        return 0

    def complete_updates(self, progress: TrainingProgress) -> bool:
        """Give frames any weight that they lack after an early stop.

        Return whether the parameters have changed.
        """
        return False

    def count_holdout_passes(self, progress: TrainingProgress) -> int:
        """Return how often `finalize_model` should train on the held-out frames."""
        return 0

    def finalize_model(
        self,
        progress: TrainingProgress,
        trained_indices: np.ndarray,
        holdout_pass_count: int,
    ) -> FinalFit:
        """Make any last updates of `potential`, and fit its error bars."""
        return FinalFit()

    def set_parameters(self, parameters: np.ndarray) -> None:
        tensor = self.potential.parameters.new_tensor(parameters)
        self.potential = self.potential.with_parameters(tensor)

    @abstractmethod
    def state_dict(self) -> Tree:
        """Return the optimizer's state for a checkpoint, without the parameters."""

    @abstractmethod
    def load_state_dict(self, state: Tree) -> None:
        """Restore the result of `state_dict`."""


def create_initial_potential(plan: Plan) -> Potential:
    model = plan.initial_model
    parameters = model.create_potential(plan.device, plan.settings.precision).parameters
    return model.architecture.create_potential(
        parameters, process_group=plan.process_group
    )


def create_noise_model(plan: Plan) -> NoiseModel:
    return NoiseModel(
        force_scale=plan.initial_model.architecture.energy_scale,
        energy_weight=plan.settings.energy_weight,
        stress_weight=plan.settings.stress_weight,
        has_forces=plan.dataset.coverage["forces"] > 0,
        median_atom_count=float(np.median(plan.dataset.sizes[plan.training_indices])),
        hyperparameters=plan.hyperparameters.noise,
    )


def create_planned_filter(plan: Plan, prior_precision: Tensor) -> KalmanFilter:
    assert plan.blocks is not None
    memory_budget = max(plan.settings.memory or 0, plan.blocks.memory)
    return KalmanFilter(
        prior_precision, plan.blocks.sizes, memory_budget, plan.process_group
    )


def load_calibration_batch(plan: Plan, trained_indices: np.ndarray) -> LabelledBatch:
    """Sample the validation frames or, if there are none, the training frames."""
    indices = (
        plan.validation_indices if len(plan.validation_indices) else trained_indices
    )
    order = np.random.default_rng(0).permutation(indices)
    atom_count = plan.hyperparameters.calibration.atom_count
    return plan.loader.load_batch(plan.take_atoms(order, atom_count))
