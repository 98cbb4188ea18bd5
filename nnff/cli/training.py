"""Running a training job from the command line: progress output and signals."""

import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import groupby

from nnff.cli.formatting import UNITS, format_byte_count, format_milli, print_notes
from nnff.cli.main import SIGNAL_STATUS_OFFSET
from nnff.cli.model_report import (
    format_architecture,
    format_final_errors,
    get_model_summary,
)
from nnff.errors import DivergenceError
from nnff.graph.batches import format_symbols
from nnff.hardware import get_worker_count
from nnff.optimizers.blocks import BlockPlan
from nnff.training.job import Finished, Interrupted, Job, Planned, Stepped
from nnff.training.loop import HistoryRow
from nnff.training.plan import Plan
from nnff.training.progress_bar import create_progress_bar, update_progress_bar
from nnff.training.time_budget import Clock


def run_job(job: Job, start_time: float) -> int:
    """Run the job with a progress display, and return the exit status."""
    clock = Clock(start_time)
    with closing(job.iterate_events(clock)) as events:
        event = next(events)
        assert isinstance(event, Planned)
        is_root = event.plan.process_group.is_root
        with (
            _handle_stop_signals(clock) as received_signals,
            create_progress_bar(None if is_root else False) as bar,
        ):
            if is_root:
                print_notes(_describe_plan(event))
            for event in events:
                if isinstance(event, Stepped) and is_root:
                    update_progress_bar(bar, event)
                    if event.history_row:
                        bar.write(_format_history_row(event.history_row), sys.stderr)
    if not is_root:
        return 0
    if isinstance(event, Interrupted):
        saved = (
            f"a checkpoint and {event.model_path}"
            if event.model_path
            else "a checkpoint"
        )
        print_notes(
            [f"Stopped, and saved {saved}. Add --resume to continue in {job.out}."]
        )
        return SIGNAL_STATUS_OFFSET + next(iter(received_signals), signal.SIGTERM)

    assert isinstance(event, Finished)
    print(format_final_errors(event.evaluation.model.record))
    print(f"Wrote {event.model_path} in {clock.elapsed_seconds:.0f} s.")
    covariance = event.evaluation.model.covariance
    if isinstance(covariance, dict) and covariance["frames"] is not None:
        print_notes(
            ["Its covariance file holds training frames; the model holds none."]
        )
    if event.failure:
        raise DivergenceError(event.failure)
    return 0


@contextmanager
def _handle_stop_signals(clock: Clock) -> Iterator[list[int]]:
    """Finish the update after a first SIGINT or SIGTERM; abort on a second SIGINT."""
    received_signals: list[int] = []

    def request_stop(signal_number: int, _: object) -> None:
        clock.is_interrupted = True
        received_signals.append(signal_number)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    previous_handlers = {
        signal_number: signal.signal(signal_number, request_stop)
        for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield received_signals
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def _describe_plan(planned: Planned) -> Iterator[str]:
    plan, data = planned.plan, planned.data
    atoms = f"{data.sizes.sum():,} atoms of {format_symbols(data.elements)}"
    yield f"Data      {len(data):,} frames, {atoms}"
    yield "Labels    " + ", ".join(
        f"{label} on {frame_count:,}" for label, frame_count in data.coverage.items()
    )
    yield from (f"          {note}" for note in data.notes)
    if plan.is_fine_tuning:
        yield "Init      the filter of the initial model is updated with these frames"
    elif plan.earlier_frames is not None:
        yield f"Init      refitted with its {len(plan.earlier_frames):,} earlier frames"
    source = "held out of them" if plan.has_holdout else "given"
    yield (
        f"Split     {len(plan.training_indices):,} frames to train on, "
        f"{len(plan.validation_indices):,} {source} to validate on"
    )
    if buffer_count := len(plan.split.buffer_indices):
        yield f"          {buffer_count:,} more held out, as correlated with those"
    if not plan.has_holdout:
        yield from (f"          {note}" for note in plan.dataset.notes)
    yield f"Model     {format_architecture(get_model_summary(plan.initial_model))}"
    resumed = ", resumed" if planned.is_resumed else ""
    yield f"Training  {_describe_optimizer(plan)}{resumed}"
    if plan.blocks:
        yield f"Blocks    {_describe_blocks(plan, plan.blocks)}"


def _describe_optimizer(plan: Plan) -> str:
    settings, world_size = plan.settings, plan.process_group.world_size
    hardware = "CUDA"
    if plan.device.type == "cpu":
        hardware = f"{get_worker_count(plan.device)} threads"
    if world_size > 1:
        hardware += f" on each of {world_size} ranks"
    limits = []
    if settings.epochs:
        limits.append(f"{settings.epochs} epochs")
    if settings.max_time:
        limits.append(f"{settings.max_time:g} s")
    duration = (
        f"for at most {' or '.join(limits)}" if limits else "until the errors plateau"
    )
    return f"{settings.optimizer} in {settings.precision} on {hardware}, {duration}"


def _describe_blocks(plan: Plan, blocks: BlockPlan) -> str:
    groups = ((size, len(list(group))) for size, group in groupby(blocks.sizes))
    sizes = ", ".join(
        f"{block_count} × {size}" if block_count > 1 else str(size)
        for size, block_count in groups
    )
    scope = " on the fullest rank" if plan.process_group.world_size > 1 else ""
    return (
        f"N_b = {blocks.threshold}, sizes {sizes}, which need "
        f"{format_byte_count(blocks.memory)} of "
        f"GMem = {format_byte_count(plan.settings.memory or 0)}{scope}"
    )


def _format_history_row(row: HistoryRow) -> str:
    splits = ["train"]
    if any(row[f"valid_{label}_rmse"] is not None for label in UNITS):
        splits.append("valid")
    columns = []
    for label, unit in UNITS.items():
        if row[f"train_{label}_rmse"] is not None:
            values = (format_milli(row[f"{split}_{label}_rmse"]) for split in splits)
            columns.append(
                f"{label} {' /'.join(f'{value:>7}' for value in values)} {unit}"
            )
    return (
        f"epoch {row['epoch']:>3g} {row['seconds']:6.1f} s  RMSE {'/'.join(splits)}: "
        + ", ".join(columns)
    )
