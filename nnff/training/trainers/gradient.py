"""`bpm` and `adam`: first-order optimizers on the loss and prior of the filter."""

from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from nnff.config import Settings
from nnff.graph.batches import LabelledBatch
from nnff.graph.observables import Observables
from nnff.graph.residuals import compute_residuals
from nnff.jacobian.rows import compute_parameter_gradient
from nnff.model import Model
from nnff.models.family import ModelFamily
from nnff.models.prediction import predict_observables
from nnff.optimizers.bpm import BPM
from nnff.storage.container import Tree
from nnff.training.hyperparameters import Hyperparameters
from nnff.training.plan import Plan
from nnff.training.progress import TrainingProgress
from nnff.training.trainers.base import (
    Trainer,
    create_initial_potential,
    create_noise_model,
)


class GradientTrainer(Trainer):
    """Optimizes (parameters - prior means) / prior std, with clipped gradients.

    The learning rate warms up, then decays linearly over the epoch or time limit.
    """

    divergence_remedy = "a smaller --learning-rate"
    optimizer_type: ClassVar[type]

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.potential = create_initial_potential(plan)
        self.noise = create_noise_model(plan)
        self._hyperparameters = plan.hyperparameters.gradient
        self._prior_means = self.potential.parameters
        self.prior_std = self._prior_means.new_tensor(plan.initial_model.prior_std)
        self.scaled_parameters = torch.zeros_like(self._prior_means)
        self._optimizer: torch.optim.Optimizer = self.optimizer_type(
            [self.scaled_parameters], lr=plan.settings.learning_rate
        )
        self._mean_gradient_norm = 0.0

    @staticmethod
    @abstractmethod
    def get_default_learning_rate(family: ModelFamily) -> float:
        """Return the peak rate, in units of a parameter's prior std."""

    @classmethod
    def resolve_settings(
        cls,
        settings: Settings,
        model: Model,
        atom_count: int,
        hyperparameters: Hyperparameters,
    ) -> Settings:
        if not settings.epochs and not settings.max_time:
            settings = settings.with_values(
                epochs=hyperparameters.gradient.default_epoch_count
            )
        family = hyperparameters.get_family(model.kind)
        learning_rate = settings.learning_rate or cls.get_default_learning_rate(family)
        return settings.with_values(learning_rate=learning_rate)

    def choose_batch_atom_count(self, progress: TrainingProgress) -> float:
        return self._hyperparameters.batch_atom_count

    def step(self, batch: LabelledBatch, progress: TrainingProgress) -> None:
        rule = self._hyperparameters
        gradient = self._compute_gradient(batch)
        self.scaled_parameters.grad = self._clip_gradient(gradient, progress)
        warmup = min(1, (progress.update_count + 1) / rule.warmup_update_count)
        decay = 1 + rule.final_rate_fraction - progress.completed_fraction
        (group,) = self._optimizer.param_groups
        group["lr"] = self._optimizer.defaults["lr"] * warmup * decay
        self._optimizer.step()
        self.potential = self.potential.with_parameters(
            self._prior_means + self.scaled_parameters * self.prior_std
        )

    def state_dict(self) -> Tree:
        optimizer_state = {
            key: value.cpu().numpy() if torch.is_tensor(value) else value
            for key, value in self._optimizer.state[self.scaled_parameters].items()
        }
        return {
            "scaled_parameters": self.scaled_parameters.cpu().numpy(),
            "optimizer": optimizer_state,
            "noise_variances": self.noise.variances,
            "mean_gradient_norm": self._mean_gradient_norm,
        }

    def load_state_dict(self, state: Tree) -> None:
        self.scaled_parameters.copy_(torch.from_numpy(state["scaled_parameters"]))
        optimizer_state = {
            key: torch.tensor(value).squeeze()
            if isinstance(value, np.ndarray)
            else value
            for key, value in state["optimizer"].items()
        }
        if optimizer_state:
            self._optimizer.load_state_dict(
                self._optimizer.state_dict() | {"state": {0: optimizer_state}}
            )
        self.noise = replace(self.noise, variances=state["noise_variances"])
        self._mean_gradient_norm = state["mean_gradient_norm"]

    def _compute_gradient(self, batch: LabelledBatch) -> Tensor:
        """Return the gradient of the loss and the batch's fraction of the prior."""
        predicted = predict_observables(self.potential, batch.structures)
        residuals = compute_residuals(batch, predicted)
        self.noise = self.noise.observe_residuals(batch, residuals)
        weighted = self.noise.weigh_residuals(batch, residuals)
        loss_derivatives = Observables(
            *(-(scale**2) * residual for residual, scale in zip(*weighted, strict=True))
        )
        (gradient,) = compute_parameter_gradient(
            self.potential, batch.structures, loss_derivatives
        )
        atom_count = len(batch.structures.species)
        gradient = gradient * self.prior_std
        gradient += self.scaled_parameters * (atom_count / self.plan.epoch_atom_count)
        # Cancel the noise level, so that the curvature is constant as the errors fall.
        force_count = 3 * max(atom_count, self._hyperparameters.batch_atom_count)
        return gradient * (self.noise.base_variance / force_count)

    def _clip_gradient(self, gradient: Tensor, progress: TrainingProgress) -> Tensor:
        rule, norm = self._hyperparameters, float(gradient.norm())
        clipped_norm = min(norm, rule.max_norm_ratio * self._mean_gradient_norm or norm)
        window = min(progress.update_count + 1, rule.norm_averaging_updates)
        self._mean_gradient_norm += (clipped_norm - self._mean_gradient_norm) / window
        return gradient * (clipped_norm / norm if norm else 0)


class AdamTrainer(GradientTrainer):
    optimizer_type = torch.optim.Adam

    @staticmethod
    def get_default_learning_rate(family: ModelFamily) -> float:
        return family.adam_learning_rate


class BPMTrainer(GradientTrainer):
    optimizer_type = BPM

    @staticmethod
    def get_default_learning_rate(family: ModelFamily) -> float:
        return family.bpm_learning_rate
