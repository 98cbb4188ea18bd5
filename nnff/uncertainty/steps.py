"""From a step of the filter to parameters whose predictions are those that it expects.

The filter assumes that a step Δw changes the predictions by H Δw. In a model that
multiplies its parameters, the neglected term of order Δw² can be many times the
residuals. It is removed by the correction δ of least prior norm, with the prior
covariance P₀ and a sample of the rows of H:

    δ = P₀ Hᵀ (H P₀ Hᵀ + ridge · I)⁻¹ (H Δw - actual change)

The filter's own covariance would confine δ to the batch, and leave the error on all
other frames.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnff.distributed import SINGLE_PROCESS, ProcessGroup
from nnff.graph.observables import Observables
from nnff.graph.structures import StructureBatch
from nnff.jacobian.rows import flatten_observables
from nnff.models.potential import Potential
from nnff.models.prediction import predict_observables
from nnff.optimizers.triangular import add_gram_matrix
from nnff.uncertainty.hyperparameters import UpdateHyperparameters


class LinearizationPoint(NamedTuple):
    """A batch at the parameters that precede an update."""

    structures: StructureBatch
    predicted: Observables
    residuals: Observables
    inverse_noise_std: Observables

    @property
    def has_stress(self) -> bool:
        return bool(self.inverse_noise_std.stresses.any())

    def scale_rows(self, observables: Observables) -> np.ndarray:
        """Return a value for each Jacobian row, divided by its noise."""
        scales = flatten_observables(self.inverse_noise_std, self.has_stress)
        return scales * flatten_observables(observables, self.has_stress)

    def compute_residuals(self, potential: Potential) -> np.ndarray:
        """Return the scaled residual of each row under `potential`."""
        predicted = predict_observables(potential, self.structures)
        changes = Observables(*map(np.subtract, predicted, self.predicted))
        return self.scale_rows(self.residuals) - self.scale_rows(changes)


class RowSample:
    """Keeps some of the scaled Jacobian rows that pass through `record_rows`.

    Each rank records its own rows. All get the same results, to the last bit.
    """

    def __init__(
        self,
        indices: np.ndarray,
        device_indices: Tensor,
        prior_precision: Tensor,
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self.indices, self._device_indices = indices, device_indices
        self._prior_std, self._process_group = prior_precision.rsqrt(), process_group
        self._rows = prior_precision.new_zeros(len(indices), len(prior_precision))
        self._is_gathered = False
        self._factor: Tensor | None = None  # of H P₀ Hᵀ + ridge · I, on the root

    def record_rows(self, row_slice: slice, rows: Tensor) -> None:
        sampled = slice(*self.indices.searchsorted([row_slice.start, row_slice.stop]))
        local_indices = self._device_indices[sampled] - row_slice.start
        self._rows[sampled] = rows.index_select(0, local_indices).mul_(self._prior_std)

    def predict_changes(self, step: Tensor) -> np.ndarray:
        """Return H `step`. This must precede `solve_correction`."""
        changes = self._rows @ (step / self._prior_std)
        return self._process_group.all_reduce_sum(changes).cpu().numpy()

    def solve_correction(self, errors: np.ndarray, ridge: float) -> Tensor:
        if not self._is_gathered:
            self._process_group.reduce_to_root(self._rows)
            self._is_gathered = True
            if self._process_group.is_root:
                self._factor = self._factorize_kernel(ridge)
        correction = torch.zeros_like(self._prior_std)
        if self._factor is not None:
            coefficients = torch.cholesky_solve(
                self._factor.new_tensor(errors)[:, None], self._factor, upper=True
            )
            correction = self._prior_std * (
                coefficients[:, 0].to(self._rows) @ self._rows
            )
        return self._process_group.all_reduce_sum(correction)

    def _factorize_kernel(self, ridge: float) -> Tensor:
        kernel = self._rows.new_zeros(len(self._rows), len(self._rows))
        add_gram_matrix(kernel, self._rows.T, 0.0, self._rows.numel())
        kernel = kernel.double()
        # The relative term exceeds the rounding error of a float32 product.
        kernel.diagonal().mul_(1 + 1e-4).add_(ridge)
        return torch.linalg.cholesky_ex(kernel, upper=True).L


def choose_sample_rows(
    point: LinearizationPoint,
    parameter_count: int,
    workspace_size: int,
    rule: UpdateHyperparameters,
) -> np.ndarray:
    """Return sorted labelled rows: forces, and up to half as many others."""
    size = int(
        np.clip(
            rule.sample_rows_per_parameter * parameter_count, *rule.sample_row_bounds
        )
    )
    # The 1.5 · size rows and their kernels may take twice the filter's workspace.
    size = min(size, 2 * workspace_size // (2 * parameter_count + 12 * size))
    scales = flatten_observables(point.inverse_noise_std, point.has_stress)
    labelled = np.random.default_rng(0).permutation(np.flatnonzero(scales))
    is_force = labelled < point.residuals.forces.size
    return np.union1d(labelled[is_force][:size], labelled[~is_force][: size // 2])


def apply_step(
    potential: Potential,
    point: LinearizationPoint,
    step: Tensor,
    sample: RowSample | None,
    rule: UpdateHyperparameters,
) -> Potential:
    """Return `potential` after `step`, halved until the batch's loss is acceptable.

    If no trial is acceptable, it is unchanged. With no `sample`, nothing is corrected.
    """
    initial = point.scale_rows(point.residuals)
    max_loss = rule.max_loss_ratio * initial @ initial + rule.loss_tolerance

    def evaluate_change(change: Tensor) -> _Trial:
        trial = potential.with_parameters(potential.parameters + change)
        return _Trial(change, trial, point.compute_residuals(trial))

    trial, fraction = evaluate_change(step), 1.0
    if sample is not None:
        sampled, changes = initial[sample.indices], sample.predict_changes(step)
        errors = trial.residuals[sample.indices] - sampled + changes
        # The squared error grows as the fourth power of the step.
        limit = rule.max_nonlinearity * sampled @ sampled + rule.loss_tolerance
        if limit < errors @ errors < np.inf:
            fraction = float(limit / (errors @ errors)) ** 0.25
    for _ in range(rule.max_step_trials):
        if fraction < 1:
            trial = evaluate_change(fraction * step)
        if sample is not None:
            expected = sampled - fraction * changes
            trial = _correct_trial(trial, evaluate_change, sample, expected, rule)
        if trial.residuals @ trial.residuals <= max_loss:
            return trial.potential
        fraction /= 2
    return potential


class _Trial(NamedTuple):
    change: Tensor  # of the parameters
    potential: Potential
    residuals: np.ndarray


def _correct_trial(
    trial: _Trial,
    evaluate_change: Callable[[Tensor], _Trial],
    sample: RowSample,
    expected: np.ndarray,
    rule: UpdateHyperparameters,
) -> _Trial:
    """Correct while that brings the sampled residuals closer to `expected`."""
    errors = trial.residuals[sample.indices] - expected
    for _ in range(rule.max_correction_count):
        tolerance = (
            rule.correction_tolerance * expected @ expected + rule.loss_tolerance
        )
        if not tolerance < errors @ errors < np.inf:
            break
        correction = sample.solve_correction(errors, rule.correction_ridge)
        corrected = evaluate_change(trial.change + correction)
        new_errors = corrected.residuals[sample.indices] - expected
        if not new_errors @ new_errors < errors @ errors:
            break
        trial, errors = corrected, new_errors
    return trial
