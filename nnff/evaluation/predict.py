"""`nnff.predict`: a model's results for each frame, as arrays and as a file."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from ase import Atoms

from nnff.data.dataset import Dataset
from nnff.data.frames import Frame
from nnff.data.options import ReadOptions
from nnff.data.reading import Sources, read_frames
from nnff.data.writing import write_frames
from nnff.errors import InputError
from nnff.evaluation.evaluate import FrameError, find_worst_frames
from nnff.evaluation.extrapolation import ExtrapolationReport
from nnff.evaluation.metrics import (
    BatchPrediction,
    Errors,
    FrameErrors,
    GroupedErrorAccumulator,
    compute_errors,
)
from nnff.graph.batches import BatchLoader
from nnff.hardware import choose_device
from nnff.model import Model, resolve_model
from nnff.models.potential import Potential
from nnff.models.prediction import iterate_descriptors
from nnff.progress import create_bar
from nnff.storage.files import PathLike
from nnff.storage.outputs import protect_output
from nnff.uncertainty.error_bars import Uncertainty, compute_calibrated_std


@dataclass(frozen=True, repr=False)
class Predictions:
    """Arrays have a row for each frame, and lists an array for each frame."""

    dataset: Dataset
    energies: np.ndarray  # (frame_count,) eV
    forces: list[np.ndarray]  # (atom_count, 3) eV/Å
    stresses: np.ndarray  # (frame_count, 6) eV/Å³; NaN without a periodic cell
    extrapolation_scores: list[np.ndarray]  # (atom_count,)
    energies_std: np.ndarray | None  # with `std=True`
    forces_std: list[np.ndarray] | None
    descriptors: list[np.ndarray] | None  # (atom_count, feature_count), if requested
    errors: Errors  # pooled over the labels that the data has
    frame_errors: FrameErrors
    errors_by_element: dict[str, Errors]
    errors_by_config_type: dict[str, Errors]

    def __len__(self) -> int:
        return len(self.energies)

    def __repr__(self) -> str:
        return f"<Predictions for {len(self):,} frames>"

    @property
    def energy_errors(self) -> np.ndarray:
        """(frame_count,) prediction - label in eV/atom; NaN where there is no label."""
        return self.frame_errors.energy_errors

    @property
    def force_errors(self) -> np.ndarray:
        """(frame_count,) the RMSE of each frame in eV/Å; NaN where it has no label."""
        return self.frame_errors.force_rmse

    @property
    def stress_errors(self) -> np.ndarray:
        """(frame_count,) the same in eV/Å³."""
        return self.frame_errors.stress_rmse

    def find_worst_frames(self, count: int = 5) -> tuple[FrameError, ...]:
        return find_worst_frames(self.dataset, self.frame_errors, count)

    def to_atoms(self) -> list[Atoms]:
        """Return the structures, with the predictions in place of the labels."""
        return [frame.to_atoms() for frame in self.iterate_frames()]

    def iterate_frames(self) -> Iterator[Frame]:
        for index, frame in enumerate(self.dataset):
            info = dict(frame.metadata.info)
            arrays = dict(frame.metadata.arrays)
            arrays["extrapolation_score"] = self.extrapolation_scores[index]
            if frame.energy is not None:
                info["energy_error"] = float(self.energies[index] - frame.energy)
            if frame.forces is not None:
                arrays["forces_error"] = self.forces[index] - frame.forces
            if self.energies_std is not None and self.forces_std is not None:
                info["energy_std"] = float(self.energies_std[index])
                arrays["forces_std"] = self.forces_std[index]
            if self.descriptors is not None:
                arrays["descriptors"] = self.descriptors[index]
            stress = self.stresses[index]
            yield replace(
                frame,
                energy=float(self.energies[index]),
                forces=self.forces[index],
                stress=None if np.isnan(stress).any() else stress,
                metadata=replace(frame.metadata, info=info, arrays=arrays),
            )


def predict(
    model: Model | PathLike,
    data: Sources,
    output: PathLike | None = None,
    *,
    std: bool = False,
    descriptors: bool = False,
    device: str = "auto",
    overwrite: bool = False,
    progress: bool | None = None,
    **read_options: str | None,
) -> Predictions:
    """Run `model` on `data`, whose labels are optional, and write frames to `output`.

    `std` adds error bars, and `descriptors` each atom's standardized invariants.
    `read_options` are the fields of `ReadOptions`, such as `energy_key`.
    """
    if output is not None and isinstance(data, Iterator):
        data = list(data)  # it may name the output
    with protect_output(output, "predict", inputs=[model, data], overwrite=overwrite):
        model = resolve_model(model)
        potential = model.create_potential(choose_device(device))
        if descriptors and not potential.descriptor_size:
            raise InputError(f"A model of the kind {model.kind} has no descriptors.")
        uncertainty = model.require_uncertainty() if std else None
        dataset = read_frames(data, ReadOptions(**read_options), labelled=False)
        predictions = _predict_frames(
            model, potential, dataset, uncertainty, descriptors, progress
        )
        if output is not None:
            write_frames(predictions.iterate_frames(), output)
    return predictions


def _predict_frames(
    model: Model,
    potential: Potential,
    dataset: Dataset,
    uncertainty: Uncertainty | None,
    has_descriptors: bool,
    progress: bool | None,
) -> Predictions:
    columns: dict[str, list[np.ndarray]] = {}

    def record_prediction(prediction: BatchPrediction) -> None:
        structures = prediction.batch.structures
        by_frame = {
            "energies": prediction.observables.energies,
            "stresses": prediction.observables.stresses,
        }
        by_atom = {
            "forces": prediction.per_atom.forces,
            "scores": prediction.per_atom.extrapolation_scores,
        }
        if uncertainty is not None:
            by_frame["energies_std"], by_atom["forces_std"] = compute_calibrated_std(
                potential, structures, uncertainty
            )
        if has_descriptors:
            chunks = [chunk for *_, chunk in iterate_descriptors(potential, structures)]
            by_atom["descriptors"] = torch.cat(chunks).cpu().numpy()
        for name, values in by_frame.items():
            columns.setdefault(name, []).extend(values)
        for name, values in by_atom.items():
            parts = np.split(values, structures.frame_offsets[1:])
            columns.setdefault(name, []).extend(parts)
        bar.update(len(structures.atom_counts))

    loader = BatchLoader(
        dataset, model.architecture.atomic_numbers, model.cutoff, cache_bytes=0
    )
    groups = GroupedErrorAccumulator(model.elements)
    report = ExtrapolationReport(potential)
    with create_bar(progress, total=len(dataset), unit=" frames") as bar:
        errors, frame_errors = compute_errors(
            potential,
            loader.iterate_batches(range(len(dataset))),
            [record_prediction, groups.add_prediction, report.add_prediction],
        )
    report.issue_warnings(dataset)
    stresses = np.array(columns["stresses"])
    stresses[[not (frame.pbc.any() and frame.volume) for frame in dataset]] = np.nan
    return Predictions(
        dataset=dataset,
        energies=np.array(columns["energies"]),
        forces=columns["forces"],
        stresses=stresses,
        extrapolation_scores=columns["scores"],
        energies_std=np.array(columns["energies_std"]) if uncertainty else None,
        forces_std=columns.get("forces_std"),
        descriptors=columns.get("descriptors"),
        errors=errors,
        frame_errors=frame_errors,
        errors_by_element=groups.get_errors_by_element(),
        errors_by_config_type=groups.get_errors_by_config_type(),
    )
