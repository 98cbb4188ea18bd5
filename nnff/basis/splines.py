"""Functions of distance, all stored as uniform cubic B-splines.

A spline costs the same to evaluate whatever it was fitted to: polynomials, an
embedding network or a screened Coulomb potential.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

INTERVAL_COUNT = 256

_VALUES = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6
# BLENDING_MATRIX[k, d, j] multiplies t^k in derivative d of control point j's weight.
BLENDING_MATRIX = np.stack([_VALUES, np.diag([1, 2, 3], 1) @ _VALUES], axis=1)


class Splines(NamedTuple):
    """The last three control points are zero, so values vanish smoothly at `cutoff`."""

    control_points: Tensor  # (pair_type_count, interval_count + 3, function_count)
    cutoff: float  # Å


def compute_knots(cutoff: float) -> np.ndarray:
    """Return the distance of each control point, Å."""
    return np.arange(-1, INTERVAL_COUNT + 2) * (cutoff / INTERVAL_COUNT)


def compute_smoothstep(t: np.ndarray) -> np.ndarray:
    """Rise from 0 to 1 over 0 ≤ t ≤ 1, with two continuous derivatives."""
    t = t.clip(0, 1)
    return t**3 * (10 - 15 * t + 6 * t**2)
