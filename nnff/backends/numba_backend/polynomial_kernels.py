"""Table-driven kernels, with one center or seed in each SIMD lane."""

from typing import Any

import numpy as np

from nnff.backends.numba_backend.compilation import (
    compile_inline,
    compile_kernel,
    compile_subroutine,
)
from nnff.backends.numba_backend.simd import (
    copy_transposed,
    create_vector_intrinsics,
    reduce_max,
    store,
)

LANE_COUNT = 32
UNSIGNED_ONE = np.uint64(1)  # an unsigned index needs no check for being negative
load, zeros_like = create_vector_intrinsics(LANE_COUNT)
Array = np.ndarray


@compile_kernel
def evaluate_polynomials(
    term_offsets: Array,
    left_indices: Array,
    right_indices: Array,
    coefficients: Array,
    first_input: Array,
    second_input: Array,
    output: Array,
) -> None:
    second_input_node = 1 + first_input.shape[1]
    first_computed_node = second_input_node + second_input.shape[1]
    computed_node_count = len(term_offsets) - 1
    nodes = np.empty(
        (first_computed_node + computed_node_count, LANE_COUNT), output.dtype
    )
    for k in range(first_computed_node):
        store(nodes, (k, 0), zeros_like(nodes) + 1)
    for row in range(0, len(output), LANE_COUNT):
        copy_transposed(first_input[row:], nodes[1:])
        copy_transposed(second_input[row:], nodes[second_input_node:])
        for k in range(computed_node_count):
            total = zeros_like(nodes)
            for term in range(term_offsets[k], term_offsets[k + 1]):
                left = coefficients[term] * load(nodes, (left_indices[term], 0))
                total += left * load(nodes, (right_indices[term], 0))
            store(nodes, (first_computed_node + k, 0), total)
        copy_transposed(nodes[len(nodes) - output.shape[1] :], output[row:])


@compile_kernel
def multiply_sparse(
    row_offsets: Array,
    column_indices: Array,
    entry_indices: Array,
    entries: Array,
    segment_offsets: Array,
    first_input: Array,
    second_input: Array,
    output: Array,
) -> None:
    first_width = first_input.shape[1]
    x = np.zeros((first_width + second_input.shape[1], LANE_COUNT), output.dtype)
    y = np.empty((output.shape[1], LANE_COUNT), output.dtype)
    for center in range(len(entries)):
        values, stop = entries[center], segment_offsets[center + 1]
        for start in range(segment_offsets[center], stop, LANE_COUNT):
            copy_transposed(first_input[start:stop], x)
            copy_transposed(second_input[start:stop], x[first_width:])
            for row in range(len(y)):
                # Two sums, so that each addition need not wait for the previous one.
                k, end = np.uint64(row_offsets[row]), np.uint64(row_offsets[row + 1])
                even = odd = zeros_like(y)
                while k + UNSIGNED_ONE < end:
                    even += values[entry_indices[k]] * load(x, (column_indices[k], 0))
                    k += UNSIGNED_ONE
                    odd += values[entry_indices[k]] * load(x, (column_indices[k], 0))
                    k += UNSIGNED_ONE
                if k < end:
                    even += values[entry_indices[k]] * load(x, (column_indices[k], 0))
                store(y, (row, 0), even + odd)
            copy_transposed(y, output[start:stop])


@compile_kernel
def propagate_tangents(
    term_offsets: Array,
    value_indices: Array,
    tangent_indices: Array,
    coefficients: Array,
    values: Array,
    source_offsets: Array,
    source_sizes: Array,
    target_offsets: Array,
    target_sizes: Array,
    tangents: Array,
) -> None:
    """Each lane is one direction. An item whose sources are all zero is skipped."""
    inner_node_count = len(term_offsets) - 1 - target_sizes.sum()
    nodes = _allocate_nodes(1 + source_sizes.sum() + inner_node_count, values)
    for tile in range(len(tangents)):
        for item in range(len(values)):
            if _gather_tangents(
                tangents[tile], source_offsets[item], source_sizes, nodes
            ):
                _evaluate_tangents(
                    (term_offsets, value_indices, tangent_indices, coefficients),
                    values[item],
                    nodes,
                    inner_node_count,
                    target_offsets[item],
                    target_sizes,
                    tangents[tile],
                )


@compile_kernel
def _allocate_nodes(node_count: int, like: Array) -> Array:
    """Align them to cache lines. Numba's 32 bytes would split every other vector."""
    buffer = np.empty((node_count + 1) * LANE_COUNT, like.dtype)
    start = -np.int64(buffer.ctypes.data) % 64 // buffer.itemsize
    return buffer[start : start + node_count * LANE_COUNT].reshape(
        node_count, LANE_COUNT
    )


@compile_subroutine
def _gather_tangents(
    tangents: Array, offsets: Array, sizes: Array, nodes: Array
) -> bool:
    """Copy the blocks to the input nodes, and return whether any is not zero."""
    node, squares = 1, zeros_like(nodes)
    for block in range(len(sizes)):
        for index in range(offsets[block], offsets[block] + sizes[block]):
            tangent = load(tangents, (index, 0))
            store(nodes, (node, 0), tangent)
            squares += tangent * tangent
            node += 1
    return reduce_max(squares) != 0


@compile_subroutine
def _evaluate_tangents(
    table: tuple[Array, ...],
    values: Array,
    nodes: Array,
    inner_node_count: int,
    target_offsets: Array,
    target_sizes: Array,
    tangents: Array,
) -> None:
    node, first_computed_node = np.uint64(0), len(nodes) - inner_node_count
    for index in range(first_computed_node, len(nodes)):
        store(
            nodes, (index, 0), _add_terms(zeros_like(nodes), table, node, values, nodes)
        )
        node += UNSIGNED_ONE
    for block in range(len(target_sizes)):
        start = target_offsets[block]
        for index in range(start, start + target_sizes[block]):
            total = _add_terms(load(tangents, (index, 0)), table, node, values, nodes)
            store(tangents, (index, 0), total)
            node += UNSIGNED_ONE


@compile_inline
def _add_terms(
    total: Any, table: tuple[Array, ...], node: np.uint64, values: Array, nodes: Array
) -> Any:
    term_offsets, value_indices, tangent_indices, coefficients = table
    term, stop = (
        np.uint64(term_offsets[node]),
        np.uint64(term_offsets[node + UNSIGNED_ONE]),
    )
    # Two sums, so that each addition need not wait for the previous one.
    other = zeros_like(nodes)
    while term < stop:
        factor = coefficients[term] * values[value_indices[term]]
        total, other = other + factor * load(nodes, (tangent_indices[term], 0)), total
        term += UNSIGNED_ONE
    return total + other
