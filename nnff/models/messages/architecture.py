"""A moment architecture with a second layer.

With A the first layer's moments, and θ the parameters of an atom's element:

    h_i = states(A_i, θ)        M_i = Σ_j message(h_j, R(r_ij), Y(u_ij))

The network reads the first layer's features, followed by features(A_i, M_i, θ).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from nnff.basis.polynomial_maps import PolynomialMap
from nnff.basis.splines import compute_knots
from nnff.basis.tensor_graph import TensorGraph
from nnff.distributed import SINGLE_PROCESS, ProcessGroup
from nnff.models.guard import ExtrapolationGuard
from nnff.models.messages.potential import MessagePotential
from nnff.models.messages.radial import evaluate_message_basis
from nnff.models.moments.architecture import MomentArchitecture


class MapWithGradient(NamedTuple):
    forward: PolynomialMap
    gradient: PolynomialMap  # of the arguments that are no parameters

    @classmethod
    def from_graph(cls, graph: TensorGraph, variable_count: int) -> "MapWithGradient":
        forward = PolynomialMap(
            graph.add_nodes, graph.argument_sizes, graph.output_size
        )
        return cls(forward, forward.differentiate(range(variable_count)))


@dataclass(frozen=True, eq=False, kw_only=True)
class MessageLayer:
    cutoff: float  # Å; at most that of the first layer
    term_count: int  # of the basis of R, which all pair types share
    basis_scale: float
    states: TensorGraph  # (A, θ) → h
    message: TensorGraph  # (h, R, Y) → a term of M
    features: TensorGraph  # (A, M, θ) → invariants

    @property
    def function_count(self) -> int:
        """That of R."""
        return self.message.argument_sizes[1]

    @property
    def max_l(self) -> int:
        """That of Y."""
        return int(self.message.argument_sizes[2] ** 0.5) - 1

    @cached_property
    def state_map(self) -> MapWithGradient:
        return MapWithGradient.from_graph(self.states, variable_count=1)

    @cached_property
    def message_map(self) -> MapWithGradient:
        return MapWithGradient.from_graph(self.message, variable_count=3)

    @cached_property
    def feature_map(self) -> MapWithGradient:
        return MapWithGradient.from_graph(self.features, variable_count=2)


@dataclass(frozen=True, eq=False, kw_only=True)
class MessageArchitecture(MomentArchitecture):
    messages: MessageLayer

    @property
    def interaction_range(self) -> float:
        return self.cutoff + self.messages.cutoff

    @cached_property
    def message_basis(self) -> np.ndarray:
        """(pair_type_count, knot_count, term_count) splines up to its own cutoff."""
        layer, short_range = self.messages, self.short_range
        inner_distances = short_range.compute_inner_distances(
            self.atomic_numbers, self.min_pair_distances, self.cutoff
        )
        r = short_range.clamp_distances(compute_knots(layer.cutoff), inner_distances)
        basis = evaluate_message_basis(r, layer.cutoff, layer.term_count)
        basis[:, -3:] = 0
        return layer.basis_scale * basis

    def get_layer_sizes(self) -> dict[str, int]:
        """The second layer lies between the radial layers and the networks."""
        layer, sizes = self.messages, self.descriptor.radial.get_layer_sizes()
        sizes["messages"] = layer.function_count * layer.term_count
        for name, graph in ("states", layer.states), ("features", layer.features):
            for element in range(self.element_count):
                sizes[f"{name}.{element}"] = graph.argument_sizes[-1]
        return sizes | super().get_layer_sizes()

    def get_element_parameters(self, parameters: Tensor, name: str) -> Tensor:
        """Return θ of "states" or "features", as a view with a row for each element."""
        slices, last = self.parameter_slices, self.element_count - 1
        layers = slice(slices[f"{name}.0"].start, slices[f"{name}.{last}"].stop)
        return parameters[layers].view(self.element_count, -1)

    def get_shape_summary(self) -> dict[str, Any]:
        summary = {"layers": 2, "message_cutoff": self.messages.cutoff}
        return super().get_shape_summary() | summary

    def create_potential(
        self,
        parameters: Tensor,
        guard: ExtrapolationGuard | None = None,
        process_group: ProcessGroup = SINGLE_PROCESS,
        backend_name: str | None = None,
    ) -> MessagePotential:
        return MessagePotential(self, parameters, guard, process_group, backend_name)
