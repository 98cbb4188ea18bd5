"""Fitting a `Baseline` to a potential's site energies and their strain derivatives."""

from collections import defaultdict

import numpy as np

from nnff.graph.batches import BatchLoader
from nnff.models.guard.baseline import Baseline, compute_baseline_terms
from nnff.models.potential import Potential
from nnff.models.prediction import predict_per_atom
from nnff.uncertainty.extrapolation.leverage import (
    ElementStatistics,
    LeverageFit,
    iterate_atom_groups,
)
from nnff.uncertainty.hyperparameters import GuardHyperparameters


def fit_baseline(
    potential: Potential,
    loader: BatchLoader,
    leverages: LeverageFit,
    hyperparameters: GuardHyperparameters,
    previous: Baseline | None,
) -> Baseline:
    """Weigh atoms by their leverage, as the baseline takes over at the data's edge."""
    architecture = potential.architecture
    elements = range(architecture.element_count)
    atom_count = max(
        hyperparameters.baseline_atom_count,
        hyperparameters.baseline_atoms_per_element * len(elements),
    )
    indices, probabilities = _sample_frames(leverages.statistics, loader, atom_count)
    batch = loader.load_batch(indices)
    structures = batch.structures
    weights, energies = np.zeros((2, len(structures.species)))
    for group in iterate_atom_groups(potential, batch):
        projection = leverages.projections[group.element]
        weights[group.atom_indices] = group.compute_leverages(projection)
        energies[group.atom_indices] = group.energies
    weights /= probabilities[structures.frame_indices]
    virials = predict_per_atom(potential, structures).strain_derivatives[:, :3].sum(1)

    def sum_products(terms: np.ndarray, targets: np.ndarray) -> np.ndarray:
        rows = np.column_stack([terms, targets]) * weights[:, None] ** 0.5
        groups = (rows[structures.species == element] for element in elements)
        return np.array([group.T @ group for group in groups])

    def solve_equations(stiffness: float) -> Baseline:
        values, derivatives = compute_baseline_terms(
            structures, architecture.atomic_numbers, architecture.cutoff, stiffness
        )
        energy_products = sum_products(values, energies)
        strain_products = sum_products(derivatives, virials)
        strain_products *= hyperparameters.strain_weight**2
        if previous:
            energy_products += previous.energy_products
            strain_products += previous.strain_products
        return Baseline.solve_equations(stiffness, energy_products, strain_products)

    if previous:
        return solve_equations(previous.stiffness)
    baselines = map(solve_equations, hyperparameters.stiffnesses)
    return min(baselines, key=Baseline.compute_loss)


def _sample_frames(
    statistics: list[ElementStatistics], loader: BatchLoader, atom_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return frames sampled by their mean leverage, and the probability of each."""
    sums: dict[int, float] = defaultdict(float)
    required = []  # each element's most atypical frame
    for element_sums in filter(None, (element.leverage_sums for element in statistics)):
        required.append(max(element_sums, key=element_sums.__getitem__))
        for index, total in element_sums.items():
            sums[index] += total
    indices, totals = np.array(list(sums)), np.array(list(sums.values()))
    sizes = np.array([len(loader.frames[index].numbers) for index in sums])
    probabilities = (atom_count * totals / totals.sum() / sizes).clip(max=1)
    probabilities[np.isin(indices, required)] = 1
    is_sampled = np.diff(np.floor(probabilities.cumsum() + 0.5), prepend=0) > 0
    return indices[is_sampled], probabilities[is_sampled]
