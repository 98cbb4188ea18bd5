"""From pair vectors to moments and back, with one center in each SIMD lane."""

import numpy as np

from nnff.backends.numba_backend.compilation import compile_kernel, compile_subroutine
from nnff.backends.numba_backend.pair_functions import (
    GEOMETRY_ROW_COUNT,
    INVERSE_DISTANCE,
    LANE_COUNT,
    evaluate_angular_factors,
    evaluate_splines,
    load,
    zeros_like,
)
from nnff.backends.numba_backend.simd import copy_transposed, store

Array = np.ndarray


@compile_kernel
def sweep_pairs(
    pair_offsets: Array,
    pair_types: Array,
    pair_vectors: Array,
    control_points: Array,
    cutoff: float,
    recurrence: Array,
    l_offsets: Array,
    channels: Array,
    moments: Array,
    pair_gradients: Array,
    is_reverse: bool,
) -> None:
    """Fill `moments`; or, if `is_reverse`, read ∂E/∂A there and fill `pair_gradients`.

    The channels of angular momentum l are `channels[l_offsets[l] : l_offsets[l + 1]]`,
    each as its index and the index of its component with m = 0. Y is never stored.
    """
    dtype, l_count = pair_vectors.dtype, recurrence.shape[1]
    lane_pairs = np.empty(LANE_COUNT, np.int64)
    lane_pair_types = np.zeros(LANE_COUNT, np.int64)
    geometry = np.empty((GEOMETRY_ROW_COUNT, LANE_COUNT), dtype)
    lane_radial = np.empty((2, LANE_COUNT, control_points.shape[2]), dtype)
    radial = np.empty((2, control_points.shape[2], LANE_COUNT), dtype)
    polar = np.empty((l_count, l_count, 2, LANE_COUNT), dtype)
    azimuthal = np.empty((l_count, 4, LANE_COUNT), dtype)
    tile = np.empty((moments.shape[1], LANE_COUNT), dtype)
    for first_center in range(0, len(moments), LANE_COUNT):
        for k in range(len(tile)):
            store(tile, (k, 0), zeros_like(tile))
        if is_reverse:
            copy_transposed(moments[first_center:], tile)
        neighbor = np.int64(0)
        while _assign_lanes(
            pair_offsets,
            pair_types,
            first_center,
            neighbor,
            lane_pairs,
            lane_pair_types,
        ):
            neighbor += 1
            evaluate_splines(
                lane_pairs,
                lane_pair_types,
                pair_vectors,
                control_points,
                cutoff,
                geometry,
                lane_radial,
                is_reverse,
            )
            evaluate_angular_factors(geometry, recurrence, polar, azimuthal)
            for order in range(1 + is_reverse):
                copy_transposed(lane_radial[order], radial[order])
            if is_reverse:
                _contract_gradients(
                    l_offsets, channels, radial, polar, azimuthal, tile, geometry
                )
                for lane in range(LANE_COUNT):
                    if lane_pairs[lane] >= 0:
                        for axis in range(3):
                            pair_gradients[lane_pairs[lane], axis] = geometry[
                                axis, lane
                            ]
            else:
                _add_moments(l_offsets, channels, radial, polar, azimuthal, tile)
        if not is_reverse:
            copy_transposed(tile, moments[first_center:])


@compile_subroutine
def _assign_lanes(
    pair_offsets: Array,
    pair_types: Array,
    first_center: int,
    neighbor: int,
    lane_pairs: Array,
    lane_pair_types: Array,
) -> bool:
    """Give each lane pair number `neighbor` of its center; return if any has one."""
    has_pairs = False
    for lane in range(LANE_COUNT):
        lane_pairs[lane] = -1
        if first_center + lane + 1 < len(pair_offsets):
            pair = pair_offsets[first_center + lane] + neighbor
            if pair < pair_offsets[first_center + lane + 1]:
                lane_pairs[lane] = pair
                lane_pair_types[lane] = pair_types[np.uint64(pair)]
                has_pairs = True
    return has_pairs


@compile_subroutine
def _add_moments(
    l_offsets: Array,
    channels: Array,
    radial: Array,
    polar: Array,
    azimuthal: Array,
    tile: Array,
) -> None:
    for m in range(len(azimuthal)):
        for l in range(m, len(azimuthal)):
            q = load(polar, (m, l, 0, 0))
            even, odd = q * load(azimuthal, (m, 0, 0)), q * load(azimuthal, (m, 1, 0))
            for j in range(l_offsets[l], l_offsets[l + 1]):
                f, k = load(radial, (0, channels[j, 0], 0)), channels[j, 1]
                store(tile, (k + m, 0), load(tile, (k + m, 0)) + f * even)
                if m:
                    store(tile, (k - m, 0), load(tile, (k - m, 0)) + f * odd)


@compile_subroutine
def _contract_gradients(
    l_offsets: Array,
    channels: Array,
    radial: Array,
    polar: Array,
    azimuthal: Array,
    tile: Array,
    geometry: Array,
) -> None:
    """Replace the directions in `geometry` with ∂E/∂pair_vector."""
    along_u = dx = dy = dz = zeros = zeros_like(tile)
    for m in range(len(azimuthal)):
        cos, sin = load(azimuthal, (m, 0, 0)), load(azimuthal, (m, 1, 0))
        cos_gradient = sin_gradient = zeros
        for l in range(m, len(azimuthal)):
            even = odd = d_even = d_odd = zeros
            for j in range(l_offsets[l], l_offsets[l + 1]):
                n, k = channels[j, 0], channels[j, 1]
                f, df = load(radial, (0, n, 0)), load(radial, (1, n, 0))
                g, h = load(tile, (k + m, 0)), load(tile, (k - m, 0))
                even, odd = even + f * g, odd + f * h
                d_even, d_odd = d_even + df * g, d_odd + df * h
            q, dq = load(polar, (m, l, 0, 0)), load(polar, (m, l, 1, 0))
            along_u += q * (cos * d_even + sin * d_odd)
            dz += dq * (cos * even + sin * odd)
            cos_gradient, sin_gradient = cos_gradient + q * even, sin_gradient + q * odd
        d_cos, d_sin = load(azimuthal, (m, 2, 0)), load(azimuthal, (m, 3, 0))
        dx += cos_gradient * d_cos + sin_gradient * d_sin
        dy += sin_gradient * d_cos - cos_gradient * d_sin
    x, y, z = load(geometry, (0, 0)), load(geometry, (1, 0)), load(geometry, (2, 0))
    inverse_r = load(geometry, (INVERSE_DISTANCE, 0))
    along_u -= inverse_r * (x * dx + y * dy + z * dz)
    store(geometry, (0, 0), along_u * x + inverse_r * dx)
    store(geometry, (1, 0), along_u * y + inverse_r * dy)
    store(geometry, (2, 0), along_u * z + inverse_r * dz)


@compile_kernel
def fill_pair_types(
    pair_offsets: Array,
    neighbor_indices: Array,
    center_species: Array,
    atom_species: Array,
    element_count: int,
    pair_types: Array,
) -> None:
    """`AtomGraph.pair_types`, in one pass."""
    for center in range(len(center_species)):
        first_type = center_species[center] * element_count
        for pair in range(
            np.uint64(pair_offsets[center]), np.uint64(pair_offsets[center + 1])
        ):
            neighbor = np.uint64(neighbor_indices[pair])
            pair_types[pair] = first_type + atom_species[neighbor]


@compile_kernel
def scatter_forces(
    pair_offsets: Array,
    neighbor_indices: Array,
    pair_vectors: Array,
    pair_gradients: Array,
    forces: Array,
    strain_derivatives: Array,
) -> None:
    for center in range(len(pair_offsets) - 1):
        # The center's sums stay in registers.
        sum_x = sum_y = sum_z = 0.0
        sum_xx = sum_yy = sum_zz = sum_yz = sum_xz = sum_xy = 0.0
        for pair in range(
            np.uint64(pair_offsets[center]), np.uint64(pair_offsets[center + 1])
        ):
            x, y, z = (
                pair_vectors[pair, 0],
                pair_vectors[pair, 1],
                pair_vectors[pair, 2],
            )
            gx, gy = pair_gradients[pair, 0], pair_gradients[pair, 1]
            gz = pair_gradients[pair, 2]
            xx, yy, zz = 0.5 * (x * gx), 0.5 * (y * gy), 0.5 * (z * gz)
            yz, xz = 0.25 * (y * gz + z * gy), 0.25 * (x * gz + z * gx)
            xy = 0.25 * (x * gy + y * gx)
            neighbor = np.uint64(neighbor_indices[pair])
            _add_to_row(forces, neighbor, (-gx, -gy, -gz))
            _add_to_row(strain_derivatives, neighbor, (xx, yy, zz, yz, xz, xy))
            sum_x, sum_y, sum_z = sum_x + gx, sum_y + gy, sum_z + gz
            sum_xx, sum_yy, sum_zz = sum_xx + xx, sum_yy + yy, sum_zz + zz
            sum_yz, sum_xz, sum_xy = sum_yz + yz, sum_xz + xz, sum_xy + xy
        _add_to_row(forces, center, (sum_x, sum_y, sum_z))
        sums = sum_xx, sum_yy, sum_zz, sum_yz, sum_xz, sum_xy
        _add_to_row(strain_derivatives, center, sums)


@compile_subroutine
def _add_to_row(matrix: Array, row: int, values: tuple[float, ...]) -> None:
    for column in range(len(values)):
        matrix[row, column] += values[column]
