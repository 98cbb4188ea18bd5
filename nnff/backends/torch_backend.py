"""The reference kernels, in plain torch: for any device, autograd and export."""

from itertools import pairwise

import numpy as np
import torch
from ase.stress import voigt_notation
from torch import Tensor

from nnff.backends.protocol import (
    BackendLimits,
    LayerTangents,
    PairTerms,
    TangentBlocks,
)
from nnff.backends.tables import DeviceTables
from nnff.basis.harmonics import compute_monomial_expansion
from nnff.basis.layout import MomentLayout
from nnff.basis.polynomials import PolynomialGraph
from nnff.basis.sparse import CsrPattern, expand_offsets
from nnff.basis.splines import BLENDING_MATRIX, Splines
from nnff.graph.atom_graph import AtomGraph
from nnff.graph.seeds import ElementSeeds, JacobianSeeds, Segments


class TorchBackend:
    """Implements `Backend`."""

    name = "torch"
    limits = BackendLimits(
        max_prediction_pairs=200_000,
        max_gradient_pairs=50_000,
        max_jacobian_pairs=12_000,
        max_row_bytes=256 << 20,
        max_tangent_bytes=64 << 20,
    )
    allows_value_branches = False

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.tables = DeviceTables(device, dtype)

    def compute_moments(
        self, graph: AtomGraph, splines: Splines, layout: MomentLayout
    ) -> Tensor:
        radial, angular = self.compute_pair_terms(graph, splines, layout.max_l)
        channels, harmonics = self.tables.get(_build_component_tables, layout)
        terms = radial[:, 0, channels] * angular[:, 0, harmonics]
        return _sum_by_index(terms, graph.center_indices, graph.center_count)

    def compute_pair_gradients(
        self,
        graph: AtomGraph,
        splines: Splines,
        layout: MomentLayout,
        moment_gradients: Tensor,
    ) -> Tensor:
        pair_terms = self.compute_pair_terms(graph, splines, layout.max_l)
        derivatives = self._compute_moment_derivatives(graph, pair_terms, layout)
        return (derivatives * moment_gradients[graph.center_indices, None]).sum(dim=2)

    def scatter_forces(
        self, graph: AtomGraph, pair_gradients: Tensor
    ) -> tuple[Tensor, Tensor]:
        gradients, vectors = pair_gradients.double(), graph.pair_vectors.double()
        a, b = self.tables.get(_build_voigt_tables)
        halves = (vectors[:, a] * gradients[:, b] + vectors[:, b] * gradients[:, a]) / 4
        terms = torch.cat([gradients, halves], dim=1)
        atom_count = graph.atom_species.shape[0]
        as_center = _sum_by_index(terms, graph.center_indices, atom_count)
        as_neighbor = _sum_by_index(terms, graph.neighbor_indices, atom_count)
        return (
            as_center[:, :3] - as_neighbor[:, :3],
            as_center[:, 3:] + as_neighbor[:, 3:],
        )

    def evaluate_polynomials(
        self, polynomials: PolynomialGraph, *inputs: Tensor
    ) -> Tensor:
        left, right, coefficients, targets = self.tables.get(
            _build_polynomial_tables, polynomials
        )
        nodes = torch.cat([torch.ones_like(inputs[0][:, :1]), *inputs], dim=1).T
        for start, stop in pairwise(polynomials.stage_offsets.tolist()):
            terms = slice(*polynomials.term_offsets[[start, stop]].tolist())
            products = coefficients[terms] * nodes[left[terms]] * nodes[right[terms]]
            stage = _sum_by_index(products, targets[terms] - start, stop - start)
            nodes = torch.cat([nodes, stage])
        return stage.T

    def propagate_tangents(
        self,
        tangent_graph: PolynomialGraph,
        values: Tensor,
        sources: TangentBlocks,
        targets: TangentBlocks,
        tangents: Tensor,
    ) -> None:
        left, right, coefficients, term_nodes = self.tables.get(
            _build_polynomial_tables, tangent_graph
        )
        by_index = tangents.transpose(0, 1)
        term_bytes = len(left) * by_index[0].nbytes
        for items in torch.arange(len(values), device=values.device).split(
            max(1, self.limits.max_row_bytes // term_bytes)
        ):
            nodes = by_index[_list_tangent_indices(sources, items)]
            nodes = torch.cat([nodes[:1], nodes])  # the first node is never read
            factors = (coefficients * values[items].T[left])[..., None, None]
            for start, stop in pairwise(tangent_graph.stage_offsets.tolist()):
                terms = slice(*tangent_graph.term_offsets[[start, stop]].tolist())
                products = factors[terms] * nodes[right[terms]]
                stage = _sum_by_index(products, term_nodes[terms] - start, stop - start)
                nodes = torch.cat([nodes, stage])
            indices = _list_tangent_indices(targets, items)
            by_index.index_add_(0, indices.flatten(), stage.flatten(0, 1))

    def compute_pair_terms(
        self, graph: AtomGraph, splines: Splines, max_l: int
    ) -> PairTerms:
        distances = graph.pair_vectors.norm(dim=1, keepdim=True)
        interval_count = splines.control_points.shape[1] - 3
        knots_per_angstrom = interval_count / splines.cutoff
        blending, powers = self.tables.get(_build_blending_tables, knots_per_angstrom)
        coordinates = (distances * knots_per_angstrom).clamp(max=interval_count)
        intervals = coordinates.floor().clamp(max=interval_count - 1)
        point_weights = torch.tensordot(
            (coordinates - intervals) ** powers, blending, 1
        )
        points = splines.control_points[
            graph.pair_types[:, None], intervals.long() + powers
        ]
        radial = point_weights @ points * (coordinates < interval_count)[:, None]

        exponents, coefficients = self.tables.get(compute_monomial_expansion, max_l)
        directions = graph.pair_vectors / distances
        monomials = (directions[:, None] ** exponents).prod(dim=2)
        Y, dY = torch.tensordot(monomials, coefficients, 1).split([1, 3], dim=1)
        dY = dY - directions[:, :, None] * (directions[:, None] @ dY)
        return PairTerms(radial, torch.cat([Y, dY / distances[:, None]], dim=1))

    def compute_moment_tangents(
        self,
        graph: AtomGraph,
        pair_terms: PairTerms,
        layout: MomentLayout,
        seeds: JacobianSeeds,
    ) -> Tensor:
        derivatives = self._compute_moment_derivatives(graph, pair_terms, layout)
        terms = (seeds.pair_tangents @ derivatives).flatten(0, 1)
        # Row 0 collects the empty slots.
        slots = seeds.pair_slots.flatten() + 1
        return _sum_by_index(terms, slots, len(seeds.row_indices) + 1)[1:]

    def multiply_sparse(
        self, pattern: CsrPattern, entries: Tensor, segments: Segments, *inputs: Tensor
    ) -> Tensor:
        rows, columns, entry_indices = self.tables.get(_build_pattern_tables, pattern)
        padded, group_indices = _pad_groups(
            torch.cat(inputs, dim=1), segments.indices, len(entries), segments.max_size
        )
        dense = entries.new_zeros(len(entries), padded.shape[2], pattern.row_count)
        dense[:, columns, rows] = entries[:, entry_indices]
        return (padded @ dense)[segments.indices, group_indices]

    def add_layer_rows(
        self, rows: Tensor, first_column: int, seeds: ElementSeeds, layer: LayerTangents
    ) -> None:
        x, g, dx, dg = layer
        sorted_rows, order = seeds.sorted_rows
        centers = seeds.center_indices[order]

        def pad_by_row(first: Tensor, second: Tensor) -> Tensor:
            padded, _ = _pad_groups(
                torch.stack([first, second], dim=1),
                sorted_rows,
                len(rows),
                seeds.max_seeds_per_row,
            )
            return padded.flatten(1, 2)

        left = pad_by_row(dg[order], g[centers])
        right = pad_by_row(x[centers], dx[order, : x.shape[1]])
        bias_rows = _sum_by_index(dg, seeds.row_indices, len(rows))
        layer_rows = torch.cat([(left.mT @ right).flatten(1), bias_rows], dim=1)
        rows[:, first_column : first_column + layer_rows.shape[1]] += layer_rows

    def add_radial_rows(
        self,
        rows: Tensor,
        graph: AtomGraph,
        basis: Splines,
        basis_means: Tensor,
        angular: Tensor,
        layout: MomentLayout,
        seeds: JacobianSeeds,
        moment_gradients: Tensor,
        moment_gradient_tangents: Tensor,
    ) -> None:
        B = self.compute_pair_terms(graph, basis, 0).radial
        center_count, element_count = graph.center_count, len(basis_means)
        channels, harmonics = self.tables.get(_build_component_tables, layout)
        channel_masks = torch.eye(
            layout.channel_count, dtype=rows.dtype, device=rows.device
        )[channels]
        rows_by_type = rows.flatten(0, 1)

        # d(∂E/∂A)·a, with a (center, neighbor's element, harmonic, term)
        a = _sum_by_index(
            angular[:, 0, :, None] * B[:, 0, None],
            graph.center_indices * element_count + graph.pair_types % element_count,
            center_count * element_count,
        ).unflatten(0, (center_count, element_count))
        a[:, :, 0] -= basis_means[graph.center_species]
        centers = seeds.by_center.indices
        padded, group_indices = _pad_groups(
            moment_gradient_tangents[:, : layout.component_count],
            centers,
            center_count,
            seeds.by_center.max_size,
        )
        a_by_channel = a[:, :, harmonics, None] * channel_masks[:, :, None]
        terms = torch.einsum("ask,aeknq->asenq", padded, a_by_channel)[
            centers, group_indices
        ]
        rows.unflatten(1, (element_count, element_count)).flatten(0, 1).index_add_(
            0, seeds.row_indices * element_count + graph.center_species[centers], terms
        )

        # ∂E/∂A·da
        gradients = moment_gradients[graph.center_indices, : layout.component_count]
        contracted = (angular[:, :, harmonics] * gradients[:, None]) @ channel_masks
        derivatives = _apply_product_rule(
            graph.pair_vectors, B[:, :, None], contracted[..., None]
        )
        tangents = seeds.pair_tangents * (seeds.pair_slots >= 0)[..., None]
        terms = torch.einsum("psx,pxnq->psnq", tangents, derivatives)
        targets = seeds.row_indices[seeds.pair_slots] * element_count**2
        targets += graph.pair_types[:, None]
        rows_by_type.index_add_(0, targets.flatten(), terms.flatten(0, 1))

    def _compute_moment_derivatives(
        self, graph: AtomGraph, pair_terms: PairTerms, layout: MomentLayout
    ) -> Tensor:
        """Return (pair_count, 3, component_count) ∂A/∂pair_vector."""
        channels, harmonics = self.tables.get(_build_component_tables, layout)
        return _apply_product_rule(
            graph.pair_vectors,
            pair_terms.radial[:, :, channels],
            pair_terms.angular[:, :, harmonics],
        )


def _apply_product_rule(
    pair_vectors: Tensor, radial: Tensor, angular: Tensor
) -> Tensor:
    """Return ∇(f Y) = u f' Y + f ∇Y, for (f, f') and (Y, ∇Y) along dimension 1."""
    directions = torch.nn.functional.normalize(pair_vectors)
    directions = directions[(..., *[None] * (radial.ndim - 2))]
    return directions * radial[:, 1:] * angular[:, :1] + radial[:, :1] * angular[:, 1:]


def _list_tangent_indices(blocks: TangentBlocks, items: Tensor) -> Tensor:
    """Return (Σ sizes, item_count) the index of each tangent in `blocks`."""
    return torch.cat(
        [
            offsets + torch.arange(size, device=items.device)[:, None]
            for offsets, size in zip(blocks.offsets[items].T, blocks.sizes, strict=True)
        ]
    )


def _pad_groups(
    values: Tensor, sorted_groups: Tensor, group_count: int, max_size: int
) -> tuple[Tensor, Tensor]:
    """Return `values` as (group_count, max_size, …), and their indices in a group."""
    indices = torch.arange(len(sorted_groups), device=values.device)
    indices -= torch.searchsorted(sorted_groups, sorted_groups)
    padded = values.new_zeros(group_count, max_size, *values.shape[1:])
    padded[sorted_groups, indices] = values
    return padded, indices


def _sum_by_index(values: Tensor, indices: Tensor, count: int) -> Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_add_(0, indices, values)


def _build_component_tables(layout: MomentLayout) -> list[np.ndarray]:
    return [layout.channel_indices, layout.harmonic_indices]


def _build_voigt_tables() -> list[np.ndarray]:
    return list(np.transpose(voigt_notation))


def _build_blending_tables(knots_per_angstrom: float) -> list[np.ndarray]:
    return [BLENDING_MATRIX * np.array([[1], [knots_per_angstrom]]), np.arange(4)]


def _build_polynomial_tables(polynomials: PolynomialGraph) -> list[np.ndarray]:
    return [
        polynomials.left_indices,
        polynomials.right_indices,
        polynomials.coefficients[:, None],
        expand_offsets(polynomials.term_offsets),
    ]


def _build_pattern_tables(pattern: CsrPattern) -> list[np.ndarray]:
    return [
        expand_offsets(pattern.row_offsets),
        pattern.column_indices,
        pattern.entry_indices,
    ]
