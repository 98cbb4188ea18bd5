"""Predictions on labelled batches, and their RMSE and MAE."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnff.graph.batches import LabelledBatch
from nnff.graph.observables import Observables
from nnff.graph.residuals import compute_residuals
from nnff.models.potential import Potential
from nnff.models.prediction import PerAtomResults, predict_per_atom

QUANTITY_NAMES = "energy", "force", "stress"


@dataclass(frozen=True)
class Errors:
    """Pooled errors; None for a quantity that has no label.

    Energies are in eV/atom: each frame's error divided by its atom count. Forces (eV/Å)
    and stresses (eV/Å³) pool all components.
    """

    frames: int
    energy_rmse: float | None = None
    energy_mae: float | None = None
    force_rmse: float | None = None
    force_mae: float | None = None
    stress_rmse: float | None = None
    stress_mae: float | None = None


class FrameErrors(NamedTuple):
    """One value per frame; NaN where the frame lacks the label."""

    indices: np.ndarray  # (frame_count,) in the data set
    sample_weights: np.ndarray  # (frame_count,)
    energy_errors: np.ndarray  # (frame_count,) prediction - label, eV/atom
    force_rmse: np.ndarray  # (frame_count,) eV/Å
    stress_rmse: np.ndarray  # (frame_count,) eV/Å³


class BatchPrediction(NamedTuple):
    batch: LabelledBatch
    per_atom: PerAtomResults
    observables: Observables
    residuals: Observables  # as `compute_residuals` returns them

    def compute_frame_errors(self) -> FrameErrors:
        return FrameErrors(
            indices=self.batch.indices,
            sample_weights=self.batch.sample_weights,
            energy_errors=-self.residuals.energies,
            force_rmse=np.sqrt(self.batch.average_by_frame(self.residuals.forces**2)),
            stress_rmse=np.sqrt(np.mean(self.residuals.stresses**2, axis=1)),
        )


def predict_batch(potential: Potential, batch: LabelledBatch) -> BatchPrediction:
    per_atom = predict_per_atom(potential, batch.structures)
    observables = per_atom.sum_by_frame(batch.structures)
    residuals = compute_residuals(batch, observables)
    return BatchPrediction(batch, per_atom, observables, residuals)


def compute_errors(
    potential: Potential,
    batches: Iterable[LabelledBatch],
    callbacks: Sequence[Callable[[BatchPrediction], object]] = (),
) -> tuple[Errors, FrameErrors]:
    """Predict each batch once, pass it to each callback, and return the errors."""
    accumulator = ErrorAccumulator()
    frame_errors = [FrameErrors(np.empty(0, dtype=np.int64), *np.empty((4, 0)))]
    for batch in batches:
        prediction = predict_batch(potential, batch)
        accumulator.add_residuals(prediction.residuals)
        frame_errors.append(prediction.compute_frame_errors())
        for callback in callbacks:
            callback(prediction)
    columns = map(np.concatenate, zip(*frame_errors, strict=True))
    return accumulator.get_errors(), FrameErrors(*columns)


class ErrorAccumulator:
    """Sums residuals batch by batch, in constant memory."""

    def __init__(self) -> None:
        self.frame_count = 0
        # The label count, Σ|e| and Σe² of each quantity.
        self._sums = {name: np.zeros(3) for name in QUANTITY_NAMES}

    def add_residuals(self, residuals: Observables) -> None:
        self.frame_count += len(residuals.energies)
        for sums, values in zip(self._sums.values(), residuals, strict=True):
            labelled = values[~np.isnan(values)]
            sums += len(labelled), abs(labelled).sum(), np.square(labelled).sum()

    def get_errors(self) -> Errors:
        metrics = {}
        for name, sums in self._sums.items():
            label_count, absolute_sum, square_sum = sums.tolist()
            if label_count:
                metrics[f"{name}_rmse"] = (square_sum / label_count) ** 0.5
                metrics[f"{name}_mae"] = absolute_sum / label_count
        return Errors(self.frame_count, **metrics)


class GroupedErrorAccumulator:
    """Sums force residuals by element, and all residuals by `config_type`."""

    def __init__(self, elements: list[str]) -> None:
        self._by_element = {symbol: ErrorAccumulator() for symbol in elements}
        self._by_config_type: dict[str, ErrorAccumulator] = defaultdict(
            ErrorAccumulator
        )

    def add_prediction(self, prediction: BatchPrediction) -> None:
        batch, residuals = prediction.batch, prediction.residuals
        frame_indices = batch.structures.frame_indices
        for species, accumulator in enumerate(self._by_element.values()):
            atom_mask = batch.structures.species == species
            missing = np.full(len(np.unique(frame_indices[atom_mask])), np.nan)
            accumulator.add_residuals(
                Observables(missing, residuals.forces[atom_mask], missing)
            )
        for config_type in set(batch.config_types.tolist()) - {""}:
            frame_mask = batch.config_types == config_type
            self._by_config_type[config_type].add_residuals(
                Observables(
                    residuals.energies[frame_mask],
                    residuals.forces[frame_mask[frame_indices]],
                    residuals.stresses[frame_mask],
                )
            )

    def get_errors_by_element(self) -> dict[str, Errors]:
        return {
            symbol: accumulator.get_errors()
            for symbol, accumulator in self._by_element.items()
            if accumulator.frame_count
        }

    def get_errors_by_config_type(self) -> dict[str, Errors]:
        return {
            config_type: accumulator.get_errors()
            for config_type, accumulator in sorted(self._by_config_type.items())
        }
