"""Kernels that turn seeds into moment tangents, and sum their derivatives into rows."""

import math

import numpy as np

from nnff.backends.numba_backend.compilation import compile_kernel, compile_subroutine
from nnff.backends.numba_backend.simd import create_vector_intrinsics, store

TERM_MULTIPLE = 16  # terms of the radial basis that are read at once
load, _ = create_vector_intrinsics(8)
load_terms, zero_terms_like = create_vector_intrinsics(TERM_MULTIPLE)
Array = np.ndarray


@compile_subroutine
def _compute_direction(pair_vectors: Array, pair: int) -> tuple[float, float, float]:
    x, y, z = pair_vectors[pair, 0], pair_vectors[pair, 1], pair_vectors[pair, 2]
    r = math.sqrt(x * x + y * y + z * z)
    return x / r, y / r, z / r


@compile_subroutine
def _add_directional_derivative(
    matrix: Array, row: int, tangent: Array, derivatives: Array
) -> None:
    """matrix[row] += tangent · derivatives, for derivatives (3, ≥ column_count)."""
    x, y, z = tangent[0], tangent[1], tangent[2]
    column_count = matrix.shape[1]
    for k in range(0, column_count - 7, 8):
        total = load(matrix, (row, k)) + x * load(derivatives, (0, k))
        total = total + y * load(derivatives, (1, k)) + z * load(derivatives, (2, k))
        store(matrix, (row, k), total)
    for k in range(column_count - column_count % 8, column_count):
        matrix[row, k] += (
            x * derivatives[0, k] + y * derivatives[1, k] + z * derivatives[2, k]
        )


@compile_kernel
def add_moment_tangents(
    pair_vectors: Array,
    radial: Array,
    angular: Array,
    angular_momenta: Array,
    pair_slots: Array,
    pair_tangents: Array,
    moment_tangents: Array,
) -> None:
    derivatives = np.empty((3, moment_tangents.shape[1]), moment_tangents.dtype)
    for pair in range(len(pair_vectors)):
        x, y, z = _compute_direction(pair_vectors, pair)
        k = np.uint64(0)
        for n in range(len(angular_momenta)):
            f, df, l = radial[pair, 0, n], radial[pair, 1, n], angular_momenta[n]
            for h in range(np.uint64(l * l), np.uint64((l + 1) * (l + 1))):
                along_u = df * angular[pair, 0, h]
                derivatives[0, k] = x * along_u + f * angular[pair, 1, h]
                derivatives[1, k] = y * along_u + f * angular[pair, 2, h]
                derivatives[2, k] = z * along_u + f * angular[pair, 3, h]
                k += np.uint64(1)
        for slot in range(pair_slots.shape[1]):
            seed = pair_slots[pair, slot]
            if seed >= 0:
                _add_directional_derivative(
                    moment_tangents, seed, pair_tangents[pair, slot], derivatives
                )


@compile_kernel
def add_basis_tangent_rows(
    rows: Array,
    pair_offsets: Array,
    pair_types: Array,
    pair_vectors: Array,
    basis: Array,
    angular: Array,
    angular_momenta: Array,
    moment_gradients: Array,
    row_indices: Array,
    pair_slots: Array,
    pair_tangents: Array,
) -> None:
    """Add ∂E/∂A·da to `rows` (row, pair type, channel · term)."""
    term_count = basis.shape[2]
    derivatives = np.empty((3, rows.shape[2]), rows.dtype)
    rows_by_type = rows.reshape(-1, rows.shape[2])
    zero = rows.dtype.type(0)
    center = 0
    for pair in range(len(pair_vectors)):
        while pair >= pair_offsets[center + 1]:
            center += 1
        x, y, z = _compute_direction(pair_vectors, pair)
        k = np.uint64(0)
        for n in range(len(angular_momenta)):
            value = dx = dy = dz = zero
            l = angular_momenta[n]
            for h in range(np.uint64(l * l), np.uint64((l + 1) * (l + 1))):
                g = moment_gradients[np.uint64(center), k]
                value += g * angular[pair, 0, h]
                dx += g * angular[pair, 1, h]
                dy += g * angular[pair, 2, h]
                dz += g * angular[pair, 3, h]
                k += np.uint64(1)
            for q in range(0, term_count, TERM_MULTIPLE):
                b = load_terms(basis, (pair, 0, q))
                along_u = value * load_terms(basis, (pair, 1, q))
                store(derivatives, (0, n * term_count + q), x * along_u + dx * b)
                store(derivatives, (1, n * term_count + q), y * along_u + dy * b)
                store(derivatives, (2, n * term_count + q), z * along_u + dz * b)
        for slot in range(pair_slots.shape[1]):
            seed = pair_slots[pair, slot]
            if seed >= 0:
                row = row_indices[seed] * rows.shape[1] + pair_types[pair]
                _add_directional_derivative(
                    rows_by_type, row, pair_tangents[pair, slot], derivatives
                )


@compile_kernel
def add_gradient_tangent_rows(
    rows: Array,
    center_species: Array,
    pair_offsets: Array,
    pair_types: Array,
    basis: Array,
    angular: Array,
    angular_momenta: Array,
    basis_means: Array,
    moment_gradient_tangents: Array,
    seed_offsets: Array,
    row_indices: Array,
) -> None:
    """Add d(∂E/∂A)·a to `rows` (row, pair type, channel · term)."""
    element_count = len(basis_means)
    harmonic_count, term_count = angular.shape[2], basis.shape[2]
    a = np.empty((harmonic_count, term_count), rows.dtype)
    for center in range(len(center_species)):
        for element in range(element_count):
            pair_type = center_species[center] * element_count + element
            for q in range(0, term_count, TERM_MULTIPLE):
                for h in range(harmonic_count):
                    store(a, (h, q), zero_terms_like(a))
                means = load_terms(basis_means, (center_species[center], element, q))
                store(a, (0, q), zero_terms_like(a) - means)
            has_pairs = False
            for pair in range(pair_offsets[center], pair_offsets[center + 1]):
                if pair_types[pair] == pair_type:
                    has_pairs = True
                    for q in range(0, term_count, TERM_MULTIPLE):
                        b = load_terms(basis, (pair, 0, q))
                        for h in range(harmonic_count):
                            total = load_terms(a, (h, q)) + angular[pair, 0, h] * b
                            store(a, (h, q), total)
            for seed in range(seed_offsets[center], seed_offsets[center + 1]):
                tangents, row = moment_gradient_tangents[seed], row_indices[seed]
                for q in range(0, term_count, TERM_MULTIPLE):
                    k = 0
                    for n in range(len(angular_momenta)):
                        l = angular_momenta[n]
                        if has_pairs or l == 0:
                            total = zero_terms_like(rows)
                            for m in range(2 * l + 1):
                                term = load_terms(a, (l * l + m, q))
                                total += tangents[np.uint64(k + m)] * term
                            index = row, pair_type, n * term_count + q
                            store(rows, index, load_terms(rows, index) + total)
                        k += 2 * l + 1


@compile_kernel
def add_layer_rows(
    rows: Array,
    first_column: int,
    seed_order: Array,
    row_indices: Array,
    center_indices: Array,
    x: Array,
    g: Array,
    dx: Array,
    dg: Array,
) -> None:
    """`seed_order` groups the seeds by row, so that the row stays in the cache."""
    output_count, input_count = g.shape[1], x.shape[1]
    first_bias_column = first_column + output_count * input_count
    for seed in seed_order:
        row, center = row_indices[seed], center_indices[seed]
        for h in range(output_count):
            a, b, start = dg[seed, h], g[center, h], first_column + h * input_count
            for k in range(0, input_count - 7, 8):
                total = load(rows, (row, start + k)) + a * load(x, (center, k))
                store(rows, (row, start + k), total + b * load(dx, (seed, k)))
            for k in range(input_count - input_count % 8, input_count):
                rows[row, start + k] += a * x[center, k] + b * dx[seed, k]
            rows[row, first_bias_column + h] += a
