"""Statistics of the data that determine the cutoff and the scales of a model."""

from collections.abc import Mapping, Sequence

import numpy as np
from ase.data import atomic_numbers as atomic_number_by_symbol

from nnff.data.composition import fit_reference_energies
from nnff.data.dataset import Dataset
from nnff.data.frames import Frame
from nnff.data.neighbors import (
    compute_min_pair_distances,
    find_min_pair_distances,
    find_pairs,
)
from nnff.errors import InputError
from nnff.graph.batches import BatchLoader, format_symbols
from nnff.graph.structures import StructureBatch
from nnff.models.statistics import DatasetStatistics
from nnff.training.hyperparameters import Hyperparameters, StatisticsHyperparameters

NEGLIGIBLE_FORCE = 1e-6  # eV/Å


def append_isolated_atoms(
    dataset: Dataset, reference_energies: Mapping[str, float] | None
) -> Dataset:
    """Add one isolated-atom frame per reference energy, to be fitted like any other."""
    if not reference_energies:
        return dataset
    frames = []
    for symbol, energy in reference_energies.items():
        if atomic_number_by_symbol.get(symbol) not in dataset.elements:
            raise InputError(
                f"--reference-energies names {symbol}, but the data has only "
                f"{format_symbols(dataset.elements)}. Omit {symbol}."
            )
        frames.append(
            Frame(
                numbers=np.array([atomic_number_by_symbol[symbol]]),
                positions=np.zeros((1, 3)),
                cell=np.zeros((3, 3)),
                pbc=np.zeros(3, bool),
                energy=energy,
                source_location=f"the reference energy of {symbol}",
            )
        )
    return Dataset(dataset, frames, notes=dataset.notes)


def choose_cutoff(dataset: Dataset, hyperparameters: Hyperparameters) -> float:
    """Return the radius that encloses a fixed number of neighbors, within bounds."""
    rule = hyperparameters.cutoff
    atom_count, distances = 0, []
    for index in np.random.default_rng(0).permutation(len(dataset))[: rule.frame_count]:
        frame = dataset[index]
        pairs = find_pairs(frame.positions, frame.cell, frame.pbc, rule.search_radius)
        distances.append(np.linalg.norm(pairs.vectors, axis=1))
        atom_count += len(frame.numbers)
        if atom_count > hyperparameters.statistics.sample_atom_count:
            break
    ascending = np.sort(np.concatenate([*distances, [rule.search_radius]]))
    pair_count = min(
        rule.neighbor_count * atom_count, int(rule.pair_fraction * len(ascending))
    )
    return round(float(np.clip(ascending[pair_count], *rule.bounds)), 1)


def compute_statistics(
    loader: BatchLoader,
    frame_count: int,
    atomic_numbers: np.ndarray,
    cutoff: float,
    hyperparameters: StatisticsHyperparameters,
) -> DatasetStatistics:
    """Summarize the first `frame_count` frames.

    The minimum distances are exact. The other values come from a sample of a large set.
    """
    element_count = len(atomic_numbers)
    order = np.random.default_rng(0).permutation(frame_count)
    required = order[
        find_first_occurrences(loader.frames, order, atomic_numbers.tolist())
    ]
    order = np.concatenate([required, order[~np.isin(order, required)]])

    min_distances = np.full((element_count, element_count), np.inf)
    compositions, energies, force_squares, has_unlike_pairs = [], [], [], []
    for batch in loader.iterate_batches(order[: hyperparameters.max_frame_count]):
        structures = batch.structures
        center_species = structures.species[structures.center_indices]
        neighbor_species = structures.species[structures.neighbor_indices]
        batch_distances = compute_min_pair_distances(
            center_species, neighbor_species, structures.pair_vectors, element_count
        )
        np.minimum(min_distances, batch_distances, out=min_distances)
        compositions.append(compute_compositions(structures, element_count))
        mask = np.where(batch.sample_weights > 0, 1, np.nan)
        energies.append(mask * batch.labels.energies / structures.atom_counts)
        force_squares.append(mask * batch.average_by_frame(batch.labels.forces**2))
        unlike_pair_counts = np.bincount(
            structures.frame_indices[structures.center_indices],
            weights=center_species != neighbor_species,
            minlength=len(structures.atom_counts),
        )
        has_unlike_pairs.append(unlike_pair_counts > 0)

    for index in order[hyperparameters.max_frame_count :]:
        # Only pairs below the current minima matter, which allows a short search.
        radius = min(cutoff, float(min_distances.max()))
        frame_distances = find_min_pair_distances(
            loader.frames[index], atomic_numbers, radius
        )
        np.minimum(min_distances, frame_distances, out=min_distances)

    reference_energies, energy_residuals = fit_reference_energies(
        np.concatenate(compositions), np.concatenate(energies)
    )
    force_rms = np.sqrt(np.concatenate(force_squares))
    force_scale = _estimate_force_scale(force_rms, energy_residuals, hyperparameters)
    # Forces measure the information in a frame; clipping limits that of an outlier.
    max_force = hyperparameters.max_mixing_force * force_scale
    information = (
        np.nan_to_num(force_rms).clip(max=max_force) ** 2 + NEGLIGIBLE_FORCE**2
    )
    mixed_fraction = np.average(np.concatenate(has_unlike_pairs), weights=information)
    is_mixed = bool(mixed_fraction > hyperparameters.min_mixed_fraction)
    if not is_mixed:
        # Unlike pairs occur only with small forces, so their minima are too large.
        like_distances = min_distances.diagonal()
        mean_distances = (like_distances[:, None] + like_distances) / 2
        is_seen = np.isfinite(min_distances)
        np.minimum(min_distances, mean_distances, out=min_distances, where=is_seen)

    required_atoms = sum(len(loader.frames[index].numbers) for index in required)
    sample_atoms = max(hyperparameters.sample_atom_count, required_atoms)
    sample = next(loader.iterate_batches(order, sample_atoms)).structures
    return DatasetStatistics(
        atomic_numbers,
        cutoff,
        min_distances,
        sample,
        reference_energies,
        force_scale,
        is_mixed,
    )


def take_atoms(dataset: Dataset, indices: np.ndarray, atom_count: int) -> np.ndarray:
    """Return the shortest prefix of `indices` that has `atom_count` atoms."""
    return indices[: dataset.sizes[indices].cumsum().searchsorted(atom_count) + 1]


def find_isolated_atoms(
    dataset: Dataset, loader: BatchLoader, indices: np.ndarray
) -> np.ndarray:
    """Return those of `indices` whose frame is one atom without neighbors."""
    single_atoms = indices[dataset.sizes[indices] == 1]
    is_isolated = [
        loader.load_frame(index).structures.is_isolated_atom[0]
        for index in single_atoms.tolist()
    ]
    return single_atoms[np.array(is_isolated, bool)]


def find_first_occurrences(
    frames: Sequence[Frame], order: np.ndarray, atomic_numbers: Sequence[int]
) -> list[int]:
    """Return the positions in `order` at which one of the elements first occurs."""
    missing, positions = set(atomic_numbers), []
    for position, index in enumerate(order):
        if present := missing.intersection(frames[index].numbers.tolist()):
            positions.append(position)
            missing -= present
            if not missing:
                break
    return positions


def compute_compositions(structures: StructureBatch, element_count: int) -> np.ndarray:
    """Return (frame_count, element_count) atomic fractions."""
    counts = np.bincount(
        structures.frame_indices * element_count + structures.species,
        minlength=len(structures.atom_counts) * element_count,
    )
    return counts.reshape(-1, element_count) / structures.atom_counts[:, None]


def _estimate_force_scale(
    force_rms: np.ndarray,
    energy_residuals: np.ndarray,
    hyperparameters: StatisticsHyperparameters,
) -> float:
    """Return a typical force in eV/Å, derived from the energies if there are none."""
    energy_forces = hyperparameters.energy_to_force_scale * abs(energy_residuals)
    for magnitudes in force_rms, energy_forces:
        if len(nonzero := magnitudes[magnitudes > NEGLIGIBLE_FORCE]):
            quantile = np.quantile(nonzero, hyperparameters.force_scale_quantile)
            return max(float(quantile), hyperparameters.min_force_scale)
    return 1.0
