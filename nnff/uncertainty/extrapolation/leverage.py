"""The leverage xᵀ G⁻¹ x of an atom's features x, for the Gram matrix G of training.

Each x ends with a 1, so that the mean of the features is fitted too. G also has a
displaced copy of each frame at a low weight. Force labels constrain the energy along
such displacements, so hotter dynamics is far safer than a new phase or conformer.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from nnff.graph.batches import BatchLoader, LabelledBatch
from nnff.models.potential import Potential
from nnff.models.prediction import iterate_descriptors
from nnff.uncertainty.hyperparameters import GuardHyperparameters


class AtomGroup(NamedTuple):
    """Atoms of one element in one batch."""

    element: int
    atom_indices: np.ndarray  # (atom_count,) in the batch, ascending
    features: Tensor  # (atom_count, feature_count + 1) float64
    energies: np.ndarray  # (atom_count,) learned site energies, eV

    def compute_leverages(self, projection: Tensor) -> np.ndarray:
        return (self.features @ projection).square().sum(dim=1).cpu().numpy()


@dataclass
class ElementStatistics:
    atom_count: int = 0
    min_energy: float = np.inf  # learned site energy, eV
    max_leverage: float = 0.0
    held_out_root_sum: float = 0.0  # of √leverage, with each atom's fold left out
    # By frame index: the sum of the leverages, and the largest with its fold left out.
    leverage_sums: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    held_out_maxima: dict[int, float] = field(
        default_factory=lambda: defaultdict(float)
    )

    def add_atoms(
        self,
        frame_indices: np.ndarray,
        energies: np.ndarray,
        leverages: np.ndarray,
        held_out_leverages: np.ndarray,
    ) -> None:
        self.atom_count += len(energies)
        self.min_energy = min(self.min_energy, float(energies.min()))
        self.max_leverage = max(self.max_leverage, float(leverages.max()))
        self.held_out_root_sum += float(np.sqrt(held_out_leverages).sum())
        starts = np.flatnonzero(np.diff(frame_indices, prepend=-1))
        for index, total, maximum in zip(
            frame_indices[starts].tolist(),
            np.add.reduceat(leverages, starts).tolist(),
            np.maximum.reduceat(held_out_leverages, starts).tolist(),
            strict=True,
        ):
            self.leverage_sums[index] += total
            self.held_out_maxima[index] = max(self.held_out_maxima[index], maximum)


class LeverageFit(NamedTuple):
    gram_factors: Tensor  # (element_count, size, size) Cholesky factors of G
    projections: (
        Tensor  # (element_count, size, sketch_size) W; |x W|² estimates the leverage
    )
    statistics: list[ElementStatistics]


def iterate_atom_groups(
    potential: Potential, batch: LabelledBatch
) -> Iterator[AtomGroup]:
    """Yield all atoms, except those in frames of weight zero."""
    structures = batch.structures
    has_weight = batch.sample_weights[structures.frame_indices] > 0
    for centers, graph, descriptors in iterate_descriptors(potential, structures):
        energies = potential.compute_learned_energies(descriptors, graph).cpu().numpy()
        species = np.where(has_weight[centers], structures.species[centers], -1)
        for element in np.unique(species[species >= 0]).tolist():
            rows = np.flatnonzero(species == element)
            selected = descriptors[torch.from_numpy(rows).to(potential.device)]
            features = pad(selected.double(), (0, 1), value=1)
            yield AtomGroup(element, centers.start + rows, features, energies[rows])


def fit_leverages(
    potential: Potential,
    loader: BatchLoader,
    folds: list[np.ndarray],
    initial_grams: Tensor,
    hyperparameters: GuardHyperparameters,
) -> LeverageFit:
    """Add the frames of `folds` to `initial_grams`, then cross-validate."""

    def iterate_batches() -> Iterator[tuple[int, LabelledBatch]]:
        for fold, indices in enumerate(folds):
            for batch in loader.iterate_batches(indices):
                yield fold, batch

    fold_grams = initial_grams.new_zeros(len(folds), *initial_grams.shape)
    for fold, batch in iterate_batches():
        displaced = _displace_neighbors(batch, hyperparameters.displacement_std)
        for copy, weight in (batch, 1), (displaced, hyperparameters.displaced_weight):
            for element, _, features, _ in iterate_atom_groups(potential, copy):
                fold_grams[fold, element].addmm_(features.T, features, alpha=weight)
    grams = initial_grams + fold_grams.sum(dim=0)
    sketch = grams.new_tensor(
        _create_sketch(grams.shape[1], hyperparameters.sketch_size)
    )
    factors, projections = _factorize_grams(grams, sketch)
    # A sum of the other folds stays positive definite, and a difference may not.
    held_out = [
        _factorize_grams(
            initial_grams + fold_grams.roll(-fold, 0)[1:].sum(dim=0), sketch
        )[1]
        for fold in range(len(folds))
    ]

    statistics = [ElementStatistics() for _ in grams]
    for fold, batch in iterate_batches():
        frame_indices = batch.indices[batch.structures.frame_indices]
        for group in iterate_atom_groups(potential, batch):
            statistics[group.element].add_atoms(
                frame_indices[group.atom_indices],
                group.energies,
                group.compute_leverages(projections[group.element]),
                group.compute_leverages(held_out[fold][group.element]),
            )
    return LeverageFit(factors, projections, statistics)


def _displace_neighbors(batch: LabelledBatch, std: float) -> LabelledBatch:
    """Each pair moves independently, so periodic images in a small cell do too."""
    vectors = batch.structures.pair_vectors
    rng = np.random.default_rng(batch.indices[0])
    vectors = vectors + std * rng.standard_normal(vectors.shape, dtype=np.float32)
    return batch._replace(structures=replace(batch.structures, pair_vectors=vectors))


def _create_sketch(size: int, sketch_size: int) -> np.ndarray:
    """Return at most `sketch_size` orthogonal columns S; S Sᵀ averages to I."""
    noise = np.random.default_rng(0).normal(size=(size, min(sketch_size, size)))
    return np.linalg.qr(noise)[0] * np.sqrt(size / noise.shape[1])


def _factorize_grams(grams: Tensor, sketch: Tensor) -> tuple[Tensor, Tensor]:
    """Return the Cholesky factors L, and the projections L⁻ᵀ S."""
    roundoff = torch.diag_embed(1e-12 * grams.diagonal(dim1=1, dim2=2))
    factors = torch.linalg.cholesky(grams + roundoff)
    return factors, torch.linalg.solve_triangular(factors.mT, sketch, upper=True)
