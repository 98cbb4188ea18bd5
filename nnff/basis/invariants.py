"""Features that are invariant under rotation and reflection: polynomials of moments."""

from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from nnff.basis.harmonics import compute_coupling
from nnff.basis.layout import MomentLayout
from nnff.basis.polynomials import (
    CONSTANT_NODE,
    PolynomialGraph,
    PolynomialGraphBuilder,
    Term,
)
from nnff.basis.sparse import CsrPattern

NO_CHANNEL = -1  # an absent factor of a product


class Product(NamedTuple):
    """One term of a feature: (A_a ⊗ A_b)_l · (A_c ⊗ A_d)_l, for channels a, b, c, d.

    A table of products is an integer array with these columns.
    """

    feature_index: int
    coupled_l: int
    a: int
    b: int = NO_CHANNEL
    c: int = NO_CHANNEL
    d: int = NO_CHANNEL


CHANNEL_COLUMNS = slice(Product._fields.index("a"), None)


class Linearization(NamedTuple):
    """How a tangent of the moments A passes through a network's first layer, z = W x.

    With D the features, x = s · D + constant and g = ∂E/∂D, each atom has J = ∂x/∂A and
    K = g·∂²D/∂A². Its entries are those of J and K, then those of Z = W J. As z is far
    shorter than x, the reverse pass through Z is cheap.
    """

    entry_polynomials: PolynomialGraph  # (A, g, s) → the entries of J and K
    projection_pattern: CsrPattern  # Jᵀ, which maps a row of W to a row of Z
    forward_pattern: CsrPattern  # J and Z, which map dA to (dx, dz)
    reverse_pattern: CsrPattern  # [K, Zᵀ], which maps (dA, d(∂E/∂z)) to d(∂E/∂A)


class Invariants:
    """The polynomial graphs of a table of products, each built on first use."""

    def __init__(self, layout: MomentLayout, products: np.ndarray) -> None:
        self._layout = layout
        self._products = [Product(*row) for row in products.tolist()]
        self.feature_count = max(term.feature_index for term in self._products) + 1

    @cached_property
    def feature_polynomials(self) -> PolynomialGraph:
        """A → D."""
        builder = PolynomialGraphBuilder(self._layout.component_count)
        return builder.build_graph(self.add_features(builder))

    @cached_property
    def gradient_polynomials(self) -> PolynomialGraph:
        """(A, ∂E/∂D) → ∂E/∂A."""
        input_count = self._layout.component_count + self.feature_count
        builder = PolynomialGraphBuilder(input_count)
        features = self.add_features(builder)
        return builder.build_graph(self._add_moment_gradients(builder, features))

    def build_linearization(self, unit_count: int) -> Linearization:
        """`unit_count` is the length of z."""
        moment_count = self._layout.component_count
        builder = PolynomialGraphBuilder(moment_count + 2 * self.feature_count)
        features = self.add_features(builder)
        gradients = self._add_moment_gradients(builder, features)
        derivatives = builder.add_derivatives(builder.input_nodes[:moment_count])
        scales = builder.input_nodes[-self.feature_count :]
        entry_indices: dict[int, int] = {}

        def add_entry(node: int) -> int:
            return entry_indices.setdefault(node, len(entry_indices))

        J = [
            [
                (moment, add_entry(builder.add_sum([(1.0, scale, derivative)])))
                for moment, derivative in derivatives[feature].items()
            ]
            for feature, scale in zip(features, scales, strict=True)
        ]
        # K is symmetric, so only its upper triangle is computed.
        K = [
            [
                (b, add_entry(derivatives[gradients[min(a, b)]][max(a, b)]))
                for b in derivatives[gradient]
            ]
            for a, gradient in enumerate(gradients)
        ]
        Z = np.arange(unit_count * moment_count).reshape(unit_count, moment_count)
        Z += len(entry_indices)
        J_transposed: list[list[tuple[int, int]]] = [[] for _ in K]
        for feature, row in enumerate(J):
            for moment, entry in row:
                J_transposed[moment].append((feature, entry))
        forward_rows = J + [list(enumerate(row)) for row in Z.tolist()]
        reverse_rows = [
            [*row, *enumerate(column, moment_count)]
            for row, column in zip(K, Z.T.tolist(), strict=True)
        ]
        return Linearization(
            entry_polynomials=builder.build_graph(list(entry_indices)),
            projection_pattern=CsrPattern.from_rows(J_transposed),
            forward_pattern=CsrPattern.from_rows(forward_rows),
            reverse_pattern=CsrPattern.from_rows(reverse_rows),
        )

    def _add_moment_gradients(
        self, builder: PolynomialGraphBuilder, features: list[int]
    ) -> list[int]:
        """Return the nodes of ∂E/∂A, for inputs that start with (A, ∂E/∂D)."""
        moment_count = self._layout.component_count
        adjoints = builder.input_nodes[moment_count : moment_count + len(features)]
        return builder.add_gradient(features, adjoints)[:moment_count]

    def add_features(self, builder: PolynomialGraphBuilder) -> list[int]:
        """Return the nodes of D, for inputs that start with A."""
        angular_momenta = self._layout.angular_momenta.tolist()
        offsets = self._layout.channel_offsets.tolist()

        def get_channel_nodes(channel: int) -> list[int]:
            return list(builder.input_nodes[offsets[channel] : offsets[channel + 1]])

        @cache
        def add_coupled_tensor(l: int, a: int, b: int) -> list[int]:
            if a == NO_CHANNEL:
                return [CONSTANT_NODE]
            if b == NO_CHANNEL:
                return get_channel_nodes(a)
            left, right = get_channel_nodes(a), get_channel_nodes(b)
            coupling = compute_coupling(angular_momenta[a], angular_momenta[b], l)
            return [
                builder.add_sum(
                    [(C[i, j], left[i], right[j]) for i, j in np.argwhere(C)]
                )
                for C in coupling.transpose(2, 0, 1)
            ]

        feature_terms: list[list[Term]] = [[] for _ in range(self.feature_count)]
        for product in self._products:
            left = add_coupled_tensor(product.coupled_l, product.a, product.b)
            right = add_coupled_tensor(product.coupled_l, product.c, product.d)
            feature_terms[product.feature_index] += [
                (1.0, i, j) for i, j in zip(left, right, strict=True)
            ]
        return [builder.add_sum(terms) for terms in feature_terms]
