"""Kernels that turn seeds into tangents, and sum their derivatives into rows.

Each output is summed by one program, in a fixed order, so the rows are reproducible.
"""

import triton.language as tl
from triton.language import tensor

from nnff.backends.triton_backend.compilation import add_product, compile_kernel
from nnff.backends.triton_backend.pair_kernels import (
    PAIR_TILE,
    load_geometry,
    load_neighbor_species,
)

COLUMN_TILE = tl.constexpr(64)
SEED_TILE = tl.constexpr(32)
UNIT_TILE = tl.constexpr(16)


@compile_kernel()
def contract_pair_tangents(
    pair_offsets: tensor,
    neighbor_indices: tensor,
    pair_vectors: tensor,
    atom_species: tensor,
    neighbor_element: int,
    radial: tensor,
    radial_count: int,
    radial_indices: tensor,
    angular: tensor,
    angular_count: int,
    angular_indices: tensor,
    seed_offsets: tensor,
    pair_slots: tensor,
    pair_tangents: tensor,
    slot_count: int,
    outputs: tensor,
    column_count: int,
    row_tile_count: int,
    ROW_TILE: tl.constexpr,
) -> None:
    """outputs[seed, k] = Σ tangent · ∇(radial[radial_indices[k]] · angular[…[k]]).

    The sum is over the slots that name the seed. A `neighbor_element` other than -1
    restricts it to the pairs with such a neighbor.
    """
    column_tile_count = tl.cdiv(column_count, COLUMN_TILE)
    program = tl.program_id(0)
    columns = program % column_tile_count * COLUMN_TILE + tl.arange(0, COLUMN_TILE)
    is_column = columns < column_count
    row_tile = program // column_tile_count % row_tile_count
    center = program // (column_tile_count * row_tile_count)
    first_seed = tl.load(seed_offsets + center) + row_tile * ROW_TILE
    seed_stop = tl.load(seed_offsets + center + 1)
    if first_seed < seed_stop:
        seeds = (first_seed + tl.arange(0, ROW_TILE))[:, None]
        n = tl.load(radial_indices + columns, is_column, other=0)[None, :]
        h = tl.load(angular_indices + columns, is_column, other=0)[None, :]
        start, stop = tl.load(pair_offsets + center), tl.load(pair_offsets + center + 1)
        total = tl.zeros((ROW_TILE, COLUMN_TILE), outputs.dtype.element_ty)
        while start < stop:
            pairs = start + tl.arange(0, PAIR_TILE)
            mask = pairs < stop
            species = load_neighbor_species(atom_species, neighbor_indices, pairs, mask)
            mask &= species == tl.where(neighbor_element < 0, species, neighbor_element)
            # (seed, pair) matrices of the tangents' components
            tx = tl.zeros((ROW_TILE, PAIR_TILE), outputs.dtype.element_ty)
            ty = tl.zeros((ROW_TILE, PAIR_TILE), outputs.dtype.element_ty)
            tz = tl.zeros((ROW_TILE, PAIR_TILE), outputs.dtype.element_ty)
            slot = 0
            while slot < slot_count:
                slots = pairs * slot_count + slot
                slot_seeds = tl.load(pair_slots + slots, mask, other=-1).to(tl.int32)
                matches = tl.where(slot_seeds[None, :] == seeds.to(tl.int32), 1.0, 0.0)
                tangents = pair_tangents + 3 * slots
                tx += matches * tl.load(tangents, mask, other=0.0)[None, :]
                ty += matches * tl.load(tangents + 1, mask, other=0.0)[None, :]
                tz += matches * tl.load(tangents + 2, mask, other=0.0)[None, :]
                slot += 1

            x, y, z, _ = load_geometry(pair_vectors, pairs, mask)
            is_pair = mask[:, None]
            f_pointers = radial + pairs[:, None] * 2 * radial_count + n
            Y_pointers = angular + pairs[:, None] * 4 * angular_count + h
            f = tl.load(f_pointers, is_pair, other=0.0)
            along_u = tl.load(f_pointers + radial_count, is_pair, other=0.0)
            along_u *= tl.load(Y_pointers, is_pair, other=0.0)
            dY = tl.load(Y_pointers + angular_count, is_pair, other=0.0)
            total = add_product(total, tx, x * along_u + f * dY)
            dY = tl.load(Y_pointers + 2 * angular_count, is_pair, other=0.0)
            total = add_product(total, ty, y * along_u + f * dY)
            dY = tl.load(Y_pointers + 3 * angular_count, is_pair, other=0.0)
            total = add_product(total, tz, z * along_u + f * dY)
            start += PAIR_TILE
        is_output = (seeds < seed_stop) & is_column[None, :]
        tl.store(outputs + seeds * column_count + columns[None, :], total, is_output)


@compile_kernel()
def add_layer_rows(
    rows: tensor,
    row_stride: int,
    row_offsets: tensor,
    seed_order: tensor,
    center_indices: tensor,
    x: tensor,
    g: tensor,
    dx: tensor,
    dx_stride: int,
    dg: tensor,
    input_count: int,
    unit_count: int,
) -> None:
    """Add Σ dg ⊗ x + g ⊗ dx and Σ dg over the seeds of one row."""
    row = tl.program_id(0).to(tl.int64)
    start, stop = tl.load(row_offsets + row), tl.load(row_offsets + row + 1)
    if start < stop:
        columns = (tl.program_id(1) * COLUMN_TILE + tl.arange(0, COLUMN_TILE))[None, :]
        units = (tl.program_id(2) * UNIT_TILE + tl.arange(0, UNIT_TILE))[:, None]
        weight_rows = tl.zeros((UNIT_TILE, COLUMN_TILE), rows.dtype.element_ty)
        bias_rows = tl.zeros((UNIT_TILE, SEED_TILE), rows.dtype.element_ty)
        while start < stop:
            indices = start + tl.arange(0, SEED_TILE)
            seeds = tl.load(seed_order + indices, indices < stop, other=0)
            centers = tl.load(center_indices + seeds)
            is_left = (units < unit_count) & (indices < stop)[None, :]
            is_right = (indices < stop)[:, None] & (columns < input_count)
            left = tl.load(dg + seeds[None, :] * unit_count + units, is_left, other=0.0)
            right = tl.load(
                x + centers[:, None] * input_count + columns, is_right, other=0.0
            )
            weight_rows = add_product(weight_rows, left, right)
            bias_rows += left
            left = tl.load(
                g + centers[None, :] * unit_count + units, is_left, other=0.0
            )
            right = tl.load(
                dx + seeds[:, None] * dx_stride + columns, is_right, other=0.0
            )
            weight_rows = add_product(weight_rows, left, right)
            start += SEED_TILE
        weights = rows + row * row_stride + units * input_count + columns
        is_weight = (units < unit_count) & (columns < input_count)
        tl.store(weights, tl.load(weights, is_weight) + weight_rows, is_weight)
        if tl.program_id(1) == 0:
            biases = rows + row * row_stride + unit_count * input_count + units
            is_bias = units < unit_count
            bias_sums = tl.sum(bias_rows, axis=1, keep_dims=True)
            tl.store(biases, tl.load(biases, is_bias) + bias_sums, is_bias)


@compile_kernel()
def add_seed_values(
    rows: tensor,
    row_stride: int,
    row_offsets: tensor,
    seed_order: tensor,
    first_values: tensor,
    second_values: tensor,
    column_count: int,
) -> None:
    """Add both values of each of a row's seeds to that row."""
    row = tl.program_id(0).to(tl.int64)
    start, stop = tl.load(row_offsets + row), tl.load(row_offsets + row + 1)
    if start < stop:
        columns = tl.program_id(1) * COLUMN_TILE + tl.arange(0, COLUMN_TILE)
        total = tl.zeros((SEED_TILE, COLUMN_TILE), rows.dtype.element_ty)
        while start < stop:
            indices = start + tl.arange(0, SEED_TILE)
            seeds = tl.load(seed_order + indices, indices < stop, other=0)
            offsets = seeds[:, None] * column_count + columns[None, :]
            mask = (indices < stop)[:, None] & (columns[None, :] < column_count)
            total += tl.load(first_values + offsets, mask, other=0.0)
            total += tl.load(second_values + offsets, mask, other=0.0)
            start += SEED_TILE
        outputs, is_column = rows + row * row_stride + columns, columns < column_count
        tl.store(
            outputs, tl.load(outputs, is_column) + tl.sum(total, axis=0), is_column
        )
