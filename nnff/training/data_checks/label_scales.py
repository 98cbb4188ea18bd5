"""Detects labels with a wrong sign or unit.

The surrogate is fitted to the forces alone. If the labels are consistent, the energies
and stresses then have a slope of 1 against its predictions.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import null_space
from scipy.special import stdtrit

from nnff.data.composition import fit_reference_energies
from nnff.data.dataset import Dataset
from nnff.data.outliers import find_outliers
from nnff.training.data_checks.causes import (
    describe_causes,
    list_energy_causes,
    list_force_causes,
    list_shared_causes,
    list_stress_causes,
)
from nnff.training.data_checks.messages import (
    create_refusal,
    describe_frames,
    get_source_name,
)
from nnff.training.data_checks.stress_components import (
    MAX_STRESS_SLOPE,
    check_stress_order,
    check_stress_scales,
)
from nnff.training.data_checks.surrogate import (
    MIN_DISTINCT_FORCES,
    SurrogatePredictions,
    find_rescaled_frames,
)

FALSE_ALARM_PROBABILITY = 5e-4  # of one slope
MIN_DEGREES_OF_FREEDOM, MIN_RELIABLE_DEGREES_OF_FREEDOM = 3, 20
MAX_ATTENUATED_MISMATCH = 1.2  # factor from a known cause, for an unreliable slope
# The surrogate is biased. The accepted |log(energy slope)| is a constant, plus a
# multiple of the surrogate's relative force error.
ENERGY_TOLERANCE, ENERGY_TOLERANCE_PER_FORCE_ERROR = 0.25, 0.5
MIN_FORCE_CORRELATION = 0.7  # of the frames that the surrogate describes
MAX_FORCE_SLOPE = 2.0
OUTLIER_RATIO = 10.0
MAX_SIGN_SLOPE_ERROR = 0.4  # of the whole confidence interval from -1
MIN_PLACEHOLDER_FORCE = 0.3  # eV/Å; zeros may stand for those of a relaxed structure
MIN_PLACEHOLDER_STRESS = 1e-3  # eV/Å³; a smaller stress may be rounded to zero
MIN_STRESS_FRAMES, MAX_STRESS_FRAMES = 3, 40
MAX_SOURCE_COUNT = 8
MIN_RESCALED_FRAMES, MIN_RESCALED_FRACTION = 3, 0.05  # fewer are treated as outliers


class Slope(NamedTuple):
    value: float
    margin: float  # half the width of the confidence interval
    dof: int  # degrees of freedom

    @property
    def may_be_attenuated(self) -> bool:
        """Among few frames, an error of the surrogate can pull the slope toward 0."""
        is_moderate = -0.5 < self.value < 0 or 0.1 < self.value < 1
        return is_moderate and self.dof < MIN_RELIABLE_DEGREES_OF_FREEDOM

    def contradicts_unity(self, max_factor: float) -> bool:
        """Whether it is nonzero, and outside 1 / `max_factor` to `max_factor`."""
        if abs(self.value) <= self.margin:
            return False
        return (
            self.value + self.margin < 1 / max_factor
            or self.value - self.margin > max_factor
        )


def check_force_scales(dataset: Dataset, sample: SurrogatePredictions) -> None:
    """Refuse forces whose sign or unit differs between frames."""
    is_rescaled = find_rescaled_frames(
        sample.force_slopes, sample.force_correlations, sample.is_asymmetric
    )
    if is_rescaled.sum() >= max(
        MIN_RESCALED_FRAMES, MIN_RESCALED_FRACTION * len(is_rescaled)
    ):
        slope = np.quantile(sample.force_slopes[is_rescaled], 0.5, method="lower")
        raise create_refusal(
            f"The forces of {describe_frames(dataset, sample.indices[is_rescaled])} "
            f"are inconsistent with the other frames: they are {slope:.3g} times the "
            "forces that those imply. Give all forces the same sign (minus the "
            "gradient) and unit."
        )


def check_label_scales(
    dataset: Dataset,
    sample: SurrogatePredictions,
    fitted_label: str,
    has_energies: bool,
    has_stresses: bool,
) -> None:
    """Refuse energies or stresses that contradict the surrogate's `fitted_label`."""
    if fitted_label == "forces":
        # The forces of a symmetric cell do not determine its response to strain.
        is_described = sample.is_asymmetric | (sample.volumes == 1)
        if not is_described.any():
            _check_signs_of_small_cells(dataset, sample, has_energies, has_stresses)
            # Without strain, the forces determine all energy differences.
            cells = {dataset[index].cell.tobytes() for index in sample.indices}
            is_described |= len(cells) == 1
            has_stresses = False
        is_described &= sample.force_correlations > MIN_FORCE_CORRELATION
        is_described &= abs(np.log(abs(sample.force_slopes))) < np.log(MAX_FORCE_SLOPE)
        sample = sample.select_frames(is_described)
    elif fitted_label == "stress" and has_stresses:
        # Stresses determine the energy of a strain, but not that of a displacement.
        sample = sample.select_frames(~sample.is_asymmetric)
    else:
        return
    for source_name, frames in _iterate_sources(dataset, sample):
        energy_slope = _fit_energy_slope(frames) if has_energies else None
        stress_slope = None
        if fitted_label == "forces":
            force_error = np.sqrt(max(0, 1 - np.median(frames.force_correlations) ** 2))
            max_factor = np.exp(
                ENERGY_TOLERANCE + ENERGY_TOLERANCE_PER_FORCE_ERROR * force_error
            )
            stress_slope = _fit_stress_slope(frames) if has_stresses else None
        else:
            max_factor = MAX_STRESS_SLOPE

        if energy_slope and energy_slope.contradicts_unity(max_factor):
            label, slope = "energy differences", energy_slope
            causes = list_energy_causes(frames)
            if fitted_label == "stress":
                causes |= {c: 1 / s for c, s in list_stress_causes(frames).items()}
            elif (
                not stress_slope
                or stress_slope.contradicts_unity(max_factor)
                or abs(stress_slope.value) <= stress_slope.margin
            ):
                causes = list_force_causes() | causes
        elif stress_slope and stress_slope.contradicts_unity(MAX_STRESS_SLOPE):
            label, slope = "stresses", stress_slope
            causes = list_stress_causes(frames)
            causes |= list_shared_causes() if energy_slope else list_force_causes()
        else:
            if fitted_label == "forces" and has_stresses:
                check_stress_order(source_name, frames)
            continue
        if slope.may_be_attenuated and not describe_causes(
            slope.value, causes, MAX_ATTENUATED_MISMATCH
        ):
            continue
        raise create_refusal(
            f"{source_name}: the labels are inconsistent in sign or unit. The {label} "
            f"are {slope.value:.3g} times those implied by the {fitted_label}. "
            f"{describe_causes(slope.value, causes)}Convert the labels to eV, eV/Å "
            "and eV/Å³ with ASE's signs, or give --units."
        )
    if fitted_label == "forces" and has_stresses:
        check_stress_scales(dataset, sample)


def check_placeholders(
    dataset: Dataset,
    sample: SurrogatePredictions,
    has_energies: bool,
    has_stresses: bool,
) -> None:
    """Refuse exact zeros that stand for missing labels."""
    is_stressed = abs(sample.predicted_stresses).max(axis=1) > MIN_PLACEHOLDER_STRESS
    has_zero_forces = np.array(
        [
            (forces := dataset[index].forces) is not None and not forces.any()
            for index in sample.indices
        ]
    )
    is_displaced = sample.predicted_force_rms > MIN_PLACEHOLDER_FORCE
    min_count = max(MIN_RESCALED_FRAMES, MIN_RESCALED_FRACTION * len(sample.indices))
    for label, is_zero, cannot_be_zero in (
        ("forces", has_zero_forces, is_displaced),
        ("energy", sample.energies == 0, has_energies),
        ("stress", (sample.stresses == 0).all(axis=1), is_stressed & has_stresses),
    ):
        indices = sample.indices[is_zero]
        if np.sum(is_zero & cannot_be_zero & sample.is_asymmetric) >= min_count:
            raise create_refusal(
                f"The label {label} of {describe_frames(dataset, indices)} is exactly "
                "0, which is inconsistent with their structures. Remove it where it "
                f"was not computed, or give --{label}-key none."
            )


def _check_signs_of_small_cells(
    dataset: Dataset,
    sample: SurrogatePredictions,
    has_energies: bool,
    has_stresses: bool,
) -> None:
    """Their forces may leave any factor undetermined, so only -1 is evidence."""
    frames = sample.select_frames(
        (sample.atom_counts < MIN_DISTINCT_FORCES)
        & (sample.force_correlations > MIN_FORCE_CORRELATION)
    )
    for label, slope in (
        ("energy differences", has_energies and _fit_energy_slope(frames)),
        ("stresses", has_stresses and _fit_stress_slope(frames)),
    ):
        if slope and abs(slope.value + 1) + slope.margin < MAX_SIGN_SLOPE_ERROR:
            raise create_refusal(
                f"{get_source_name(dataset[frames.indices[0]])}: the labels are "
                f"inconsistent in sign. The {label} are {slope.value:.3g} times those "
                f"implied by the forces. Either they have the opposite sign, or the "
                "forces are gradients (multiply by -1)."
            )


def _iterate_sources(
    dataset: Dataset, sample: SurrogatePredictions
) -> Iterator[tuple[str, SurrogatePredictions]]:
    """Yield the frames of each of the largest files, then those of all files."""
    sources = np.array([get_source_name(dataset[index]) for index in sample.indices])
    names, counts = np.unique(sources, return_counts=True)
    for name in names[np.argsort(-counts)[:MAX_SOURCE_COUNT]]:
        yield name, sample.select_frames(sources == name)
    if len(names) > 1:
        yield f"{names[0]} and {len(names) - 1} more", sample


def _fit_energy_slope(frames: SurrogatePredictions) -> Slope | None:
    frames = frames.select_frames(~np.isnan(frames.energies))
    _, residuals = fit_reference_energies(frames.compositions, frames.energies)
    frames = frames.select_frames(
        ~find_outliers(abs(residuals), ratio=OUTLIER_RATIO, floor=0)
    )
    return _fit_slope(
        frames.energies,
        frames.predicted_energies,
        frames.energy_factors,
        nuisance_design=frames.compositions,
        atom_counts=frames.atom_counts,
    )


def _fit_stress_slope(frames: SurrogatePredictions) -> Slope | None:
    magnitudes = np.linalg.norm(frames.stresses, axis=1)
    is_used = ~np.isnan(magnitudes) & ~find_outliers(
        magnitudes, ratio=OUTLIER_RATIO, floor=0
    )
    frames = frames.select_frames(is_used & (is_used.cumsum() <= MAX_STRESS_FRAMES))
    if len(frames.indices) < MIN_STRESS_FRAMES:
        return None
    # Forces do not determine a constant pressure, which an incomplete basis set adds.
    pressure = np.array([[1], [1], [1], [0], [0], [0]])
    slope = _fit_slope(
        frames.stresses.ravel(),
        frames.predicted_stresses.ravel(),
        frames.stress_factors.reshape(-1, frames.stress_factors.shape[-1]),
        nuisance_design=np.kron(frames.compositions, pressure),
        atom_counts=frames.atom_counts.repeat(6),
    )
    # The surrogate's errors in the components of one frame are not independent.
    return slope and slope._replace(dof=len(frames.indices))


def _fit_slope(
    labels: np.ndarray,
    predictions: np.ndarray,
    covariance_factors: np.ndarray,
    nuisance_design: np.ndarray,
    atom_counts: np.ndarray,
) -> Slope | None:
    """Regress `labels` on `predictions` by generalized least squares.

    With y, x, R and Z the first four arguments:

        y = slope · x + Z μ + ε        cov(ε) = τ² (R Rᵀ + ρ / atom_count)

    R Rᵀ discounts the predictions that the fitted labels determine poorly, such as
    energy differences between phases. τ and ρ maximize the restricted likelihood.
    """
    if len(labels) <= MIN_DEGREES_OF_FREEDOM:
        return None
    row_scales = np.sqrt(atom_counts)
    contrasts = null_space(nuisance_design.T * row_scales, rcond=1e-8).T * row_scales
    dof = len(contrasts) - 1
    if dof < MIN_DEGREES_OF_FREEDOM:
        return None
    R = contrasts @ covariance_factors
    eigenvalues, eigenvectors = np.linalg.eigh(R @ R.T)
    x, y = (contrasts @ values @ eigenvectors for values in (predictions, labels))
    # Copies of one structure leave only rounding errors.
    if abs(x).max() <= 1e-6 * abs(predictions).max() or not y.any():
        return None

    variances = (
        eigenvalues.clip(min=0) / eigenvalues.max() + np.logspace(-7, 1, 17)[:, None]
    )
    information = (x * x / variances).sum(axis=1)
    slopes = (x * y / variances).sum(axis=1) / information
    misfits = ((y - slopes[:, None] * x) ** 2 / variances).sum(axis=1) + 1e-300
    deviances = (
        dof * np.log(misfits) + np.log(variances).sum(axis=1) + np.log(information)
    )
    best = deviances.argmin()
    standard_error = np.sqrt(misfits[best] / dof / information[best])
    return Slope(
        slopes[best], stdtrit(dof, 1 - FALSE_ALARM_PROBABILITY) * standard_error, dof
    )
