"""Labelled frames with their neighbor lists, in batches."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from ase.data import chemical_symbols

from nnff.data.frames import Frame
from nnff.data.neighbors import OVERLAP_DISTANCE, PairFinder, Pairs
from nnff.errors import InputError
from nnff.graph.observables import Observables
from nnff.graph.structures import StructureBatch

CACHE_BYTES = 256 << 20  # of neighbor lists; any others are recomputed when needed
_FRAME_OVERHEAD_BYTES = 1800  # of the Python objects of a cached frame


class LabelledBatch(NamedTuple):
    indices: np.ndarray  # (frame_count,) in the data set
    structures: StructureBatch
    labels: Observables  # NaN where there is none
    sample_weights: np.ndarray  # (frame_count,)
    config_types: np.ndarray  # (frame_count,) of str

    @classmethod
    def concatenate(cls, batches: Sequence["LabelledBatch"]) -> "LabelledBatch":
        indices, structures, labels, weights, config_types = zip(*batches, strict=True)
        return cls(
            indices=np.concatenate(indices),
            structures=StructureBatch.concatenate(structures),
            labels=Observables(*map(np.concatenate, zip(*labels, strict=True))),
            sample_weights=np.concatenate(weights),
            config_types=np.concatenate(config_types),
        )

    def average_by_frame(self, values: np.ndarray) -> np.ndarray:
        """Return (frame_count,) the means of `values` (atom_count, 3)."""
        sums = np.add.reduceat(values.mean(axis=1), self.structures.frame_offsets)
        return sums / self.structures.atom_counts


class BatchLoader:
    """Builds batches of `frames`, and caches neighbor lists up to `cache_bytes`."""

    def __init__(
        self,
        frames: Sequence[Frame],
        atomic_numbers: np.ndarray,
        cutoff: float,
        cache_bytes: int = CACHE_BYTES,
        precision: str = "float32",
    ) -> None:
        self.frames, self._atomic_numbers = frames, atomic_numbers
        self._pair_finder, self._precision = PairFinder(cutoff), precision
        self._cache: dict[int, LabelledBatch] = {}
        self._free_cache_bytes = cache_bytes

    def load_batch(self, indices: Sequence[int] | np.ndarray) -> LabelledBatch:
        return LabelledBatch.concatenate([self.load_frame(int(k)) for k in indices])

    def iterate_batches(
        self, indices: Sequence[int] | np.ndarray, min_atom_count: int = 4096
    ) -> Iterator[LabelledBatch]:
        """Yield the frames in order. Only the last batch may have fewer atoms."""
        pending: list[LabelledBatch] = []
        atom_count = 0
        for index in indices:
            pending.append(self.load_frame(int(index)))
            atom_count += pending[-1].structures.center_count
            if atom_count >= min_atom_count:
                yield LabelledBatch.concatenate(pending)
                pending, atom_count = [], 0
        if pending:
            yield LabelledBatch.concatenate(pending)

    def load_frame(self, index: int) -> LabelledBatch:
        if index in self._cache:
            return self._cache[index]
        frame = self.frames[index]
        species = get_species(
            frame.numbers, self._atomic_numbers, frame.source_location
        )
        pairs = self._pair_finder.find(frame.positions, frame.cell, frame.pbc)
        check_overlaps(pairs, frame.source_location)
        # These copies outlive the next search.
        neighbors = pairs.neighbors.astype(np.int32)
        vectors = pairs.vectors.astype(self._precision)
        structures = StructureBatch.from_pairs(
            species, Pairs(pairs.centers, neighbors, vectors), frame.volume
        )
        labels = Observables(
            energies=_fill_missing_label(frame.energy, (1,)),
            forces=_fill_missing_label(frame.forces, (len(species), 3)),
            stresses=_fill_missing_label(frame.stress, (1, 6)),
        )
        batch = LabelledBatch(
            indices=np.array([index]),
            structures=structures,
            labels=labels,
            sample_weights=np.array([frame.weight]),
            config_types=np.array([frame.config_type]),
        )
        arrays = species, structures.pair_offsets, neighbors, vectors, labels.forces
        byte_count = sum(array.nbytes for array in arrays) + _FRAME_OVERHEAD_BYTES
        if byte_count <= self._free_cache_bytes:
            self._cache[index] = batch
            self._free_cache_bytes -= byte_count
        return batch


def _fill_missing_label(
    label: float | np.ndarray | None, shape: tuple[int, ...]
) -> np.ndarray:
    return np.full(shape, np.nan if label is None else label)


def get_species(
    atomic_numbers: np.ndarray, model_atomic_numbers: np.ndarray, source_location: str
) -> np.ndarray:
    """Return the index of each of `atomic_numbers` in `model_atomic_numbers`."""
    species = model_atomic_numbers.searchsorted(atomic_numbers)
    species = species.clip(max=len(model_atomic_numbers) - 1)
    is_unknown = model_atomic_numbers[species] != atomic_numbers
    if is_unknown.any():
        unknown = format_symbols(np.unique(atomic_numbers[is_unknown]))
        raise InputError(
            f"{source_location}: the model has no {unknown}; it knows "
            f"{format_symbols(model_atomic_numbers)}. Train a model on data that has "
            "all these elements."
        )
    return species


def format_symbols(atomic_numbers: Sequence[int] | np.ndarray) -> str:
    return ", ".join(chemical_symbols[number] for number in atomic_numbers)


def check_overlaps(pairs: Pairs, source_location: str) -> None:
    squared_distances = np.einsum("px,px->p", pairs.vectors, pairs.vectors)
    if not len(squared_distances):
        return
    pair = squared_distances.argmin()
    if squared_distances[pair] < OVERLAP_DISTANCE**2:
        raise InputError(
            f"{source_location}: atoms {pairs.centers[pair]} and "
            f"{pairs.neighbors[pair]} overlap, {squared_distances[pair] ** 0.5:.3f} Å "
            "apart. Remove the duplicate or the frame, and check the cell and the "
            "length unit."
        )
