"""Describe a model or a data set."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

import nnff
from nnff.cli.arguments import add_json_flag, add_read_options, get_read_options
from nnff.cli.formatting import print_json
from nnff.cli.model_report import format_model_summary, get_model_summary
from nnff.data.options import ReadOptions
from nnff.errors import InputError
from nnff.options import format_flag


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="MODEL|DATA")
    add_json_flag(parser)
    add_read_options(parser)


def run_command(arguments: Namespace) -> None:
    from nnff.storage.container import get_file_type

    if get_file_type(arguments.paths[0]) in (None, "frames"):
        _inspect_data(arguments)
    else:
        _inspect_model(arguments)


def _inspect_model(arguments: Namespace) -> None:
    path, *other_paths = arguments.paths
    if unused := other_paths + [
        format_flag(name) for name in get_read_options(arguments)
    ]:
        raise InputError(
            f"{path}: a model is inspected alone, so {unused[0]} does not apply. "
            "Leave it out."
        )
    summary = get_model_summary(nnff.load(path))
    if arguments.json:
        print_json(summary)
    else:
        print(format_model_summary(summary))


def _inspect_data(arguments: Namespace) -> None:
    from nnff.cli.dataset_report import format_dataset_summary
    from nnff.data.reading import read_frames
    from nnff.data.summary import summarize_dataset

    options = ReadOptions(**get_read_options(arguments))
    summary = summarize_dataset(read_frames(arguments.paths, options, labelled=False))
    if arguments.json:
        print_json(asdict(summary))
    else:
        print(format_dataset_summary(summary))
