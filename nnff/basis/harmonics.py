"""Real spherical harmonics: the components of traceless tensor powers of a direction.

They are indexed Y[l² + l + m], and scaled so that contracting two tensors of angular
momentum l gives a Legendre polynomial: Σ_m Y_lm(u) Y_lm(v) = P_l(u·v).
"""

import math
from functools import cache

import numpy as np


@cache
def compute_recurrence_coefficients(max_l: int) -> np.ndarray:
    """Return (a, b), each indexed [l, m], for angular momenta up to `max_l`.

    Y_l,m and Y_l,-m are Q_lm(z) times the real and imaginary part of (x + iy)^m:

        Q_mm = a_mm        Q_lm = a_lm z Q_l-1,m - b_lm Q_l-2,m
    """
    coefficients = np.zeros((2, max_l + 1, max_l + 1))
    a, b = coefficients
    for m in range(max_l + 1):
        a[m, m] = 1 if m < 2 else a[m - 1, m - 1] * math.sqrt(1 - 0.5 / m)
        for l in range(m + 1, max_l + 1):
            a[l, m] = (2 * l - 1) / math.sqrt(l**2 - m**2)
            b[l, m] = math.sqrt(((l - 1) ** 2 - m**2) / (l**2 - m**2))
    return coefficients


@cache
def compute_polar_polynomials(max_l: int) -> np.ndarray:
    """Return the coefficients of Q_lm(z), indexed [l, m, power of z]."""
    a, b = compute_recurrence_coefficients(max_l)
    Q = np.zeros((max_l + 1,) * 3)
    for m in range(max_l + 1):
        Q[m, m, 0] = a[m, m]
        for l in range(m + 1, max_l + 1):
            Q[l, m] = a[l, m] * np.roll(Q[l - 1, m], 1) - b[l, m] * Q[l - 2, m]
    return Q


@cache
def compute_monomial_expansion(max_l: int) -> tuple[np.ndarray, np.ndarray]:
    """Return exponents (monomial_count, 3) and coefficients (monomial_count, 4, Y).

    The four polynomials are Y and its derivatives with respect to x, y and z.
    """
    Q = compute_polar_polynomials(max_l)
    values = np.zeros((max_l + 1, max_l + 1, max_l + 1, (max_l + 1) ** 2))
    for m in range(max_l + 1):
        for l in range(m, max_l + 1):
            for k in range(m + 1):  # the binomial terms of (x + iy)^m
                binomial = math.comb(m, k) * (-1) ** (k // 2)
                values[m - k, k, :, l * l + l + (-m if k % 2 else m)] = (
                    binomial * Q[l, m]
                )
    exponents = np.indices(values.shape[:3])
    derivatives = [
        np.roll(values * exponents[axis, ..., None], -1, axis=axis) for axis in range(3)
    ]
    is_used = exponents.sum(axis=0) <= max_l
    return exponents[:, is_used].T, np.stack([values, *derivatives], axis=3)[is_used]


@cache
def compute_coupling(first_l: int, second_l: int, output_l: int) -> np.ndarray:
    """Return C[i, j, k], which contracts two tensors to a traceless one of `output_l`.

    It is the Gaunt integral of three harmonics, scaled so that independent components
    of unit variance couple to components of unit variance.
    """
    angular_momenta = first_l, second_l, output_l
    degree = sum(angular_momenta)
    # This quadrature is exact for polynomials of that degree.
    z, quadrature_weights = np.polynomial.legendre.leggauss(degree // 2 + 1)
    angles = np.linspace(0, 2 * np.pi, degree + 1, endpoint=False)[:, None]
    xy = np.sqrt(1 - z**2) * np.exp(1j * angles)
    points = np.stack(np.broadcast_arrays(xy.real, xy.imag, z), axis=-1)
    exponents, coefficients = compute_monomial_expansion(max(angular_momenta))
    Y = (points[..., None, :] ** exponents).prod(axis=-1) @ coefficients[:, 0]
    factors = (Y[..., l * l : (l + 1) ** 2] for l in angular_momenta)
    integrals = np.einsum("z,azi,azj,azk->ijk", quadrature_weights, *factors)
    integrals *= math.sqrt(2 * output_l + 1) / np.linalg.norm(integrals)
    return np.where(abs(integrals) > 1e-9, integrals, 0)
