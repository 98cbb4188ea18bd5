"""The noise model, which defines the weighted squared loss of every optimizer.

Each residual is divided by a noise level. What a model cannot fit acts as noise, so the
levels track the residuals of frames just before they are trained on. To make the levels
comparable, the energy and virial residuals of a frame are divided by √atom_count and by
a length, which gives them the unit of a force.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from nnff.graph.batches import LabelledBatch
from nnff.graph.observables import Observables
from nnff.graph.structures import StructureBatch
from nnff.uncertainty.hyperparameters import NoiseHyperparameters

ENERGY, FORCE, STRESS = range(3)  # indices of arrays with one entry per label type


class WeightedResiduals(NamedTuple):
    """The loss is Σ (inverse_noise_std · residuals)². Both are 0 where unlabelled."""

    residuals: Observables  # label - prediction, with the total energy of each frame
    inverse_noise_std: Observables


@dataclass(frozen=True, eq=False)
class NoiseModel:
    force_scale: float  # a typical force, eV/Å
    energy_weight: float = 1.0
    stress_weight: float = 1.0
    has_forces: bool = True  # without force labels, energies set the noise level
    median_atom_count: float = 1.0  # the energy of a smaller frame has more weight
    # (3,) mean squared residual of each label type, relative to force_scale²
    variances: np.ndarray = field(default_factory=lambda: np.ones(3))
    hyperparameters: NoiseHyperparameters = field(default_factory=NoiseHyperparameters)

    @property
    def base_variance(self) -> float:
        """The lower bound of all squared noise levels, relative to force_scale²."""
        return float(self.variances[FORCE if self.has_forces else ENERGY])

    def observe_residuals(
        self, batch: LabelledBatch, residuals: Observables
    ) -> "NoiseModel":
        """Return a copy whose moving averages include the `residuals` of `batch`."""
        hyperparameters = self.hyperparameters
        variances = self.variances.copy()
        losses = self._compute_frame_losses(batch, residuals)
        typical_loss = max(1, np.median(np.nan_to_num(losses[FORCE])))
        losses[
            :, losses[FORCE] > hyperparameters.max_force_residual**2 * typical_loss
        ] = np.nan
        for label, squares in enumerate(losses):
            is_labelled = ~np.isnan(squares)
            if not is_labelled.any():
                continue
            atom_counts = batch.structures.atom_counts[is_labelled]
            # Clipping keeps a few mislabelled frames from raising the noise level.
            limit = hyperparameters.max_variance_ratio * variances[label]
            mean = np.average(squares[is_labelled].clip(max=limit), weights=atom_counts)
            count = atom_counts.clip(min=hyperparameters.min_atoms_per_frame).sum()
            rate = 1 - np.exp(-count / hyperparameters.averaging_atom_counts[label])
            variances[label] = max(
                variances[label] + rate * (mean - variances[label]),
                hyperparameters.min_relative_noise**2,
            )
        return replace(self, variances=variances)

    def weigh_residuals(
        self,
        batch: LabelledBatch,
        residuals: Observables,
        downweight_outliers: bool = True,
    ) -> WeightedResiduals:
        """Pair the result of `compute_residuals` with its weights."""
        sample_weights = batch.sample_weights
        if downweight_outliers:
            thresholds = np.square(self.hyperparameters.outlier_thresholds)
            limits = thresholds * np.maximum(self.variances, self.base_variance)
            losses = self._compute_frame_losses(batch, residuals)
            excess = np.fmax(1, losses / limits[:, None])
            # Outlying forces lower the weights of the energy and stress as well.
            sample_weights = sample_weights / np.maximum(excess, excess[FORCE])
        inverse_std = self.compute_inverse_std(batch.structures, sample_weights)
        totals = residuals._replace(
            energies=residuals.energies * batch.structures.atom_counts
        )
        is_finite = [np.isfinite(values) for values in totals]

        def zero_unlabelled(observables: Observables) -> Observables:
            pairs = zip(is_finite, observables, strict=True)
            return Observables(*(np.where(mask, values, 0) for mask, values in pairs))

        return WeightedResiduals(zero_unlabelled(totals), zero_unlabelled(inverse_std))

    def compute_inverse_std(
        self, structures: StructureBatch, sample_weights: np.ndarray | float = 1.0
    ) -> Observables:
        """Return 1 / noise of each label.

        `sample_weights`, broadcast to (3, frame_count), multiply the squared residuals.
        """
        noise_ratios = np.square(self.hyperparameters.noise_ratios)
        variances = np.maximum(self.variances / noise_ratios, self.base_variance)
        by_frame = self._compute_unit_factors(structures)
        by_frame = by_frame * np.sqrt(sample_weights / variances[:, None])
        size_factors = np.sqrt(self.median_atom_count / structures.atom_counts)
        size_factors = size_factors.clip(1, self.hyperparameters.max_small_frame_factor)
        return Observables(
            energies=by_frame[ENERGY] * size_factors * self.energy_weight,
            forces=by_frame[FORCE, structures.frame_indices, None].repeat(3, axis=1),
            stresses=by_frame[STRESS, :, None].repeat(6, axis=1) * self.stress_weight,
        )

    def _compute_frame_losses(
        self, batch: LabelledBatch, residuals: Observables
    ) -> np.ndarray:
        """Return (3, frame_count) mean squared residuals relative to force_scale².

        They are NaN for missing labels, for frames of weight zero, and for isolated
        atoms, whose residuals indicate neither an outlier nor noise.
        """
        structures = batch.structures
        squares = [
            (residuals.energies * structures.atom_counts) ** 2,
            batch.average_by_frame(residuals.forces**2),
            (residuals.stresses**2).mean(axis=1),
        ]
        losses = squares * self._compute_unit_factors(structures) ** 2
        is_included = (batch.sample_weights > 0) & ~structures.is_isolated_atom
        return np.where(is_included, losses, np.nan)

    def _compute_unit_factors(self, structures: StructureBatch) -> np.ndarray:
        """Return (3, frame_count) factors from residuals to units of force_scale."""
        roots = np.sqrt(structures.atom_counts)
        factors = [
            1 / (roots * self.hyperparameters.energy_length),
            np.ones_like(roots),
            structures.volumes / (roots * self.hyperparameters.virial_length),
        ]
        return np.stack(factors) / self.force_scale
