"""Fitting a `BlendingGuard` to the training frames, whatever the optimizer was."""

import numpy as np
import torch
from torch import Tensor

from nnff.graph.batches import BatchLoader
from nnff.models.guard.blending import BlendingGuard
from nnff.models.potential import Potential
from nnff.uncertainty.extrapolation.baseline_fitting import fit_baseline
from nnff.uncertainty.extrapolation.leverage import ElementStatistics, fit_leverages
from nnff.uncertainty.hyperparameters import GuardHyperparameters

MIN_RELATIVE_NOISE = 1e-4  # of a site energy, as a fraction of the energy scale
ROUNDOFF_MARGIN = 1.1  # keeps the leverage of every training atom below the threshold


@torch.inference_mode()
def fit_guard(
    potential: Potential,
    loader: BatchLoader,
    indices: np.ndarray,
    force_mae: float,
    hyperparameters: GuardHyperparameters,
    previous: BlendingGuard | None = None,
) -> BlendingGuard:
    """Return a guard that covers the frames `indices`, and those of `previous`."""
    architecture = potential.architecture
    potential = architecture.create_potential(potential.parameters)  # one process
    site_noise = max(
        hyperparameters.noise_length * force_mae,
        MIN_RELATIVE_NOISE * architecture.energy_scale,
        previous.site_noise if previous else 0,
    )
    fold_count, indices = hyperparameters.fold_count, np.unique(indices)
    blocks = np.array_split(indices, fold_count * hyperparameters.blocks_per_fold)
    leverages = fit_leverages(
        potential,
        loader,
        [np.concatenate(blocks[fold::fold_count]) for fold in range(fold_count)],
        _create_initial_grams(potential, site_noise, previous),
        hyperparameters,
    )
    statistics = leverages.statistics
    typical_leverages, max_leverages = _summarize_leverages(
        statistics, hyperparameters, previous
    )
    baseline = fit_baseline(
        potential,
        loader,
        leverages,
        hyperparameters,
        previous.baseline if previous else None,
    )

    atom_counts = np.array([element.atom_count for element in statistics])
    min_energies = np.array([element.min_energy for element in statistics])
    compositions = _sum_compositions(loader, indices, architecture.atomic_numbers)
    if previous:
        atom_counts += previous.atom_counts
        min_energies = np.minimum(min_energies, previous.min_energies)
        compositions += previous.composition_products
    residuals, thresholds = baseline.coefficients.residual, np.sqrt(max_leverages)
    reference = hyperparameters.reference_residual
    # How the residual divides between the elements of a compound is arbitrary.
    narrowness = np.full_like(residuals, max(1, reference / residuals.max()))
    floor_depths = np.zeros_like(residuals)
    onsets = np.full_like(residuals, hyperparameters.blend_onset)
    if architecture.element_count > 1:
        floor_depths = hyperparameters.compound_floor_depth * residuals
        onsets = hyperparameters.compound_onset * narrowness
    return BlendingGuard(
        min_energies=np.where(atom_counts > 0, min_energies, 0),
        projections=leverages.projections.cpu().numpy() / thresholds[:, None, None],
        baseline=baseline,
        floor_depths=floor_depths,
        ceiling_heights=hyperparameters.ceiling_height * residuals.clip(min=reference),
        blend_onsets=onsets,
        blend_ratios=hyperparameters.blend_ratio * narrowness**2,
        margins=hyperparameters.margin * residuals / narrowness,
        composition_products=compositions,
        gram_factors=leverages.gram_factors.float().cpu().numpy(),
        max_leverages=max_leverages,
        typical_leverages=typical_leverages,
        site_noise=site_noise,
        atom_counts=atom_counts,
    )


def _create_initial_grams(
    potential: Potential, site_noise: float, previous: BlendingGuard | None
) -> Tensor:
    if previous:
        factors = torch.tensor(previous.gram_factors, device=potential.device).double()
        return factors @ factors.mT
    # A priori, standardized features give site energies of about the energy scale.
    architecture, size = potential.architecture, potential.descriptor_size + 1
    precision = size * (site_noise / architecture.energy_scale) ** 2
    identity = torch.eye(size, dtype=torch.float64, device=potential.device)
    return precision * identity.expand(architecture.element_count, -1, -1)


def _summarize_leverages(
    statistics: list[ElementStatistics],
    hyperparameters: GuardHyperparameters,
    previous: BlendingGuard | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the typical and the largest leverage of independent frames."""
    typical, limits = np.ones((2, len(statistics)))
    if previous:
        typical, limits = (
            previous.typical_leverages.copy(),
            previous.max_leverages.copy(),
        )
    for index, element in enumerate(statistics):
        # A few frames that were selected for their novelty are not typical of the data.
        if element.atom_count > (previous.atom_counts[index] if previous else 0):
            typical[index] = (element.held_out_root_sum / element.atom_count) ** 2
            limits[index] = hyperparameters.threshold_factor**2 * np.quantile(
                list(element.held_out_maxima.values()),
                hyperparameters.threshold_quantile,
            )
        limits[index] = max(limits[index], ROUNDOFF_MARGIN * element.max_leverage)
    return typical, limits


def _sum_compositions(
    loader: BatchLoader, indices: np.ndarray, atomic_numbers: np.ndarray
) -> np.ndarray:
    """Return Σ c cᵀ over the frames with an energy, for the element fractions c."""
    products = np.zeros((len(atomic_numbers),) * 2)
    for frame in map(loader.frames.__getitem__, indices.tolist()):
        if frame.energy is not None and frame.weight > 0:
            fractions = (frame.numbers == atomic_numbers[:, None]).mean(axis=1)
            products += np.outer(fractions, fractions)
    return products
