"""Compiled loops between LAMMPS's arrays and pair lists.

Atom indices are LAMMPS's: a rank's local atoms, then its ghost atoms. The pairs of
center k are `pair_offsets[k]` to `pair_offsets[k + 1]`.
"""

from typing import Any

import numpy as np
from numba import carray, types

from nnff.backends.numba_backend.compilation import compile_kernel
from nnff.backends.numba_backend.simd import intrinsic

NEIGHBOR_INDEX_MASK = 0x1FFFFFFF  # the higher bits of an entry mark special bonds
Array = np.ndarray


@intrinsic
def _cast_to_int_pointer(_: Any, address: Any) -> Any:
    pointer_type = types.CPointer(types.int32)

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(pointer_type))

    return pointer_type(address), emit_code


@compile_kernel
def read_neighbor_rows(
    get_neighbor_row: Any,
    lammps_address: int,
    list_index: int,
    center_indices: Array,
    row_lengths: Array,
    row_addresses: Array,
) -> None:
    for row in range(len(center_indices)):
        get_neighbor_row(
            lammps_address,
            list_index,
            row,
            center_indices[row:].ctypes,
            row_lengths[row:].ctypes,
            row_addresses[row:].ctypes,
        )


@compile_kernel
def gather_pairs(
    center_indices: Array,
    row_lengths: Array,
    row_addresses: Array,
    positions: Array,
    cutoff: float,
    pair_offsets: Array,
    neighbor_indices: Array,
    pair_vectors: Array,
) -> None:
    """Fill the last three arrays with the listed pairs that are within `cutoff`."""
    pair_count = pair_offsets[0] = 0
    for row, i in enumerate(center_indices):
        entries = carray(_cast_to_int_pointer(row_addresses[row]), row_lengths[row])
        for entry in entries:
            j = entry & NEIGHBOR_INDEX_MASK
            squared_distance = 0.0
            for axis in range(3):
                component = positions[j, axis] - positions[i, axis]
                pair_vectors[pair_count, axis] = component
                squared_distance += component * component
            neighbor_indices[pair_count] = j
            if not squared_distance >= cutoff * cutoff:  # keeps NaN, to be reported
                pair_count += 1
        pair_offsets[row + 1] = pair_count


@compile_kernel
def add_forces(
    center_indices: Array,
    pair_offsets: Array,
    neighbor_indices: Array,
    pair_gradients: Array,
    forces: Array,
) -> None:
    for row, i in enumerate(center_indices):
        for pair in range(pair_offsets[row], pair_offsets[row + 1]):
            for axis in range(3):
                forces[i, axis] += pair_gradients[pair, axis]
                forces[neighbor_indices[pair], axis] -= pair_gradients[pair, axis]


@compile_kernel
def add_virials(
    center_indices: Array,
    pair_offsets: Array,
    neighbor_indices: Array,
    pair_vectors: Array,
    pair_gradients: Array,
    center_fraction: float,
    virials: Array,
) -> None:
    """Divide -r_ij ⊗ ∂E_i/∂r_ij between atoms i and j of `virials` (atoms, 3, 3)."""
    for row, i in enumerate(center_indices):
        for pair in range(pair_offsets[row], pair_offsets[row + 1]):
            j = neighbor_indices[pair]
            for a in range(3):
                for b in range(3):
                    virial = -pair_vectors[pair, a] * pair_gradients[pair, b]
                    virials[i, a, b] += center_fraction * virial
                    virials[j, a, b] += (1 - center_fraction) * virial


@compile_kernel
def tally_virials(v_tally: Any, pair_address: int, virials: Array) -> None:
    """Add the symmetric part of `virials` (atoms, 3, 3) to LAMMPS's accumulators.

    `v_tally(i, i, g, r)` adds the upper triangle of -r ⊗ g to atom i, so three unit
    vectors r add any symmetric tensor.
    """
    unit_vectors, gradient = np.eye(3), np.empty(3)
    for i in range(len(virials)):
        for a in range(3):
            for b in range(3):
                gradient[b] = -0.5 * (virials[i, a, b] + virials[i, b, a])
            v_tally(pair_address, i, i, gradient.ctypes, unit_vectors[a].ctypes)
