"""The frames that are held out for validation, and the frames of an epoch."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnff.data.dataset import Dataset
from nnff.graph.batches import BatchLoader
from nnff.storage.container import Tree
from nnff.training.correlation import CorrelationIndex
from nnff.training.hyperparameters import (
    SplitHyperparameters,
    StatisticsHyperparameters,
)
from nnff.training.statistics import find_first_occurrences, find_isolated_atoms

VERSION_1_MAX_VALIDATION_ATOMS = 12_000


class Split(NamedTuple):
    training_indices: np.ndarray
    validation_indices: np.ndarray
    # Correlated with validation frames, so neither trained on nor scored.
    buffer_indices: np.ndarray

    @classmethod
    def create(
        cls,
        frame_count: int,
        validation_indices: ArrayLike,
        buffer_indices: ArrayLike = (),
    ) -> "Split":
        validation = np.unique(np.array(validation_indices, np.int64))
        buffer = np.setdiff1d(np.array(buffer_indices, np.int64), validation)
        training = np.setdiff1d(np.arange(frame_count), np.append(validation, buffer))
        return cls(training, validation, buffer)

    def state_dict(self) -> Tree:
        return {
            "validation": self.validation_indices.tolist(),
            "buffer": self.buffer_indices.tolist(),
        }


def split_frames(
    dataset: Dataset,
    loader: BatchLoader,
    validation_count: int,
    seed: int,
    hyperparameters: SplitHyperparameters,
) -> Split:
    """Hold out up to `validation_count` frames that are independent of the others.

    Each random center frame is held out with the frames that are correlated with it.
    The nearest of those join the validation frames, and the others form the buffer.
    """
    if not validation_count:
        return Split.create(len(dataset), [])
    rule = hyperparameters
    order = np.random.default_rng([seed, 1]).permutation(len(dataset))
    element_frames = order[find_first_occurrences(dataset, order, dataset.elements)]
    isolated_atoms = find_isolated_atoms(dataset, loader, order)
    centers = order[~np.isin(order, np.append(element_frames, isolated_atoms))]
    neighborhoods, is_held_out = _choose_neighborhoods(
        dataset, centers, validation_count, rule
    )

    validation = [members[0] for members in neighborhoods]
    if 0 < len(validation) < validation_count:
        max_size = min(
            validation_count / len(validation),
            rule.max_validation_atoms / dataset.sizes[validation].sum(),
        )
        for members in neighborhoods:
            size = int(min(max_size, rule.core_fraction * len(members)))
            validation += members[1:size]

    # Isolated atoms, and at least one frame of each element, are always trained on.
    is_held_out[isolated_atoms] = False
    training = np.flatnonzero(~is_held_out)
    order = np.append(training, element_frames)
    is_held_out[order[find_first_occurrences(dataset, order, dataset.elements)]] = False
    validation = [index for index in validation if is_held_out[index]]
    return Split.create(len(dataset), validation, np.flatnonzero(is_held_out))


def split_given_frames(
    dataset: Dataset, training_count: int, hyperparameters: SplitHyperparameters
) -> tuple[Split, list[str]]:
    """Validate on the frames from `training_count` on, except copies of earlier ones.

    Also return a warning if there are such copies.
    """
    correlations = CorrelationIndex(dataset, hyperparameters)
    given = range(training_count, len(dataset))
    copies = [i for i in given if correlations.get_duplicates(i)[0] < training_count]
    if len(copies) == len(given):
        return Split.create(len(dataset), given), [
            "All frames of --valid are also training frames, so the validation errors "
            "and the error bars are too small. Give other frames, or omit --valid."
        ]
    split = Split.create(len(dataset), given)
    split = split._replace(validation_indices=np.setdiff1d(given, copies).astype(int))
    note = (
        f"{len(copies):,} of the {len(given):,} frames of --valid are also training "
        "frames, and are not validated on."
    )
    return split, [note] if copies else []


def _choose_neighborhoods(
    dataset: Dataset,
    centers: np.ndarray,
    validation_count: int,
    rule: SplitHyperparameters,
) -> tuple[list[list[int]], np.ndarray]:
    """Return lists of a center and its correlated frames, and the mask of all of them.

    The mask also has their duplicates.
    """
    correlations = CorrelationIndex(dataset, rule)
    neighborhoods: list[list[int]] = []
    is_held_out = np.zeros(len(dataset), bool)
    center_atoms = held_out_count = held_out_atoms = 0
    soft_limit = max(validation_count, rule.max_holdout_fraction * len(dataset))
    hard_limit = max(validation_count, rule.hard_holdout_fraction * len(dataset))
    for center in centers.tolist():
        if is_held_out[center] or not dataset[center].weight:
            continue
        members = [center, *correlations.find_correlated_frames(center).tolist()]
        members = [member for member in members if not is_held_out[member]]
        copies = [correlations.get_duplicates(member) for member in members]
        counts = held_out_count + np.cumsum([len(indices) for indices in copies])
        if counts[-1] > hard_limit and neighborhoods:
            break
        # Only the first neighborhood is truncated, since there must be one.
        if not (size := np.count_nonzero(counts <= hard_limit)):
            continue
        indices = np.concatenate(copies[:size])
        neighborhoods.append(members[:size])
        is_held_out[indices] = True
        held_out_count += len(indices)
        held_out_atoms += dataset.sizes[indices].sum()
        center_atoms += dataset.sizes[center]
        if (
            len(neighborhoods) == min(validation_count, rule.max_validation_frames)
            or center_atoms >= rule.max_validation_atoms
            or held_out_count >= soft_limit
            or held_out_atoms >= rule.max_holdout_atoms
        ):
            break
    return neighborhoods, is_held_out


def reproduce_version_1_split(
    dataset: Dataset, validation_count: int, seed: int
) -> Split:
    """Return the random split of a version-1 checkpoint, which stores none."""
    order = np.random.default_rng([seed, 1]).permutation(len(dataset))
    is_eligible = dataset.sizes[order] > 1
    is_eligible[find_first_occurrences(dataset, order, dataset.elements)] = False
    candidates = order[is_eligible][:validation_count]
    atom_offsets = dataset.sizes[candidates].cumsum() - dataset.sizes[candidates]
    return Split.create(
        len(dataset), candidates[atom_offsets < VERSION_1_MAX_VALIDATION_ATOMS]
    )


def compute_repeat_counts(
    atom_counts: np.ndarray, hyperparameters: StatisticsHyperparameters
) -> np.ndarray:
    """Return how often each frame occurs in an epoch.

    A dimer among large cells has few labels and costs little, so it is repeated.
    """
    ascending = np.sort(atom_counts)
    typical_count = ascending[ascending.cumsum().searchsorted(atom_counts.sum() / 2)]
    max_epoch_atoms = hyperparameters.max_epoch_growth * atom_counts.sum()
    while True:
        repeat_counts = np.sqrt(typical_count / atom_counts).astype(int)
        repeat_counts = repeat_counts.clip(1, hyperparameters.max_repeat_count)
        if repeat_counts @ atom_counts <= max_epoch_atoms:
            return repeat_counts
        typical_count /= 2
