"""Equivariant functions, as tables of products of spherical tensors.

A channel is a tensor of one angular momentum l. It is an input, or a sum of products
(a ⊗ b)_l of earlier channels. A parameter is an input with l = 0, so a linear layer is
such a sum too.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from nnff.basis.harmonics import compute_coupling
from nnff.basis.polynomials import CONSTANT_NODE, PolynomialGraphBuilder

CONSTANT_CHANNEL = 0  # the scalar 1
COMPUTED = -1  # the argument index of a channel that is no input


@dataclass(frozen=True, eq=False, kw_only=True)
class TensorGraph:
    angular_momenta: np.ndarray  # (channel_count,)
    argument_indices: np.ndarray  # (channel_count,) the argument that has each input
    products: np.ndarray  # (product_count, 3) the channels: sum, a and b
    output_channels: np.ndarray

    @cached_property
    def argument_sizes(self) -> list[int]:
        """The number of components in each argument."""
        is_input = self.argument_indices != COMPUTED
        sizes = 2 * self.angular_momenta[is_input] + 1
        return np.bincount(self.argument_indices[is_input], sizes).astype(int).tolist()

    @cached_property
    def output_size(self) -> int:
        return int((2 * self.angular_momenta[self.output_channels] + 1).sum())

    def add_nodes(
        self, builder: PolynomialGraphBuilder, *arguments: Sequence[int]
    ) -> list[int]:
        """Return the nodes of the outputs' components, given those of `arguments`."""
        angular_momenta = self.angular_momenta.tolist()
        factors: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for channel, a, b in self.products.tolist():
            factors[channel].append((a, b))
        unread_nodes = [iter(nodes) for nodes in arguments]
        nodes = [[CONSTANT_NODE]]
        for channel, argument in enumerate(self.argument_indices.tolist()[1:], 1):
            l = angular_momenta[channel]
            if argument != COMPUTED:
                nodes.append([next(unread_nodes[argument]) for _ in range(2 * l + 1)])
                continue
            terms: list[list] = [[] for _ in range(2 * l + 1)]
            for a, b in factors[channel]:
                for c, i, j, k in _list_couplings(
                    angular_momenta[a], angular_momenta[b], l
                ):
                    terms[k].append((c, nodes[a][i], nodes[b][j]))
            nodes.append([builder.add_sum(component) for component in terms])
        return [node for channel in self.output_channels for node in nodes[channel]]


class TensorGraphBuilder:
    def __init__(self) -> None:
        self.angular_momenta = [0]
        self._argument_indices = [COMPUTED]
        self._products: list[tuple[int, int, int]] = []

    def add_input(self, argument_index: int, l: int = 0) -> int:
        """Return the next channel of an argument."""
        self.angular_momenta.append(int(l))
        self._argument_indices.append(argument_index)
        return len(self.angular_momenta) - 1

    def add_products(self, l: int, factors: Sequence[tuple[int, int]]) -> int:
        """Return a channel that holds Σ (a ⊗ b)_l over the (a, b) of `factors`."""
        channel = self.add_input(COMPUTED, l)
        self._products += [(channel, a, b) for a, b in factors]
        return channel

    def build_graph(self, output_channels: Sequence[int]) -> TensorGraph:
        return TensorGraph(
            angular_momenta=np.array(self.angular_momenta),
            argument_indices=np.array(self._argument_indices),
            products=np.array(self._products),
            output_channels=np.array(output_channels),
        )


def can_couple(first_l: int, second_l: int, output_l: int) -> bool:
    """Whether the product has a part of `output_l` that is no pseudotensor."""
    total = first_l + second_l + output_l
    return total % 2 == 0 and 2 * max(first_l, second_l, output_l) <= total


@cache
def _list_couplings(*angular_momenta: int) -> list[tuple[float, int, int, int]]:
    coupling = compute_coupling(*angular_momenta).round(14)
    return [
        (float(coupling[i, j, k]), i, j, k)
        for i, j, k in np.argwhere(coupling).tolist()
    ]
