"""Pick the frames whose labels would improve a model most."""

from argparse import ArgumentParser, Namespace

import nnff
from nnff.cli.arguments import (
    add_device_flag,
    add_overwrite_flag,
    add_read_options,
    get_read_options,
)
from nnff.cli.formatting import print_notes
from nnff.data.options import ReadOptions
from nnff.storage.outputs import protect_output


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("data", nargs="+", metavar="CANDIDATES")
    parser.add_argument("-n", required=True, type=int, help="number of frames to pick")
    parser.add_argument("-o", "--output", required=True, metavar="OUT.xyz")
    add_overwrite_flag(parser)
    add_device_flag(parser)
    add_read_options(parser)


def run_command(arguments: Namespace) -> None:
    from nnff.data.reading import read_frames
    from nnff.data.writing import write_frames

    options = ReadOptions(**get_read_options(arguments))
    inputs = [arguments.model, arguments.data]
    with protect_output(
        arguments.output, "select", inputs=inputs, overwrite=arguments.overwrite
    ):
        model = nnff.load(arguments.model)
        dataset = read_frames(arguments.data, options, labelled=False)
        print_notes(dataset.notes)
        indices = nnff.select(model, dataset, arguments.n, device=arguments.device)
        write_frames((dataset[index] for index in indices), arguments.output)
    print(*(dataset[index].source_location for index in indices), sep="\n")
    print(f"Wrote these {len(indices):,} frames, best first, to {arguments.output}")
