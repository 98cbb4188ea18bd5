"""Write a model's energies, forces and stresses for frames, labelled or not."""

from argparse import ArgumentParser, Namespace

import nnff
from nnff.cli.arguments import (
    add_device_flag,
    add_overwrite_flag,
    add_read_options,
    get_read_options,
)
from nnff.cli.formatting import print_notes


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("data", nargs="+", metavar="DATA")
    parser.add_argument("-o", "--output", required=True, metavar="OUT.xyz")
    parser.add_argument(
        "--std", action="store_true", help="also write energy_std and forces_std"
    )
    parser.add_argument(
        "--descriptors", action="store_true", help="also write each atom's descriptors"
    )
    add_overwrite_flag(parser)
    add_device_flag(parser)
    add_read_options(parser)


def run_command(arguments: Namespace) -> None:
    predictions = nnff.predict(
        arguments.model,
        arguments.data,
        arguments.output,
        std=arguments.std,
        descriptors=arguments.descriptors,
        device=arguments.device,
        overwrite=arguments.overwrite,
        **get_read_options(arguments),
    )
    print_notes(predictions.dataset.notes)
    print(f"Wrote predictions for {len(predictions):,} frames to {arguments.output}")
