"""Full contractions of products of moment tensors, enumerated by level."""

from collections.abc import Iterator, Sequence
from itertools import combinations, permutations
from typing import NamedTuple

MAX_FACTOR_COUNT = 4
SHAPEEV_MOMENTS = [(mu, nu) for nu in range(11) for mu in range(6)]

Moment = tuple[int, int]  # (μ, ν): radial function and tensor order


class Contraction(NamedTuple):
    """A multigraph: each factor is a moment M[μ, ν], and each edge a summed index."""

    factors: tuple[Moment, ...]
    edge_counts: tuple[int, ...]  # between factors 0-1, 0-2, …, as `combinations` lists


def enumerate_contractions(
    level: float,
    moments: Sequence[Moment] = SHAPEEV_MOMENTS,
    radial_cost: float = 4,
) -> list[Contraction]:
    """List the distinct contractions with Σ (2 + radial_cost·μ + ν) ≤ level.

    No tensor is contracted with itself. The defaults give Shapeev's basis.
    """

    def iterate_products(
        first_index: int, max_level: float, max_factor_count: int
    ) -> Iterator[tuple[Moment, ...]]:
        if max_factor_count == 0:
            return
        for index in range(first_index, len(moments)):
            mu, nu = moments[index]
            remaining_level = max_level - (2 + radial_cost * mu + nu)
            if remaining_level >= 0:
                yield ((mu, nu),)
                for suffix in iterate_products(
                    index, remaining_level, max_factor_count - 1
                ):
                    yield ((mu, nu), *suffix)

    return [
        Contraction(factors, edge_counts)
        for factors in iterate_products(0, level, MAX_FACTOR_COUNT)
        for edge_counts in _list_distinct_graphs(factors)
    ]


def _list_distinct_graphs(factors: tuple[Moment, ...]) -> list[tuple[int, ...]]:
    """Count once the graphs that differ only by a permutation of equal factors."""
    pairs = list(combinations(range(len(factors)), 2))
    graphs = list(_iterate_graphs([nu for _, nu in factors], pairs))
    if len(graphs) < 2:
        return graphs
    edge_permutations = [
        [
            pairs.index((min(image[a], image[b]), max(image[a], image[b])))
            for a, b in pairs
        ]
        for image in permutations(range(len(factors)))
        if all(factors[a] == factors[b] for a, b in enumerate(image))
    ]
    canonical_graphs = {
        max(tuple(graph[k] for k in order) for order in edge_permutations)
        for graph in graphs
    }
    return sorted(canonical_graphs)


def _iterate_graphs(
    degrees: list[int], pairs: list[tuple[int, int]]
) -> Iterator[tuple[int, ...]]:
    """Yield every assignment of edge counts to `pairs` that gives these `degrees`."""
    if sum(degrees) % 2 or 2 * max(degrees) > sum(degrees):
        return
    if not pairs:
        if not any(degrees):
            yield ()
        return
    a, b = pairs[0]
    is_last_pair_of_a = b == len(degrees) - 1
    min_edge_count = degrees[a] if is_last_pair_of_a else 0
    for edge_count in range(min_edge_count, min(degrees[a], degrees[b]) + 1):
        remaining_degrees = degrees.copy()
        remaining_degrees[a] -= edge_count
        remaining_degrees[b] -= edge_count
        for suffix in _iterate_graphs(remaining_degrees, pairs[1:]):
            yield (edge_count, *suffix)
