"""The Gaussian posterior over the parameters of a potential."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from nnff.graph.batches import BatchLoader, LabelledBatch
from nnff.graph.observables import Observables
from nnff.graph.residuals import compute_residuals
from nnff.graph.structures import StructureBatch
from nnff.graph.transfer import upload_arrays
from nnff.jacobian.rows import (
    compute_parameter_gradient,
    flatten_observables,
    iterate_jacobian_rows,
)
from nnff.model import Model
from nnff.models.potential import Potential
from nnff.models.prediction import predict_observables, predict_per_atom
from nnff.optimizers.kalman import KalmanFilter
from nnff.storage.container import Tree
from nnff.uncertainty.acquisition import FrameSelector
from nnff.uncertainty.calibration import fit_calibration
from nnff.uncertainty.error_bars import (
    StdEstimator,
    Uncertainty,
    compute_raw_std,
)
from nnff.uncertainty.hyperparameters import PosteriorHyperparameters
from nnff.uncertainty.noise import NoiseModel
from nnff.uncertainty.steps import (
    LinearizationPoint,
    RowSample,
    apply_step,
    choose_sample_rows,
)

WORKSPACE_BYTES = 512 << 20  # for the temporaries of a filter restored from a model


@dataclass
class Posterior:
    """Parameters, information matrix, noise estimates and calibration of one step.

    `potential` holds the posterior mean. It has no extrapolation guard, because the
    Jacobian is that of the unguarded energy.
    """

    potential: Potential
    filter: KalmanFilter
    noise: NoiseModel
    hyperparameters: PosteriorHyperparameters
    frame_multiplicity: float = 0.0  # times that the filter counts a training frame
    uncertainty: Uncertainty | None = None  # samples and calibration, once fitted

    @classmethod
    def from_model(
        cls, model: Model, covariance: Tree, device: torch.device
    ) -> "Posterior":
        """Restore the posterior of `model`, given its `read_covariance()`."""
        hyperparameters = PosteriorHyperparameters.from_record(model.record)
        parameters = model.create_potential(device).parameters
        settings = model.record["settings"]
        noise = NoiseModel(
            force_scale=model.architecture.energy_scale,
            energy_weight=settings["energy_weight"],
            stress_weight=settings["stress_weight"],
            has_forces=model.record["training"]["force_rmse"] is not None,
            hyperparameters=hyperparameters.noise,
        )
        posterior = cls(
            model.architecture.create_potential(parameters),
            create_filter(
                parameters.new_tensor(model.prior_std**-2),
                covariance["filter"]["block_sizes"],
            ),
            noise,
            hyperparameters,
            uncertainty=model.uncertainty,
        )
        posterior.load_state_dict(covariance)
        return posterior

    def update_with_frames(
        self,
        batch: LabelledBatch,
        weight: float = 1.0,
        downweight_outliers: bool = True,
    ) -> None:
        """Condition on `batch`, with `weight` relative to a training frame.

        Earlier frames keep their information.
        """
        self.apply_measurements(
            batch,
            weight * self.frame_multiplicity,
            downweight_outliers=downweight_outliers,
        )

    def apply_measurements(
        self,
        batch: LabelledBatch,
        weight: float,
        forgetting_factor: float = 1.0,
        prior_measurement: tuple[Tensor, Tensor] | None = None,
        downweight_outliers: bool = True,
    ) -> None:
        """Make one filter update in which each label of `batch` is a measurement."""
        point = self._linearize_batch(batch, weight, downweight_outliers)
        potential, rule = self.potential, self.hyperparameters.update
        scales = flatten_observables(point.inverse_noise_std, point.has_stress)
        indices = choose_sample_rows(
            point, len(potential.parameters), self.filter.workspace_size, rule
        )
        scaled = np.stack([scales, point.scale_rows(point.residuals)])
        uploaded, device_indices = upload_arrays([scaled, indices], potential.device)
        row_scales, row_residuals = uploaded.to(potential.dtype)
        sample = RowSample(
            indices,
            device_indices,
            self.filter.prior_precision,
            potential.process_group,
        )

        def iterate_measurements() -> Iterator[tuple[Tensor, Tensor]]:
            for row_slice, rows in iterate_jacobian_rows(
                potential, batch.structures, point.has_stress
            ):
                sample.record_rows(row_slice, rows.mul_(row_scales[row_slice, None]))
                yield rows, row_residuals[row_slice]

        step = self.filter.update(
            iterate_measurements(), forgetting_factor, prior_measurement
        )
        self.potential = apply_step(potential, point, step, sample, rule)

    def refit_energies(self, batches: Iterable[LabelledBatch]) -> None:
        """Measure the energies again, all linearized at the current parameters.

        An energy sums the changes of all atoms since its last linearization, so it
        becomes outdated much sooner than a force. Its Jacobian row is cheap.
        """
        hyperparameters = self.hyperparameters.update
        weight = hyperparameters.energy_refit_weight * self.frame_multiplicity

        def linearize_energies(batch: LabelledBatch) -> LinearizationPoint:
            point = self._linearize_batch(batch, weight, downweight_outliers=True)
            energies, forces, stresses = point.inverse_noise_std
            scales = Observables(
                energies, np.zeros_like(forces), np.zeros_like(stresses)
            )
            return point._replace(inverse_noise_std=scales)

        def create_measurement(point: LinearizationPoint) -> tuple[Tensor, Tensor]:
            rows = compute_parameter_gradient(
                self.potential, point.structures, point.inverse_noise_std, by_frame=True
            )
            residuals = point.inverse_noise_std.energies * point.residuals.energies
            process_group = self.potential.process_group
            return process_group.keep_on_root(rows, rows.new_tensor(residuals))

        points = map(linearize_energies, batches)
        first_point = next(points)
        measurements = map(create_measurement, chain([first_point], points))
        step = self.filter.update(measurements)
        max_loss_ratio = hyperparameters.energy_refit_max_loss_ratio
        rule = replace(hyperparameters, max_loss_ratio=max_loss_ratio, loss_tolerance=0)
        self.potential = apply_step(self.potential, first_point, step, None, rule)

    def calibrate_std(self, batch: LabelledBatch) -> None:
        """Fit the error bars to a `batch` that has not been trained on."""
        self.uncertainty = fit_calibration(
            self.potential,
            batch,
            self._draw_samples(),
            self.hyperparameters.calibration,
        )

    def refresh_samples(self) -> Uncertainty:
        """Sample the current covariance, and retain the calibration."""
        if self.uncertainty is None:
            raise RuntimeError("calibrate_std has not been called.")
        self.uncertainty = replace(
            self.uncertainty, posterior_samples=self._draw_samples()
        )
        return self.uncertainty

    @contextmanager
    def preserve_std(self, *probes: StructureBatch) -> Iterator[None]:
        """Rescale the calibration afterwards, so that no mean force std has fallen."""

        def compute_mean_stds() -> np.ndarray:
            uncertainty = replace(self.refresh_samples(), force_floor=0.0)
            estimator = StdEstimator(self.potential, uncertainty)
            stds = (
                estimator.compute_force_std(
                    batch, predict_per_atom(self.potential, batch)
                )
                for batch in probes
            )
            return np.array([std.mean() for std in stds])

        initial_stds = compute_mean_stds()
        yield
        final_stds = compute_mean_stds()
        # The forces of a symmetric cell, and their std, are only roundoff.
        is_measurable = final_stds > 0.01 * final_stds.max()
        if self.uncertainty is not None and is_measurable.any():
            ratio = float(
                (initial_stds[is_measurable] / final_stds[is_measurable]).max()
            )
            force_scale = ratio * self.uncertainty.force_scale
            self.uncertainty = replace(self.uncertainty, force_scale=force_scale)

    def predict_std(self, structures: StructureBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return the raw std of energies and forces, as of the last `refresh_samples`.

        It uses all samples. The two of the calculator's `forces_std` are too few to
        follow the effect of one update.
        """
        samples = (self.uncertainty or self.refresh_samples()).posterior_samples
        return compute_raw_std(self.potential, structures, samples)

    def select_frames(
        self, candidates: BatchLoader, count: int, copy: bool = True
    ) -> list[int]:
        """Return the indices of the `count` most informative candidates, best first.

        With `copy=False` the filter is not copied, and is left conditioned on them.
        """
        selector = FrameSelector(
            self.potential,
            deepcopy(self.filter) if copy else self.filter,
            self.noise,
            self.hyperparameters.selection,
        )
        return selector.select_frames(candidates, count)

    def state_dict(self) -> Tree:
        """Return the state that a model's parameters and calibration do not include."""
        return {
            "filter": self.filter.state_dict(),
            "frame_multiplicity": self.frame_multiplicity,
            "noise_variances": self.noise.variances,
        }

    def load_state_dict(self, state: Tree) -> None:
        self.filter.load_state_dict(state["filter"])
        self.frame_multiplicity = state["frame_multiplicity"]
        self.noise = replace(self.noise, variances=state["noise_variances"])

    def _linearize_batch(
        self, batch: LabelledBatch, weight: float, downweight_outliers: bool
    ) -> LinearizationPoint:
        """Predict `batch`, add its residuals to the noise estimate, and weigh them."""
        predicted = predict_observables(self.potential, batch.structures)
        residuals = compute_residuals(batch, predicted)
        self.noise = self.noise.observe_residuals(batch, residuals)
        weighted = self.noise.weigh_residuals(batch, residuals, downweight_outliers)
        scales = Observables(*(s * weight**0.5 for s in weighted.inverse_noise_std))
        return LinearizationPoint(
            batch.structures, predicted, weighted.residuals, scales
        )

    def _draw_samples(self) -> np.ndarray:
        sample_count = self.hyperparameters.calibration.sample_count
        return self.filter.draw_samples(sample_count).cpu().numpy()


def create_filter(prior_precision: Tensor, block_sizes: Sequence[int]) -> KalmanFilter:
    """Allocate a single-process filter with the memory that its blocks need."""
    block_bytes = 2 * prior_precision.itemsize * sum(size**2 for size in block_sizes)
    return KalmanFilter(prior_precision, block_sizes, block_bytes + WORKSPACE_BYTES)
