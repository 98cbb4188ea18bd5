"""Evaluate the atoms of one rank in blocks, so that pair arrays have a fixed size."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nnff.export.lammps_pair import kernels
from nnff.export.lammps_pair.c_library import NeighborList
from nnff.graph.structures import StructureBatch
from nnff.models.architecture import describe_unseen_pairs
from nnff.models.potential import Potential, SiteTerms
from nnff.models.prediction import compute_site_terms

BLOCK_PAIR_COUNT = 1 << 19  # listed pairs; their arrays take about 30 MB


@dataclass
class RankArrays:
    """The inputs and the accumulators of one evaluation, for local and ghost atoms."""

    positions: np.ndarray  # (atom_count, 3) Å
    species: np.ndarray  # (atom_count,) index into Model.elements
    forces: np.ndarray  # (atom_count, 3) eV/Å
    # Sums of -r_ij ⊗ ∂E_i/∂r_ij, (atom_count, 3, 3) in eV, or None if not requested:
    stress_virials: np.ndarray | None  # half on i and half on j
    flux_virials: np.ndarray | None  # all on j


@dataclass
class CenterResults:
    energies: np.ndarray  # (center_count,) eV
    extrapolation_scores: np.ndarray  # (center_count,)
    unseen_pairs_message: str = ""


class ListedPairs(NamedTuple):
    """The pairs within the cutoff. Indices are among the rank's atoms."""

    center_indices: np.ndarray  # (center_count,)
    pair_offsets: np.ndarray  # (center_count + 1,) each center's first pair
    neighbor_indices: np.ndarray  # (pair_count,)
    pair_vectors: np.ndarray  # (pair_count, 3) Å

    @property
    def topology(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.center_indices, self.pair_offsets, self.neighbor_indices

    def create_batch(
        self, species: np.ndarray, neighbor_indices: np.ndarray
    ) -> StructureBatch:
        """`neighbor_indices` index `species`, which starts with the centers."""
        return StructureBatch(
            species=species,
            pair_offsets=self.pair_offsets,
            neighbor_indices=neighbor_indices,
            pair_vectors=self.pair_vectors,
            atom_counts=np.array([len(self.center_indices)]),
            volumes=np.ones(1),
        )


def evaluate_rank(
    potential: Potential, neighbor_list: NeighborList, arrays: RankArrays
) -> CenterResults:
    """Add to the accumulators of `arrays`. LAMMPS sums ghosts into their owners."""
    center_count = len(neighbor_list.center_indices)
    results = CenterResults(np.empty(center_count), np.empty(center_count))
    for rows in _iterate_blocks(neighbor_list.row_lengths):
        block = _evaluate_block(potential, neighbor_list.select_rows(rows), arrays)
        results.energies[rows] = block.energies
        results.extrapolation_scores[rows] = block.extrapolation_scores
        if block.unseen_pairs_message:
            results.unseen_pairs_message = block.unseen_pairs_message
    return results


def _iterate_blocks(row_lengths: np.ndarray) -> Iterator[slice]:
    block_indices = (row_lengths + 1).cumsum() // BLOCK_PAIR_COUNT
    starts = np.flatnonzero(np.diff(block_indices, prepend=-1))
    for start, stop in pairwise([*starts, len(row_lengths)]):
        yield slice(start, stop)


def _evaluate_block(
    potential: Potential, neighbor_list: NeighborList, arrays: RankArrays
) -> CenterResults:
    pairs = gather_listed_pairs(potential, neighbor_list, arrays.positions)
    # A site energy needs only the element of a neighbor. One ghost per element stands
    # for all neighbors, which keeps the batch independent of the rank's atom count.
    center_species = arrays.species[pairs.center_indices]
    ghost_species = np.arange(potential.architecture.element_count)
    neighbor_species = arrays.species.take(pairs.neighbor_indices)
    structures = pairs.create_batch(
        species=np.concatenate([center_species, ghost_species]),
        neighbor_indices=len(center_species) + neighbor_species,
    )
    terms = compute_site_terms(potential, structures)
    return store_site_terms(potential, structures, pairs, terms, arrays)


def gather_listed_pairs(
    potential: Potential, neighbor_list: NeighborList, positions: np.ndarray
) -> ListedPairs:
    center_indices = neighbor_list.center_indices
    capacity = neighbor_list.row_lengths.sum()
    pair_offsets = np.empty(len(center_indices) + 1, np.int64)
    neighbor_indices = np.empty(capacity, np.int32)
    pair_vectors = potential.parameters.new_empty(capacity, 3).numpy()
    kernels.gather_pairs(
        *neighbor_list,
        positions,
        potential.architecture.cutoff,
        pair_offsets,
        neighbor_indices,
        pair_vectors,
    )
    filled = slice(pair_offsets[-1])
    return ListedPairs(
        center_indices, pair_offsets, neighbor_indices[filled], pair_vectors[filled]
    )


def store_site_terms(
    potential: Potential,
    structures: StructureBatch,
    pairs: ListedPairs,
    terms: SiteTerms,
    arrays: RankArrays,
) -> CenterResults:
    """Add the forces and virials of `terms` to `arrays`, and return the rest."""
    energies, pair_gradients, scores = (tensor.numpy() for tensor in terms)
    kernels.add_forces(*pairs.topology, pair_gradients, arrays.forces)
    for center_fraction, virials in (
        (0.5, arrays.stress_virials),
        (0.0, arrays.flux_virials),
    ):
        if virials is not None:
            kernels.add_virials(*pairs, pair_gradients, center_fraction, virials)
    return CenterResults(
        energies, scores, describe_unseen_pairs(potential.architecture, structures)
    )
