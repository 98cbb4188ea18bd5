"""Scale posterior samples to error bars, on frames that were not trained on."""

from itertools import combinations, product

import numpy as np

from nnff.data.outliers import compute_typical_magnitude
from nnff.graph.batches import LabelledBatch
from nnff.graph.residuals import compute_residuals
from nnff.models.potential import Potential
from nnff.models.prediction import predict_observables, predict_per_atom
from nnff.uncertainty.error_bars import (
    ForceSampler,
    StdEstimator,
    Uncertainty,
    compute_raw_energy_std,
)
from nnff.uncertainty.hyperparameters import CalibrationHyperparameters

# eV/Å; below this RMS, force labels are zero by symmetry and say nothing on errors.
MIN_FORCE_RMS = 1e-4
MIN_RAW_STD = 1e-12
# The step along a sample changes the forces by this fraction of the typical force,
# which is linear in the step, yet far above the float32 roundoff.
RELATIVE_FORCE_CHANGE = 1e-4
FORCE_SAMPLE_COUNT = 2  # each adds one force call to `forces_std`
TRIAL_STEP_SIZE, MAX_STEP_SIZE = 0.003, 0.1


def fit_calibration(
    potential: Potential,
    batch: LabelledBatch,
    posterior_samples: np.ndarray,
    hyperparameters: CalibrationHyperparameters,
) -> Uncertainty:
    structures = batch.structures
    results = predict_per_atom(potential, structures)
    residuals = compute_residuals(batch, results.sum_by_frame(structures))
    force_rmse = np.sqrt(batch.average_by_frame(residuals.forces**2))
    frame_mask = _select_inliers(force_rmse, batch, hyperparameters)

    raw_energy_std = compute_raw_energy_std(potential, structures, posterior_samples)
    energy_ratios = compute_energy_ratios(
        potential, batch, raw_energy_std, residuals.energies
    )
    energy_ratios = energy_ratios[frame_mask & ~np.isnan(energy_ratios)]
    energy_scale = (
        _compute_scale(energy_ratios, hyperparameters) if len(energy_ratios) else None
    )

    atom_mask = _select_force_atoms(batch, residuals.forces, hyperparameters)
    step_size, sample_indices = TRIAL_STEP_SIZE, np.arange(FORCE_SAMPLE_COUNT)
    if not atom_mask.any():
        scale, floor, weights = energy_scale or 1.0, 0.0, np.array([0.5, 0.5])
        typical_std = 0.0
    else:

        def compute_variances(sample: np.ndarray) -> np.ndarray:
            sampler = ForceSampler(potential, sample[None], step_size)
            return sampler.compute_variances(structures, results)[atom_mask]

        raw_std = np.sqrt(compute_variances(posterior_samples[0]).mean())
        force_change = RELATIVE_FORCE_CHANGE * potential.architecture.energy_scale
        step_size = float(min(force_change / max(raw_std, MIN_RAW_STD), MAX_STEP_SIZE))
        candidates = posterior_samples[: hyperparameters.force_candidate_count]
        variances = np.array(list(map(compute_variances, candidates)))
        sample_indices = _choose_typical_samples(variances)
        typical_std, scale, floor, weights = _fit_force_std(
            residuals.forces[atom_mask],
            variances[sample_indices].mean(axis=0),
            hyperparameters,
        )
    return Uncertainty(
        posterior_samples=posterior_samples,
        force_scale=scale,
        force_floor=floor,
        energy_scale=energy_scale or scale,
        force_weights=weights,
        force_step=step_size,
        force_sample_indices=sample_indices,
        typical_force_std=typical_std,
    )


def compute_energy_ratios(
    potential: Potential,
    batch: LabelledBatch,
    raw_std: np.ndarray,
    residuals: np.ndarray | None = None,
) -> np.ndarray:
    """Return each frame's energy residual over its raw std, or NaN if it has no label.

    `residuals` (eV/atom) are those of `potential`, unless they are given.
    """
    structures = batch.structures
    if residuals is None:
        predicted = predict_observables(potential, structures)
        residuals = compute_residuals(batch, predicted).energies
    return residuals * structures.atom_counts / raw_std.clip(min=MIN_RAW_STD)


def estimate_energy_scale(
    ratios: np.ndarray,
    batch: LabelledBatch,
    hyperparameters: CalibrationHyperparameters,
) -> float | None:
    """Return the scale that covers the `ratios` of `batch`, or None if none count."""
    is_counted = _select_inliers(abs(ratios), batch, hyperparameters) & ~np.isnan(
        ratios
    )
    is_counted &= ~batch.structures.is_isolated_atom  # they are fitted almost exactly
    if not is_counted.any():
        return None
    return _compute_scale(ratios[is_counted], hyperparameters)


def estimate_force_factor(
    potential: Potential,
    uncertainty: Uncertainty,
    batch: LabelledBatch,
    hyperparameters: CalibrationHyperparameters,
) -> float:
    """Return the factor by which the force stds must change to cover `batch`."""
    structures = batch.structures
    results = predict_per_atom(potential, structures)
    residuals = compute_residuals(batch, results.sum_by_frame(structures)).forces
    mask = _select_force_atoms(batch, residuals, hyperparameters)
    if not mask.any():
        return 1.0
    std = StdEstimator(potential, uncertainty).compute_force_std(structures, results)
    return _compute_scale(
        residuals[mask] / std[mask].clip(min=MIN_RAW_STD), hyperparameters
    )


def estimate_energy_std_threshold(
    raw_std: np.ndarray,
    batch: LabelledBatch,
    hyperparameters: CalibrationHyperparameters,
) -> float:
    """Return the raw std per atom that few frames like those of `batch` exceed."""
    quantile = np.quantile(
        raw_std / batch.structures.atom_counts, hyperparameters.coverage
    )
    return hyperparameters.energy_threshold_factor * float(quantile)


def _select_force_atoms(
    batch: LabelledBatch,
    residuals: np.ndarray,
    hyperparameters: CalibrationHyperparameters,
) -> np.ndarray:
    """Return a mask of the atoms with usable forces: none if all are only roundoff."""
    force_rmse = np.sqrt(batch.average_by_frame(residuals**2))
    frame_mask = _select_inliers(force_rmse, batch, hyperparameters)
    mask = frame_mask[batch.structures.frame_indices] & ~np.isnan(residuals).any(axis=1)
    if mask.any() and batch.labels.forces[mask].std() < MIN_FORCE_RMS:
        mask[:] = False
    return mask


def _select_inliers(
    errors: np.ndarray,
    batch: LabelledBatch,
    hyperparameters: CalibrationHyperparameters,
) -> np.ndarray:
    """The errors of mislabelled frames carry no information on the model."""
    limit = hyperparameters.outlier_ratio * compute_typical_magnitude(errors)
    return ~(errors > limit) & (batch.sample_weights > 0)


def _compute_scale(
    ratios: np.ndarray, hyperparameters: CalibrationHyperparameters
) -> float:
    """Return the scale that puts the `coverage` of `ratios` within two deviations."""
    if ratios.size < 1 / (1 - hyperparameters.coverage):  # too few for the quantile
        return float(np.sqrt(np.mean(ratios**2)))
    return float(np.quantile(abs(ratios), hyperparameters.coverage) / 2)


def _choose_typical_samples(variances: np.ndarray) -> np.ndarray:
    """Return the samples whose std is most nearly proportional to that of them all."""
    overall_std = np.sqrt(variances.mean(axis=0)).ravel()

    def compute_similarity(indices: tuple[int, ...]) -> float:
        std = np.sqrt(variances[list(indices)].mean(axis=0)).ravel()
        return float(std @ overall_std / max(float(np.linalg.norm(std)), MIN_RAW_STD))

    subsets = combinations(range(len(variances)), FORCE_SAMPLE_COUNT)
    return np.array(max(subsets, key=compute_similarity))


def _fit_force_std(
    residuals: np.ndarray,
    variances: np.ndarray,
    hyperparameters: CalibrationHyperparameters,
) -> tuple[float, float, float, np.ndarray]:
    """Return the least mean std that covers `residuals`; its scale, floor, weights."""
    typical_std = max(np.sqrt(variances).mean(), MIN_RAW_STD)
    candidates = []
    for own_share, relative_floor in product(
        hyperparameters.own_force_shares, hyperparameters.relative_floors
    ):
        weights = np.array([own_share, 1 - own_share])
        floor = relative_floor * typical_std
        std = np.sqrt(variances @ weights + floor**2)
        scale = _compute_scale(residuals / std[:, None], hyperparameters)
        candidates.append(
            (float(scale * std.mean()), scale, float(scale * floor), weights)
        )
    return min(candidates, key=lambda candidate: candidate[0])
