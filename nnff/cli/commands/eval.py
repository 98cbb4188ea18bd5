"""Report a model's errors on labelled frames."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import Any

import nnff
from nnff.cli.arguments import (
    add_device_flag,
    add_json_flag,
    add_overwrite_flag,
    add_read_options,
    get_read_options,
)
from nnff.cli.evaluation_report import format_evaluation
from nnff.cli.formatting import print_json, print_notes


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("data", nargs="+", metavar="DATA")
    parser.add_argument("--plot", metavar="FILE.png", help="draw a parity plot")
    add_overwrite_flag(parser)
    add_json_flag(parser)
    add_device_flag(parser)
    add_read_options(parser)


def run_command(arguments: Namespace) -> None:
    evaluation = nnff.evaluate(
        arguments.model,
        arguments.data,
        plot=arguments.plot,
        device=arguments.device,
        overwrite=arguments.overwrite,
        **get_read_options(arguments),
    )
    print_notes(evaluation.notes)
    if arguments.json:
        print_json(_drop_missing_values(asdict(evaluation)))
    else:
        print(format_evaluation(evaluation))


def _drop_missing_values(tree: dict[str, Any]) -> dict[str, Any]:
    """Omit the errors of labels that the data lacks."""
    return {
        key: _drop_missing_values(value) if isinstance(value, dict) else value
        for key, value in tree.items()
        if value is not None
    }
