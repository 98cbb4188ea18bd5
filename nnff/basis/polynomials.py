"""Polynomials as tables of `node[k] += c · node[i] · node[j]`, and their derivatives.

The derivative of such a table is another one, so a single kernel evaluates features,
their gradient and their Hessian.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Term = tuple[float, int, int]  # c, i, j
CONSTANT_NODE = 0  # holds 1; the input nodes follow it, and then the computed nodes


@dataclass(frozen=True, eq=False)
class PolynomialGraph:
    """The computed nodes, in stages that depend only on inputs and earlier stages.

    The last stage is the output.
    """

    term_offsets: np.ndarray  # (computed_node_count + 1,) each node's first term
    left_indices: np.ndarray  # (term_count,) i
    right_indices: np.ndarray  # (term_count,) j
    coefficients: np.ndarray  # (term_count,) c
    stage_offsets: np.ndarray  # (stage_count + 1,) each stage's first computed node

    @property
    def output_count(self) -> int:
        return int(self.stage_offsets[-1] - self.stage_offsets[-2])


class PolynomialGraphBuilder:
    def __init__(self, input_count: int) -> None:
        self.input_nodes = range(1, input_count + 1)
        self._terms: list[Sequence[Term]] = [()] * (input_count + 1)

    def add_sum(self, terms: Sequence[Term]) -> int:
        """Return a node that holds the sum of `terms`."""
        if len(terms) == 1 and terms[0][0] == 1 and CONSTANT_NODE in terms[0][1:]:
            return max(terms[0][1:])
        merged: dict[tuple[int, int], float] = defaultdict(float)
        for c, i, j in terms:
            merged[(i, j) if i < j else (j, i)] += c
        self._terms.append([(c, i, j) for (i, j), c in merged.items()])
        return len(self._terms) - 1

    def add_dot_product(self, left: Sequence[int], right: Sequence[int]) -> int:
        return self.add_sum([(1.0, i, j) for i, j in zip(left, right, strict=True)])

    def add_gradient(
        self, output_nodes: Sequence[int], adjoint_nodes: Sequence[int]
    ) -> list[int]:
        """Return the nodes of ∂(Σ adjoint · output)/∂input, by reverse mode."""
        adjoint_terms: dict[int, list[Term]] = defaultdict(list)
        for output, adjoint in zip(output_nodes, adjoint_nodes, strict=True):
            adjoint_terms[output].append((1.0, adjoint, CONSTANT_NODE))
        for node in reversed(range(self.input_nodes.stop, max(output_nodes) + 1)):
            if node not in adjoint_terms:
                continue
            adjoint = self.add_sum(adjoint_terms[node])
            for c, i, j in self._terms[node]:
                adjoint_terms[i].append((c, adjoint, j))
                adjoint_terms[j].append((c, adjoint, i))
        return [self.add_sum(adjoint_terms[node]) for node in self.input_nodes]

    def add_derivatives(self, variable_nodes: Sequence[int]) -> list[dict[int, int]]:
        """Differentiate every node so far, by forward mode.

        Entry k maps the index of each variable that node k depends on to the node of
        that derivative.
        """
        derivatives: list[dict[int, int]] = [{} for _ in range(self.input_nodes.stop)]
        for variable, node in enumerate(variable_nodes):
            derivatives[node][variable] = CONSTANT_NODE
        for terms in self._terms[self.input_nodes.stop :]:
            sums: dict[int, list[Term]] = defaultdict(list)
            for c, i, j in terms:
                for variable, derivative in derivatives[i].items():
                    sums[variable].append((c, derivative, j))
                for variable, derivative in derivatives[j].items():
                    sums[variable].append((c, derivative, i))
            derivatives.append({k: self.add_sum(terms) for k, terms in sums.items()})
        return derivatives

    def build_graph(self, output_nodes: Sequence[int]) -> PolynomialGraph:
        """Return the table that computes `output_nodes`, without unused nodes."""
        return _build_table(self._terms, self.input_nodes.stop, output_nodes)

    def build_tangent_graph(
        self, output_nodes: Sequence[int], variable_nodes: Sequence[int]
    ) -> PolynomialGraph:
        """Return the linear map from tangents of `variable_nodes` to those of outputs.

        Its terms are `tangent[k] += c · node[i] · tangent[j]`, so its left indices are
        nodes of this builder.
        """
        tangents = {node: k for k, node in enumerate(variable_nodes, 1)}
        tangent_terms: list[Sequence[Term]] = [()] * (len(tangents) + 2)
        zero = len(tangents) + 1  # the first computed node, which has no terms
        for node in range(self.input_nodes.stop, len(self._terms)):
            merged: dict[tuple[int, int], float] = defaultdict(float)
            for c, i, j in self._terms[node]:
                if i in tangents:
                    merged[j, tangents[i]] += c
                if j in tangents:
                    merged[i, tangents[j]] += c
            if merged:
                tangents[node] = len(tangent_terms)
                tangent_terms.append([(c, i, j) for (i, j), c in merged.items()])
        outputs = [tangents.get(node, zero) for node in output_nodes]
        return _build_table(tangent_terms, zero, outputs, has_left_nodes=False)


def _build_table(
    node_terms: Sequence[Sequence[Term]],
    first_computed: int,
    output_nodes: Sequence[int],
    has_left_nodes: bool = True,
) -> PolynomialGraph:
    """Drop the nodes that `output_nodes` do not need, and sort the rest into stages."""

    def get_operands(terms: Sequence[Term]) -> list[int]:
        operands = [j for _, _, j in terms]
        return [i for _, i, _ in terms] + operands if has_left_nodes else operands

    output_terms = [
        node_terms[node] if node >= first_computed else [(1.0, CONSTANT_NODE, node)]
        for node in output_nodes
    ]
    required = {k for terms in output_terms for k in get_operands(terms)}
    for node in reversed(range(first_computed, len(node_terms))):
        if node in required:
            required.update(get_operands(node_terms[node]))
    depths = [0] * len(node_terms)
    inner_nodes = sorted(node for node in required if node >= first_computed)
    for node in inner_nodes:
        operand_depths = map(depths.__getitem__, get_operands(node_terms[node]))
        depths[node] = 1 + max(operand_depths, default=0)
    inner_nodes.sort(key=depths.__getitem__)

    new_indices = np.arange(len(node_terms), dtype=np.uint32)
    new_indices[inner_nodes] = first_computed + np.arange(len(inner_nodes))
    table_terms = [node_terms[node] for node in inner_nodes] + output_terms
    c, i, j = np.array([term for terms in table_terms for term in terms]).T
    left_indices = i.astype(np.uint32)
    stage_sizes = np.bincount([0, *(depths[node] for node in inner_nodes)])[1:]
    return PolynomialGraph(
        term_offsets=np.cumsum([0, *map(len, table_terms)]).astype(np.uint32),
        left_indices=new_indices[left_indices] if has_left_nodes else left_indices,
        right_indices=new_indices[j.astype(int)],
        coefficients=c.copy(),
        stage_offsets=np.cumsum([0, *stage_sizes, len(output_terms)]),
    )
