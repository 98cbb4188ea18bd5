"""The fit of energies to composition, which gives one reference energy per element."""

import numpy as np
from scipy.linalg import orth
from scipy.optimize import least_squares

MIN_RESIDUAL_SCALE = 1e-3  # eV/atom


def fit_reference_energies(
    compositions: np.ndarray, energies: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the reference energies, and the residuals of the frames with an energy.

    `compositions` is (frame_count, element_count), in fractions of a frame's atoms.
    `energies` is (frame_count,) in eV/atom, and NaN where the label is missing. The fit
    is robust to outliers, and has minimum norm where it is underdetermined.
    """
    is_labelled = ~np.isnan(energies)
    compositions, energies = compositions[is_labelled], energies[is_labelled]
    if not len(energies):
        return np.zeros(compositions.shape[1]), energies
    # In a basis of the row space the solution is unique, and has minimum norm.
    basis = orth(compositions.T, rcond=1e-8)
    design = compositions @ basis
    coefficients = np.linalg.lstsq(design, energies)[0]

    # The convex loss approaches the median from any start. The Cauchy loss then
    # removes what pull the outliers still have.
    for loss in ("soft_l1", "soft_l1", "cauchy"):
        residuals = energies - design @ coefficients
        median_residual = np.median(np.abs(residuals))
        scale = 3 * median_residual if loss == "cauchy" else 0.1 * median_residual
        coefficients += least_squares(
            lambda step, target: design @ step - target,
            np.zeros_like(coefficients),
            jac=lambda step, target: design.copy(),  # SciPy rescales it in place
            args=(residuals,),
            loss=loss,
            f_scale=scale + MIN_RESIDUAL_SCALE,
        ).x
    return basis @ coefficients, energies - design @ coefficients
