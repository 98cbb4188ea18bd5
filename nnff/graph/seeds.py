"""Seeds: the per-atom terms that the rows of a Jacobian are sums of."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from nnff.graph.atom_graph import expand_offsets


@dataclass(frozen=True, eq=False)
class Segments:
    """Consecutive groups of the rows of a matrix, one group for each center."""

    offsets: Tensor  # (center_count + 1,) each group's first row
    total_size: int
    max_size: int  # of a group; known on the host, so that padding needs no sync

    @classmethod
    def create_uniform(cls, count: int, size: int, device: torch.device) -> "Segments":
        offsets = torch.arange(0, (count + 1) * size, size, device=device)
        return cls(offsets, count * size, size)

    @cached_property
    def indices(self) -> Tensor:
        """(total_size,) the group of each row."""
        return expand_offsets(self.offsets, self.total_size)


@dataclass(frozen=True, eq=False)
class ElementSeeds:
    """The seeds whose centers are of one element."""

    element: int
    seed_slice: slice
    center_indices: Tensor  # (seed_count,) among the centers of this element
    row_indices: Tensor  # (seed_count,)
    max_seeds_per_row: int

    @cached_property
    def sorted_rows(self) -> tuple[Tensor, Tensor]:
        """The sorted `row_indices`, and the seed of each."""
        rows, order = self.row_indices.sort(stable=True)
        return rows, order


class JacobianSeeds(NamedTuple):
    """Linear functionals of site energies, sorted by center.

    A seed of center i is `energy_coefficient · E_i + Σ tangent · ∂E_i/∂pair_vector`,
    summed over the slots of i's pairs that name the seed. Energies, forces, stresses
    and any weighted sum of them are sums of seeds.
    """

    by_center: Segments
    by_element: Sequence[ElementSeeds]  # of the elements that have seeds
    row_indices: Tensor  # (seed_count,) the Jacobian row that each is added to
    energy_coefficients: Tensor  # (seed_count,)
    pair_slots: Tensor  # (pair_count, slot_count) a seed of the pair's center, or -1
    pair_tangents: Tensor  # (pair_count, slot_count, 3)
