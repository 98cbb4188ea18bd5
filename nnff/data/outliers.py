"""Values that are far larger than is typical of their data set."""

import numpy as np

TYPICAL_QUANTILE = 0.8  # ignores both wrong frames and frames at rest


def compute_typical_magnitude(values: np.ndarray) -> float:
    """Return an upper quantile of the `values` that are not NaN, or 0 if none is."""
    known = values[~np.isnan(values)]
    if not len(known):
        return 0.0
    return float(np.quantile(known, TYPICAL_QUANTILE, method="nearest"))


def find_outliers(values: np.ndarray, *, ratio: float, floor: float) -> np.ndarray:
    """Return a mask of the `values` above both `floor` and `ratio` times typical."""
    return values > max(ratio * compute_typical_magnitude(values), floor)
