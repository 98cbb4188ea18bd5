"""A model that follows a growing set of labels, with its `Posterior` kept in memory."""

from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple

import numpy as np

from nnff.active_learning import refitting
from nnff.active_learning.capacity import GROWTH_STEPS, Capacity
from nnff.config import Settings
from nnff.data.dataset import Dataset
from nnff.data.frames import Frame
from nnff.data.neighbors import find_min_pair_distances
from nnff.errors import DivergenceError
from nnff.evaluation.metrics import Errors, compute_errors
from nnff.graph.batches import BatchLoader
from nnff.graph.structures import StructureBatch
from nnff.hardware import choose_device
from nnff.model import Model
from nnff.models.guard.blending import BlendingGuard
from nnff.training.stored_frames import store_frames
from nnff.training.trainers.ekf import compute_pass_weight
from nnff.training.warm_start import count_added_atoms
from nnff.uncertainty.error_bars import Uncertainty
from nnff.uncertainty.extrapolation.guard_fitting import fit_guard
from nnff.uncertainty.posterior import Posterior

UPDATE_PASS_COUNT = 3  # linearizations of a new frame
# After an update has failed, a refit needs only this factor more labelled atoms.
EARLY_REFIT_GROWTH = 1.2
# An update has failed if its force RMSE stays above both of these multiples: of the
# training RMSE, and of the typical force.
MAX_UPDATE_RMSE_RATIO, MAX_UPDATE_RELATIVE_RMSE = 3.0, 0.02
# A larger model is tried once the force MAE of fresh frames is below this multiple of
# the training MAE, and adopted if it lowers theirs to this fraction. Fresh frames are
# the hardest ones found, and a few of their atoms would dominate an RMSE.
MAX_UNDERFIT_RATIO, MAX_GROWN_MAE_RATIO = 5.0, 0.9
CALIBRATION_FRAME_COUNT = 6  # of the latest frames, which scale the error bars


class FreshErrors(NamedTuple):
    """The errors of frames before the model has learned from them."""

    errors: Errors
    force_rms: float  # of their labels, eV/Å


@dataclass
class LearnerState:
    """What a saved model's record needs for learning to continue from it."""

    frame_count: int = 0  # the length of the prefix of the frames that is learned
    # Of fresh frames: their force RMSE over the RMS of their raw std.
    std_ratios: list[float] = field(default_factory=list)


class Learner:
    """Updates the filter with each new frame, and refits as the frames outgrow it.

    The radial basis, the feature scales and the size of a model come from the frames
    that it was initialized on. Refits at geometric intervals renew them, at a total
    cost proportional to that of the last one.
    """

    def __init__(
        self,
        settings: Settings,
        schedule: refitting.RefitSchedule,
        saved_model: Model | None = None,
    ) -> None:
        self._schedule = schedule
        self._settings = settings.with_values(valid_fraction=0.0)
        self._device = choose_device(settings.device)
        self._model: Model | None = None
        self.state = LearnerState()
        if saved_model is None or "learning" not in saved_model.record:
            return
        if saved_model.read_covariance() is not None:
            self.state = LearnerState(**saved_model.record["learning"])
            self._set_model(saved_model)

    @property
    def has_model(self) -> bool:
        return self._model is not None

    @property
    def model(self) -> Model:
        assert self._model is not None
        return self._model

    @property
    def capacity(self) -> Capacity:
        return Capacity.from_model(self.model, self._settings)

    @property
    def training_force_rmse(self) -> float:
        """At the last refit, eV/Å. It estimates what the model cannot represent."""
        return self.model.record["training"]["force_rmse"] or 0.0

    @property
    def _training_force_mae(self) -> float:
        return self.model.record["training"]["force_mae"] or 0.0

    @property
    def std_scale(self) -> float:
        """The factor from the raw std to the error of a fresh frame."""
        ratios = np.clip(self.state.std_ratios or [1.0], 1, None)
        return float(np.exp(np.log(ratios).mean()))

    def knows_elements(self, atomic_numbers: np.ndarray) -> bool:
        return self.has_model and bool(
            np.isin(atomic_numbers, self.model.architecture.atomic_numbers).all()
        )

    def create_loader(self, frames: Dataset | list[Frame]) -> BatchLoader:
        architecture = self.model.architecture
        return BatchLoader(frames, architecture.atomic_numbers, architecture.cutoff)

    def compute_std(self, structures: StructureBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return the part of the error bars that more labels would remove."""
        energy_std, force_std = self.posterior.predict_std(structures)
        return self.std_scale * energy_std, self.std_scale * force_std

    def select_frames(self, candidates: list[Frame], count: int) -> list[int]:
        return self.posterior.select_frames(self.create_loader(candidates), count)

    def learn_frames(self, frames: Dataset) -> FreshErrors | None:
        """Learn those of `frames` that follow the ones of the previous call.

        Return their errors before that, if the model could predict them.
        """
        indices = np.arange(self.state.frame_count, len(frames))
        if not len(indices):
            return None
        if not self.knows_elements(np.array(frames.elements)):
            self._refit_model(frames)
            return None
        loader = self.create_loader(frames)
        fresh = self._measure_fresh_errors(loader, indices)
        growth = frames.sizes.sum() / self.model.record["refit"]["atom_count"]
        if growth >= self._schedule.growth:
            self._refit_model(frames)
            return fresh
        try:
            errors = self._update_model(loader, indices)
        except DivergenceError:
            self._refit_model(frames)
            return fresh
        max_rmse = max(
            MAX_UPDATE_RMSE_RATIO * self.training_force_rmse,
            MAX_UPDATE_RELATIVE_RMSE * self.model.architecture.energy_scale,
        )
        if (errors.force_rmse or 0) > max_rmse and growth >= EARLY_REFIT_GROWTH:
            self._refit_model(frames)
        return fresh

    def grow_model(self, frames: Dataset) -> None:
        """Adopt larger models while they predict the frames not yet learned better.

        Errors near the training error are those of the model, which no label lowers.
        """
        indices = np.arange(self.state.frame_count, len(frames))
        if not len(indices) or not self.knows_elements(np.array(frames.elements)):
            return
        if self.model.record["refit"]["added_atom_count"]:
            return  # any refit would be more accurate than the updated model

        def compute_fresh_mae(model: Model) -> float:
            batches = self.create_loader(frames).iterate_batches(indices)
            potential = replace(model, guard=None).create_potential(self._device)
            return compute_errors(potential, batches)[0].force_mae or np.inf

        mae = compute_fresh_mae(self.model)
        learned = Dataset([frames[index] for index in range(indices[0])])
        for grow_capacity in GROWTH_STEPS:
            while mae < MAX_UNDERFIT_RATIO * self._training_force_mae and (
                capacity := grow_capacity(self.capacity)
            ):
                model = self._train_model(learned, capacity)
                grown_mae = compute_fresh_mae(model)
                if not grown_mae < MAX_GROWN_MAE_RATIO * mae:
                    break
                self._set_model(model)
                mae = grown_mae

    def train_final_model(self, frames: Dataset) -> Model:
        model = refitting.train_final_model(frames, self._settings, self.capacity)
        self.state.frame_count = len(frames)
        self._set_model(model)
        return replace(model, record=model.record | {"learning": asdict(self.state)})

    def export_model(self, frames: Dataset) -> Model:
        """Return the current model, with the error bars that fresh frames imply."""
        uncertainty = Uncertainty(
            self.model.require_uncertainty().posterior_samples,
            force_scale=self.std_scale,
            force_floor=self.training_force_rmse,
            energy_scale=self.std_scale,
        )
        covariance = self.posterior.state_dict()
        covariance["frames"] = store_frames(frames, self._settings)
        return replace(
            self.model,
            uncertainty=uncertainty,
            covariance=covariance,
            record=self.model.record | {"learning": asdict(self.state)},
        )

    def _set_model(self, model: Model) -> None:
        covariance = model.read_covariance()
        assert covariance is not None
        self.posterior = Posterior.from_model(model, covariance, self._device)
        self._model = replace(model, covariance=None)
        if self._settings.layers is None:  # a refit keeps the depth
            layer_count = model.architecture.family.layer_count
            self._settings = self._settings.with_values(layers=layer_count)

    def _refit_model(self, frames: Dataset) -> None:
        capacity = self.capacity if self.has_model else None
        self._set_model(self._train_model(frames, capacity))
        self.state.frame_count = len(frames)

    def _train_model(self, frames: Dataset, capacity: Capacity | None) -> Model:
        epoch_count = self._schedule.choose_epoch_count(frames)
        settings = self._settings.with_values(epochs=epoch_count)
        return refitting.refit_model(frames, settings, capacity)

    def _measure_fresh_errors(
        self, loader: BatchLoader, indices: np.ndarray
    ) -> FreshErrors:
        """Also calibrate the error bars on the frames."""
        potential, state = self.posterior.potential, self.state
        errors, by_frame = compute_errors(potential, loader.iterate_batches(indices))
        for index, rmse in list(zip(indices, by_frame.force_rmse, strict=True))[
            -CALIBRATION_FRAME_COUNT:
        ]:
            structures = loader.load_frame(int(index)).structures
            variance = np.square(self.posterior.predict_std(structures)[1])
            excess = max(rmse**2 - self.training_force_rmse**2, 0)
            if np.isfinite(rmse) and variance.any():
                state.std_ratios.append(float(np.sqrt(excess / variance.mean())))
        del state.std_ratios[:-CALIBRATION_FRAME_COUNT]
        forces = [loader.frames[index].forces for index in indices.tolist()]
        labels = np.concatenate([each for each in forces if each is not None] or [[0]])
        return FreshErrors(errors, float(np.sqrt(np.mean(labels**2))))

    def _update_model(self, loader: BatchLoader, indices: np.ndarray) -> Errors:
        """Condition the posterior on the frames, and return their errors after that."""
        posterior, model = self.posterior, self.model
        batches = list(loader.iterate_batches(indices))
        distances = [
            find_min_pair_distances(
                loader.frames[index], model.architecture.atomic_numbers, model.cutoff
            )
            for index in indices.tolist()
        ]
        architecture = model.architecture.extend_to_min_distances(
            np.min(distances, axis=0)
        )
        posterior.potential = architecture.create_potential(
            posterior.potential.parameters
        )
        # A frame that was selected for its novelty is neither an outlier nor noise.
        noise = posterior.noise
        for pass_index in range(UPDATE_PASS_COUNT):
            weight = compute_pass_weight(pass_index, UPDATE_PASS_COUNT)
            for batch in batches:
                posterior.update_with_frames(batch, weight, downweight_outliers=False)
                posterior.noise = noise
        guard = model.guard
        if isinstance(guard, BlendingGuard):
            guard = fit_guard(
                posterior.potential,
                loader,
                indices,
                self._training_force_mae,
                posterior.hyperparameters.guard,
                previous=guard,
            )
        atom_count = sum(batch.structures.center_count for batch in batches)
        self._model = replace(
            count_added_atoms(model, atom_count),
            architecture=architecture,
            parameters=posterior.potential.parameters.cpu().numpy().copy(),
            guard=guard,
            uncertainty=posterior.refresh_samples(),
        )
        self.state.frame_count = len(loader.frames)
        return compute_errors(posterior.potential, batches)[0]
