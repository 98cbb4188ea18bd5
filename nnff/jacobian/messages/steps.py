"""Each step of a two-layer model as a polynomial, with the tangents of both passes.

Functions of a pair vector and the activation are no polynomials. Each is replaced by
its Taylor expansion at the present point, which has the same derivatives.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from nnff.basis.polynomial_maps import LinearizedMap, PolynomialMap
from nnff.basis.polynomials import CONSTANT_NODE, PolynomialGraphBuilder
from nnff.models.messages.architecture import MessageArchitecture
from nnff.models.moments.network import Network, count_layer_parameters

Nodes = Sequence[int]


class Step(NamedTuple):
    forward: LinearizedMap
    reverse: LinearizedMap  # its last argument is ∂E/∂output


class ModelSteps(NamedTuple):
    """With δ the change of a pair vector, and a the moments of the radial basis."""

    basis: LinearizedMap  # (δ, geometry) → a term of a
    radial: Step  # (a, c) → a term of A
    states: Step  # (A, θ) → h
    message: Step  # (δ, geometry, h_j, c) → a term of M
    readout: LinearizedMap  # the reverse of (A, M, θ, network, its constants) → E


@lru_cache(maxsize=4)
def build_model_steps(architecture: MessageArchitecture) -> ModelSteps:
    radial, message = _build_radial_map(architecture), _build_message_map(architecture)
    states = architecture.messages.state_map.forward
    readout = _build_readout_map(architecture)
    return ModelSteps(
        basis=_build_basis_map(architecture).linearize([0]),
        radial=Step(radial.linearize([0]), radial.differentiate([1]).linearize([0, 2])),
        states=Step(
            states.linearize([0]), states.differentiate([0, 1]).linearize([0, 2])
        ),
        # δ is zero for most pairs and directions, so it gets a graph of its own.
        message=Step(
            message.linearize([0], [2]),
            message.differentiate([2, 3]).linearize([0], [2, 4]),
        ),
        readout=readout.differentiate([0, 1, 2, 3]).linearize([0, 1, 7]),
    )


def _count_geometry_values(term_count: int, harmonic_count: int) -> int:
    return 3 + 2 * term_count + 4 * harmonic_count


def _add_pair_functions(
    builder: PolynomialGraphBuilder, change: Nodes, geometry: Nodes, term_count: int
) -> tuple[list[int], list[int]]:
    """Return B and Y to first order, for the `geometry` (u, B, dB/dr, Y, ∇Y)."""
    direction, radial = geometry[:3], geometry[3 : 3 + 2 * term_count]
    angular = geometry[3 + 2 * term_count :]
    harmonic_count = len(angular) // 4
    along = builder.add_dot_product(direction, change)
    basis = [
        builder.add_dot_product(radial[q::term_count], [CONSTANT_NODE, along])
        for q in range(term_count)
    ]
    harmonics = [
        builder.add_dot_product(angular[h::harmonic_count], [CONSTANT_NODE, *change])
        for h in range(1, harmonic_count)
    ]
    return basis, [CONSTANT_NODE, *harmonics]


def _build_basis_map(architecture: MessageArchitecture) -> PolynomialMap:
    term_count = architecture.descriptor.basis.shape[2]
    harmonic_count = (architecture.descriptor.layout.max_l + 1) ** 2

    def add_nodes(
        builder: PolynomialGraphBuilder, change: Nodes, geometry: Nodes
    ) -> list[int]:
        basis, harmonics = _add_pair_functions(builder, change, geometry, term_count)
        return [builder.add_sum([(1.0, y, b)]) for y in harmonics for b in basis]

    sizes = 3, _count_geometry_values(term_count, harmonic_count)
    return PolynomialMap(add_nodes, sizes, harmonic_count * term_count)


def _build_radial_map(architecture: MessageArchitecture) -> PolynomialMap:
    layout = architecture.descriptor.trained_layout
    term_count = architecture.descriptor.basis.shape[2]

    def add_nodes(builder: PolynomialGraphBuilder, a: Nodes, c: Nodes) -> list[int]:
        moments, coefficients = _split_rows(a, term_count), _split_rows(c, term_count)
        return [
            builder.add_dot_product(coefficients[channel], moments[harmonic])
            for channel, harmonic in zip(
                layout.channel_indices, layout.harmonic_indices, strict=True
            )
        ]

    sizes = (layout.max_l + 1) ** 2 * term_count, layout.channel_count * term_count
    return PolynomialMap(add_nodes, sizes, layout.component_count)


def _build_message_map(architecture: MessageArchitecture) -> PolynomialMap:
    message, term_count = (
        architecture.messages.message,
        architecture.messages.term_count,
    )
    state_size, function_count, harmonic_count = message.argument_sizes

    def add_nodes(
        builder: PolynomialGraphBuilder,
        change: Nodes,
        geometry: Nodes,
        state: Nodes,
        c: Nodes,
    ) -> list[int]:
        basis, harmonics = _add_pair_functions(builder, change, geometry, term_count)
        radial = [
            builder.add_dot_product(row, basis) for row in _split_rows(c, term_count)
        ]
        return message.add_nodes(builder, state, radial, harmonics)

    geometry_size = _count_geometry_values(term_count, harmonic_count)
    sizes = 3, geometry_size, state_size, function_count * term_count
    return PolynomialMap(add_nodes, sizes, message.output_size)


def _build_readout_map(architecture: MessageArchitecture) -> PolynomialMap:
    network, second_features = architecture.network, architecture.messages.features

    def add_nodes(
        builder: PolynomialGraphBuilder,
        moments: Nodes,
        sums: Nodes,
        mixing: Nodes,
        parameters: Nodes,
        activations: Nodes,
        scales: Nodes,
        shifts: Nodes,
    ) -> list[int]:
        features = architecture.descriptor.invariants.add_features(builder)
        features += second_features.add_nodes(builder, moments, sums, mixing)
        x = [
            builder.add_dot_product([scale, shift], [feature, CONSTANT_NODE])
            for feature, scale, shift in zip(features, scales, shifts, strict=True)
        ]
        output = _add_network(builder, network, x, parameters, activations)
        return [builder.add_sum([(architecture.energy_scale, output, CONSTANT_NODE)])]

    sizes = (
        *second_features.argument_sizes,
        sum(count_layer_parameters(network.layer_shapes)),
        4 * sum(network.hidden_widths),
        network.feature_count,
        network.feature_count,
    )
    return PolynomialMap(add_nodes, sizes, 1)


def _add_network(
    builder: PolynomialGraphBuilder,
    network: Network,
    x: Nodes,
    parameters: Nodes,
    activations: Nodes,
) -> int:
    """`activations` has z, σ, σ' and σ'' / 2 for one hidden unit after another."""
    unread_parameters, expansions = iter(parameters), iter(_split_rows(activations, 4))

    def add_layer(k: int, inputs: Nodes) -> list[int]:
        rows = [
            [next(unread_parameters) for _ in inputs]
            for _ in range(network.layer_shapes[k][0])
        ]
        return [
            builder.add_dot_product(
                [*row, next(unread_parameters)], [*inputs, CONSTANT_NODE]
            )
            for row in rows
        ]

    def add_activation(z: int, skipped: Nodes) -> int:
        center, *coefficients = next(expansions)
        offset = builder.add_sum(
            [(1.0, z, CONSTANT_NODE), (-1.0, center, CONSTANT_NODE)]
        )
        powers = CONSTANT_NODE, offset, builder.add_sum([(1.0, offset, offset)])
        return builder.add_dot_product(
            [*coefficients, *skipped], [*powers, *[CONSTANT_NODE] * len(skipped)]
        )

    linear_units: Nodes = []
    for k, width in enumerate(network.hidden_widths):
        z = add_layer(k, x)
        if k == 0:
            linear_units = z[width:]
        skipped = x if network.has_skip_connection(k) else []
        x = [add_activation(z[unit], skipped[unit : unit + 1]) for unit in range(width)]
    outputs = [*add_layer(-1, x), *linear_units]
    return builder.add_sum([(1.0, node, CONSTANT_NODE) for node in outputs])


def _split_rows(nodes: Nodes, row_size: int) -> list[Nodes]:
    return [nodes[start : start + row_size] for start in range(0, len(nodes), row_size)]
