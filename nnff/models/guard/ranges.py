"""The guard of unfinished runs and of format version 1; see `blending` for the others.

It needs only the ranges of the training atoms' energies and feature distances, the mean
squares of their standardized features. Far above the largest distance, the learned
energy is blended into the highest one, plus a term that rises with the distance. It
also has a soft lower bound.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nnff.graph.atom_graph import select_by_element
from nnff.models.guard.interface import (
    DeviceGuard,
    ExtrapolationGuard,
    GuardInputs,
    LearnedTerms,
)
from nnff.models.guard.smoothstep import compute_smoothstep_and_derivative

ONSET_RATIO = 6.0  # of the distance to its training maximum, where the blend starts
BLEND_RATIO = 10.0  # of the distance at the end of the blend to that at its start
MAX_UNDERSHOOT = 0.3  # eV, of a site energy below its lower bound
LOG_DISTANCE_COEFFICIENT = 0.2  # eV per factor e of the distance beyond the onset


@dataclass(frozen=True, eq=False, kw_only=True)
class RangeGuard(ExtrapolationGuard):
    max_feature_distances: np.ndarray  # (element_count,)
    max_energies: np.ndarray  # (element_count,) highest learned site energy, eV

    @classmethod
    def create_empty(cls, element_count: int) -> "RangeGuard":
        return cls(
            max_feature_distances=np.ones(element_count),
            min_energies=np.full(element_count, np.inf),
            max_energies=np.full(element_count, -np.inf),
        )

    def include_atoms(
        self, species: np.ndarray, distances: np.ndarray, learned_energies: np.ndarray
    ) -> None:
        np.maximum.at(self.max_feature_distances, species, distances)
        np.minimum.at(self.min_energies, species, learned_energies)
        np.maximum.at(self.max_energies, species, learned_energies)

    def upload_constants(self, upload: Callable[[np.ndarray], Tensor]) -> DeviceGuard:
        has_atoms = self.min_energies <= self.max_energies
        low, high = np.where(has_atoms, [self.min_energies, self.max_energies], 0)
        lower_bounds = low - 0.5 * (high - low) - 0.2
        onsets = ONSET_RATIO * self.max_feature_distances
        return _DeviceRangeGuard(upload(np.column_stack([onsets, lower_bounds, high])))


def compute_feature_distances(features: Tensor) -> Tensor:
    return torch.linalg.vecdot(features, features) / features.shape[1]


@dataclass(frozen=True)
class _DeviceRangeGuard(DeviceGuard):
    limits: Tensor  # (element_count, 3) onset distance, lower bound and plateau energy

    def apply_guard(
        self, inputs: GuardInputs, terms: LearnedTerms, may_branch: bool
    ) -> tuple[LearnedTerms, Tensor]:
        limits = select_by_element(self.limits, inputs.graph)
        onset, lower_bound, plateau = limits.unbind(dim=1)
        energies, distances = terms.energies, compute_feature_distances(inputs.features)
        scores = (distances * ONSET_RATIO / onset).sqrt()
        if may_branch and not ((distances > onset) | (energies < lower_bound)).any():
            return terms, scores

        undershoot = torch.tanh((energies - lower_bound).clamp(max=0) / MAX_UNDERSHOOT)
        bounded = torch.maximum(energies, lower_bound) + MAX_UNDERSHOOT * undershoot
        distances = torch.maximum(distances, onset)
        log_excess = (distances / onset).log()
        gap = plateau + LOG_DISTANCE_COEFFICIENT * log_excess - bounded
        log_ratio = math.log(BLEND_RATIO)
        blend, derivative = compute_smoothstep_and_derivative(log_excess / log_ratio)
        by_energy = (1 - blend) * (1 - undershoot**2)
        by_log_distance = (
            derivative * gap / log_ratio + blend * LOG_DISTANCE_COEFFICIENT
        )
        gradients = terms.feature_gradients.mul_(by_energy[:, None]).addcmul_(
            inputs.features,
            (by_log_distance / distances)[:, None],
            value=2 / inputs.features.shape[1],
        )
        return LearnedTerms(bounded + blend * gap, gradients), scores
