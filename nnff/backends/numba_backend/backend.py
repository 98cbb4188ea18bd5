"""The `Backend` that calls the Numba kernels."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from nnff.backends.numba_backend import (
    moment_kernels,
    pair_functions,
    polynomial_kernels,
    row_kernels,
)
from nnff.backends.protocol import (
    BackendLimits,
    LayerTangents,
    PairTerms,
    TangentBlocks,
)
from nnff.backends.tables import DeviceTables
from nnff.basis.harmonics import compute_recurrence_coefficients
from nnff.basis.layout import MomentLayout
from nnff.basis.polynomials import PolynomialGraph
from nnff.basis.sparse import CsrPattern
from nnff.basis.splines import Splines
from nnff.graph.atom_graph import AtomGraph
from nnff.graph.seeds import ElementSeeds, JacobianSeeds, Segments


class NumbaBackend:
    """Implements `Backend`. Its chunks fit the CPU's cache."""

    name = "numba"
    limits = BackendLimits(
        max_prediction_pairs=24_000,
        max_gradient_pairs=12_000,
        max_jacobian_pairs=2_400,
        max_row_bytes=96 << 20,
        max_tangent_bytes=4 << 20,
        channel_multiple=pair_functions.CHANNEL_MULTIPLE,
        term_multiple=row_kernels.TERM_MULTIPLE,
    )
    allows_value_branches = True

    def __init__(self, dtype: torch.dtype) -> None:
        self.tables = DeviceTables(torch.device("cpu"), dtype)

    def compute_moments(
        self, graph: AtomGraph, splines: Splines, layout: MomentLayout
    ) -> Tensor:
        moments = graph.pair_vectors.new_empty(
            graph.center_count, layout.component_count
        )
        unused = graph.pair_vectors
        _sweep_pairs(graph, splines, layout, moments, unused, is_reverse=False)
        return moments

    def compute_pair_gradients(
        self,
        graph: AtomGraph,
        splines: Splines,
        layout: MomentLayout,
        moment_gradients: Tensor,
    ) -> Tensor:
        gradients = torch.empty_like(graph.pair_vectors)
        _sweep_pairs(
            graph, splines, layout, moment_gradients, gradients, is_reverse=True
        )
        return gradients

    def scatter_forces(
        self, graph: AtomGraph, pair_gradients: Tensor
    ) -> tuple[Tensor, Tensor]:
        atom_count = len(graph.atom_species)
        forces, strain_derivatives = (
            np.zeros((atom_count, 3)),
            np.zeros((atom_count, 6)),
        )
        moment_kernels.scatter_forces(
            *_to_arrays(graph.pair_offsets, graph.neighbor_indices, graph.pair_vectors),
            *_to_arrays(pair_gradients),
            forces,
            strain_derivatives,
        )
        return torch.from_numpy(forces), torch.from_numpy(strain_derivatives)

    def evaluate_polynomials(
        self, polynomials: PolynomialGraph, *inputs: Tensor
    ) -> Tensor:
        output = inputs[0].new_empty(len(inputs[0]), polynomials.output_count)
        polynomial_kernels.evaluate_polynomials(
            polynomials.term_offsets,
            polynomials.left_indices,
            polynomials.right_indices,
            polynomials.coefficients,
            *_to_two_arrays(inputs),
            output.numpy(),
        )
        return output

    def propagate_tangents(
        self,
        tangent_graph: PolynomialGraph,
        values: Tensor,
        sources: TangentBlocks,
        targets: TangentBlocks,
        tangents: Tensor,
    ) -> None:
        (coefficients,) = self.tables.get(_get_coefficients, tangent_graph)
        polynomial_kernels.propagate_tangents(
            tangent_graph.term_offsets,
            tangent_graph.left_indices,
            tangent_graph.right_indices,
            *_to_arrays(coefficients, values, sources.offsets),
            np.array(sources.sizes),
            *_to_arrays(targets.offsets),
            np.array(targets.sizes),
            tangents.numpy(),
        )

    def compute_pair_terms(
        self, graph: AtomGraph, splines: Splines, max_l: int
    ) -> PairTerms:
        vectors, control_points = graph.pair_vectors, splines.control_points
        radial = vectors.new_empty(graph.pair_count, 2, control_points.shape[2])
        angular = vectors.new_empty(graph.pair_count, 4, (max_l + 1) ** 2)
        pair_functions.compute_pair_terms(
            _get_pair_types(graph),
            *_to_arrays(vectors, control_points),
            splines.cutoff,
            compute_recurrence_coefficients(max_l),
            *_to_arrays(radial, angular.flatten(1)),
        )
        return PairTerms(radial, angular)

    def compute_moment_tangents(
        self,
        graph: AtomGraph,
        pair_terms: PairTerms,
        layout: MomentLayout,
        seeds: JacobianSeeds,
    ) -> Tensor:
        tangents = graph.pair_vectors.new_zeros(
            len(seeds.row_indices), layout.component_count
        )
        row_kernels.add_moment_tangents(
            *_to_arrays(graph.pair_vectors, *pair_terms),
            layout.angular_momenta,
            *_to_arrays(seeds.pair_slots, seeds.pair_tangents, tangents),
        )
        return tangents

    def multiply_sparse(
        self, pattern: CsrPattern, entries: Tensor, segments: Segments, *inputs: Tensor
    ) -> Tensor:
        output = entries.new_empty(segments.total_size, pattern.row_count)
        polynomial_kernels.multiply_sparse(
            pattern.row_offsets,
            pattern.column_indices,
            pattern.entry_indices,
            *_to_arrays(entries, segments.offsets),
            *_to_two_arrays(inputs),
            output.numpy(),
        )
        return output

    def add_layer_rows(
        self, rows: Tensor, first_column: int, seeds: ElementSeeds, layer: LayerTangents
    ) -> None:
        # A radix sort of the low bits is enough, as the order serves only the cache.
        order = seeds.row_indices.numpy().astype(np.uint16).argsort(kind="stable")
        row_kernels.add_layer_rows(
            rows.numpy(),
            first_column,
            order,
            *_to_arrays(seeds.row_indices, seeds.center_indices, *layer),
        )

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
        flat_rows = rows.flatten(2).numpy()
        pairs = graph.pair_offsets.numpy(), _get_pair_types(graph)
        B = self.compute_pair_terms(graph, basis, 0).radial
        terms = *_to_arrays(B, angular), layout.angular_momenta
        row_kernels.add_basis_tangent_rows(
            flat_rows,
            *pairs,
            *_to_arrays(graph.pair_vectors),
            *terms,
            *_to_arrays(moment_gradients, seeds.row_indices),
            *_to_arrays(seeds.pair_slots, seeds.pair_tangents),
        )
        row_kernels.add_gradient_tangent_rows(
            flat_rows,
            *_to_arrays(graph.center_species),
            *pairs,
            *terms,
            *_to_arrays(basis_means, moment_gradient_tangents),
            *_to_arrays(seeds.by_center.offsets, seeds.row_indices),
        )


def _sweep_pairs(
    graph: AtomGraph,
    splines: Splines,
    layout: MomentLayout,
    moments: Tensor,
    pair_gradients: Tensor,
    is_reverse: bool,
) -> None:
    moment_kernels.sweep_pairs(
        graph.pair_offsets.numpy(),
        _get_pair_types(graph),
        *_to_arrays(graph.pair_vectors, splines.control_points),
        splines.cutoff,
        compute_recurrence_coefficients(layout.max_l),
        *_group_channels_by_l(layout),
        *_to_arrays(moments, pair_gradients),
        is_reverse,
    )


def _get_coefficients(polynomials: PolynomialGraph) -> list[np.ndarray]:
    return [polynomials.coefficients]


def _get_pair_types(graph: AtomGraph) -> np.ndarray:
    element_count = len(graph.element_indices)
    pair_types = np.zeros(graph.pair_count, np.uint16)
    if element_count > 1:
        moment_kernels.fill_pair_types(
            *_to_arrays(graph.pair_offsets, graph.neighbor_indices),
            *_to_arrays(graph.center_species, graph.atom_species),
            element_count,
            pair_types,
        )
    return pair_types


@lru_cache(maxsize=32)
def _group_channels_by_l(layout: MomentLayout) -> tuple[np.ndarray, np.ndarray]:
    """Return the `l_offsets` and `channels` of `sweep_pairs`."""
    angular_momenta = layout.angular_momenta
    order = angular_momenta.argsort(kind="stable")
    l_offsets = angular_momenta[order].searchsorted(np.arange(layout.max_l + 2))
    m0_components = layout.channel_offsets[:-1] + angular_momenta
    channels = np.stack([order, m0_components[order]], axis=1)
    return l_offsets.astype(np.uint32), channels.astype(np.uint32)


def _to_arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [np.ascontiguousarray(tensor.numpy()) for tensor in tensors]


def _to_two_arrays(inputs: tuple[Tensor, ...]) -> list[np.ndarray]:
    """Add an empty second input where there is none, so that one kernel serves."""
    arrays = _to_arrays(*inputs)
    return [*arrays, np.empty((0, 0), arrays[0].dtype)][:2]
