"""Site energies and their gradients for a model with a second layer."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnff.backends.protocol import PairTerms
from nnff.basis.polynomial_maps import PolynomialMap
from nnff.basis.splines import Splines
from nnff.graph.atom_graph import AtomGraph
from nnff.graph.graph_chunks import GraphChunks
from nnff.hardware import get_worker_count, map_in_parallel
from nnff.models.messages.sweeps import GhostExchange, Sweeps, weight_state_gradients
from nnff.models.moments.potential import ForwardPass, MomentPotential, pad_to_multiple
from nnff.models.potential import SiteTerms

if TYPE_CHECKING:
    from nnff.models.messages.architecture import MessageArchitecture


class Messages(NamedTuple):
    pair_indices: Tensor  # of the pairs within the second layer's cutoff
    graph: AtomGraph  # of those pairs
    pair_terms: PairTerms
    arguments: list[Tensor]  # h_j, R and Y of each pair
    sums: Tensor  # (center_count, component_count) M


class SecondLayerPass(NamedTuple):
    readout: ForwardPass  # its moment gradients lack the part through the states
    messages: Messages
    sum_gradients: Tensor  # ∂E/∂M
    state_gradients: Tensor  # (message_count, component_count) ∂E/∂h_j of each pair
    pair_gradients: Tensor  # (message_count, 3) through R and Y


class MessagePotential(MomentPotential):
    architecture: "MessageArchitecture"

    @property
    def supports_chunks(self) -> bool:
        return True

    def _set_parameters(self, parameters: Tensor) -> None:
        super()._set_parameters(parameters)
        architecture, multiple = self.architecture, self.backend.limits.channel_multiple
        layer = architecture.messages
        (basis,) = self.backend.tables.get(_get_basis_table, architecture)
        c = parameters[architecture.parameter_slices["messages"]].view(
            -1, layer.term_count
        )
        self.message_basis, self.message_splines = (
            Splines(pad_to_multiple(points, multiple), layer.cutoff)
            for points in (basis, basis @ c.T)
        )
        self.state_parameters, self.feature_parameters = (
            architecture.get_element_parameters(parameters, name)
            for name in ("states", "features")
        )

    def compute_states(self, graph: AtomGraph, moments: Tensor) -> Tensor:
        state_map = self.architecture.messages.state_map.forward
        return self.evaluate_map(state_map, *self.get_state_arguments(graph, moments))

    def run_second_layer(
        self, graph: AtomGraph, moments: Tensor, states: Tensor, use_guard: bool = True
    ) -> SecondLayerPass:
        """`states` has a row for each atom that `graph.neighbor_indices` names."""
        layer = self.architecture.messages
        messages = self._sum_messages(graph, states)
        features = self._compute_all_features(graph, moments, messages.sums)
        readout = self._read_out(graph, moments, features, use_guard)
        arguments = self.get_feature_arguments(graph, moments, messages.sums)
        moment_count = arguments[0].shape[1]
        moment_gradients, sum_gradients = self.evaluate_map(
            layer.feature_map.gradient,
            *arguments,
            readout.feature_gradients[:, self.descriptor.invariants.feature_count :],
        ).tensor_split([moment_count], dim=1)
        readout.moment_gradients[:, :moment_count] += moment_gradients

        state_gradients, radial_gradients, angular_gradients = self.evaluate_map(
            layer.message_map.gradient,
            *messages.arguments,
            sum_gradients.index_select(0, messages.graph.center_indices),
        ).split(layer.message.argument_sizes, dim=1)
        radial, angular = messages.pair_terms
        along = (radial[:, 1, : radial_gradients.shape[1]] * radial_gradients).sum(1)
        directions = torch.nn.functional.normalize(messages.graph.pair_vectors)
        pair_gradients = (angular[:, 1:] * angular_gradients[:, None]).sum(dim=2)
        pair_gradients += along[:, None] * directions
        return SecondLayerPass(
            readout, messages, sum_gradients, state_gradients, pair_gradients
        )

    def add_state_gradients(
        self,
        moment_gradients: Tensor,
        graph: AtomGraph,
        moments: Tensor,
        state_gradients: Tensor,
    ) -> None:
        """Add the part of ∂E/∂A that passes through the states."""
        gradients = self.evaluate_map(
            self.architecture.messages.state_map.gradient,
            *self.get_state_arguments(graph, moments),
            state_gradients,
        )
        moment_gradients[:, : gradients.shape[1]] += gradients

    def run_both_layers(
        self,
        graph: AtomGraph,
        use_guard: bool = True,
        site_weights: Tensor | None = None,
    ) -> tuple[SecondLayerPass, Tensor]:
        """Return the pass with complete moment gradients, and ∂E/∂h of each center.

        `site_weights` multiply the site energies in the gradients by A, M and h.
        """
        moments = self.compute_moments(graph)
        states = self.compute_states(graph, moments)
        layer_pass = self.run_second_layer(graph, moments, states, use_guard)
        if site_weights is not None:
            centers, weights = (
                layer_pass.messages.graph.center_indices,
                site_weights[:, None],
            )
            layer_pass.readout.moment_gradients.mul_(weights)
            layer_pass.sum_gradients.mul_(weights)
            layer_pass.state_gradients.mul_(weights[centers])
        state_gradients = torch.zeros_like(states).index_add_(
            0,
            layer_pass.messages.graph.neighbor_indices.long(),
            layer_pass.state_gradients,
        )
        self.add_state_gradients(
            layer_pass.readout.moment_gradients, graph, moments, state_gradients
        )
        return layer_pass, state_gradients

    def run_forward_pass(self, graph: AtomGraph, use_guard: bool = True) -> ForwardPass:
        return self.run_both_layers(graph, use_guard)[0].readout

    def compute_site_terms(self, graph: AtomGraph) -> SiteTerms:
        layer_pass, _ = self.run_both_layers(graph)
        readout = layer_pass.readout
        pair_gradients = self.backend.compute_pair_gradients(
            graph, self.splines, self.descriptor.layout, readout.moment_gradients
        )
        pair_gradients.index_add_(
            0, layer_pass.messages.pair_indices, layer_pass.pair_gradients
        )
        return SiteTerms(readout.energies, pair_gradients, readout.extrapolation_scores)

    def compute_chunked_terms(self, chunks: GraphChunks) -> SiteTerms:
        return self.run_sweeps(chunks).terms

    def run_sweeps(
        self,
        chunks: GraphChunks,
        exchange: GhostExchange | None = None,
        needs_flux: bool = False,
    ) -> Sweeps:
        """Make three sweeps over the chunks, which exchange h and then ∂E/∂h."""
        terms, (moments, states) = (
            self._create_zero_terms(chunks.graph),
            self._run_first_layer(chunks),
        )
        if exchange is not None:
            states = exchange.append_ghost_rows(states)
        moment_gradients = torch.empty_like(moments)
        weight_count = 4 if needs_flux else 1
        state_gradients = states.new_zeros(len(states), weight_count, states.shape[1])

        def get_pair_gradients(centers: slice) -> Tensor:
            return terms.pair_gradients[chunks.structures.get_pair_slice(centers)]

        def run_second_layer(centers: slice) -> tuple[Tensor, Tensor]:
            layer_pass = self.run_second_layer(
                chunks.get_chunk(centers), moments[centers], states
            )
            readout, messages = layer_pass.readout, layer_pass.messages
            terms.energies[centers] = readout.energies
            terms.extrapolation_scores[centers] = readout.extrapolation_scores
            moment_gradients[centers] = readout.moment_gradients
            get_pair_gradients(centers)[messages.pair_indices] = (
                layer_pass.pair_gradients
            )
            near_graph, gradients = messages.graph, layer_pass.state_gradients
            if needs_flux:
                gradients = weight_state_gradients(near_graph.pair_vectors, gradients)
            return near_graph.neighbor_indices, gradients.flatten(1)

        def reverse_first_layer(centers: slice) -> None:
            get_pair_gradients(centers).add_(
                self.reverse_first_layer(
                    chunks.get_chunk(centers),
                    moments[centers],
                    moment_gradients[centers],
                    state_gradients[centers, 0].contiguous(),
                )
            )

        # Chunks share neighbors, so their terms are added by this thread, in order.
        slices, worker_count = chunks.center_slices, get_worker_count(self.device)
        for start in range(0, len(slices), worker_count):
            for neighbors, gradients in map_in_parallel(
                run_second_layer, slices[start : start + worker_count], self.device
            ):
                state_gradients.flatten(1).index_add_(0, neighbors.long(), gradients)
        self.process_group.all_reduce_sum(state_gradients)
        if exchange is not None:
            state_gradients = exchange.sum_ghost_rows(state_gradients)
        map_in_parallel(reverse_first_layer, slices, self.device)
        return Sweeps(terms, moments, state_gradients[:, 1:])

    def reverse_first_layer(
        self,
        graph: AtomGraph,
        moments: Tensor,
        moment_gradients: Tensor,
        state_gradients: Tensor,
    ) -> Tensor:
        """Complete `moment_gradients` in place, and return their pair gradients."""
        self.add_state_gradients(moment_gradients, graph, moments, state_gradients)
        return self.backend.compute_pair_gradients(
            graph, self.splines, self.descriptor.layout, moment_gradients
        )

    def compute_descriptors(self, graph: AtomGraph) -> Tensor:
        moments = self.compute_moments(graph)
        return self._describe_chunk(graph, moments, self.compute_states(graph, moments))

    def iterate_descriptors(
        self, chunks: GraphChunks
    ) -> Iterator[tuple[slice, AtomGraph, Tensor]]:
        moments, states = self._run_first_layer(chunks)
        for centers in chunks.center_slices:
            chunk = chunks.get_chunk(centers)
            yield centers, chunk, self._describe_chunk(chunk, moments[centers], states)

    def _describe_chunk(
        self, graph: AtomGraph, moments: Tensor, states: Tensor
    ) -> Tensor:
        sums = self._sum_messages(graph, states).sums
        features = self._compute_all_features(graph, moments, sums)
        return self._standardize_features(features, graph)

    def _run_first_layer(self, chunks: GraphChunks) -> tuple[Tensor, Tensor]:
        """Return the moments of this process's centers, and the states of all."""
        moments, states = (
            self.parameters.new_zeros(chunks.graph.center_count, size)
            for size in (
                self.descriptor.layout.component_count,
                self.architecture.messages.states.output_size,
            )
        )

        def store_chunk(centers: slice) -> None:
            chunk = chunks.get_chunk(centers)
            moments[centers] = self.compute_moments(chunk)
            states[centers] = self.compute_states(chunk, moments[centers])

        map_in_parallel(store_chunk, chunks.center_slices, self.device)
        return moments, self.process_group.all_reduce_sum(states)

    def evaluate_map(self, polynomial_map: PolynomialMap, *arguments: Tensor) -> Tensor:
        *first, last = arguments
        joined = first[0] if len(first) == 1 else torch.cat(first, dim=1)
        return self.backend.evaluate_polynomials(
            polynomial_map.polynomials, joined, last
        )

    def get_state_arguments(self, graph: AtomGraph, moments: Tensor) -> list[Tensor]:
        return [
            moments[:, : self.descriptor.trained_layout.component_count],
            self.state_parameters.index_select(0, graph.center_species),
        ]

    def get_feature_arguments(
        self, graph: AtomGraph, moments: Tensor, sums: Tensor
    ) -> list[Tensor]:
        return [
            moments[:, : self.descriptor.trained_layout.component_count],
            sums,
            self.feature_parameters.index_select(0, graph.center_species),
        ]

    def _compute_all_features(
        self, graph: AtomGraph, moments: Tensor, sums: Tensor
    ) -> Tensor:
        second_features = self.evaluate_map(
            self.architecture.messages.feature_map.forward,
            *self.get_feature_arguments(graph, moments, sums),
        )
        return torch.cat([self.compute_features(moments), second_features], dim=1)

    def _sum_messages(self, graph: AtomGraph, states: Tensor) -> Messages:
        layer = self.architecture.messages
        if torch.compiler.is_exporting():  # shapes must not depend on values
            pair_indices = torch.arange(graph.pair_count)
        else:
            is_near = graph.pair_vectors.square().sum(dim=1) < layer.cutoff**2
            pair_indices = is_near.nonzero()[:, 0]
        near_graph = replace(
            graph,
            pair_offsets=torch.searchsorted(pair_indices, graph.pair_offsets),
            neighbor_indices=graph.neighbor_indices.index_select(0, pair_indices),
            pair_vectors=graph.pair_vectors.index_select(0, pair_indices),
        )
        pair_terms = self.backend.compute_pair_terms(
            near_graph, self.message_splines, layer.max_l
        )
        arguments = [
            states.index_select(0, near_graph.neighbor_indices),
            pair_terms.radial[:, 0, : layer.function_count],
            pair_terms.angular[:, 0],
        ]
        terms = self.evaluate_map(layer.message_map.forward, *arguments)
        sums = terms.new_zeros(graph.center_count, terms.shape[1])
        sums.index_add_(0, near_graph.center_indices, terms)
        return Messages(pair_indices, near_graph, pair_terms, arguments, sums)


def _get_basis_table(architecture: "MessageArchitecture") -> list[np.ndarray]:
    return [architecture.message_basis]
