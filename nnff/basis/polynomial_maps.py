"""A polynomial function of several vectors, with its derivatives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from nnff.basis.polynomials import PolynomialGraph, PolynomialGraphBuilder

NodeFunction = Callable[..., list[int]]  # (builder, nodes of each argument) → nodes


@dataclass(frozen=True, eq=False)
class PolynomialMap:
    add_nodes: NodeFunction
    argument_sizes: Sequence[int]
    output_size: int

    @cached_property
    def polynomials(self) -> PolynomialGraph:
        """From the joined arguments to the output."""
        builder, arguments = self.create_builder()
        return builder.build_graph(self.add_nodes(builder, *arguments))

    def create_builder(self) -> tuple[PolynomialGraphBuilder, list[Sequence[int]]]:
        """Return an empty builder, and the nodes of each argument."""
        builder = PolynomialGraphBuilder(sum(self.argument_sizes))
        offsets = accumulate(self.argument_sizes, initial=0)
        return builder, [builder.input_nodes[a:b] for a, b in pairwise(offsets)]

    def differentiate(self, argument_indices: Sequence[int]) -> "PolynomialMap":
        """Return the map from the arguments and ∂E/∂output to some ∂E/∂argument."""

        def add_nodes(
            builder: PolynomialGraphBuilder, *arguments: Sequence[int]
        ) -> list[int]:
            outputs = self.add_nodes(builder, *arguments[:-1])
            gradients = builder.add_gradient(outputs, arguments[-1])
            first_node = builder.input_nodes.start
            return [
                gradients[node - first_node]
                for index in argument_indices
                for node in arguments[index]
            ]

        return PolynomialMap(
            add_nodes,
            [*self.argument_sizes, self.output_size],
            sum(self.argument_sizes[index] for index in argument_indices),
        )

    def linearize(self, *variable_groups: Sequence[int]) -> "LinearizedMap":
        """Each group lists the indices of arguments that one tangent graph reads."""
        builder, arguments = self.create_builder()
        outputs = self.add_nodes(builder, *arguments)
        graphs = [
            builder.build_tangent_graph(
                outputs, [node for index in group for node in arguments[index]]
            )
            for group in variable_groups
        ]
        value_nodes = np.unique(
            np.concatenate([graph.left_indices for graph in graphs])
        )
        return LinearizedMap(
            value_polynomials=builder.build_graph(value_nodes.tolist()),
            tangent_graphs=[
                replace(
                    graph,
                    left_indices=value_nodes.searchsorted(graph.left_indices).astype(
                        np.uint32
                    ),
                )
                for graph in graphs
            ],
        )


class LinearizedMap(NamedTuple):
    value_polynomials: PolynomialGraph  # from the joined arguments to the values
    # For each group of variables, its share of the output's tangent. The left indices
    # are those of values.
    tangent_graphs: list[PolynomialGraph]
