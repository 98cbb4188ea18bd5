"""Table-driven kernels: polynomial graphs, and each center's sparse matrix."""

import triton.language as tl
from triton.language import tensor

from nnff.backends.triton_backend.compilation import add_product, compile_kernel

CENTER_TILE = tl.constexpr(128)
TERM_TILE = tl.constexpr(4)
TRANSPOSE_TILE = tl.constexpr(64)
INPUT_TILE = tl.constexpr(32)
OUTPUT_TILE = tl.constexpr(64)


@compile_kernel()
def copy_transposed(
    source: tensor,
    source_stride: int,
    target: tensor,
    target_stride: int,
    row_count: int,
    column_count: int,
) -> None:
    column_tile_count = tl.cdiv(column_count, TRANSPOSE_TILE)
    tile, offsets = tl.program_id(0).to(tl.int64), tl.arange(0, TRANSPOSE_TILE)
    rows = (tile // column_tile_count * TRANSPOSE_TILE + offsets)[:, None]
    columns = (tile % column_tile_count * TRANSPOSE_TILE + offsets)[None, :]
    mask = (rows < row_count) & (columns < column_count)
    values = tl.load(source + rows * source_stride + columns, mask)
    tl.store(target + columns * target_stride + rows, values, mask)


@compile_kernel("nodes", "padded_center_count")
def evaluate_stage(
    task_offsets: tensor,
    term_offsets: tensor,
    left_indices: tensor,
    right_indices: tensor,
    coefficients: tensor,
    nodes: tensor,
    padded_center_count: tensor,
    first_task: int,
    first_computed_node: int,
) -> None:
    """Evaluate one task, a range of computed nodes, for one tile of centers.

    `nodes` is (node, center). Consecutive programs share their centers, whose nodes
    then stay in the cache.
    """
    task = first_task + tl.program_id(0)
    centers = nodes + tl.program_id(1) * CENTER_TILE + tl.arange(0, CENTER_TILE)
    stride = padded_center_count.to(tl.int64)
    node, node_stop = tl.load(task_offsets + task), tl.load(task_offsets + task + 1)
    while node < node_stop:
        start, stop = tl.load(term_offsets + node), tl.load(term_offsets + node + 1)
        total = tl.zeros((CENTER_TILE,), nodes.dtype.element_ty)
        while start < stop:
            # Unrolled, so that several loads are in flight.
            for step in tl.static_range(TERM_TILE):
                term = start + step
                is_term = term < stop
                i = tl.load(left_indices + term, is_term, other=0)
                j = tl.load(right_indices + term, is_term, other=0)
                c = tl.load(coefficients + term, is_term, other=0.0)
                # A masked term is 0 times the constant node.
                left, right = (
                    tl.load(centers + i * stride),
                    tl.load(centers + j * stride),
                )
                total += c * left * right
            start += TERM_TILE
        tl.store(centers + (first_computed_node + node) * stride, total)
        node += 1


@compile_kernel()
def multiply_segments(
    entry_table: tensor,
    entries: tensor,
    entry_stride: int,
    segment_offsets: tensor,
    inputs: tensor,
    input_stride: int,
    input_count: int,
    outputs: tensor,
    output_count: int,
    row_tile_count: int,
    ROW_TILE: tl.constexpr,
) -> None:
    """Multiply a center's rows by the matrix `entries[center, entry_table]`.

    `entry_table` (input, output) is -1 where the matrix is zero. The tensor cores
    multiply a dense tile faster than other units could skip its zeros.
    """
    output_tile_count = tl.cdiv(output_count, OUTPUT_TILE)
    program = tl.program_id(0)
    columns = program % output_tile_count * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    is_column = columns[None, :] < output_count
    row_tile = program // output_tile_count % row_tile_count
    center = (program // (output_tile_count * row_tile_count)).to(tl.int64)
    start = tl.load(segment_offsets + center) + row_tile * ROW_TILE
    stop = tl.load(segment_offsets + center + 1)
    while start < stop:
        rows = (start + tl.arange(0, ROW_TILE))[:, None]
        total = tl.zeros((ROW_TILE, OUTPUT_TILE), outputs.dtype.element_ty)
        first_input = 0
        while first_input < input_count:
            k = first_input + tl.arange(0, INPUT_TILE)
            x = tl.load(
                inputs + rows * input_stride + k[None, :],
                (rows < stop) & (k[None, :] < input_count),
                other=0.0,
            )
            indices = tl.load(
                entry_table + k[:, None] * output_count + columns[None, :],
                (k[:, None] < input_count) & is_column,
                other=-1,
            )
            matrix = tl.load(
                entries + center * entry_stride + indices, indices >= 0, other=0.0
            )
            total = add_product(total, x, matrix)
            first_input += INPUT_TILE
        mask = (rows < stop) & is_column
        tl.store(outputs + rows * output_count + columns[None, :], total, mask)
        start += row_tile_count * ROW_TILE
