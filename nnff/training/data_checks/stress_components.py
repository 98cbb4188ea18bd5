"""Detects stresses whose components are out of order, or wrong in only some frames.

Only the deviatoric part is compared, since forces do not determine a constant pressure.
"""

import numpy as np

from nnff.data.dataset import Dataset
from nnff.training.data_checks.causes import describe_causes, list_stress_causes
from nnff.training.data_checks.messages import create_refusal, describe_frames
from nnff.training.data_checks.surrogate import SurrogatePredictions

MAX_STRESS_SLOPE = 4.0  # the smallest unit error of a stress is a factor of about 10
MIN_CORRELATION = 0.9  # of a frame's stress with the surrogate's
MIN_CORRELATED_FRACTION = 0.5  # of the frames, for the surrogate to be trusted
MIN_RESCALED_FRAMES, MIN_RESCALED_FRACTION = 3, 0.1  # fewer correlate by chance
MIN_REORDERED_FRAMES = 6
MAX_MISFIT_RATIO = 0.3  # of another order of the components to the Voigt order
VOIGT_ORDER = "xx yy zz yz xz xy"
OTHER_ORDERS = (
    "xx yy zz xy yz xz",  # VASP
    "xx yy zz xy xz yz",  # LAMMPS
    "xx xy xz yy yz zz",
    "xx xy yy xz yz zz",
)


def check_stress_order(source_name: str, frames: SurrogatePredictions) -> None:
    """Refuse stresses that match the forces far better in another order."""
    frames = _select_stressed_frames(frames)
    if len(frames.indices) < MIN_REORDERED_FRAMES:
        return

    def compute_misfit(order: str) -> float:
        columns = [order.split().index(name) for name in VOIGT_ORDER.split()]
        _, correlations = _regress_stresses(frames, frames.stresses[:, columns])
        return float(np.mean(1 - abs(correlations)))

    best_order = min(OTHER_ORDERS, key=compute_misfit)
    max_misfit = MAX_MISFIT_RATIO * compute_misfit(VOIGT_ORDER)
    if compute_misfit(best_order) < min(max_misfit, 1 - MIN_CORRELATION):
        raise create_refusal(
            f"{source_name}: the stresses are inconsistent with the forces. Their six "
            f"components are probably in the order {best_order}. Write them in the "
            f"Voigt order {VOIGT_ORDER}, or as nine components."
        )


def check_stress_scales(dataset: Dataset, frames: SurrogatePredictions) -> None:
    """Refuse stresses whose sign or unit contradicts the forces in some frames."""
    frames = _select_stressed_frames(frames)
    slopes, correlations = _regress_stresses(frames, frames.stresses)
    is_correlated = abs(correlations) > MIN_CORRELATION
    is_rescaled = is_correlated & (
        (slopes < 1 / MAX_STRESS_SLOPE) | (slopes > MAX_STRESS_SLOPE)
    )
    min_count = max(MIN_RESCALED_FRAMES, MIN_RESCALED_FRACTION * len(slopes))
    if is_rescaled.sum() < min_count or is_correlated.mean() < MIN_CORRELATED_FRACTION:
        return
    slope = np.quantile(slopes[is_rescaled], 0.5, method="lower")
    # A biased surrogate gives an arbitrary factor, and agrees with no frame.
    causes = describe_causes(slope, list_stress_causes(frames))
    if not causes or np.sum(is_correlated & ~is_rescaled) < MIN_RESCALED_FRAMES:
        return
    raise create_refusal(
        f"The stresses of {describe_frames(dataset, frames.indices[is_rescaled])} are "
        f"inconsistent in sign or unit: they are {slope:.3g} times those implied by "
        f"the forces. {causes}Convert them to eV/Å³, positive under tension."
    )


def _select_stressed_frames(frames: SurrogatePredictions) -> SurrogatePredictions:
    return frames.select_frames(np.nan_to_num(frames.stresses).any(axis=1))


def _regress_stresses(
    frames: SurrogatePredictions, stresses: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each frame's slope and correlation of `stresses` with the predictions."""
    labels, predictions = map(_get_deviator, (stresses, frames.predicted_stresses))
    products = np.vecdot(labels, predictions)
    label_norms = np.linalg.norm(labels, axis=1) + 1e-100
    predicted_norms = np.linalg.norm(predictions, axis=1) + 1e-100
    return products / predicted_norms**2, products / (label_norms * predicted_norms)


def _get_deviator(stresses: np.ndarray) -> np.ndarray:
    """Return (frame_count, 6) vectors with the Frobenius norm of the traceless part."""
    normal, shear = stresses[:, :3], stresses[:, 3:]
    return np.hstack([normal - normal.mean(axis=1, keepdims=True), np.sqrt(2) * shear])
