"""Atoms and their pair vectors on one device: the only geometry that a model sees."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Species = TypeVar("Species", np.ndarray, Tensor)


@dataclass(frozen=True, eq=False)
class AtomGraph:
    """Center atoms and their ordered pairs within the cutoff, sorted by center.

    In the graph of a whole batch, center i is atom i, and any further atoms are ghosts
    with no pairs of their own. A chunk has some of the centers, and keeps the batch's
    numbering in `neighbor_indices`.
    """

    center_species: Tensor  # (center_count,) index into the model's elements
    element_indices: Sequence[slice | Tensor]  # for each element, its centers
    pair_offsets: Tensor  # (center_count + 1,) each center's first pair
    neighbor_indices: Tensor  # (pair_count,) into `atom_species`
    pair_vectors: Tensor  # (pair_count, 3) from center to neighbor, Å
    atom_species: Tensor  # (atom_count,)

    @property
    def center_count(self) -> int:
        return self.center_species.shape[0]

    @property
    def pair_count(self) -> int:
        return self.pair_vectors.shape[0]

    @cached_property
    def center_indices(self) -> Tensor:
        """(pair_count,) the center of each pair."""
        return expand_offsets(self.pair_offsets, self.pair_count)

    @cached_property
    def pair_types(self) -> Tensor:
        """(pair_count,) as `compute_pair_types` numbers them."""
        return compute_pair_types(
            self.center_species.index_select(0, self.center_indices),
            self.atom_species.index_select(0, self.neighbor_indices),
            len(self.element_indices),
        )

    def with_dtype(self, dtype: torch.dtype) -> "AtomGraph":
        if self.pair_vectors.dtype == dtype:
            return self
        return replace(self, pair_vectors=self.pair_vectors.to(dtype))

    def with_differentiable_vectors(self) -> "AtomGraph":
        """Return a graph whose `pair_vectors` are a leaf of autograd."""
        return replace(self, pair_vectors=self.pair_vectors.clone().requires_grad_())


def compute_pair_types(
    center_species: Species, neighbor_species: Species, element_count: int
) -> Species:
    """Return the index of each ordered pair of elements."""
    return center_species * element_count + neighbor_species


def expand_offsets(offsets: Tensor, total: int) -> Tensor:
    """Return the group of each of `total` elements, given each group's first."""
    return torch.repeat_interleave(offsets.diff(), output_size=total)


def get_group_slices(sorted_groups: np.ndarray, group_count: int) -> list[slice]:
    """Return the slice of `sorted_groups` that holds each of 0 … group_count - 1."""
    offsets = sorted_groups.searchsorted(np.arange(group_count + 1)).tolist()
    return [slice(start, stop) for start, stop in pairwise(offsets)]


def group_by_element(
    host_species: np.ndarray, species: Tensor, element_count: int
) -> Sequence[slice | Tensor]:
    """Return `element_indices`. The host's copy of `species` avoids a device sync."""
    if element_count == 1:
        return [slice(0, len(host_species))]
    if (host_species[:-1] <= host_species[1:]).all():
        return get_group_slices(host_species, element_count)
    counts = np.bincount(host_species, minlength=element_count)
    return species.argsort(stable=True).split(counts.tolist())


def select_by_element(table: Tensor, graph: AtomGraph) -> Tensor:
    """Return each center's row of `table`; a single row is left to broadcast."""
    return table if len(table) == 1 else table.index_select(0, graph.center_species)


def merge_elements(element_values: list[Tensor], graph: AtomGraph) -> Tensor:
    """Return the rows of each element's centers in the order of `graph`."""
    if len(element_values) == 1:
        return element_values[0]
    merged = element_values[0].new_empty(
        graph.center_count, *element_values[0].shape[1:]
    )
    for centers, values in zip(graph.element_indices, element_values, strict=True):
        merged[centers] = values
    return merged
