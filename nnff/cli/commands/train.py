"""Fit a potential to labelled frames."""

from argparse import ArgumentParser, Namespace

from nnff.cli.arguments import add_read_options, add_setting_flags
from nnff.config import Settings
from nnff.data.options import ReadOptions


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "data", nargs="+", metavar="DATA", help="files or directories of frames"
    )
    parser.add_argument(
        "--out",
        default="run",
        metavar="DIR",
        help="output directory, for model.h5 and the rest (default: run)",
    )
    parser.add_argument(
        "--valid", action="append", metavar="FILE", help="frames to validate on"
    )
    parser.add_argument(
        "--config", metavar="FILE.toml", help="settings, which flags override"
    )
    parser.add_argument("--init", metavar="MODEL", help="fine-tune this model")
    parser.add_argument("--resume", action="store_true", help="continue the run in DIR")
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace the run in DIR once the new one is complete",
    )
    add_setting_flags(
        parser.add_argument_group(
            "settings", "Those with no default are chosen from the data."
        ),
        [
            name
            for name in Settings.model_fields
            if name not in ReadOptions.model_fields
        ],
    )
    add_read_options(parser)


def run_command(arguments: Namespace) -> int:
    settings = Settings.from_mapping(
        {name: getattr(arguments, name) for name in Settings.model_fields},
        arguments.config,
        has_validation_set=arguments.valid is not None,
    )

    from nnff.cli.training import run_job
    from nnff.training.job import Job

    job = Job(
        arguments.data,
        settings,
        valid=arguments.valid,
        init=arguments.init,
        out=arguments.out,
        resume=arguments.resume,
        overwrite=arguments.overwrite,
    )
    return run_job(job, arguments.start_time)
