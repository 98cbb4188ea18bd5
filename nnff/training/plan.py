"""Everything that is decided before the first update."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from nnff.config import Settings
from nnff.data.dataset import Dataset
from nnff.data.frames import Frame
from nnff.distributed import ProcessGroup
from nnff.graph.batches import BatchLoader
from nnff.model import Model
from nnff.optimizers.blocks import BlockPlan
from nnff.storage.container import Tree
from nnff.training.hyperparameters import Hyperparameters
from nnff.training.splitting import Split
from nnff.training.statistics import take_atoms


@dataclass(frozen=True)
class Plan:
    settings: Settings  # with every automatic choice resolved
    hyperparameters: Hyperparameters
    device: torch.device
    process_group: ProcessGroup
    dataset: Dataset  # frames of `--valid` come last, and provide its notes
    loader: BatchLoader
    split: Split
    epoch_indices: np.ndarray  # the training frames of one epoch, with repeats
    has_holdout: bool  # whether the validation frames were split off the training data
    initial_model: Model  # its parameters are the prior means
    blocks: BlockPlan | None  # None for an optimizer without a covariance
    is_fine_tuning: bool  # whether the initial covariance represents other frames
    earlier_frames: list[Frame] | None  # of `--init`; in a refit, `dataset` has them
    stored_frames: Tree | None  # for the covariance file
    notes: list[str]  # for the user

    @property
    def training_indices(self) -> np.ndarray:
        return self.split.training_indices

    @property
    def validation_indices(self) -> np.ndarray:
        return self.split.validation_indices

    @property
    def holdout_indices(self) -> np.ndarray:
        """The frames of the training data that only finalization trains on."""
        if not self.has_holdout:
            return self.split.buffer_indices
        return np.append(self.split.validation_indices, self.split.buffer_indices)

    @cached_property
    def epoch_atom_count(self) -> int:
        return self.count_atoms(self.epoch_indices)

    def count_atoms(self, indices: np.ndarray) -> int:
        return int(self.dataset.sizes[indices].sum())

    def take_atoms(self, indices: np.ndarray, atom_count: int) -> np.ndarray:
        return take_atoms(self.dataset, indices, atom_count)

    def shuffle_frames(self, epoch: int) -> np.ndarray:
        """Return the frames of `epoch` in the order of training."""
        rng = np.random.default_rng([self.settings.seed, 2, epoch])
        return rng.permutation(self.epoch_indices)
