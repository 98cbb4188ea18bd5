"""What a run inherits from `--init`: an update of its filter, or a refit.

The covariance represents the earlier frames to second order in the weights, and the
radial basis, feature scales, elements and size are those that suited them. So the
filter only continues for a few familiar frames. Otherwise the model is initialized and
trained again on the new frames and those that its covariance file stores.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnff.config import Settings
from nnff.data.dataset import Dataset
from nnff.data.frames import Frame
from nnff.errors import InputError
from nnff.evaluation.metrics import predict_batch
from nnff.graph.batches import BatchLoader, format_symbols
from nnff.model import Model
from nnff.models.guard import WARNING_SCORE
from nnff.optimizers.blocks import regroup_layers
from nnff.storage.container import Tree
from nnff.training.data_checks.initial_model import check_forces_against_model
from nnff.training.energy_zero import refit_energy_zero
from nnff.training.hyperparameters import FineTuningHyperparameters, Hyperparameters
from nnff.training.stored_frames import unpack_frames
from nnff.training.trainers import get_trainer_type

RADIAL_BASIS_KEYS = "mtp.term_count", "mtp.radial_hard_term_limit"


class WarmStart(NamedTuple):
    """What a run inherits from a checkpoint or from `--init`."""

    model: Model
    block_sizes: list[int] | None  # of the inherited covariance, if there is one
    is_fine_tuning: bool  # whether that covariance represents other frames
    is_resumed: bool = False
    split: Tree | None = None  # of the checkpoint; format version 1 has none
    # The frames that `model` was trained on and the data lacks; None if unknown.
    earlier_frames: list[Frame] | None = None
    notes: tuple[str, ...] = ()  # for the user

    @property
    def is_refit(self) -> bool:
        """Whether the run trains on `earlier_frames` too, from the prior."""
        return self.earlier_frames is not None and not self.is_fine_tuning


def create_warm_start(
    model: Model,
    data: Dataset,
    settings: Settings,
    hyperparameters: FineTuningHyperparameters,
) -> tuple[WarmStart, Tree | None]:
    """Return the warm start for fine-tuning on `data`, and the covariance if used."""
    new_elements = np.setdiff1d(data.elements, model.architecture.atomic_numbers)
    covariance, earlier_frames = None, None
    if len(new_elements) or get_trainer_type(settings.optimizer).inherits_covariance:
        covariance = model.read_covariance()
    if covariance is not None and covariance["frames"] is not None:
        earlier_frames = unpack_frames(covariance["frames"])
    elif len(new_elements):
        raise InputError(
            f"--init: the model has no {format_symbols(new_elements)}. Adding an "
            "element needs its training frames, which are in the covariance file of an "
            "ekf run of this version. Train a new model on the old and the new frames."
        )

    if settings.check_data:
        check_forces_against_model(model, data)
    notes: list[str] = []
    if settings.energy_weight > 0:
        previous_zero = model.architecture.reference_energies
        model, notes = refit_energy_zero(model, data, hyperparameters)
        if earlier_frames and notes:
            earlier_frames = _shift_energies(earlier_frames, model, previous_zero)
    if covariance is None:
        model = replace(
            model, prior_std=hyperparameters.prior_std_factor * model.prior_std
        )
        return WarmStart(model, None, is_fine_tuning=False, notes=tuple(notes)), None

    if earlier_frames is not None:
        earlier_frames = _remove_relabelled(earlier_frames, data)
        if len(new_elements) or _needs_refit(model, data, hyperparameters):
            atom_count = int(Dataset(earlier_frames, data).sizes.sum())
            limit = _find_blocking_limit(model, atom_count, settings)
            if len(new_elements) or not limit:
                return WarmStart(
                    model, None, False, earlier_frames=earlier_frames, notes=(*notes,)
                ), None
            notes.append(
                f"The frames are new enough to call for a refit with the earlier ones, "
                f"but {limit}. The weights are only updated, which is less accurate."
            )
        model = count_added_atoms(model, int(data.sizes.sum()))
    warm_start = WarmStart(
        model,
        _get_block_sizes(model, covariance, settings),
        is_fine_tuning=True,
        earlier_frames=earlier_frames,
        notes=tuple(notes),
    )
    return warm_start, covariance


def get_radial_basis(model: Model) -> dict[str, float]:
    """Return the hyperparameters that `nnff learn` may raise, and a refit retains."""
    values = Hyperparameters.from_record(model.record).to_dict()
    return {key: values[key] for key in RADIAL_BASIS_KEYS}


def count_added_atoms(model: Model, atom_count: int) -> Model:
    """Record that the filter has been updated with frames of `atom_count` atoms."""
    refit = dict(model.record["refit"])
    refit["added_atom_count"] += atom_count
    return replace(model, record=model.record | {"refit": refit})


def _needs_refit(
    model: Model, data: Dataset, hyperparameters: FineTuningHyperparameters
) -> bool:
    refit = model.record["refit"]
    added_count = refit["added_atom_count"] + data.sizes.sum()
    if added_count > hyperparameters.max_added_fraction * refit["atom_count"]:
        return True
    potential = model.create_potential()
    loader = BatchLoader(
        data, model.architecture.atomic_numbers, model.cutoff, cache_bytes=0
    )
    return any(
        predict_batch(potential, batch).per_atom.extrapolation_scores.max()
        > WARNING_SCORE
        for batch in loader.iterate_batches(range(len(data)))
    )


def _find_blocking_limit(model: Model, atom_count: int, settings: Settings) -> str:
    """Name a limit within which a refit would stay far from the model's accuracy."""
    refit = model.record["refit"]
    if settings.max_time and settings.max_time < refit["seconds"]:
        return f"that takes a --max-time of at least {np.ceil(refit['seconds']):g}"
    epoch_count = np.ceil(refit["processed_atom_count"] / atom_count)
    if settings.epochs and settings.epochs < epoch_count:
        return f"that takes at least --epochs {epoch_count:g}"
    return ""


def _shift_energies(
    frames: list[Frame], model: Model, previous_zero: np.ndarray
) -> list[Frame]:
    architecture = model.architecture
    offsets = architecture.reference_energies - previous_zero

    def shift_energy(frame: Frame) -> Frame:
        if frame.energy is None:
            return frame
        species = architecture.atomic_numbers.searchsorted(frame.numbers)
        return replace(frame, energy=frame.energy + float(offsets[species].sum()))

    return list(map(shift_energy, frames))


def _remove_relabelled(frames: list[Frame], data: Dataset) -> list[Frame]:
    """A structure that `data` has again counts once, with its new labels."""
    structures = [frame.pack_structure() for frame in frames]
    repeated = set(structures).intersection(frame.pack_structure() for frame in data)
    pairs = zip(frames, structures, strict=True)
    return [frame for frame, structure in pairs if structure not in repeated]


def _get_block_sizes(model: Model, covariance: Tree, settings: Settings) -> list[int]:
    block_sizes = covariance["filter"]["block_sizes"]
    if (threshold := settings.block_size) is not None:
        blocks = regroup_layers(model.architecture.layer_sizes, threshold)
        if list(blocks.sizes) != list(block_sizes):
            raise InputError(
                f"--block-size is {threshold}, but the covariance of --init has "
                f"other blocks, of up to {max(block_sizes)} weights. Leave it out."
            )
    return block_sizes
