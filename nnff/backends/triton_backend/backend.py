"""The `Backend` that launches the Triton kernels."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from nnff.backends.protocol import (
    BackendLimits,
    LayerTangents,
    PairTerms,
    TangentBlocks,
)
from nnff.backends.tables import DeviceTables
from nnff.backends.triton_backend import (
    pair_kernels,
    polynomial_kernels,
    row_kernels,
    tables,
    tangent_kernels,
)
from nnff.basis.layout import MomentLayout
from nnff.basis.polynomials import PolynomialGraph
from nnff.basis.sparse import CsrPattern
from nnff.basis.splines import Splines
from nnff.graph.atom_graph import AtomGraph
from nnff.graph.seeds import ElementSeeds, JacobianSeeds, Segments

ALL_ELEMENTS = -1


class TritonBackend:
    """Implements `Backend`."""

    name = "triton"
    limits = BackendLimits(
        max_prediction_pairs=4_000_000,
        max_gradient_pairs=400_000,
        max_jacobian_pairs=100_000,
        max_row_bytes=256 << 20,
        max_tangent_bytes=2 << 30,
        channel_multiple=16,
    )
    allows_value_branches = False

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.tables = DeviceTables(device, dtype, index_dtype=torch.int32)
        self._device_index = device.index if device.type == "cuda" else -1
        self._stage_tasks: dict[PolynomialGraph, list[int]] = {}

    def compute_moments(
        self, graph: AtomGraph, splines: Splines, layout: MomentLayout
    ) -> Tensor:
        (table,) = self.tables.get(tables.build_component_table, layout)
        return self._sum_pairs(
            graph, splines, layout.max_l, table, layout.component_count, ALL_ELEMENTS
        )

    def compute_pair_gradients(
        self,
        graph: AtomGraph,
        splines: Splines,
        layout: MomentLayout,
        moment_gradients: Tensor,
    ) -> Tensor:
        (table,) = self.tables.get(tables.build_component_table, layout)
        gradients = torch.empty_like(graph.pair_vectors)
        for first_channel in range(0, len(table), pair_kernels.CHANNEL_TILE.value):
            self._launch_kernel(
                pair_kernels.add_pair_gradients,
                (graph.center_count,),
                *self._get_pair_arguments(graph, splines, layout.max_l),
                table,
                moment_gradients.contiguous(),
                layout.component_count,
                first_channel,
                gradients,
                **tables.get_harmonic_tile(layout.max_l),
            )
        return gradients

    def scatter_forces(
        self, graph: AtomGraph, pair_gradients: Tensor
    ) -> tuple[Tensor, Tensor]:
        results = pair_gradients.new_zeros(
            len(graph.atom_species), 9, dtype=torch.float64
        )
        self._launch_kernel(
            pair_kernels.scatter_forces,
            (graph.center_count,),
            graph.pair_offsets,
            graph.neighbor_indices,
            graph.pair_vectors,
            pair_gradients,
            *self.tables.get(tables.build_axis_tables),
            results,
        )
        return results[:, :3], results[:, 3:]

    def evaluate_polynomials(
        self, polynomials: PolynomialGraph, *inputs: Tensor
    ) -> Tensor:
        center_count = len(inputs[0])
        tile_count = _count_tiles(center_count, polynomial_kernels.CENTER_TILE)
        first_computed_node = 1 + sum(values.shape[1] for values in inputs)
        nodes = inputs[0].new_empty(
            first_computed_node + int(polynomials.stage_offsets[-1]),
            tile_count * polynomial_kernels.CENTER_TILE.value,
        )
        nodes[0].fill_(1)
        first_node = 1
        for values in inputs:
            self._copy_transposed(values.contiguous(), nodes[first_node:])
            first_node += values.shape[1]
        if polynomials not in self._stage_tasks:
            task_offsets = tables.partition_nodes(polynomials)
            stage_tasks = task_offsets.searchsorted(polynomials.stage_offsets)
            self._stage_tasks[polynomials] = stage_tasks.tolist()
        for first_task, task_stop in pairwise(self._stage_tasks[polynomials]):
            self._launch_kernel(
                polynomial_kernels.evaluate_stage,
                (task_stop - first_task, tile_count),
                *self.tables.get(tables.build_polynomial_tables, polynomials),
                nodes,
                nodes.shape[1],
                first_task,
                first_computed_node,
                num_warps=1,
            )
        outputs = nodes.new_empty(center_count, polynomials.output_count)
        self._copy_transposed(
            nodes[-polynomials.output_count :, :center_count], outputs
        )
        return outputs

    def propagate_tangents(
        self,
        tangent_graph: PolynomialGraph,
        values: Tensor,
        sources: TangentBlocks,
        targets: TangentBlocks,
        tangents: Tensor,
    ) -> None:
        _, *term_tables = self.tables.get(tables.build_polynomial_tables, tangent_graph)
        sizes, source_count = sources.sizes + targets.sizes, sum(sources.sizes)
        inner_count = int(tangent_graph.stage_offsets[-2])
        tile_count, tangent_count, lane_count = tangents.shape
        program_count = min(len(values) * tile_count, tangent_kernels.MAX_PROGRAM_COUNT)
        self._launch_kernel(
            tangent_kernels.propagate_tangents,
            (program_count,),
            *term_tables,
            values,
            values.shape[1],
            len(values),
            torch.cat([sources.offsets, targets.offsets], dim=1),
            len(sizes),
            *self.tables.get(tables.build_block_tables, sizes),
            source_count,
            inner_count,
            tangent_graph.output_count,
            tangents,
            tangent_count,
            tile_count,
            values.new_empty(program_count, 1 + source_count + inner_count, lane_count),
            num_warps=1,
        )

    def compute_pair_terms(
        self, graph: AtomGraph, splines: Splines, max_l: int
    ) -> PairTerms:
        function_count, harmonic_count = (
            splines.control_points.shape[2],
            (max_l + 1) ** 2,
        )
        radial = graph.pair_vectors.new_empty(graph.pair_count, 2, function_count)
        angular = graph.pair_vectors.new_empty(graph.pair_count, 4, harmonic_count)
        self._launch_kernel(
            pair_kernels.compute_pair_terms,
            (
                graph.center_count,
                _count_tiles(function_count, pair_kernels.CHANNEL_TILE),
            ),
            *self._get_pair_arguments(graph, splines, max_l),
            radial,
            angular,
            harmonic_count,
            **tables.get_harmonic_tile(max_l),
        )
        return PairTerms(radial, angular)

    def compute_moment_tangents(
        self,
        graph: AtomGraph,
        pair_terms: PairTerms,
        layout: MomentLayout,
        seeds: JacobianSeeds,
    ) -> Tensor:
        channels, harmonics = self.tables.get(tables.build_component_indices, layout)
        return self._contract_pair_tangents(
            graph, pair_terms, channels, harmonics, seeds, ALL_ELEMENTS
        )

    def multiply_sparse(
        self, pattern: CsrPattern, entries: Tensor, segments: Segments, *inputs: Tensor
    ) -> Tensor:
        x = inputs[0] if len(inputs) == 1 else torch.cat(inputs, dim=1)
        (table,) = self.tables.get(tables.build_entry_table, pattern, x.shape[1])
        return self._multiply_segments(table, entries, segments, x)

    def add_layer_rows(
        self, rows: Tensor, first_column: int, seeds: ElementSeeds, layer: LayerTangents
    ) -> None:
        x, g, dx, dg = (tensor.contiguous() for tensor in layer)
        sorted_rows, order = seeds.sorted_rows
        input_count, unit_count = x.shape[1], g.shape[1]
        self._launch_kernel(
            row_kernels.add_layer_rows,
            (
                len(rows),
                _count_tiles(input_count, row_kernels.COLUMN_TILE),
                _count_tiles(unit_count, row_kernels.UNIT_TILE),
            ),
            rows[:, first_column:],
            rows.stride(0),
            _find_offsets(sorted_rows, len(rows)),
            order,
            seeds.center_indices,
            x,
            g,
            dx,
            dx.shape[1],
            dg,
            input_count,
            unit_count,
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
        element_count, _, term_count = basis_means.shape
        basis_components, basis_entries, gradient_entries, channels, terms = (
            self.tables.get(tables.build_radial_row_tables, layout, term_count)
        )
        # Σ_m ∂E/∂A[n, m] Y_m and its gradient, which stand in for the harmonics below
        pair_segments = Segments(4 * graph.pair_offsets, 4 * graph.pair_count, 256)
        contracted = self._multiply_segments(
            gradient_entries, moment_gradients, pair_segments, angular.flatten(0, 1)
        )
        pair_terms = PairTerms(
            self.compute_pair_terms(graph, basis, 0).radial,
            contracted.unflatten(0, (-1, 4)),
        )
        # (row and center's element, neighbor's element, channel and term)
        rows = rows.view(-1, element_count, len(channels))
        species = graph.center_species[seeds.by_center.indices]
        sorted_rows, order = (seeds.row_indices * element_count + species).sort(
            stable=True
        )
        row_offsets = _find_offsets(sorted_rows, len(rows))
        for element in range(element_count):
            component_count = angular.shape[2] * term_count
            a = self._sum_pairs(
                graph, basis, layout.max_l, basis_components, component_count, element
            )
            a[:, :term_count] -= basis_means[:, element][graph.center_species]
            self._launch_kernel(
                row_kernels.add_seed_values,
                (len(rows), _count_tiles(len(channels), row_kernels.COLUMN_TILE)),
                rows[:, element],
                rows.stride(0),
                row_offsets,
                order,
                self._multiply_segments(
                    basis_entries, a, seeds.by_center, moment_gradient_tangents
                ),
                self._contract_pair_tangents(
                    graph, pair_terms, terms, channels, seeds, element
                ),
                len(channels),
            )

    def _sum_pairs(
        self,
        graph: AtomGraph,
        splines: Splines,
        max_l: int,
        component_table: Tensor,
        component_count: int,
        neighbor_element: int,
    ) -> Tensor:
        moments = graph.pair_vectors.new_empty(graph.center_count, component_count)
        tile_count = _count_tiles(len(component_table), pair_kernels.CHANNEL_TILE)
        self._launch_kernel(
            pair_kernels.compute_moments,
            (graph.center_count, tile_count),
            *self._get_pair_arguments(graph, splines, max_l),
            component_table,
            moments,
            component_count,
            neighbor_element,
            **tables.get_harmonic_tile(max_l),
        )
        return moments

    def _contract_pair_tangents(
        self,
        graph: AtomGraph,
        pair_terms: PairTerms,
        radial_indices: Tensor,
        angular_indices: Tensor,
        seeds: JacobianSeeds,
        neighbor_element: int,
    ) -> Tensor:
        column_count = len(radial_indices)
        outputs = graph.pair_vectors.new_empty(len(seeds.row_indices), column_count)
        row_tile, row_tile_count = _choose_row_tiles(seeds.by_center)
        column_tile_count = _count_tiles(column_count, row_kernels.COLUMN_TILE)
        self._launch_kernel(
            row_kernels.contract_pair_tangents,
            (graph.center_count * row_tile_count * column_tile_count,),
            graph.pair_offsets,
            graph.neighbor_indices,
            graph.pair_vectors,
            graph.atom_species,
            neighbor_element,
            pair_terms.radial,
            pair_terms.radial.shape[2],
            radial_indices,
            pair_terms.angular,
            pair_terms.angular.shape[2],
            angular_indices,
            seeds.by_center.offsets,
            seeds.pair_slots.contiguous(),
            seeds.pair_tangents.contiguous(),
            seeds.pair_slots.shape[1],
            outputs,
            column_count,
            row_tile_count,
            ROW_TILE=row_tile,
        )
        return outputs

    def _multiply_segments(
        self, entry_table: Tensor, entries: Tensor, segments: Segments, inputs: Tensor
    ) -> Tensor:
        """`segments.max_size` is only a hint here."""
        input_count, output_count = entry_table.shape
        outputs = inputs.new_empty(segments.total_size, output_count)
        row_tile, row_tile_count = _choose_row_tiles(segments)
        output_tile_count = _count_tiles(output_count, polynomial_kernels.OUTPUT_TILE)
        self._launch_kernel(
            polynomial_kernels.multiply_segments,
            (len(entries) * row_tile_count * output_tile_count,),
            entry_table,
            entries.contiguous(),
            entries.shape[1],
            segments.offsets,
            inputs.contiguous(),
            inputs.shape[1],
            input_count,
            outputs,
            output_count,
            row_tile_count,
            ROW_TILE=row_tile,
        )
        return outputs

    def _copy_transposed(self, source: Tensor, target: Tensor) -> None:
        tile = polynomial_kernels.TRANSPOSE_TILE
        row_count, column_count = source.shape
        self._launch_kernel(
            polynomial_kernels.copy_transposed,
            (_count_tiles(row_count, tile) * _count_tiles(column_count, tile),),
            source,
            source.stride(0),
            target,
            target.stride(0),
            row_count,
            column_count,
        )

    def _get_pair_arguments(
        self, graph: AtomGraph, splines: Splines, max_l: int
    ) -> tuple[Any, ...]:
        """Return the leading arguments of the kernels that evaluate pair functions."""
        _, knot_count, function_count = splines.control_points.shape
        return (
            graph.center_species,
            graph.pair_offsets,
            graph.neighbor_indices,
            graph.pair_vectors,
            graph.atom_species,
            len(graph.element_indices),
            splines.control_points.contiguous(),
            knot_count,
            function_count,
            *self.tables.get(tables.build_scalar, (knot_count - 3) / splines.cutoff),
            *self.tables.get(tables.build_harmonic_tables, max_l),
        )

    def _launch_kernel(
        self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: int
    ) -> None:
        with torch.cuda.device(self._device_index):  # Triton uses the current device
            kernel[grid](*arguments, **options)


def _count_tiles(size: int, tile: Any) -> int:
    return -(-size // tile.value)


def _choose_row_tiles(segments: Segments) -> tuple[int, int]:
    """Return the height of a tile, and how many cover the largest segment."""
    row_tile = 16 if segments.max_size <= 16 else 64
    return row_tile, -(-segments.max_size // row_tile)


def _find_offsets(sorted_groups: Tensor, group_count: int) -> Tensor:
    groups = torch.arange(group_count + 1, device=sorted_groups.device)
    return torch.searchsorted(sorted_groups, groups)
