"""The interface of an architecture: all of a model that training does not change."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

import numpy as np
from ase.data import chemical_symbols
from torch import Tensor

from nnff.distributed import SINGLE_PROCESS, ProcessGroup
from nnff.graph.atom_graph import AtomGraph
from nnff.graph.structures import StructureBatch
from nnff.models.family import ModelFamily
from nnff.models.guard import ExtrapolationGuard
from nnff.models.potential import Potential


@dataclass(frozen=True, eq=False, kw_only=True)
class Architecture(ABC):
    """With the two abstract methods alone, a model runs and trains through autograd."""

    family: ModelFamily
    atomic_numbers: np.ndarray  # (element_count,) ascending
    cutoff: float  # Å, of the neighbor list
    min_pair_distances: np.ndarray  # (element_count, element_count) Å; inf if unseen
    reference_energies: np.ndarray  # (element_count,) eV
    energy_scale: float  # eV

    @abstractmethod
    def get_layer_sizes(self) -> dict[str, int]:
        """Return the parameter count of each named layer, in the parameters' order."""

    @abstractmethod
    def compute_site_energies(self, parameters: Tensor, graph: AtomGraph) -> Tensor:
        """Return (center_count,) energies in eV and float64, differentiably."""

    @property
    def element_count(self) -> int:
        return len(self.atomic_numbers)

    @property
    def interaction_range(self) -> float:
        """The distance within which an atom affects a site energy, Å."""
        return self.cutoff

    @property
    def layer_sizes(self) -> list[int]:
        return list(self.get_layer_sizes().values())

    @cached_property
    def parameter_slices(self) -> dict[str, slice]:
        sizes = self.get_layer_sizes()
        stops = accumulate(sizes.values())
        return {
            name: slice(stop - size, stop)
            for (name, size), stop in zip(sizes.items(), stops, strict=True)
        }

    def create_potential(
        self,
        parameters: Tensor,
        guard: ExtrapolationGuard | None = None,
        process_group: ProcessGroup = SINGLE_PROCESS,
        backend_name: str | None = None,
    ) -> Potential:
        return Potential(self, parameters, guard, process_group, backend_name)

    def extend_to_min_distances(self, min_pair_distances: np.ndarray) -> Self:
        """Return an architecture that can also learn from pairs as close as these."""
        extended = np.minimum(self.min_pair_distances, min_pair_distances)
        return replace(self, min_pair_distances=extended)

    def get_shape_summary(self) -> dict[str, Any]:
        """Return the sizes that `nnff inspect` reports, besides the parameter count."""
        return {}


def describe_unseen_pairs(
    architecture: Architecture, structures: StructureBatch
) -> str:
    """Name the pairs of elements that `structures` has but the training data lacked."""
    is_unseen = np.isinf(architecture.min_pair_distances)
    if not is_unseen.any():
        return ""
    pair_types = structures.get_pair_types(architecture.element_count)
    is_present = np.bincount(pair_types, minlength=is_unseen.size) > 0
    pairs = np.argwhere(np.triu(is_present.reshape(is_unseen.shape) & is_unseen))
    if not len(pairs):
        return ""
    names = ", ".join(
        f"{chemical_symbols[first]}-{chemical_symbols[second]}"
        for first, second in architecture.atomic_numbers[pairs]
    )
    return (
        f"The training data had no {names} pairs within the cutoff, so predictions "
        "for them are extrapolations."
    )
