"""Forward-mode derivatives of the reverse pass of a two-layer model, for some frames.

A direction is α and a tangent t_p of each pair vector. Its result is the derivative of
α E + Σ_p t_p · ∂E/∂r_p with respect to the parameters, for each frame on its own.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nnff.backends.protocol import TANGENT_LANE_COUNT, PairTerms, TangentBlocks
from nnff.basis.polynomial_maps import LinearizedMap
from nnff.basis.polynomials import PolynomialGraph
from nnff.graph.atom_graph import AtomGraph, merge_elements
from nnff.graph.structures import StructureBatch
from nnff.graph.transfer import upload_arrays
from nnff.jacobian.messages.steps import build_model_steps
from nnff.models.messages.potential import MessagePotential, SecondLayerPass
from nnff.models.moments.network import ACTIVATIONS, NetworkPass
from nnff.models.prediction import get_batch_graph


class _Blocks(NamedTuple):
    """Blocks of tangents, all of one size."""

    offsets: Tensor
    size: int

    def select_blocks(self, indices: Tensor) -> "_Blocks":
        return _Blocks(self.offsets[indices], self.size)


class _KernelCall(NamedTuple):
    tangent_graph: PolynomialGraph
    values: Tensor
    sources: TangentBlocks
    targets: TangentBlocks


class TangentPass:
    """Holds what the directions share."""

    def __init__(
        self,
        potential: MessagePotential,
        structures: StructureBatch,
        site_weights: Tensor | None = None,
    ) -> None:
        """With `site_weights`, E is the sum of the site energies times these."""
        self._site_weights = site_weights
        self._potential, self._frame_count = potential, len(structures.volumes)
        graph = get_batch_graph(potential, structures).with_dtype(potential.dtype)
        self.graph = graph
        (self.frame_indices,) = upload_arrays(
            [structures.frame_indices], potential.device
        )
        self._calls: list[_KernelCall] = []
        self._tangent_count, self._buffer = 0, potential.parameters.new_empty(0)
        self._pair_tangents = self._allocate(graph.pair_count, 3)
        self._energy_tangents = self._allocate(graph.center_count, 1)
        self._plan_calls()
        tile_bytes = self._tangent_count * TANGENT_LANE_COUNT * potential.dtype.itemsize
        self.max_tile_count = max(
            1, potential.backend.limits.max_tangent_bytes // tile_bytes
        )

    def create_tangents(self, tile_count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return zero tangents, with views of t (tile, pair, 3, lane) and α.

        They replace those of the previous call.
        """
        if len(self._buffer) < tile_count:  # reused, as new pages are slow to touch
            self._buffer = self._buffer.new_empty(
                tile_count, self._tangent_count, TANGENT_LANE_COUNT
            )
        tangents = self._buffer[:tile_count].zero_()
        pair_tangents, energy_coefficients = tangents[
            :, : 3 * self.graph.pair_count + self.graph.center_count
        ].tensor_split([3 * self.graph.pair_count], dim=1)
        return (
            tangents,
            pair_tangents.unflatten(1, (self.graph.pair_count, 3)),
            energy_coefficients,
        )

    def propagate_tangents(self, tangents: Tensor) -> Tensor:
        """Return (frame, tile, lane, column) derivatives, for `complete_rows`."""
        for call in self._calls:
            self._potential.backend.propagate_tangents(*call, tangents)
        results = tangents[:, -self._frame_count * self._results.size :]
        return results.unflatten(1, (self._frame_count, -1)).permute(1, 0, 3, 2)

    def complete_rows(self, results: Tensor) -> Tensor:
        """Turn (count, column) `results` into rows of the Jacobian."""
        potential, radial = self._potential, self._potential.descriptor.radial
        shape, parameters = radial.coefficient_shape, potential.radial_parameters
        radial_rows = radial.backpropagate_rows(
            parameters,
            results[:, : math.prod(shape)].unflatten(1, shape),
            potential.backend.tables,
        )
        return torch.cat([radial_rows, results[:, math.prod(shape) :]], dim=1)

    def _plan_calls(self) -> None:
        potential, graph = self._potential, self.graph
        architecture, layer = potential.architecture, potential.architecture.messages
        steps = build_model_steps(architecture)
        element_count, atom_count = architecture.element_count, graph.center_count
        layer_pass, state_gradients = potential.run_both_layers(
            graph, use_guard=False, site_weights=self._site_weights
        )
        readout, messages = layer_pass.readout, layer_pass.messages
        moments, state_parameters = potential.get_state_arguments(
            graph, readout.moments
        )
        moment_count, species = moments.shape[1], graph.center_species
        c = potential.descriptor.radial.compute_coefficients(
            potential.radial_parameters, potential.backend.tables
        ).flatten(1)

        # A shell is the neighbors of one center that are of one element.
        shells = torch.arange(atom_count * element_count, device=species.device)
        shell_centers = shells // element_count
        shell_types = species[shell_centers] * element_count + shells % element_count
        pair_shells = graph.center_indices * element_count
        pair_shells += graph.pair_types % element_count
        term_count = architecture.descriptor.basis.shape[2]
        pair_terms = potential.backend.compute_pair_terms(
            graph, potential.basis, architecture.descriptor.layout.max_l
        )
        a = self._sum_basis_moments(pair_terms, pair_shells, term_count)

        d_a = self._allocate(len(shells), a.shape[1])
        d_moments = self._allocate(atom_count, moment_count)
        d_moment_gradients = self._allocate(atom_count, moment_count)
        d_states = self._allocate(atom_count, layer.states.output_size)
        d_state_gradients = self._allocate(atom_count, layer.states.output_size)
        d_sums = self._allocate(atom_count, layer.message.output_size)
        d_sum_gradients = self._allocate(atom_count, layer.message.output_size)
        # The results of a frame: by c, and by the parameters after the radial ones.
        shift = c.numel() - len(potential.radial_parameters)
        self._results = self._allocate(
            self._frame_count, shift + len(potential.parameters)
        )
        frame_offsets = self._results.offsets[self.frame_indices]
        centers = messages.graph.center_indices
        neighbors = messages.graph.neighbor_indices.long()

        def locate_results(first_layer: str, size: int) -> _Blocks:
            start = shift + architecture.parameter_slices[first_layer].start
            return _Blocks(frame_offsets + start + size * species, size)

        message_slice = architecture.parameter_slices["messages"]
        message_c = potential.parameters[message_slice]

        self._add_calls(
            steps.basis,
            _list_geometry(graph, pair_terms, term_count),
            [[self._pair_tangents]],
            [d_a.select_blocks(pair_shells)],
        )
        radial_arguments = [a, c[shell_types]]
        self._add_calls(
            steps.radial.forward,
            radial_arguments,
            [[d_a]],
            [d_moments.select_blocks(shell_centers)],
        )
        state_arguments = [moments, state_parameters]
        self._add_calls(
            steps.states.forward, state_arguments, [[d_moments]], [d_states]
        )
        message_terms = potential.backend.compute_pair_terms(
            messages.graph, potential.message_basis, layer.max_l
        )
        message_arguments = [
            *_list_geometry(messages.graph, message_terms, layer.term_count),
            messages.arguments[0],
            message_c.expand(len(centers), -1),
        ]
        message_tangents = self._pair_tangents.select_blocks(messages.pair_indices)
        self._add_calls(
            steps.message.forward,
            message_arguments,
            [[message_tangents], [d_states.select_blocks(neighbors)]],
            [d_sums.select_blocks(centers)],
        )

        readout_arguments = self._list_readout_arguments(layer_pass)
        self._add_calls(
            steps.readout,
            readout_arguments,
            [[d_moments, d_sums, self._energy_tangents]],
            [
                d_moment_gradients,
                d_sum_gradients,
                locate_results("features.0", readout_arguments[2].shape[1]),
                locate_results("network.0.0", readout_arguments[3].shape[1]),
            ],
        )
        self._add_calls(
            steps.message.reverse,
            [*message_arguments, layer_pass.sum_gradients[centers]],
            [
                [message_tangents],
                [
                    d_states.select_blocks(neighbors),
                    d_sum_gradients.select_blocks(centers),
                ],
            ],
            [
                d_state_gradients.select_blocks(neighbors),
                _Blocks(
                    frame_offsets[centers] + shift + message_slice.start, len(message_c)
                ),
            ],
        )
        self._add_calls(
            steps.states.reverse,
            [*state_arguments, state_gradients],
            [[d_moments, d_state_gradients]],
            [d_moment_gradients, locate_results("states.0", state_parameters.shape[1])],
        )
        moment_gradients = readout.moment_gradients[:, :moment_count]
        self._add_calls(
            steps.radial.reverse,
            [*radial_arguments, moment_gradients[shell_centers]],
            [[d_a, d_moment_gradients.select_blocks(shell_centers)]],
            [
                _Blocks(
                    frame_offsets[shell_centers] + c.shape[1] * shell_types, c.shape[1]
                )
            ],
        )

    def _sum_basis_moments(
        self, pair_terms: PairTerms, pair_shells: Tensor, term_count: int
    ) -> Tensor:
        """Return (shell_count, harmonic_count · term_count) a, less its means."""
        radial, angular = pair_terms
        means = self._potential.basis_means[self.graph.center_species, :, :term_count]
        means = means.flatten(0, 1)
        a = means.new_zeros(len(means), angular.shape[2], term_count)
        a[:, 0] = -means
        terms = angular[:, 0, :, None] * radial[:, :1, :term_count]
        return a.index_add_(0, pair_shells, terms).flatten(1)

    def _list_readout_arguments(self, layer_pass: SecondLayerPass) -> list[Tensor]:
        activation = ACTIVATIONS[self._potential.architecture.network.activation]

        def expand_activations(network_pass: NetworkPass) -> Tensor:
            expansions = [
                torch.stack([*values, activation.compute_curvature(*values) / 2], dim=2)
                for values in network_pass.activations
            ]
            return torch.cat(expansions, dim=1).flatten(1)

        potential, graph, readout = self._potential, self.graph, layer_pass.readout
        species = graph.center_species
        networks = potential.architecture.get_network_parameters(potential.parameters)
        weights = torch.ones_like(readout.moments[:, 0])
        if self._site_weights is not None:
            weights *= self._site_weights
        return [
            *potential.get_feature_arguments(
                graph, readout.moments, layer_pass.messages.sums
            ),
            networks[species],
            merge_elements(
                list(map(expand_activations, readout.network_passes)), graph
            ),
            potential.feature_scales[species],
            potential.feature_shifts[species],
            weights[:, None],
        ]

    def _allocate(self, block_count: int, size: int) -> _Blocks:
        start = self._tangent_count
        self._tangent_count += block_count * size
        device = self._potential.device
        return _Blocks(
            torch.arange(start, self._tangent_count, size, device=device), size
        )

    def _add_calls(
        self,
        step: LinearizedMap,
        arguments: list[Tensor],
        source_groups: list[list[_Blocks]],
        targets: list[_Blocks],
    ) -> None:
        values = self._potential.backend.evaluate_polynomials(
            step.value_polynomials, torch.cat(arguments, dim=1)
        )
        self._calls += [
            _KernelCall(graph, values, _join_blocks(sources), _join_blocks(targets))
            for graph, sources in zip(step.tangent_graphs, source_groups, strict=True)
        ]


def _list_geometry(
    graph: AtomGraph, pair_terms: PairTerms, term_count: int
) -> list[Tensor]:
    """Return δ = 0, then the geometry as `steps` lays it out."""
    return [
        torch.zeros_like(graph.pair_vectors),
        torch.nn.functional.normalize(graph.pair_vectors),
        pair_terms.radial[:, :, :term_count].flatten(1),
        pair_terms.angular.flatten(1),
    ]


def _join_blocks(blocks: list[_Blocks]) -> TangentBlocks:
    offsets, sizes = zip(*blocks, strict=True)
    return TangentBlocks(torch.stack(offsets, dim=1), sizes)
