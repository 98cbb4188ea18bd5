"""The lookup tables of the Triton kernels, padded to whole tiles."""

import math

import numpy as np
from ase.stress import voigt_notation

from nnff.backends.triton_backend.pair_kernels import CHANNEL_TILE
from nnff.basis.harmonics import compute_polar_polynomials
from nnff.basis.layout import MomentLayout
from nnff.basis.polynomials import PolynomialGraph
from nnff.basis.sparse import CsrPattern, expand_offsets

MIN_HARMONIC_TILE = 16  # the smallest dimension of a tensor core product
TASK_TERM_COUNT = 48  # of a polynomial stage, for one program


def get_harmonic_tile(max_l: int) -> dict[str, int]:
    """Return the compile-time constants that cover the harmonics up to `max_l`."""
    tile = max(MIN_HARMONIC_TILE, 1 << ((max_l + 1) ** 2 - 1).bit_length())
    return {"HARMONIC_TILE": tile, "MAX_L": math.isqrt(tile) - 1}


def build_harmonic_tables(max_l: int) -> list[np.ndarray]:
    """Return the polar polynomials (power of z, harmonic), and each harmonic's m."""
    tile, tile_max_l = get_harmonic_tile(max_l).values()
    layout = MomentLayout(np.arange(tile_max_l + 1))
    l = layout.channel_indices
    m = layout.harmonic_indices - l * (l + 1)
    polynomials = compute_polar_polynomials(tile_max_l)[l, abs(m)].T
    padding = 0, tile - len(m)
    return [np.pad(polynomials, ((0, 0), padding)), np.pad(m, padding)]


def build_component_table(layout: MomentLayout) -> list[np.ndarray]:
    """Return (channel, harmonic) the index of each component of `layout`, or -1."""
    table = _create_component_table(layout.channel_count, layout.max_l)
    table[layout.channel_indices, layout.harmonic_indices] = range(
        layout.component_count
    )
    return [table]


def build_component_indices(layout: MomentLayout) -> list[np.ndarray]:
    return [layout.channel_indices, layout.harmonic_indices]


def build_radial_row_tables(layout: MomentLayout, term_count: int) -> list[np.ndarray]:
    """Return the tables of `add_radial_rows`, whose columns are (channel, term).

    They are the components of the basis moments a (term, harmonic); the entry of a that
    maps each component to each column; the entry of ∂E/∂A that maps each harmonic to
    each channel; and the channel and the term of each column.
    """
    harmonic_count = (layout.max_l + 1) ** 2
    entries = np.arange(harmonic_count * term_count).reshape(harmonic_count, term_count)
    basis_components = _create_component_table(term_count, layout.max_l)
    basis_components[:term_count, :harmonic_count] = entries.T
    components = np.arange(layout.component_count)
    basis_entries = np.full((len(components), layout.channel_count, term_count), -1)
    basis_entries[components, layout.channel_indices] = entries[layout.harmonic_indices]
    gradient_entries = np.full((harmonic_count, layout.channel_count), -1)
    gradient_entries[layout.harmonic_indices, layout.channel_indices] = components
    return [
        basis_components,
        basis_entries.reshape(len(components), -1),
        gradient_entries,
        *np.indices((layout.channel_count, term_count)).reshape(2, -1),
    ]


def build_entry_table(pattern: CsrPattern, input_count: int) -> list[np.ndarray]:
    """Return (input, output) the entry index of each element of the matrix, or -1."""
    table = np.full((input_count, pattern.row_count), -1)
    rows = expand_offsets(pattern.row_offsets)
    table[pattern.column_indices, rows] = pattern.entry_indices
    return [table]


def build_scalar(value: float) -> list[np.ndarray]:
    """Triton would round a Python float argument to float32."""
    return [np.array([value])]


def build_axis_tables() -> list[np.ndarray]:
    """Return the two axes of each force component and Voigt component."""
    axes = np.array([(0, 0), (1, 1), (2, 2), *voigt_notation])
    return list(np.pad(axes, ((0, 16 - len(axes)), (0, 0))).T)


def partition_nodes(polynomials: PolynomialGraph) -> np.ndarray:
    """Return the offsets of tasks: ranges of one stage's nodes, of similar cost."""
    term_offsets = polynomials.term_offsets.astype(np.int64)
    costs = term_offsets + 2 * np.arange(len(term_offsets))  # a store counts as 2 terms
    starts = costs.searchsorted(np.arange(0, costs[-1], TASK_TERM_COUNT))
    return np.union1d(starts, polynomials.stage_offsets)


def build_polynomial_tables(polynomials: PolynomialGraph) -> list[np.ndarray]:
    return [
        partition_nodes(polynomials),
        polynomials.term_offsets,
        polynomials.left_indices,
        polynomials.right_indices,
        polynomials.coefficients,
    ]


def build_block_tables(sizes: tuple[int, ...]) -> list[np.ndarray]:
    """Return the block of each tangent, and its position in that block."""
    positions = np.concatenate([np.arange(size) for size in sizes])
    return [np.arange(len(sizes)).repeat(sizes), positions]


def _create_component_table(channel_count: int, max_l: int) -> np.ndarray:
    padded_count = channel_count + -channel_count % CHANNEL_TILE.value
    return np.full((padded_count, get_harmonic_tile(max_l)["HARMONIC_TILE"]), -1)
