"""Kernels over the pairs of one center, in tiles of (pair, function)."""

import triton
import triton.language as tl
from triton.language import tensor

from nnff.backends.triton_backend.compilation import add_product, compile_kernel

PAIR_TILE = tl.constexpr(32)
CHANNEL_TILE = tl.constexpr(32)


@triton.jit
def load_geometry(pair_vectors: tensor, pairs: tensor, mask: tensor) -> tuple:
    """Return the direction and distance of each pair, as columns.

    A masked pair lies beyond any cutoff.
    """
    x = tl.load(pair_vectors + 3 * pairs, mask, other=1e3)
    y = tl.load(pair_vectors + 3 * pairs + 1, mask, other=0.0)
    z = tl.load(pair_vectors + 3 * pairs + 2, mask, other=0.0)
    r = tl.sqrt(x * x + y * y + z * z)
    return (x / r)[:, None], (y / r)[:, None], (z / r)[:, None], r[:, None]


@triton.jit
def load_neighbor_species(
    atom_species: tensor, neighbor_indices: tensor, pairs: tensor, mask: tensor
) -> tensor:
    neighbors = tl.load(neighbor_indices + pairs, mask, other=0)
    return tl.load(atom_species + neighbors).to(tl.int32)


@triton.jit
def _evaluate_splines(
    control_points: tensor,
    knot_count: tensor,
    function_count: int,
    knot_density: tensor,
    pair_types: tensor,
    r: tensor,
    functions: tensor,
) -> tuple:
    """Return f and df/dr. Functions beyond `function_count` are zero."""
    knots_per_angstrom = tl.load(knot_density)
    # `minimum` also keeps a NaN distance from becoming an index.
    coordinate = tl.minimum(r * knots_per_angstrom, (knot_count - 3).to(r.dtype))
    interval = tl.minimum(coordinate.to(tl.int32), knot_count - 4)
    t = coordinate - interval
    s = 1 - t
    knots = pair_types[:, None] * knot_count + interval
    points = control_points + knots * function_count + functions[None, :]
    mask = functions[None, :] < function_count
    p0 = tl.load(points, mask, other=0.0)
    p1 = tl.load(points + function_count, mask, other=0.0)
    p2 = tl.load(points + 2 * function_count, mask, other=0.0)
    p3 = tl.load(points + 3 * function_count, mask, other=0.0)
    w0, w3 = s * s * s * (1 / 6), t * t * t * (1 / 6)
    w1 = 2 / 3 - t * t + 3 * w3
    d0, d2 = 0.5 * s * s, 0.5 * t * t
    values = w0 * p0 + w1 * p1 + (1 - w0 - w1 - w3) * p2 + w3 * p3
    derivatives = d0 * (p1 - p0) + (1 - d0 - d2) * (p2 - p1) + d2 * (p3 - p2)
    return values, derivatives * knots_per_angstrom


@triton.jit
def _evaluate_harmonics(
    polar_polynomials: tensor,
    orders: tensor,
    x: tensor,
    y: tensor,
    z: tensor,
    HARMONIC_TILE: tl.constexpr,
    MAX_L: tl.constexpr,
) -> tuple:
    """Return Y = Q(z) · Re or Im (x + iy)^|m|, and its partial derivatives."""
    harmonics = tl.arange(0, HARMONIC_TILE)[None, :]
    q = tl.load(polar_polynomials + MAX_L * HARMONIC_TILE + harmonics) + 0 * z
    dq = 0 * q
    for step in tl.static_range(1, MAX_L + 1):
        dq = dq * z + q
        q = q * z + tl.load(
            polar_polynomials + (MAX_L - step) * HARMONIC_TILE + harmonics
        )

    # (x + iy)^(|m| - 1) by squaring, times -i where m < 0 selects the imaginary part
    m = tl.load(orders + harmonics)
    exponent = tl.maximum(tl.abs(m) - 1, 0)
    real, imaginary = tl.where(m < 0, 0.0, 1.0), tl.where(m < 0, -1.0, 0.0)
    base_real, base_imaginary = x, y
    for bit in tl.static_range(4):
        if (1 << bit) < MAX_L:
            is_set = (exponent & (1 << bit)) != 0
            a = tl.where(is_set, base_real, 1.0)
            b = tl.where(is_set, base_imaginary, 0.0)
            real, imaginary = real * a - imaginary * b, real * b + imaginary * a
            base_real, base_imaginary = (
                base_real * base_real - base_imaginary * base_imaginary,
                2 * base_real * base_imaginary,
            )
    azimuthal = tl.where(m == 0, 1.0, real * x - imaginary * y)
    scaled_q = q * tl.abs(m)
    return q * azimuthal, scaled_q * real, -scaled_q * imaginary, dq * azimuthal


@compile_kernel("control_points", "function_count")
def compute_moments(
    center_species: tensor,
    pair_offsets: tensor,
    neighbor_indices: tensor,
    pair_vectors: tensor,
    atom_species: tensor,
    element_count: int,
    control_points: tensor,
    knot_count: int,
    function_count: int,
    knot_density: tensor,
    polar_polynomials: tensor,
    orders: tensor,
    component_table: tensor,
    moments: tensor,
    component_count: int,
    neighbor_element: int,
    HARMONIC_TILE: tl.constexpr,
    MAX_L: tl.constexpr,
) -> None:
    """Compute fᵀY, and store the entries that `component_table` (channel, Y) lists.

    A `neighbor_element` other than -1 restricts the sum to neighbors of that element.
    """
    center = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * CHANNEL_TILE + tl.arange(0, CHANNEL_TILE)
    first_type = tl.load(center_species + center).to(tl.int32) * element_count
    start, stop = tl.load(pair_offsets + center), tl.load(pair_offsets + center + 1)
    total = tl.zeros((CHANNEL_TILE, HARMONIC_TILE), moments.dtype.element_ty)
    while start < stop:
        pairs = start + tl.arange(0, PAIR_TILE)
        mask = pairs < stop
        species = load_neighbor_species(atom_species, neighbor_indices, pairs, mask)
        mask &= species == tl.where(neighbor_element < 0, species, neighbor_element)
        x, y, z, r = load_geometry(pair_vectors, pairs, mask)
        f, _ = _evaluate_splines(
            control_points,
            knot_count,
            function_count,
            knot_density,
            first_type + species,
            r,
            channels,
        )
        Y = _evaluate_harmonics(
            polar_polynomials, orders, x, y, z, HARMONIC_TILE, MAX_L
        )[0]
        total = add_product(total, tl.trans(f), Y)
        start += PAIR_TILE
    components = tl.load(
        component_table
        + channels[:, None] * HARMONIC_TILE
        + tl.arange(0, HARMONIC_TILE)
    )
    tl.store(moments + center * component_count + components, total, components >= 0)


@compile_kernel("control_points", "function_count")
def add_pair_gradients(
    center_species: tensor,
    pair_offsets: tensor,
    neighbor_indices: tensor,
    pair_vectors: tensor,
    atom_species: tensor,
    element_count: int,
    control_points: tensor,
    knot_count: int,
    function_count: int,
    knot_density: tensor,
    polar_polynomials: tensor,
    orders: tensor,
    component_table: tensor,
    moment_gradients: tensor,
    component_count: int,
    first_channel: int,
    pair_gradients: tensor,
    HARMONIC_TILE: tl.constexpr,
    MAX_L: tl.constexpr,
) -> None:
    """Add the terms of one tile of channels. The first tile overwrites the output."""
    center = tl.program_id(0).to(tl.int64)
    channels = first_channel + tl.arange(0, CHANNEL_TILE)
    components = tl.load(
        component_table
        + channels[:, None] * HARMONIC_TILE
        + tl.arange(0, HARMONIC_TILE)
    )
    G = tl.load(
        moment_gradients + center * component_count + components,
        components >= 0,
        other=0.0,
    )
    first_type = tl.load(center_species + center).to(tl.int32) * element_count
    start, stop = tl.load(pair_offsets + center), tl.load(pair_offsets + center + 1)
    while start < stop:
        pairs = start + tl.arange(0, PAIR_TILE)
        mask = pairs < stop
        species = load_neighbor_species(atom_species, neighbor_indices, pairs, mask)
        x, y, z, r = load_geometry(pair_vectors, pairs, mask)
        f, df = _evaluate_splines(
            control_points,
            knot_count,
            function_count,
            knot_density,
            first_type + species,
            r,
            channels,
        )
        Y, dY_dx, dY_dy, dY_dz = _evaluate_harmonics(
            polar_polynomials, orders, x, y, z, HARMONIC_TILE, MAX_L
        )
        by_Y = add_product(tl.zeros_like(Y), f, G)
        by_r = add_product(tl.zeros_like(Y), df, G)
        dx = tl.sum(by_Y * dY_dx, axis=1, keep_dims=True) / r
        dy = tl.sum(by_Y * dY_dy, axis=1, keep_dims=True) / r
        dz = tl.sum(by_Y * dY_dz, axis=1, keep_dims=True) / r
        along_u = tl.sum(by_r * Y, axis=1, keep_dims=True) - (x * dx + y * dy + z * dz)
        axes = tl.arange(0, 4)[None, :]
        gradients = tl.where(
            axes == 0,
            along_u * x + dx,
            tl.where(axes == 1, along_u * y + dy, along_u * z + dz),
        )
        outputs = pair_gradients + 3 * pairs[:, None] + axes
        is_output = mask[:, None] & (axes < 3)
        if first_channel > 0:
            gradients += tl.load(outputs, is_output, other=0.0)
        tl.store(outputs, gradients, is_output)
        start += PAIR_TILE


@compile_kernel("control_points", "function_count")
def compute_pair_terms(
    center_species: tensor,
    pair_offsets: tensor,
    neighbor_indices: tensor,
    pair_vectors: tensor,
    atom_species: tensor,
    element_count: int,
    control_points: tensor,
    knot_count: int,
    function_count: int,
    knot_density: tensor,
    polar_polynomials: tensor,
    orders: tensor,
    radial: tensor,
    angular: tensor,
    harmonic_count: int,
    HARMONIC_TILE: tl.constexpr,
    MAX_L: tl.constexpr,
) -> None:
    center = tl.program_id(0)
    functions = tl.program_id(1) * CHANNEL_TILE + tl.arange(0, CHANNEL_TILE)
    harmonics = tl.arange(0, HARMONIC_TILE)[None, :]
    first_type = tl.load(center_species + center).to(tl.int32) * element_count
    start, stop = tl.load(pair_offsets + center), tl.load(pair_offsets + center + 1)
    while start < stop:
        pairs = start + tl.arange(0, PAIR_TILE)
        mask = pairs < stop
        species = load_neighbor_species(atom_species, neighbor_indices, pairs, mask)
        x, y, z, r = load_geometry(pair_vectors, pairs, mask)
        f, df = _evaluate_splines(
            control_points,
            knot_count,
            function_count,
            knot_density,
            first_type + species,
            r,
            functions,
        )
        radial_outputs = (
            radial + pairs[:, None] * 2 * function_count + functions[None, :]
        )
        is_function = mask[:, None] & (functions[None, :] < function_count)
        tl.store(radial_outputs, f, is_function)
        tl.store(radial_outputs + function_count, df, is_function)

        if tl.program_id(1) == 0:
            Y, dx, dy, dz = _evaluate_harmonics(
                polar_polynomials, orders, x, y, z, HARMONIC_TILE, MAX_L
            )
            along_u = x * dx + y * dy + z * dz
            outputs = angular + pairs[:, None] * 4 * harmonic_count + harmonics
            is_harmonic = mask[:, None] & (harmonics < harmonic_count)
            tl.store(outputs, Y, is_harmonic)
            tl.store(outputs + harmonic_count, (dx - along_u * x) / r, is_harmonic)
            tl.store(outputs + 2 * harmonic_count, (dy - along_u * y) / r, is_harmonic)
            tl.store(outputs + 3 * harmonic_count, (dz - along_u * z) / r, is_harmonic)
        start += PAIR_TILE


@compile_kernel()
def scatter_forces(
    pair_offsets: tensor,
    neighbor_indices: tensor,
    pair_vectors: tensor,
    pair_gradients: tensor,
    first_axes: tensor,
    second_axes: tensor,
    results: tensor,
) -> None:
    """Add to `results` (atom, 9): forces, then strain derivatives, in float64."""
    center = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, 16)[None, :]
    a, b = tl.load(first_axes + columns), tl.load(second_axes + columns)
    start, stop = tl.load(pair_offsets + center), tl.load(pair_offsets + center + 1)
    total = tl.zeros((PAIR_TILE, 16), tl.float64)
    while start < stop:
        pairs = start + tl.arange(0, PAIR_TILE)[:, None]
        mask = (pairs < stop) & (columns < 9)
        g_a = tl.load(pair_gradients + 3 * pairs + a, mask, other=0.0).to(tl.float64)
        g_b = tl.load(pair_gradients + 3 * pairs + b, mask, other=0.0).to(tl.float64)
        v_a = tl.load(pair_vectors + 3 * pairs + a, mask, other=0.0).to(tl.float64)
        v_b = tl.load(pair_vectors + 3 * pairs + b, mask, other=0.0).to(tl.float64)
        halves = 0.25 * (v_a * g_b + v_b * g_a)
        total += tl.where(columns < 3, g_a, halves)
        neighbors = tl.load(neighbor_indices + pairs, pairs < stop, other=0).to(
            tl.int64
        )
        tl.atomic_add(
            results + 9 * neighbors + columns,
            tl.where(columns < 3, -g_a, halves),
            mask,
            sem="relaxed",
        )
        start += PAIR_TILE
    center_total = tl.sum(total, axis=0, keep_dims=True)
    tl.atomic_add(
        results + 9 * center + columns, center_total, columns < 9, sem="relaxed"
    )
