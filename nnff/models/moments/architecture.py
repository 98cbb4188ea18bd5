"""The architecture that `mtp` and `dp` share."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from torch import Tensor

from nnff.basis.invariants import Linearization
from nnff.basis.splines import compute_knots
from nnff.distributed import SINGLE_PROCESS, ProcessGroup
from nnff.graph.atom_graph import AtomGraph
from nnff.models.architecture import Architecture
from nnff.models.guard import ExtrapolationGuard
from nnff.models.moments.descriptor import Descriptor
from nnff.models.moments.network import Network, count_layer_parameters
from nnff.models.moments.potential import MomentPotential
from nnff.models.moments.repulsion import ShortRangeModel


@dataclass(frozen=True, eq=False, kw_only=True)
class MomentArchitecture(Architecture):
    """E_i = reference + energy_scale · network((D_i - mean) / std) + repulsion."""

    descriptor: Descriptor
    feature_means: np.ndarray  # (element_count, feature_count)
    feature_stds: np.ndarray  # (element_count, feature_count)
    network: Network
    short_range: ShortRangeModel
    repulsion: np.ndarray  # (pair_type_count, knot_count) half a pair's energy, eV

    @cached_property
    def linearization(self) -> Linearization:
        unit_count, _ = self.network.layer_shapes[0]
        return self.descriptor.invariants.build_linearization(unit_count)

    def get_layer_sizes(self) -> dict[str, int]:
        """The radial layers come first, then each element's network."""
        network_sizes = count_layer_parameters(self.network.layer_shapes)
        return self.descriptor.radial.get_layer_sizes() | {
            get_network_layer_name(element, layer): size
            for element in range(self.element_count)
            for layer, size in enumerate(network_sizes)
        }

    def get_network_parameters(self, parameters: Tensor) -> Tensor:
        """Return a view with a row for each element."""
        start = self.parameter_slices[get_network_layer_name(0, 0)].start
        return parameters[start:].view(self.element_count, -1)

    def compute_site_energies(self, parameters: Tensor, graph: AtomGraph) -> Tensor:
        potential = self.create_potential(parameters, backend_name="torch")
        return potential.run_forward_pass(graph).energies

    def create_potential(
        self,
        parameters: Tensor,
        guard: ExtrapolationGuard | None = None,
        process_group: ProcessGroup = SINGLE_PROCESS,
        backend_name: str | None = None,
    ) -> MomentPotential:
        return MomentPotential(self, parameters, guard, process_group, backend_name)

    def extend_to_min_distances(self, min_pair_distances: np.ndarray) -> Self:
        """Move the repulsion inward, and continue the radial basis linearly.

        Nothing changes at the distances that were seen before.
        """
        if (min_pair_distances >= self.min_pair_distances).all():
            return self
        from scipy.interpolate import make_interp_spline  # slow to import

        extended = np.minimum(self.min_pair_distances, min_pair_distances)
        short_range, atomic_numbers = self.short_range, self.atomic_numbers
        old_inner, new_inner = (
            short_range.compute_inner_distances(atomic_numbers, distances, self.cutoff)
            for distances in (self.min_pair_distances, extended)
        )
        r, basis = compute_knots(self.cutoff), self.descriptor.basis.copy()
        for pair_type in np.flatnonzero(old_inner != new_inner):
            is_unclamped = r >= short_range.clamp_start * old_inner[pair_type]
            spline = make_interp_spline(
                r[is_unclamped], basis[pair_type, is_unclamped], k=1
            )
            basis[pair_type] = spline(
                short_range.clamp_distances(r, new_inner[pair_type])
            )
        return replace(
            self,
            min_pair_distances=extended,
            repulsion=short_range.compute_repulsion_splines(
                atomic_numbers, new_inner, self.cutoff
            ),
            descriptor=replace(self.descriptor, basis=basis),
        )

    def get_shape_summary(self) -> dict[str, Any]:
        return {
            "layers": 1,
            "features": self.network.feature_count,
            "hidden": list(self.network.hidden_widths),
        }


def get_network_layer_name(element: int, layer: int) -> str:
    return f"network.{element}.{layer}"
