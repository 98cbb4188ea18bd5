"""A linear pair potential, cheap enough to fit before training.

It is fitted to one label type, and predicts the others. Each pair type has a quadratic
B-spline in log r, which vanishes at the cutoff.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from ase.data import covalent_radii
from scipy import sparse
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.distance import cdist

from nnff.data.outliers import compute_typical_magnitude
from nnff.graph.batches import LabelledBatch
from nnff.graph.structures import StructureBatch
from nnff.training.statistics import compute_compositions

MAX_ELEMENT_CLASSES = 4  # further elements share splines with those of a similar radius
BASIS_SIZE = 20
MIN_DISTANCE, MAX_CUTOFF = 0.7, 5.5  # Å; the range of the splines
VOIGT_PAIRS = (0, 0), (1, 1), (2, 2), (1, 2), (0, 2), (0, 1)
RIDGE = 1e-6  # relative to the mean diagonal of the normal equations
DESCRIPTOR_WEIGHTS = 1.5 ** np.arange(BASIS_SIZE)  # about r⁻⁴: near neighbors dominate
MIN_FORCE_RMS = 1e-3  # eV/Å; smaller forces may be numerical noise
MIN_FITTED_FRACTION = 0.2  # of the frames that must have the fitted label
FIT_ITERATIONS = 4
DIFFERENCE_STEP = 0.01  # Å
MIN_DISTINCT_FORCES = 4
# Forces that correlate this well with the fit, but with a slope beyond this factor or a
# negative one, have another unit or sign.
MIN_FORCE_CORRELATION, MAX_FORCE_SLOPE = 0.8, 10.0


class DesignMatrices(NamedTuple):
    """Each is multiplied by the coefficients to give a prediction."""

    energies: np.ndarray  # (frame_count, feature_count), per atom
    forces: np.ndarray  # (atom_count, 3, feature_count)
    stresses: np.ndarray  # (frame_count, 6, feature_count)
    laplacians: np.ndarray  # (frame_count, feature_count) of the energy, per atom


class SurrogatePredictions(NamedTuple):
    """The labels and predictions of some frames. Missing labels are NaN."""

    indices: np.ndarray  # (frame_count,) in the data set
    atom_counts: np.ndarray
    volumes: np.ndarray  # Å³; 1 for a frame without a cell
    compositions: np.ndarray  # (frame_count, element_count) atomic fractions
    descriptors: np.ndarray  # (frame_count, feature_count) smoothed pair distribution
    energies: np.ndarray  # eV/atom
    predicted_energies: np.ndarray
    # Rows R such that R Rᵀ is proportional to the covariance of the predictions.
    energy_factors: np.ndarray  # (frame_count, feature_count)
    stresses: np.ndarray  # (frame_count, 6)
    predicted_stresses: np.ndarray
    stress_factors: np.ndarray  # (frame_count, 6, feature_count)
    force_slopes: np.ndarray  # of the labels against the predictions
    force_correlations: np.ndarray  # NaN for a frame without significant forces
    predicted_force_rms: np.ndarray
    laplacians: np.ndarray  # eV/Å² per atom
    is_asymmetric: np.ndarray  # whether its atoms have many distinct forces

    def select_frames(self, mask: np.ndarray) -> "SurrogatePredictions":
        return SurrogatePredictions(*(column[mask] for column in self))

    def compute_distances(self) -> np.ndarray:
        """Return the dissimilarity of each pair of frames.

        It is 0 for equal structures, and about 1 for unrelated ones.
        """
        norms = np.linalg.norm(self.descriptors, axis=1)
        distances = cdist(self.descriptors, self.descriptors)
        distances /= norms[:, None] + norms + 1e-300
        return distances + cdist(self.compositions, self.compositions, "cityblock") / 2


@dataclass(frozen=True)
class Surrogate:
    atomic_numbers: np.ndarray
    cutoff: float
    coefficients: np.ndarray
    covariance_factor: np.ndarray  # of the coefficients, up to a scale
    fitted_label: str  # "forces", "stress", or "" if neither is informative

    def predict_frames(self, batches: Iterable[LabelledBatch]) -> SurrogatePredictions:
        parts = map(self._predict_batch, batches)
        return SurrogatePredictions(*map(np.concatenate, zip(*parts, strict=True)))

    def _predict_batch(self, batch: LabelledBatch) -> SurrogatePredictions:
        structures = batch.structures
        design = compute_design_matrices(structures, self.atomic_numbers, self.cutoff)
        predicted_forces = design.forces @ self.coefficients
        slopes, correlations = _regress_forces(batch, predicted_forces)
        frame_count = len(batch.indices)
        distributions = design.energies.reshape(frame_count, -1, BASIS_SIZE)
        descriptors = gaussian_filter1d(
            distributions * DESCRIPTOR_WEIGHTS, 1, mode="constant"
        )
        return SurrogatePredictions(
            indices=batch.indices,
            atom_counts=structures.atom_counts,
            volumes=structures.volumes,
            compositions=compute_compositions(structures, len(self.atomic_numbers)),
            descriptors=descriptors.reshape(frame_count, -1),
            energies=batch.labels.energies / structures.atom_counts,
            predicted_energies=design.energies @ self.coefficients,
            energy_factors=design.energies @ self.covariance_factor,
            stresses=batch.labels.stresses,
            predicted_stresses=design.stresses @ self.coefficients,
            stress_factors=design.stresses @ self.covariance_factor,
            force_slopes=slopes,
            force_correlations=correlations,
            predicted_force_rms=np.sqrt(batch.average_by_frame(predicted_forces**2)),
            laplacians=design.laplacians @ self.coefficients,
            is_asymmetric=_find_asymmetric_frames(batch, predicted_forces),
        )


def fit_surrogate(
    batch: LabelledBatch, atomic_numbers: np.ndarray, cutoff: float
) -> Surrogate:
    """Fit the forces or, if they are missing or zero by symmetry, the stresses."""
    design = compute_design_matrices(batch.structures, atomic_numbers, cutoff)
    force_rms = np.sqrt(batch.average_by_frame(batch.labels.forces**2))
    stress_rms = np.sqrt(np.mean(batch.labels.stresses**2, axis=1))
    if np.mean(force_rms > MIN_FORCE_RMS) >= MIN_FITTED_FRACTION:
        fit = _fit_forces(batch, design.forces, force_rms)
        return Surrogate(atomic_numbers, cutoff, *fit, "forces")
    if np.mean(stress_rms > 0) >= MIN_FITTED_FRACTION:
        frame_scales = _compute_frame_scales(stress_rms, 0)
        fit = _solve_ridge(design.stresses, batch.labels.stresses, frame_scales)
        return Surrogate(atomic_numbers, cutoff, *fit, "stress")
    zeros = np.zeros(design.energies.shape[1])
    return Surrogate(atomic_numbers, cutoff, zeros, np.diag(zeros), "")


def compute_design_matrices(
    structures: StructureBatch, atomic_numbers: np.ndarray, cutoff: float
) -> DesignMatrices:
    cutoff = max(min(cutoff, MAX_CUTOFF), 2 * MIN_DISTANCE)
    distances = np.linalg.norm(structures.pair_vectors, axis=1).astype(float)
    pairs = np.flatnonzero(distances < cutoff)
    distances, centers = distances[pairs], structures.center_indices[pairs]
    directions = (structures.pair_vectors[pairs] / distances[:, None]).T

    pair_types = _classify_pairs(atomic_numbers)
    feature_count = (pair_types.max() + 1) * BASIS_SIZE
    neighbors = structures.neighbor_indices[pairs]
    offsets = (
        BASIS_SIZE
        * pair_types[structures.species[centers], structures.species[neighbors]]
    )
    values, derivatives = _evaluate_basis(distances, cutoff, offsets, feature_count)

    def sum_pairs(
        row_indices: np.ndarray,
        row_count: int,
        factors: np.ndarray,
        basis: sparse.csr_array,
    ) -> np.ndarray:
        """Sum factors · basis over the pairs of each of the ascending `row_indices`."""
        row_offsets = row_indices.searchsorted(np.arange(row_count + 1))
        summation = sparse.csr_array(
            (factors, np.arange(len(pairs)), row_offsets), shape=(row_count, len(pairs))
        )
        return (summation @ basis).toarray()

    # Each pair is listed twice, so it has half of the energy and of the virial.
    frames, frame_count = structures.frame_indices[centers], len(structures.atom_counts)
    energies = sum_pairs(
        frames, frame_count, 0.5 / structures.atom_counts[frames], values
    )
    forces = [
        sum_pairs(centers, len(structures.species), direction, derivatives)
        for direction in directions
    ]
    lengths = 0.5 * distances / structures.volumes[frames]
    stresses = [
        sum_pairs(
            frames, frame_count, lengths * directions[a] * directions[b], derivatives
        )
        for a, b in VOIGT_PAIRS
    ]
    # The Laplacian of φ(r) is φ'' + 2 φ' / r.
    _, outer_derivatives = _evaluate_basis(
        np.minimum(distances + DIFFERENCE_STEP, cutoff), cutoff, offsets, feature_count
    )
    per_atom = 1 / structures.atom_counts[frames]
    laplacians = sum_pairs(
        frames, frame_count, per_atom / DIFFERENCE_STEP, outer_derivatives
    ) + sum_pairs(
        frames,
        frame_count,
        per_atom * (2 / distances - 1 / DIFFERENCE_STEP),
        derivatives,
    )
    return DesignMatrices(
        energies, np.stack(forces, axis=1), np.stack(stresses, axis=1), laplacians
    )


def find_rescaled_frames(
    slopes: np.ndarray, correlations: np.ndarray, is_asymmetric: np.ndarray
) -> np.ndarray:
    """Return a mask of the frames whose forces differ from the fit in sign or unit.

    The few distinct forces of a dimer or a symmetric cell correlate by chance.
    """
    has_other_scale = (slopes < 1 / MAX_FORCE_SLOPE) | (slopes > MAX_FORCE_SLOPE)
    return (abs(correlations) > MIN_FORCE_CORRELATION) & has_other_scale & is_asymmetric


def _fit_forces(
    batch: LabelledBatch, design: np.ndarray, force_rms: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit the forces, correcting frames whose sign or unit differs from the others."""
    frame_indices, factors = batch.structures.frame_indices, np.ones(len(force_rms))
    for iteration in range(FIT_ITERATIONS):
        frame_scales = _compute_frame_scales(force_rms / abs(factors), MIN_FORCE_RMS)
        labels = batch.labels.forces / factors[frame_indices, None]
        coefficients, factor = _solve_ridge(design, labels, frame_scales[frame_indices])
        predicted = design @ coefficients
        slopes, correlations = _regress_forces(batch, predicted)
        if iteration == 0 and np.mean(abs(correlations) > MIN_FORCE_CORRELATION) < 0.5:
            # Frames of opposite signs may have cancelled each other.
            predicted = design @ _fit_unsigned_direction(batch, design, factor)
            slopes, correlations = _regress_forces(batch, predicted)
        is_asymmetric = _find_asymmetric_frames(batch, predicted)
        is_correlated = is_asymmetric & (abs(correlations) > MIN_FORCE_CORRELATION)
        if not is_correlated.any():
            break
        slopes /= np.quantile(slopes[is_correlated], 0.5, method="higher")
        is_rescaled = find_rescaled_frames(slopes, correlations, is_asymmetric)
        if not is_rescaled.any() and (factors == 1).all():
            break
        factors = np.where(is_rescaled, slopes, 1)
    return coefficients, factor


def _fit_unsigned_direction(
    batch: LabelledBatch, design: np.ndarray, covariance_factor: np.ndarray
) -> np.ndarray:
    """Return the coefficients, up to a scale, that fit each frame with any sign."""
    products = np.einsum("ax,axf->af", np.nan_to_num(batch.labels.forces), design)
    gradients = (
        np.add.reduceat(products, batch.structures.frame_offsets) @ covariance_factor
    )
    gradients /= np.linalg.norm(gradients, axis=1, keepdims=True) + 1e-300
    return covariance_factor @ np.linalg.svd(gradients, full_matrices=False).Vh[0]


def _compute_frame_scales(label_rms: np.ndarray, min_rms: float) -> np.ndarray:
    """Return row scales that keep frames with large labels from dominating the fit."""
    typical_rms = compute_typical_magnitude(label_rms[label_rms > min_rms])
    return np.nan_to_num(1 / np.maximum(label_rms, typical_rms))


def _solve_ridge(
    design: np.ndarray, labels: np.ndarray, scales: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients and a factor of their covariance.

    `design` is (n, components, features), and `scales` (n,) multiply its rows.
    """
    rows = (design * scales[:, None, None]).reshape(-1, design.shape[-1])
    gram = rows.T @ rows
    gram[np.diag_indices_from(gram)] += RIDGE * gram.diagonal().mean() + 1e-100
    factor = np.linalg.inv(np.linalg.cholesky(gram)).T
    gradient = np.nan_to_num(labels * scales[:, None]).ravel() @ rows
    return factor @ (gradient @ factor), factor


def _regress_forces(
    batch: LabelledBatch, predicted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each frame's slope and correlation of force labels with `predicted`."""
    label_squares = batch.average_by_frame(batch.labels.forces**2)
    predicted_squares = batch.average_by_frame(predicted**2)
    products = batch.average_by_frame(batch.labels.forces * predicted)
    is_significant = (label_squares > MIN_FORCE_RMS**2) & (predicted_squares > 0)
    predicted_squares[~is_significant] = np.nan
    return products / predicted_squares, products / np.sqrt(
        label_squares * predicted_squares
    )


def _find_asymmetric_frames(batch: LabelledBatch, predicted: np.ndarray) -> np.ndarray:
    """Return a mask of the frames with many distinct predicted force magnitudes."""
    frame_ends = batch.structures.atom_counts.cumsum()
    is_asymmetric = []
    for norms in np.split(np.linalg.norm(predicted, axis=1), frame_ends[:-1]):
        resolution = 0.05 * norms.max() / len(norms)
        distinct_count = np.sum(np.diff(np.sort(norms), prepend=0) > resolution)
        is_asymmetric.append(distinct_count >= max(MIN_DISTINCT_FORCES, len(norms) / 3))
    return np.array(is_asymmetric)


def _classify_pairs(atomic_numbers: np.ndarray) -> np.ndarray:
    """Return the (element_count, element_count) index of each spline."""
    radius_ranks = covalent_radii[atomic_numbers].argsort(kind="stable").argsort()
    class_count = min(len(atomic_numbers), MAX_ELEMENT_CLASSES)
    classes = radius_ranks * class_count // len(atomic_numbers)
    high, low = np.maximum.outer(classes, classes), np.minimum.outer(classes, classes)
    return high * (high + 1) // 2 + low


def _evaluate_basis(
    distances: np.ndarray, cutoff: float, column_offsets: np.ndarray, column_count: int
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Return the basis functions and their derivatives, as (pairs, column_count)."""
    spacing = np.log(cutoff / MIN_DISTANCE) / BASIS_SIZE
    # The coordinate runs inward from the cutoff. Interval k has functions k-2 to k.
    coordinates = (np.log(cutoff / distances) / spacing).clip(max=BASIS_SIZE - 1e-9)
    intervals = coordinates.astype(int)
    t = coordinates - intervals
    functions = intervals[:, None] + np.arange(-2, 1)
    columns = (column_offsets[:, None] + functions.clip(min=0)).ravel()

    def assemble_matrix(*entries: np.ndarray) -> sparse.csr_array:
        values = np.where(functions >= 0, np.column_stack(entries), 0).ravel()
        row_offsets = np.arange(0, len(values) + 1, 3)
        return sparse.csr_array(
            (values, columns, row_offsets), shape=(len(t), column_count)
        )

    chain_factor = -1 / (spacing * distances)
    return (
        assemble_matrix((1 - t) ** 2 / 2, 0.5 + t * (1 - t), t**2 / 2),
        assemble_matrix(
            chain_factor * (t - 1), chain_factor * (1 - 2 * t), chain_factor * t
        ),
    )
