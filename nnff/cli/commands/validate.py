"""Search a model for unphysical minima, and report properties of structures."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from itertools import count
from pathlib import Path

import nnff
from nnff.cli.arguments import (
    add_device_flag,
    add_json_flag,
    add_overwrite_flag,
    add_read_options,
    get_read_options,
)
from nnff.cli.formatting import print_json


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument(
        "structures", nargs="*", metavar="STRUCTURE", help="unit cells or molecules"
    )
    parser.add_argument(
        "--reference",
        metavar="MODULE:NAME",
        help="or FILE.py:NAME; NAME() returns an ASE calculator to compare with",
    )
    parser.add_argument("--plot", metavar="FILE.png", help="draw the results")
    parser.add_argument(
        "-o",
        "--output",
        metavar="OUT.xyz",
        help="for the structures that fail (default: holes.xyz, or the next free name)",
    )
    parser.add_argument(
        "--trials", type=int, metavar="N", help="random cells to relax (default: 20)"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="default: 0")
    add_overwrite_flag(parser)
    add_json_flag(parser)
    add_device_flag(parser)
    add_read_options(parser)


def run_command(arguments: Namespace) -> int:
    from nnff.cli.validation_report import encode_validation, format_validation

    output = arguments.output or _find_free_name()
    numbers = {name: getattr(arguments, name) for name in ("trials", "seed")}
    with redirect_stdout(sys.stderr):  # a reference calculator may print
        validation = nnff.validate(
            arguments.model,
            arguments.structures,
            reference=arguments.reference,
            plot=arguments.plot,
            output=output,
            device=arguments.device,
            overwrite=arguments.overwrite,
            **{name: value for name, value in numbers.items() if value is not None},
            **get_read_options(arguments),
        )
    if arguments.json:
        print_json(encode_validation(validation, output))
    else:
        print(format_validation(validation, output))
    return 0 if validation.passed else 1


def _find_free_name() -> str:
    names = (
        "holes.xyz" if number == 1 else f"holes-{number}.xyz" for number in count(1)
    )
    return next(name for name in names if not Path(name).exists())
