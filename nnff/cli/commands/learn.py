"""Learn a potential from structures and a calculator, with few labels."""

from argparse import ArgumentParser, Namespace
from contextlib import closing
from typing import TYPE_CHECKING

from nnff.active_learning.settings import (
    MODEL_SETTING_NAMES,
    LearningOptions,
    create_training_settings,
)
from nnff.cli.arguments import add_read_options, add_setting_flags, get_read_options
from nnff.cli.formatting import format_milli, print_notes
from nnff.options import format_flag

if TYPE_CHECKING:
    from nnff.active_learning.history import Round


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "structures",
        nargs="+",
        metavar="STRUCTURE",
        help="one for each phase or molecule",
    )
    parser.add_argument(
        "--out",
        default="run",
        metavar="DIR",
        help="output directory, for model.h5 and labels.xyz (default: run)",
    )
    parser.add_argument(
        "--calculator",
        metavar="MODULE:NAME",
        help="or FILE.py:NAME; NAME() returns an ASE calculator. Without it, batches "
        "of structures are written for you to label",
    )
    for name, field in LearningOptions.model_fields.items():
        default = (
            field.default[0] if isinstance(field.default, tuple) else field.default
        )
        parser.add_argument(
            format_flag(name),
            metavar=LearningOptions.get_metadata(name)["metavar"],
            help=f"{field.description} (default: {default:g})",
        )
    parser.add_argument(
        "--data",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="frames that are labelled already, or the outputs for a batch",
    )
    parser.add_argument("--resume", action="store_true", help="continue the run in DIR")
    add_setting_flags(parser.add_argument_group("model"), MODEL_SETTING_NAMES)
    add_read_options(parser)


def run_command(arguments: Namespace) -> None:
    options = LearningOptions(
        **{name: getattr(arguments, name) for name in LearningOptions.model_fields}
    )
    settings = create_training_settings(
        {name: getattr(arguments, name) for name in MODEL_SETTING_NAMES}
        | get_read_options(arguments)
    )

    from nnff.active_learning import job
    from nnff.progress import create_bar

    learning_job = job.LearningJob(
        arguments.structures,
        arguments.out,
        options,
        settings,
        calculator=arguments.calculator,
        data=arguments.data,
        resume=arguments.resume,
    )
    with (
        closing(learning_job.iterate_events()) as events,
        create_bar(unit=" labels") as bar,
    ):
        for event in events:
            bar.clear()
            if isinstance(event, job.Labelled):
                bar.update(event.label_count - bar.n)
            elif isinstance(event, job.Learned):
                print_notes([_format_round(event.row)])
            elif isinstance(event, job.Validating):
                print_notes(["Training the final model, and running safety checks."])
    if isinstance(event, job.AwaitingLabels):
        print(f"Wrote {event.frame_count} structures to label to {event.batch_path}")
        print("Then repeat this command with --resume --data OUTPUT...")
        return
    assert isinstance(event, job.Finished)
    job.warn_about_outcome(event)
    verdict = "fails" if event.failures else "passes"
    print(f"The model has {event.label_count} labels, and {verdict} the safety checks.")
    print(f"Wrote {event.model_path}")


def _format_round(row: "Round") -> str:
    return (
        f"labels {row.labels:>4}  fresh RMSE: "
        f"energy {format_milli(row.fresh_energy_rmse):>7} meV/atom, "
        f"force {format_milli(row.fresh_force_rmse):>7} meV/Å  "
        f"(training {format_milli(row.train_force_rmse)}, {row.weights:,} weights)"
    )
