"""Frames as concatenated neighbor lists on the host, where work is partitioned."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from nnff.data.neighbors import Pairs
from nnff.distributed import ProcessGroup
from nnff.graph.atom_graph import AtomGraph, compute_pair_types, group_by_element
from nnff.graph.transfer import upload_arrays

PAIRS_PER_ATOM_OVERHEAD = 8  # the work of an atom itself, counted in pairs


@dataclass(frozen=True, eq=False)
class StructureBatch:
    """Its arrays must not change, because their device copies are cached."""

    species: np.ndarray  # (atom_count,) index into the model's elements; ghosts last
    pair_offsets: np.ndarray  # (center_count + 1,) each center's first pair
    neighbor_indices: np.ndarray  # (pair_count,) int32
    pair_vectors: np.ndarray  # (pair_count, 3) from center to neighbor, Å
    atom_counts: np.ndarray  # (frame_count,)
    volumes: np.ndarray  # (frame_count,) Å³; 1 for a frame with no cell
    _graphs: dict[tuple[torch.device, int], AtomGraph] = field(
        default_factory=dict, init=False, repr=False
    )

    @classmethod
    def from_pairs(
        cls, species: np.ndarray, pairs: Pairs, volume: float
    ) -> "StructureBatch":
        """Return a batch of one frame."""
        centers, neighbors, vectors = pairs
        atom_indices = np.arange(len(species) + 1, dtype=centers.dtype)
        return cls(
            species=species,
            pair_offsets=centers.searchsorted(atom_indices),
            neighbor_indices=neighbors.astype(np.int32, copy=False),
            pair_vectors=vectors,
            atom_counts=np.array([len(species)]),
            volumes=np.array([volume or 1.0]),
        )

    @classmethod
    def concatenate(cls, batches: Sequence["StructureBatch"]) -> "StructureBatch":
        atom_offsets = np.cumsum([0, *(len(batch.species) for batch in batches[:-1])])
        pair_counts = np.concatenate([[0], *(batch.pair_counts for batch in batches)])
        neighbor_indices = [
            batch.neighbor_indices + offset
            for batch, offset in zip(batches, atom_offsets.tolist(), strict=True)
        ]
        return cls(
            species=np.concatenate([batch.species for batch in batches]),
            pair_offsets=pair_counts.cumsum(),
            neighbor_indices=np.concatenate(neighbor_indices),
            pair_vectors=np.concatenate([batch.pair_vectors for batch in batches]),
            atom_counts=np.concatenate([batch.atom_counts for batch in batches]),
            volumes=np.concatenate([batch.volumes for batch in batches]),
        )

    @property
    def center_count(self) -> int:
        return len(self.pair_offsets) - 1

    @property
    def pair_count(self) -> int:
        return int(self.pair_offsets[-1])

    @property
    def pair_counts(self) -> np.ndarray:
        """(center_count,) the number of neighbors of each center."""
        return np.diff(self.pair_offsets)

    @property
    def frame_offsets(self) -> np.ndarray:
        """(frame_count,) the first atom of each frame."""
        return self.atom_counts.cumsum() - self.atom_counts

    @property
    def frame_indices(self) -> np.ndarray:
        """(center_count,) the frame of each center."""
        return np.arange(len(self.atom_counts)).repeat(self.atom_counts)

    @property
    def center_indices(self) -> np.ndarray:
        """(pair_count,) the center of each pair."""
        return np.arange(self.center_count).repeat(self.pair_counts)

    @property
    def is_isolated_atom(self) -> np.ndarray:
        """(frame_count,) whether the frame is one atom with no neighbors."""
        return (self.atom_counts == 1) & (self.pair_counts[self.frame_offsets] == 0)

    def get_pair_types(self, element_count: int) -> np.ndarray:
        """Return (pair_count,) the index of each pair's ordered elements."""
        center_species = self.species[: self.center_count].repeat(self.pair_counts)
        neighbor_species = self.species[self.neighbor_indices]
        return compute_pair_types(center_species, neighbor_species, element_count)

    def get_atom_pairs(self, atoms: np.ndarray) -> np.ndarray:
        """Return the pairs of these centers, one center after another."""
        starts = self.pair_offsets[atoms]
        counts = self.pair_offsets[atoms + 1] - starts
        return (starts - counts.cumsum() + counts).repeat(counts) + np.arange(
            counts.sum()
        )

    def select_frames(self, frame_indices: np.ndarray) -> "StructureBatch":
        return StructureBatch.concatenate(list(map(self.get_frame, frame_indices)))

    def get_frame(self, frame_index: int) -> "StructureBatch":
        """Return a batch of one of the frames."""
        start = int(self.frame_offsets[frame_index])
        stop = start + self.atom_counts[frame_index]
        pairs = slice(self.pair_offsets[start], self.pair_offsets[stop])
        return StructureBatch(
            species=self.species[start:stop],
            pair_offsets=self.pair_offsets[start : stop + 1] - pairs.start,
            neighbor_indices=self.neighbor_indices[pairs] - start,
            pair_vectors=self.pair_vectors[pairs],
            atom_counts=self.atom_counts[frame_index, None],
            volumes=self.volumes[frame_index, None],
        )

    def get_graph(self, device: torch.device, element_count: int) -> AtomGraph:
        """Return the whole batch on `device`. Only the first call uploads it."""
        if (device, element_count) not in self._graphs:
            species, pair_offsets, neighbor_indices, pair_vectors = upload_arrays(
                [
                    self.species,
                    self.pair_offsets,
                    self.neighbor_indices,
                    self.pair_vectors,
                ],
                device,
            )
            center_species = species[: self.center_count]
            self._graphs[device, element_count] = AtomGraph(
                center_species=center_species,
                element_indices=group_by_element(
                    self.species[: self.center_count], center_species, element_count
                ),
                pair_offsets=pair_offsets,
                neighbor_indices=neighbor_indices,
                pair_vectors=pair_vectors,
                atom_species=species,
            )
        return self._graphs[device, element_count]

    def slice_graph(self, graph: AtomGraph, centers: slice) -> AtomGraph:
        """Return a range of the `centers` of this batch's `graph`, as views."""
        if centers == slice(0, self.center_count):
            return graph
        pairs = self.get_pair_slice(centers)
        center_species = graph.center_species[centers]
        pair_offsets = graph.pair_offsets[centers.start : centers.stop + 1]
        return AtomGraph(
            center_species=center_species,
            element_indices=group_by_element(
                self.species[centers], center_species, len(graph.element_indices)
            ),
            pair_offsets=pair_offsets - pairs.start,
            neighbor_indices=graph.neighbor_indices[pairs],
            pair_vectors=graph.pair_vectors[pairs],
            atom_species=graph.atom_species,
        )

    def get_pair_slice(self, centers: slice) -> slice:
        return slice(*self.pair_offsets[[centers.start, centers.stop]].tolist())

    def partition_atoms(
        self, atoms: np.ndarray, max_pair_count: float = np.inf, multiple_of: int = 1
    ) -> list[np.ndarray]:
        """Split `atoms` into chunks of equal work, of about `max_pair_count` or less.

        The number of chunks is a `multiple_of` the given count, less any empty ones.
        """
        if not len(atoms):
            return []
        pair_counts = self.pair_offsets[atoms + 1] - self.pair_offsets[atoms]
        costs = (pair_counts + PAIRS_PER_ATOM_OVERHEAD).cumsum()
        round_count = max(1, int(np.ceil(costs[-1] / (max_pair_count * multiple_of))))
        chunk_count = round_count * multiple_of
        if chunk_count == 1:
            return [atoms]
        stops = costs.searchsorted(
            np.arange(1, chunk_count) * (costs[-1] / chunk_count)
        )
        return [chunk for chunk in np.split(atoms, stops) if len(chunk)]

    def get_local_atoms(
        self, atoms: np.ndarray, process_group: ProcessGroup
    ) -> np.ndarray:
        """Return this process's contiguous part of `atoms`, which may be empty."""
        if process_group.world_size == 1:
            return atoms
        chunks = self.partition_atoms(atoms, multiple_of=process_group.world_size)
        rank = process_group.rank
        return chunks[rank] if rank < len(chunks) else atoms[:0]
