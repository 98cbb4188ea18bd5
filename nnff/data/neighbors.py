"""Pairs of atoms within a cutoff, found by vesin."""

from typing import NamedTuple

import numpy as np
import vesin

from nnff.data.frames import Frame

OVERLAP_DISTANCE = 0.05  # Å; two atoms this close are one atom written twice


class Pairs(NamedTuple):
    """Every ordered pair, periodic images included, sorted by center."""

    centers: np.ndarray  # (pair_count,)
    neighbors: np.ndarray  # (pair_count,)
    vectors: np.ndarray  # (pair_count, 3) from center to neighbor, Å


class PairFinder:
    """Finds pairs repeatedly. Each result is valid until the next search."""

    def __init__(self, cutoff: float, skin: float = 0.0) -> None:
        self._search = vesin.NeighborList(
            cutoff=cutoff, full_list=True, sorted=True, skin=skin, n_threads=1
        )

    def find(self, positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray) -> Pairs:
        indices, vectors = self._search.compute(positions, cell, pbc, "PD", copy=False)
        return Pairs(indices[:, 0], indices[:, 1], vectors)


def find_pairs(
    positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray, cutoff: float
) -> Pairs:
    finder = PairFinder(cutoff)
    return Pairs(*(part.copy() for part in finder.find(positions, cell, pbc)))


def compute_min_pair_distances(
    center_species: np.ndarray,  # (pair_count,) from 0 to element_count - 1
    neighbor_species: np.ndarray,  # (pair_count,)
    pair_vectors: np.ndarray,  # (pair_count, 3) Å
    element_count: int,
) -> np.ndarray:
    """Return (element_count, element_count) distances in Å, inf where no pair is."""
    squares = np.einsum("px,px->p", pair_vectors, pair_vectors, dtype=np.float64)
    min_squares = np.full(element_count**2, np.inf)
    pair_types = center_species * element_count + neighbor_species
    np.minimum.at(min_squares, pair_types, squares)
    return np.sqrt(min_squares).reshape(element_count, element_count)


def find_min_pair_distances(
    frame: Frame, atomic_numbers: np.ndarray, cutoff: float
) -> np.ndarray:
    """Return the same for the pairs of `frame` within `cutoff`.

    `atomic_numbers` is ascending, and includes every element of the frame.
    """
    finder = PairFinder(cutoff)
    pairs = finder.find(frame.positions, frame.cell, frame.pbc)
    species = np.searchsorted(atomic_numbers, frame.numbers)
    return compute_min_pair_distances(
        species[pairs.centers],
        species[pairs.neighbors],
        pairs.vectors,
        len(atomic_numbers),
    )
