"""One `train` command, from data to saved model, as a stream of events."""

import warnings
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from nnff.config import Settings
from nnff.data.dataset import Dataset
from nnff.data.reading import Sources, read_frames
from nnff.distributed import ProcessGroup, init_process_group
from nnff.errors import DivergenceError, InputError
from nnff.evaluation.plots import ParityPlot
from nnff.hardware import choose_device
from nnff.model import Model, resolve_model
from nnff.serialization.migrations import read_container
from nnff.storage.container import Tree
from nnff.storage.files import PathLike
from nnff.training.checkpoint import (
    RunInputs,
    decode_inputs,
    decode_warm_start,
    describe_inputs,
    encode_checkpoint,
    find_changes,
)
from nnff.training.epoch_evaluation import EpochEvaluation
from nnff.training.finalization import finalize_run
from nnff.training.hyperparameters import DEFAULT_HYPERPARAMETERS, Hyperparameters
from nnff.training.loop import HistoryRow, TrainingRun
from nnff.training.plan import Plan
from nnff.training.planning import make_plan
from nnff.training.run_directory import RunDirectory
from nnff.training.statistics import append_isolated_atoms
from nnff.training.time_budget import Clock
from nnff.training.warm_start import create_warm_start, get_radial_basis

MAX_LISTED_ITEMS = 30  # in one warning


class Planned(NamedTuple):
    """The first event. It precedes the allocation of the covariance."""

    plan: Plan
    data: Dataset
    is_resumed: bool


class Stepped(NamedTuple):
    run: TrainingRun
    history_row: HistoryRow | None  # at the end of an epoch


class Interrupted(NamedTuple):
    """The last event of a run that a signal stopped. Its checkpoint is saved."""

    model_path: Path | None  # None if no epoch was completed


class Finished(NamedTuple):
    """The last event of any other run."""

    evaluation: EpochEvaluation
    failure: str  # the error message if the run failed, and otherwise empty
    model_path: Path | None  # None without `out`, and on all ranks but the root


Event = Planned | Stepped | Interrupted | Finished


@dataclass
class Job:
    data: Sources
    settings: Settings
    valid: Sources | None = None
    init: Model | PathLike | None = None
    out: PathLike | None = None
    resume: bool = False
    overwrite: bool = False
    # Internal, for ablations. A resumed run uses the values in its checkpoint.
    hyperparameters: Hyperparameters = DEFAULT_HYPERPARAMETERS

    def run_to_completion(self) -> Finished:
        with closing(self.iterate_events(Clock())) as events:
            return next(event for event in events if isinstance(event, Finished))

    def iterate_events(self, clock: Clock) -> Generator[Event, None, None]:
        """Run the job. `out` stays locked until the generator ends or is closed.

        Diagnostics are warnings, so that Python and the command line give the same.
        """
        for name in "resume", "overwrite":
            if getattr(self, name) and self.out is None:
                raise InputError(f"{name}=True requires out, the directory of the run.")
        process_group = init_process_group(choose_device(self.settings.device))
        with ExitStack() as cleanup:
            directory = self._open_directory(process_group, cleanup)
            checkpoint_path = directory and directory.find_checkpoint()
            checkpoint = None
            if checkpoint_path:
                checkpoint = read_container(checkpoint_path, "checkpoint")
            init = None if self.init is None else resolve_model(self.init)
            data = read_frames(self.data, self.settings)
            data = append_isolated_atoms(data, self.settings.reference_energies)
            valid = (
                None if self.valid is None else read_frames(self.valid, self.settings)
            )

            inputs = None
            if directory or process_group.world_size > 1:
                inputs = describe_inputs(self.settings, data, valid, init)
                _check_ranks_agree(process_group, (inputs, checkpoint is None))
            if checkpoint_path and checkpoint and inputs:
                _check_resumable(checkpoint_path, checkpoint, inputs, process_group)
                inputs, warm_start = (
                    decode_inputs(checkpoint),
                    decode_warm_start(checkpoint),
                )
                hyperparameters = Hyperparameters.from_record(warm_start.model.record)
                plan = make_plan(
                    data,
                    valid,
                    self.settings,
                    warm_start,
                    process_group,
                    hyperparameters,
                )
                covariance = None
            else:
                new_start, covariance = None, None
                hyperparameters = self.hyperparameters
                if init is not None:
                    radial_basis = get_radial_basis(init)
                    hyperparameters = hyperparameters.override_values(radial_basis)
                    new_start, covariance = create_warm_start(
                        init, data, self.settings, hyperparameters.fine_tuning
                    )
                plan = make_plan(
                    data,
                    valid,
                    self.settings,
                    new_start,
                    process_group,
                    hyperparameters,
                )
            yield Planned(plan, data, is_resumed=checkpoint is not None)
            _warn_about_plan(plan)

            saving_seconds = (
                plan.hyperparameters.time.saving_seconds if directory else 0
            )
            run = TrainingRun(plan, clock, saving_seconds)
            if checkpoint:
                run.load_state_dict(checkpoint["run"])
            elif covariance:
                run.trainer.load_state_dict(covariance)
            del checkpoint, covariance  # each may hold a copy of the covariance
            last_event = yield from _execute_run(run, directory, inputs)
        yield last_event

    def _open_directory(
        self, process_group: ProcessGroup, cleanup: ExitStack
    ) -> RunDirectory | None:
        """The root locks the directory, and all ranks raise its refusal."""
        if self.out is None:
            return None
        directory = RunDirectory(self.out, resume=self.resume, overwrite=self.overwrite)
        refusal = ""
        if process_group.is_root:
            try:
                cleanup.enter_context(
                    directory.open_for_writing([self.data, self.valid])
                )
            except InputError as error:
                refusal = str(error)
        if refusal := process_group.all_gather(refusal)[0]:
            raise InputError(refusal)
        return directory


def _execute_run(
    run: TrainingRun, directory: RunDirectory | None, inputs: RunInputs | None
) -> Generator[Stepped, None, Interrupted | Finished]:
    """Train, finalize and save the model, and return the last event."""
    process_group, failure, is_interrupted = run.plan.process_group, "", False
    try:
        yield from _train_with_checkpoints(run, directory, inputs)
        is_interrupted = process_group.all_reduce_any(run.clock.is_interrupted)
        if is_interrupted and not (directory and run.progress.epoch):
            return Interrupted(model_path=None)
        if is_interrupted:
            run.time_budget.is_overdue = True  # calibrate, but do not train further
        if run.progress.frame_offset:
            yield Stepped(run, run.record_evaluation())
    except DivergenceError as error:
        failure = _describe_divergence(run, error)

    parity_plot = ParityPlot()
    evaluation = finalize_run(run, parity_plot, has_diverged=bool(failure))
    if not is_interrupted:
        failure = failure or evaluation.failure
    status = "failed" if failure else "interrupted" if is_interrupted else "finished"
    model = replace(
        evaluation.model, record=evaluation.model.record | {"status": status}
    )
    model_path = None
    if directory and process_group.is_root:
        model_path = directory.write_results(run, model, parity_plot)
    if status == "interrupted":
        return Interrupted(model_path)
    if evaluation.outliers and process_group.is_root:
        weight = "little" if run.trainer.downweights_outliers else "full"
        warnings.warn(
            f"These frames look wrong, and were given {weight} weight "
            f"({len(evaluation.outliers)} in all):\n  "
            + "\n  ".join(evaluation.outliers[:MAX_LISTED_ITEMS]),
            stacklevel=1,
        )
    return Finished(evaluation._replace(model=model), failure, model_path)


def _train_with_checkpoints(
    run: TrainingRun, directory: RunDirectory | None, inputs: RunInputs | None
) -> Iterator[Stepped]:
    """Checkpoints are spaced so that they take a fixed fraction of the time."""
    clock, process_group = run.clock, run.plan.process_group
    time_fraction = run.plan.hyperparameters.time.checkpoint_time_fraction

    def save_checkpoint() -> float:
        """Return the elapsed time at which the next checkpoint is due."""
        start_seconds = clock.elapsed_seconds
        if directory and inputs:
            checkpoint = encode_checkpoint(run, inputs)
            if process_group.is_root:
                directory.write_progress(run, checkpoint)
        interval = (clock.elapsed_seconds - start_seconds) / time_fraction
        return process_group.all_reduce_max(clock.elapsed_seconds + interval)[0]

    due_seconds = 0.0
    for history_row in run.iterate_updates():
        is_due = process_group.all_reduce_any(clock.elapsed_seconds >= due_seconds)
        if is_due and run.progress.update_count:
            due_seconds = save_checkpoint()
        yield Stepped(run, history_row)
    save_checkpoint()


def _check_ranks_agree(process_group: ProcessGroup, local_inputs: object) -> None:
    if any(inputs != local_inputs for inputs in process_group.all_gather(local_inputs)):
        raise InputError(
            "The ranks see different frames, settings or checkpoints. Give all the "
            "same command, with files on a shared file system."
        )


def _check_resumable(
    path: Path, checkpoint: Tree, inputs: RunInputs, process_group: ProcessGroup
) -> None:
    if changes := find_changes(checkpoint, inputs, process_group.world_size):
        raise InputError(
            f"{path}: cannot resume, as {'; '.join(changes)}. Repeat the command that "
            "wrote it with --resume, or use --init with another --out."
        )


def _warn_about_plan(plan: Plan) -> None:
    notes = list(plan.notes)
    if pairs := plan.initial_model.unseen_pairs:
        notes.append(
            f"These pairs of elements are never within the cutoff, so they are not "
            f"learned ({len(pairs)} in all): {', '.join(pairs[:MAX_LISTED_ITEMS])}."
        )
    if plan.process_group.is_root:
        for note in notes:
            warnings.warn(note, stacklevel=1)


def _describe_divergence(run: TrainingRun, error: DivergenceError) -> str:
    epoch = run.progress.epoch
    if run.progress.frame_offset or not epoch:
        epoch += 1
    return (
        f"Training diverged in epoch {epoch}: {error}. The best model until then is "
        f"kept. Try {run.trainer.divergence_remedy}, and check the data with nnff "
        "inspect."
    )
