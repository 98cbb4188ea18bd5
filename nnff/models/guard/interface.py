"""The interface between a potential and its extrapolation guard."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from nnff.graph.atom_graph import AtomGraph

# An atom's extrapolation score is at most 1 within the training data.
WARNING_SCORE = 2.0
PAIR_SUM_COUNT = 2  # sums of a guard's own functions over an atom's neighbors


class LearnedTerms(NamedTuple):
    """The learned part of the site energies, and its derivatives."""

    energies: Tensor  # (center_count,) eV
    feature_gradients: Tensor  # (center_count, feature_count); a guard may overwrite it
    pair_sum_gradients: Tensor | None = None  # (center_count, PAIR_SUM_COUNT), or zero


class GuardInputs(NamedTuple):
    graph: AtomGraph
    features: Tensor  # (center_count, feature_count) standardized
    element_features: list[Tensor]  # its rows for each of `graph.element_indices`
    pair_sums: Tensor  # (center_count, PAIR_SUM_COUNT)


class DeviceGuard(ABC):
    """A guard whose constants are on the device. It uses torch operations alone."""

    @abstractmethod
    def apply_guard(
        self, inputs: GuardInputs, terms: LearnedTerms, may_branch: bool
    ) -> tuple[LearnedTerms, Tensor]:
        """Return the guarded terms and the (center_count,) extrapolation scores.

        With `may_branch`, values may be read on the host to skip work.
        """


@dataclass(frozen=True, eq=False, kw_only=True)
class ExtrapolationGuard(ABC):
    min_energies: np.ndarray  # (element_count,) lowest learned site energy, eV

    @abstractmethod
    def upload_constants(self, upload: Callable[[np.ndarray], Tensor]) -> DeviceGuard:
        """`upload` copies an array to the potential's device and precision."""

    def compute_pair_functions(
        self, atomic_numbers: np.ndarray, distances: np.ndarray, cutoff: float
    ) -> np.ndarray:
        """Map `distances` (pair_type_count, n) to the terms of the pair sums."""
        return np.zeros((*distances.shape, PAIR_SUM_COUNT))

    def without_blending(self) -> Self:
        """Return a guard with the same scores that, if it can, changes no energy."""
        return self

    def compute_score_ratios(
        self, species: np.ndarray, scores: np.ndarray
    ) -> np.ndarray | None:
        """Return `scores` over their mean on held-out atoms, if that is known."""
        return None

    def count_undetermined_atoms(self, compositions: np.ndarray) -> np.ndarray:
        """Return how far each row of atom counts is from those in training.

        It is zero if the row is a linear combination of them. Otherwise the energy has
        an offset that no label determined.
        """
        return np.zeros(len(compositions))
