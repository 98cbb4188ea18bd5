"""The radial and angular functions of pairs, with one pair in each SIMD lane."""

import numpy as np

from nnff.backends.numba_backend.compilation import compile_kernel, compile_subroutine
from nnff.backends.numba_backend.simd import (
    copy_transposed,
    create_vector_intrinsics,
    floor,
    minimum,
    sqrt,
    store,
)

LANE_COUNT = 32
CHANNEL_MULTIPLE = 8  # radial functions that are read at once
# The rows of `geometry`, after the three of the direction u.
INVERSE_DISTANCE, INTERVAL, VALUE_WEIGHTS, DERIVATIVE_WEIGHTS = 3, 4, 5, 9
GEOMETRY_ROW_COUNT = 12

load, zeros_like = create_vector_intrinsics(LANE_COUNT)
load_channels, _ = create_vector_intrinsics(CHANNEL_MULTIPLE)
Array = np.ndarray


@compile_subroutine
def evaluate_splines(
    lane_pairs: Array,
    lane_pair_types: Array,
    pair_vectors: Array,
    control_points: Array,
    cutoff: float,
    geometry: Array,
    radial: Array,
    with_derivatives: bool,
) -> None:
    """Fill `geometry` (GEOMETRY_ROW_COUNT, lane) and `radial` (2, lane, channel).

    A lane whose pair is -1 is empty, and its functions are zero.
    """
    interval_count = control_points.shape[1] - 3
    knots_per_angstrom = interval_count / cutoff
    for lane in range(LANE_COUNT):
        if lane_pairs[lane] >= 0:
            for axis in range(3):
                geometry[axis, lane] = pair_vectors[np.uint64(lane_pairs[lane]), axis]
        else:
            geometry[0, lane] = 2 * cutoff
            geometry[1, lane] = geometry[2, lane] = 0
    x, y, z = load(geometry, (0, 0)), load(geometry, (1, 0)), load(geometry, (2, 0))
    r = sqrt(x * x + y * y + z * z)
    inverse_r = 1 / r
    # `minimum` also keeps a NaN distance from becoming an index.
    coordinate = minimum(r * knots_per_angstrom, zeros_like(geometry) + interval_count)
    interval = minimum(floor(coordinate), zeros_like(geometry) + (interval_count - 1))
    t = coordinate - interval
    s = 1 - t
    w0, w3 = s * s * s * (1 / 6), t * t * t * (1 / 6)
    w1 = 2 / 3 - t * t + 3 * w3
    d0, d2 = s * s * (0.5 * knots_per_angstrom), t * t * (0.5 * knots_per_angstrom)
    weights = w0, w1, 1 - w0 - w1 - w3, w3, d0, knots_per_angstrom - d0 - d2, d2
    rows = x * inverse_r, y * inverse_r, z * inverse_r, inverse_r, interval, *weights
    for row in range(len(rows)):
        store(geometry, (row, 0), rows[row])

    for lane in range(LANE_COUNT):
        pair_type, k = lane_pair_types[lane], int(geometry[INTERVAL, lane])
        a, b = geometry[VALUE_WEIGHTS, lane], geometry[VALUE_WEIGHTS + 1, lane]
        c, d = geometry[VALUE_WEIGHTS + 2, lane], geometry[VALUE_WEIGHTS + 3, lane]
        e = geometry[DERIVATIVE_WEIGHTS, lane]
        f = geometry[DERIVATIVE_WEIGHTS + 1, lane]
        g = geometry[DERIVATIVE_WEIGHTS + 2, lane]
        for n in range(0, control_points.shape[2], CHANNEL_MULTIPLE):
            p0 = load_channels(control_points, (pair_type, k, n))
            p1 = load_channels(control_points, (pair_type, k + 1, n))
            p2 = load_channels(control_points, (pair_type, k + 2, n))
            p3 = load_channels(control_points, (pair_type, k + 3, n))
            store(radial, (0, lane, n), a * p0 + b * p1 + c * p2 + d * p3)
            if with_derivatives:
                derivative = e * (p1 - p0) + f * (p2 - p1) + g * (p3 - p2)
                store(radial, (1, lane, n), derivative)


@compile_subroutine
def evaluate_angular_factors(
    geometry: Array, recurrence: Array, polar: Array, azimuthal: Array
) -> None:
    """Fill the two factors of Y.

    `polar` (m, l, 2, lane) holds Q and ∂Q/∂z. `azimuthal` (m, 4, lane) holds the real
    and imaginary parts of (x + iy)^m and of its derivative with respect to x.
    """
    x, y, z = load(geometry, (0, 0)), load(geometry, (1, 0)), load(geometry, (2, 0))
    zeros = zeros_like(geometry)
    cos, sin, d_cos, d_sin = zeros + 1, zeros, zeros, zeros
    for m in range(len(azimuthal)):
        q = zeros + recurrence[0, m, m]
        previous_q = dq = previous_dq = zeros
        for l in range(m, len(azimuthal)):
            if l > m:
                a, b = recurrence[0, l, m], recurrence[1, l, m]
                dq, previous_dq = a * (q + z * dq) - b * previous_dq, dq
                q, previous_q = a * z * q - b * previous_q, q
            store(polar, (m, l, 0, 0), q)
            store(polar, (m, l, 1, 0), dq)
        rows = cos, sin, d_cos, d_sin
        for row in range(len(rows)):
            store(azimuthal, (m, row, 0), rows[row])
        d_cos, d_sin = (m + 1) * cos, (m + 1) * sin
        cos, sin = x * cos - y * sin, x * sin + y * cos


@compile_subroutine
def _evaluate_harmonics(
    geometry: Array, polar: Array, azimuthal: Array, harmonics: Array
) -> None:
    """Fill `harmonics` (4, harmonic, lane) with Y and ∂Y/∂pair_vector."""
    x, y, z = load(geometry, (0, 0)), load(geometry, (1, 0)), load(geometry, (2, 0))
    inverse_r = load(geometry, (INVERSE_DISTANCE, 0))
    for m in range(len(azimuthal)):
        cos, sin = load(azimuthal, (m, 0, 0)), load(azimuthal, (m, 1, 0))
        d_cos, d_sin = load(azimuthal, (m, 2, 0)), load(azimuthal, (m, 3, 0))
        # At m = 0 the second overwrites the first.
        signed_orders = (-m, sin, d_sin, d_cos), (m, cos, d_cos, 0 - d_sin)
        for signed_m, factor, factor_dx, factor_dy in signed_orders:
            for l in range(m, len(azimuthal)):
                q, dq = load(polar, (m, l, 0, 0)), load(polar, (m, l, 1, 0))
                dx, dy, dz = q * factor_dx, q * factor_dy, dq * factor
                along_u, index = x * dx + y * dy + z * dz, l * l + l + signed_m
                store(harmonics, (0, index, 0), q * factor)
                store(harmonics, (1, index, 0), inverse_r * (dx - along_u * x))
                store(harmonics, (2, index, 0), inverse_r * (dy - along_u * y))
                store(harmonics, (3, index, 0), inverse_r * (dz - along_u * z))


@compile_kernel
def compute_pair_terms(
    pair_types: Array,
    pair_vectors: Array,
    control_points: Array,
    cutoff: float,
    recurrence: Array,
    radial: Array,
    angular: Array,
) -> None:
    """Fill `radial` (pair, 2, channel) and `angular` (pair, 4 · harmonic)."""
    dtype, l_count = pair_vectors.dtype, recurrence.shape[1]
    lane_pairs = np.empty(LANE_COUNT, np.int64)
    lane_pair_types = np.zeros(LANE_COUNT, np.int64)
    geometry = np.empty((GEOMETRY_ROW_COUNT, LANE_COUNT), dtype)
    lane_radial = np.empty((2, LANE_COUNT, control_points.shape[2]), dtype)
    polar = np.empty((l_count, l_count, 2, LANE_COUNT), dtype)
    azimuthal = np.empty((l_count, 4, LANE_COUNT), dtype)
    harmonics = np.empty((4, l_count**2, LANE_COUNT), dtype)
    flat_harmonics = harmonics.reshape(4 * l_count**2, LANE_COUNT)
    with_derivatives = np.bool_(True)  # a literal would compile a second subroutine
    for start in range(0, len(pair_vectors), LANE_COUNT):
        used_lane_count = min(LANE_COUNT, len(pair_vectors) - start)
        for lane in range(LANE_COUNT):
            lane_pairs[lane] = -1
            if lane < used_lane_count:
                lane_pairs[lane] = start + lane
                lane_pair_types[lane] = pair_types[start + lane]
        evaluate_splines(
            lane_pairs,
            lane_pair_types,
            pair_vectors,
            control_points,
            cutoff,
            geometry,
            lane_radial,
            with_derivatives,
        )
        evaluate_angular_factors(geometry, recurrence, polar, azimuthal)
        _evaluate_harmonics(geometry, polar, azimuthal, harmonics)
        copy_transposed(flat_harmonics, angular[start:])
        for lane in range(used_lane_count):
            for order in range(2):
                for n in range(0, control_points.shape[2], CHANNEL_MULTIPLE):
                    values = load_channels(lane_radial, (order, lane, n))
                    store(radial, (start + lane, order, n), values)
