"""The radial basis of messages. Stored models depend on its formula."""

import numpy as np


def evaluate_message_basis(
    distances: np.ndarray, cutoff: float, term_count: int
) -> np.ndarray:
    """Return (…, term_count) sin(n π x) (1 - x⁴)² / r, with x = r / cutoff ≤ 1."""
    r = distances[..., None]
    x = np.minimum(r / cutoff, 1)
    return np.sin(np.pi * np.arange(1, term_count + 1) * x) * (1 - x**4) ** 2 / r
