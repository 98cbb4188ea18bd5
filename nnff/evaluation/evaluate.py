"""`nnff.evaluate`: a model's errors on labelled frames, and the quality of its std."""

from dataclasses import asdict, dataclass, field

import numpy as np

from nnff.data.dataset import Dataset
from nnff.data.options import ReadOptions
from nnff.data.reading import Sources, read_frames
from nnff.evaluation.extrapolation import ExtrapolationReport
from nnff.evaluation.metrics import (
    BatchPrediction,
    Errors,
    FrameErrors,
    GroupedErrorAccumulator,
    compute_errors,
    predict_batch,
)
from nnff.evaluation.plots import ParityPlot, check_plot_path
from nnff.graph.batches import BatchLoader, LabelledBatch
from nnff.hardware import choose_device
from nnff.model import Model, resolve_model
from nnff.models.potential import Potential
from nnff.progress import create_bar
from nnff.storage.files import PathLike
from nnff.storage.outputs import protect_output
from nnff.uncertainty.error_bars import Uncertainty, compute_calibrated_std

COVERAGE_ATOM_COUNT = 6_000  # size of the random sample on which std is checked
WORST_FRAME_COUNT = 5


@dataclass(frozen=True)
class Calibration:
    """How the model's standard deviations compare with its errors."""

    forces_within_two_deviations: float | None  # a fraction; 0.95 is ideal
    energies_within_two_deviations: float | None
    rank_correlation: float | None  # Spearman, of frames' RMS force std and error


@dataclass(frozen=True)
class FrameError:
    index: int  # in the data, from 0
    source_location: str
    energy_error: float | None  # prediction - label, eV/atom
    force_rmse: float | None  # eV/Å


@dataclass(frozen=True)
class Evaluation(Errors):
    by_element: dict[str, Errors] = field(default_factory=dict, repr=False)  # forces
    by_config_type: dict[str, Errors] = field(default_factory=dict, repr=False)
    worst_frames: tuple[FrameError, ...] = field(default=(), repr=False)
    calibration: Calibration | None = field(default=None, repr=False)
    extrapolating_frames: int = field(default=0, repr=False)  # with a high score
    notes: tuple[str, ...] = field(default=(), repr=False)


def evaluate(
    model: Model | PathLike,
    data: Sources,
    *,
    plot: PathLike | None = None,
    device: str = "auto",
    overwrite: bool = False,
    progress: bool | None = None,
    **read_options: str | None,
) -> Evaluation:
    """Return the errors of `model` on `data`, and write a parity plot to `plot`.

    `read_options` are the fields of `ReadOptions`, such as `energy_key`.
    """
    if plot is not None:
        check_plot_path(plot)
    with protect_output(plot, "eval", inputs=[model, data], overwrite=overwrite):
        model = resolve_model(model)
        dataset = read_frames(data, ReadOptions(**read_options))
        potential = model.create_potential(choose_device(device))
        loader = BatchLoader(
            dataset, model.architecture.atomic_numbers, model.cutoff, cache_bytes=0
        )
        groups, parity_plot = GroupedErrorAccumulator(model.elements), ParityPlot()
        report = ExtrapolationReport(potential)

        def record_prediction(prediction: BatchPrediction) -> None:
            groups.add_prediction(prediction)
            report.add_prediction(prediction)
            if plot is not None:
                parity_plot.add_prediction("", prediction)
            bar.update(len(prediction.batch.indices))

        with create_bar(progress, total=len(dataset), unit=" frames") as bar:
            batches = loader.iterate_batches(range(len(dataset)))
            errors, frame_errors = compute_errors(
                potential, batches, [record_prediction]
            )
        if plot is not None:
            parity_plot.draw(plot)
    report.issue_warnings(dataset)

    calibration = None
    if model.uncertainty is not None:
        shuffled = np.random.default_rng(0).permutation(len(dataset))
        sample = next(loader.iterate_batches(shuffled, COVERAGE_ATOM_COUNT))
        calibration = _compute_calibration(potential, sample, model.uncertainty)
    return Evaluation(
        **asdict(errors),
        by_element=groups.get_errors_by_element(),
        by_config_type=groups.get_errors_by_config_type(),
        worst_frames=find_worst_frames(dataset, frame_errors, WORST_FRAME_COUNT),
        calibration=calibration,
        extrapolating_frames=len(report.high_scores),
        notes=dataset.notes,
    )


def find_worst_frames(
    dataset: Dataset, errors: FrameErrors, count: int
) -> tuple[FrameError, ...]:
    """Rank frames by the larger of their energy and force errors, each over its median.

    Frames that have neither label are left out.
    """
    severities = np.full(len(errors.indices), np.nan)
    for magnitudes in abs(errors.energy_errors), errors.force_rmse:
        if np.isfinite(magnitudes).any():
            median = np.median(magnitudes[np.isfinite(magnitudes)])
            severities = np.fmax(severities, magnitudes / max(median, 1e-6))
    order = np.argsort(-severities, kind="stable")[:count]  # NaN sorts last
    return tuple(
        FrameError(
            index=int(errors.indices[row]),
            source_location=dataset[int(errors.indices[row])].source_location,
            energy_error=_convert_to_optional(errors.energy_errors[row]),
            force_rmse=_convert_to_optional(errors.force_rmse[row]),
        )
        for row in order
        if not np.isnan(severities[row])
    )


def _convert_to_optional(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def _compute_calibration(
    potential: Potential, batch: LabelledBatch, uncertainty: Uncertainty
) -> Calibration:
    residuals = predict_batch(potential, batch).residuals
    energy_std, forces_std = compute_calibrated_std(
        potential, batch.structures, uncertainty
    )
    return Calibration(
        forces_within_two_deviations=_compute_coverage(residuals.forces, forces_std),
        energies_within_two_deviations=_compute_coverage(
            residuals.energies, energy_std / batch.structures.atom_counts
        ),
        rank_correlation=compute_rank_correlation(
            batch.average_by_frame(residuals.forces**2),
            batch.average_by_frame(forces_std**2),
        ),
    )


def _compute_coverage(residuals: np.ndarray, std: np.ndarray) -> float | None:
    """Return the fraction of labelled `residuals` that lie within two `std`."""
    is_labelled = ~np.isnan(residuals)
    if not is_labelled.any():
        return None
    return float((abs(residuals) <= 2 * std)[is_labelled].mean())


def compute_rank_correlation(errors: np.ndarray, std: np.ndarray) -> float | None:
    """Return Spearman's coefficient over the labelled frames, where it is defined."""
    is_labelled = ~np.isnan(errors)
    errors, std = errors[is_labelled], std[is_labelled]
    if len(errors) < 3 or (errors == errors[0]).all() or (std == std[0]).all():
        return None
    return float(np.corrcoef(_compute_ranks(errors), _compute_ranks(std))[0, 1])


def _compute_ranks(values: np.ndarray) -> np.ndarray:
    """Average the ranks of ties. `scipy.stats` would take half a second to import."""
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[groups]
