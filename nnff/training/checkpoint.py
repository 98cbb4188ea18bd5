"""The content of a checkpoint, and which commands may resume from it."""

from typing import NamedTuple

from nnff.config import Settings
from nnff.data.dataset import Dataset
from nnff.data.options import ReadOptions
from nnff.model import Model
from nnff.options import format_flag
from nnff.storage.container import Tree, compute_checksum
from nnff.training.loop import TrainingRun
from nnff.training.stored_frames import pack_frames, unpack_frames
from nnff.training.warm_start import WarmStart

# These may differ between the commands of one run.
CHANGEABLE_SETTINGS = {
    "epochs",
    "max_time",
    "device",
    "check_data",
    *ReadOptions.model_fields,
}


class RunInputs(NamedTuple):
    """What the user gave a run, in a form that can be stored and compared."""

    settings: Tree
    data_digests: Tree  # by split: [frame count, SHA-256]
    init_checksum: int | None  # of the parameters of `--init`


def describe_inputs(
    settings: Settings, data: Dataset, valid: Dataset | None, init: Model | None
) -> RunInputs:
    digests = {
        name: [len(frames), frames.compute_digest()] if frames else [0, ""]
        for name, frames in (("training", data), ("validation", valid))
    }
    checksum = None if init is None else compute_checksum(init.parameters)
    return RunInputs(settings.to_dict(), digests, checksum)


def encode_checkpoint(run: TrainingRun, inputs: RunInputs) -> Tree:
    """All ranks must call this. The result is complete only on the root."""
    plan = run.plan
    return {
        "given_settings": inputs.settings,
        "data_digests": inputs.data_digests,
        "init_checksum": inputs.init_checksum,
        "resolved_settings": plan.settings.to_dict(),
        "initial_model": plan.initial_model.as_tree(),
        "block_sizes": plan.blocks and plan.blocks.sizes,
        "is_fine_tuning": plan.is_fine_tuning,
        "earlier_frames": plan.earlier_frames and pack_frames(plan.earlier_frames),
        "split": plan.split.state_dict(),
        "world_size": plan.process_group.world_size,
        "run": run.state_dict(),
    }


def decode_inputs(checkpoint: Tree) -> RunInputs:
    return RunInputs(
        checkpoint["given_settings"],
        checkpoint["data_digests"],
        checkpoint["init_checksum"],
    )


def decode_warm_start(checkpoint: Tree) -> WarmStart:
    earlier_frames = checkpoint["earlier_frames"]
    return WarmStart(
        Model.from_tree(checkpoint["initial_model"]),
        block_sizes=checkpoint["block_sizes"],
        is_fine_tuning=checkpoint["is_fine_tuning"],
        is_resumed=True,
        split=checkpoint["split"],
        earlier_frames=earlier_frames and unpack_frames(earlier_frames),
    )


def find_changes(checkpoint: Tree, inputs: RunInputs, world_size: int) -> list[str]:
    """Return the differences that rule out resuming `checkpoint` with `inputs`."""
    previous = decode_inputs(checkpoint)
    changes = _find_changed_settings(checkpoint, inputs, world_size)
    for name, (frame_count, digest) in inputs.data_digests.items():
        previous_count, previous_digest = previous.data_digests[name]
        if (frame_count, digest) != (previous_count, previous_digest):
            changes.append(
                f"the {name} frames differ ({previous_count} then, {frame_count} now)"
            )
    # The checkpoint holds the initial model, so `--init` may be left out.
    if inputs.init_checksum not in (None, previous.init_checksum):
        was = "not given" if previous.init_checksum is None else "another model"
        changes.append(f"--init was {was}")
    return changes


def _find_changed_settings(
    checkpoint: Tree, inputs: RunInputs, world_size: int
) -> list[str]:
    """A setting must have the value that was given at first, or that nnff chose."""
    given = Settings(**checkpoint["given_settings"])
    resolved = Settings(**checkpoint["resolved_settings"])
    has_validation_set = checkpoint["data_digests"]["validation"][0] > 0
    ignored = CHANGEABLE_SETTINGS | given.find_unused(has_validation_set).keys()
    if world_size != checkpoint["world_size"]:
        ignored.add("memory")  # GMem is per rank
    changes = []
    for name, value in Settings(**inputs.settings):
        previous = getattr(resolved, name)
        if name not in ignored and value not in (getattr(given, name), previous):
            old, new = ("not given" if v is None else v for v in (previous, value))
            changes.append(f"{format_flag(name)} was {old} and is {new}")
    return changes
