"""The interface of a model family: its sizes, its initialization and its prior."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnff.models.statistics import DatasetStatistics

if TYPE_CHECKING:
    from nnff.models.architecture import Architecture

ModelSize = Mapping[str, Any]  # the settings that fix a model's shape, by name


class ModelCounts(NamedTuple):
    parameter_count: int
    feature_count: int


class GaussianPrior(NamedTuple):
    """Independent priors of the parameters. The means are their initial values."""

    means: np.ndarray
    stds: np.ndarray

    @classmethod
    def create(cls, means: ArrayLike, stds: ArrayLike) -> "GaussianPrior":
        """Broadcast `means` against `stds`, and flatten both."""
        return cls(*(array.ravel() for array in np.broadcast_arrays(means, stds)))

    @classmethod
    def concatenate(cls, *priors: "GaussianPrior") -> "GaussianPrior":
        return cls(*map(np.concatenate, zip(*priors, strict=True)))


@dataclass(frozen=True, kw_only=True)
class ModelFamily(ABC):
    """A kind of potential. Its fields are tuned constants, saved with each model."""

    name: ClassVar[str]  # the value of --model
    layer_count: ClassVar[int] = 1  # the value of --layers
    sizes: ClassVar[tuple[ModelSize, ...]]  # the default sizes, ascending
    # Smaller ones, ascending, for when many elements make the first of those too large.
    reduced_sizes: ClassVar[tuple[ModelSize, ...]] = ()

    # The data supports this many parameters per element, times its atom count^(2/3).
    parameter_count_factor: float
    atoms_per_parameter: float  # that there must be time to train on
    run_length_factor: float = 1.0  # of a run that has no limit
    adam_learning_rate: float  # in units of a parameter's prior std
    bpm_learning_rate: float

    @abstractmethod
    def count_parameters(self, element_count: int, size: ModelSize) -> ModelCounts:
        """Count without building the model."""

    def count_tangent_products(
        self, statistics: DatasetStatistics, size: ModelSize
    ) -> float:
        """Return the tensor products that a Jacobian row takes in each atom of a frame.

        There are none if a row involves only the neighbors of one atom.
        """
        return 0

    @abstractmethod
    def initialize_model(
        self, statistics: DatasetStatistics, size: ModelSize, rng: np.random.Generator
    ) -> tuple["Architecture", GaussianPrior]:
        """Return an untrained model for data with these `statistics`."""
