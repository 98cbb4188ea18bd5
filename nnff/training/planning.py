"""From data and settings to a `Plan`."""

from dataclasses import replace

import numpy as np
import torch

from nnff.config import Settings
from nnff.data.dataset import Dataset
from nnff.distributed import SINGLE_PROCESS, ProcessGroup
from nnff.errors import InputError
from nnff.graph.batches import BatchLoader
from nnff.hardware import choose_device, get_worker_count
from nnff.model import Model
from nnff.models.families import SIZE_SETTING_NAMES
from nnff.options import format_flag
from nnff.training.data_checks import check_labels
from nnff.training.data_checks.length_units import check_length_unit
from nnff.training.hyperparameters import DEFAULT_HYPERPARAMETERS, Hyperparameters
from nnff.training.memory import choose_blocks, choose_memory_budget
from nnff.training.plan import Plan
from nnff.training.sizing import (
    GPU_CORE_EQUIVALENT,
    MAX_ELEMENTS,
    choose_layer_count,
    choose_size,
    grow_size,
)
from nnff.training.splitting import (
    Split,
    compute_repeat_counts,
    reproduce_version_1_split,
    split_frames,
    split_given_frames,
)
from nnff.training.statistics import choose_cutoff, compute_statistics
from nnff.training.stored_frames import store_frames
from nnff.training.trainers import get_trainer_type
from nnff.training.warm_start import WarmStart

ARCHITECTURE_SETTINGS = ("model", "cutoff", "layers", *SIZE_SETTING_NAMES)


def make_plan(
    data: Dataset,
    valid: Dataset | None,
    settings: Settings,
    warm_start: WarmStart | None = None,
    process_group: ProcessGroup = SINGLE_PROCESS,
    hyperparameters: Hyperparameters = DEFAULT_HYPERPARAMETERS,
) -> Plan:
    device = choose_device(settings.device)
    _check_trainable(data, settings)
    earlier_frames = None if warm_start is None else warm_start.earlier_frames
    all_frames = data
    if earlier_frames:
        all_frames = Dataset(earlier_frames, data, notes=data.notes)
    if warm_start is not None and warm_start.is_refit:
        data = all_frames
        _check_trainable(data, settings)
    dataset = data if valid is None else Dataset(data, valid, notes=valid.notes)
    is_resumed = warm_start is not None and warm_start.is_resumed
    should_check = settings.check_data and not is_resumed
    if should_check:
        check_length_unit(dataset)

    atomic_numbers = np.array(data.elements)
    if warm_start is None:
        cutoff = settings.cutoff or choose_cutoff(data, hyperparameters)
        settings = settings.with_values(cutoff=cutoff)
    else:
        known_numbers = warm_start.model.architecture.atomic_numbers
        if is_resumed or not warm_start.is_refit:
            atomic_numbers = known_numbers
        cutoff = warm_start.model.cutoff
        settings = _inherit_architecture_settings(warm_start.model, settings)
    loader = BatchLoader(dataset, atomic_numbers, cutoff, precision=settings.precision)
    statistics = compute_statistics(
        loader, len(data), atomic_numbers, cutoff, hyperparameters.statistics
    )
    if should_check:
        check_labels(dataset, loader, atomic_numbers, cutoff, settings)
    notes = [] if warm_start is None else list(warm_start.notes)
    if valid is None:
        split = _choose_split(data, loader, settings, warm_start, hyperparameters)
    else:
        split, split_notes = split_given_frames(
            dataset, len(data), hyperparameters.split
        )
        notes += split_notes

    atom_count = int(data.sizes.sum())
    if warm_start is None or (warm_start.is_refit and not is_resumed):
        core_count = _count_cores(device, process_group)
        layer_count = choose_layer_count(
            settings, statistics, atom_count, core_count, hyperparameters
        )
        family = hyperparameters.get_family(settings.model, layer_count)
        size = (choose_size if warm_start is None else grow_size)(
            settings, family, statistics, atom_count, core_count, hyperparameters.sizing
        )
        settings = settings.with_values(layers=layer_count, **size)
        rng = np.random.default_rng([settings.seed, 0])
        architecture, prior = family.initialize_model(statistics, size, rng)
        warm_start = WarmStart(Model(architecture, *prior), None, False)
    architecture = warm_start.model.architecture.extend_to_min_distances(
        statistics.min_pair_distances
    )
    model = replace(warm_start.model, architecture=architecture)

    trainer_type = get_trainer_type(settings.optimizer, warm_start.is_fine_tuning)
    settings = trainer_type.resolve_settings(
        settings, model, atom_count, hyperparameters
    )
    blocks = None
    if trainer_type.has_covariance:
        if settings.memory is None:
            memory_budget = choose_memory_budget(
                model, settings.precision, statistics.sample, device, process_group
            )
            settings = settings.with_values(memory=memory_budget)
        blocks = choose_blocks(
            settings,
            architecture.layer_sizes,
            warm_start.block_sizes,
            device,
            process_group,
        )
    epoch_indices = split.training_indices
    if trainer_type.repeats_small_frames:
        epoch_indices = epoch_indices.repeat(
            compute_repeat_counts(
                dataset.sizes[epoch_indices], hyperparameters.statistics
            )
        )

    is_trained = model.guard is not None
    if is_trained and trainer_type.inherits_covariance and not warm_start.block_sizes:
        notes.append(
            "The model of --init has no covariance file beside it, so the frames that "
            "it was trained on may be forgotten."
        )
    record = {
        "settings": settings.to_dict(),
        "hyperparameters": hyperparameters.to_dict(),
    }
    if warm_start.is_fine_tuning and "refit" in model.record:
        record["refit"] = model.record["refit"]
    # A refit on only some of the frames that a model has learned would lose the rest.
    stored_frames = None
    if trainer_type.inherits_covariance and (
        not is_trained or earlier_frames is not None
    ):
        stored_frames = store_frames(all_frames, settings)
    return Plan(
        settings=settings,
        hyperparameters=hyperparameters,
        device=device,
        process_group=process_group,
        dataset=dataset,
        loader=loader,
        split=split,
        epoch_indices=epoch_indices,
        has_holdout=valid is None,
        initial_model=replace(model, record=record),
        blocks=blocks,
        is_fine_tuning=warm_start.is_fine_tuning,
        earlier_frames=earlier_frames,
        stored_frames=stored_frames,
        notes=notes,
    )


def _check_trainable(data: Dataset, settings: Settings) -> None:
    if len(data.elements) > MAX_ELEMENTS:
        raise InputError(
            f"The data has {len(data.elements)} elements, and a model at most "
            f"{MAX_ELEMENTS}. Train on a subset with fewer elements."
        )
    weights = {
        "energy": settings.energy_weight,
        "forces": 1,
        "stress": settings.stress_weight,
    }
    if not any(weights[label] * count for label, count in data.coverage.items()):
        raise InputError(
            "The data has no forces, and its other labels have weight 0. Raise "
            "--energy-weight or --stress-weight."
        )


def _choose_split(
    data: Dataset,
    loader: BatchLoader,
    settings: Settings,
    warm_start: WarmStart | None,
    hyperparameters: Hyperparameters,
) -> Split:
    validation_count = int(settings.valid_fraction * len(data) + 0.5)
    if warm_start is not None and warm_start.is_resumed:
        if (saved := warm_start.split) is None:
            return reproduce_version_1_split(data, validation_count, settings.seed)
        return Split.create(len(data), saved["validation"], saved["buffer"])
    # A new model has no calibration to retain, so its error bars need a held-out frame.
    needs_validation = settings.valid_fraction > 0 and (
        warm_start is None or warm_start.is_refit
    )
    if needs_validation and len(data) >= hyperparameters.split.min_frame_count:
        validation_count = max(validation_count, 1)
    return split_frames(
        data, loader, validation_count, settings.seed, hyperparameters.split
    )


def _count_cores(device: torch.device, process_group: ProcessGroup) -> int:
    local_count = (
        get_worker_count(device) if device.type == "cpu" else GPU_CORE_EQUIVALENT
    )
    return sum(process_group.all_gather(local_count))


def _inherit_architecture_settings(model: Model, settings: Settings) -> Settings:
    """Take the architecture settings from `model`, and refuse conflicting ones."""
    inherited = Settings.from_mapping(
        {name: model.record["settings"].get(name) for name in ARCHITECTURE_SETTINGS}
        | {"layers": model.architecture.family.layer_count}
    )
    for name in ARCHITECTURE_SETTINGS:
        actual, expected = getattr(settings, name), getattr(inherited, name)
        if name in settings.model_fields_set and actual != expected:
            raise InputError(
                f"{format_flag(name)} is {actual}, but the initial model has "
                f"{expected}. Omit it, or train a new model."
            )
    return settings.with_values(
        **{name: getattr(inherited, name) for name in ARCHITECTURE_SETTINGS}
    )
