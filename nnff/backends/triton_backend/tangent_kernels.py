"""The tangents of a polynomial graph, with one direction in each thread of a warp."""

import triton.language as tl
from triton.language import tensor

from nnff.backends.protocol import TANGENT_LANE_COUNT
from nnff.backends.triton_backend.compilation import compile_kernel

LANE_COUNT = tl.constexpr(TANGENT_LANE_COUNT)
TERM_TILE = tl.constexpr(4)
MAX_PROGRAM_COUNT = 4096  # about as many as a large GPU runs at once


@compile_kernel()
def propagate_tangents(
    term_offsets: tensor,
    value_indices: tensor,
    tangent_indices: tensor,
    coefficients: tensor,
    values: tensor,
    value_count: int,
    item_count: int,
    block_offsets: tensor,
    block_count: int,
    node_blocks: tensor,
    node_positions: tensor,
    source_count: int,
    inner_count: int,
    target_count: int,
    tangents: tensor,
    tangent_count: int,
    tile_count: int,
    workspace: tensor,
) -> None:
    """Each program takes every n-th (item, tile), and has its own nodes in `workspace`.

    `node_blocks` and `node_positions` locate the sources, and then the targets.
    """
    lanes, first_computed = tl.arange(0, LANE_COUNT), 1 + source_count
    job = tl.program_id(0).to(tl.int64)
    nodes = workspace + job * (first_computed + inner_count) * LANE_COUNT + lanes
    zeros = tl.zeros((LANE_COUNT,), tangents.dtype.element_ty)
    tl.store(nodes, zeros)  # a masked term reads this node
    while job < item_count * tile_count:
        item = job // tile_count
        tile = tangents + job % tile_count * tangent_count * LANE_COUNT + lanes
        offsets, item_values = (
            block_offsets + item * block_count,
            values + item * value_count,
        )
        magnitudes, k = zeros, 0
        while k < source_count:
            index = tl.load(offsets + tl.load(node_blocks + k))
            tangent = tl.load(tile + (index + tl.load(node_positions + k)) * LANE_COUNT)
            tl.store(nodes + (1 + k) * LANE_COUNT, tangent)
            magnitudes += tl.abs(tangent)
            k += 1
        node_count = tl.where(tl.sum(magnitudes) == 0, 0, inner_count + target_count)
        node = 0
        while node < node_count:
            start, stop = tl.load(term_offsets + node), tl.load(term_offsets + node + 1)
            total = zeros
            while start < stop:
                # Unrolled, so that several loads are in flight.
                for step in tl.static_range(TERM_TILE):
                    term = start + step
                    i = tl.load(value_indices + term, term < stop, other=0)
                    j = tl.load(tangent_indices + term, term < stop, other=0)
                    c = tl.load(coefficients + term, term < stop, other=0.0)
                    total += (
                        c * tl.load(item_values + i) * tl.load(nodes + j * LANE_COUNT)
                    )
                start += TERM_TILE
            if node < inner_count:
                tl.store(nodes + (first_computed + node) * LANE_COUNT, total)
            else:
                target = source_count + node - inner_count
                row = tl.load(offsets + tl.load(node_blocks + target))
                row += tl.load(node_positions + target)
                tl.atomic_add(tile + row * LANE_COUNT, total, sem="relaxed")
            node += 1
        job += tl.num_programs(0)
