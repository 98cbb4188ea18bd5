"""Write frames as training sees them."""

from argparse import ArgumentParser, Namespace

from nnff.cli.arguments import add_overwrite_flag, add_read_options, get_read_options
from nnff.cli.formatting import print_notes
from nnff.data.options import ReadOptions
from nnff.storage.outputs import protect_output


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", nargs="+", metavar="DATA")
    parser.add_argument("-o", "--output", required=True, metavar="OUT.xyz|OUT.h5")
    add_overwrite_flag(parser)
    add_read_options(parser)


def run_command(arguments: Namespace) -> None:
    from nnff.data.reading import read_frames
    from nnff.data.writing import write_frames

    options = ReadOptions(**get_read_options(arguments))
    with protect_output(
        arguments.output,
        "convert",
        inputs=arguments.data,
        overwrite=arguments.overwrite,
    ):
        dataset = read_frames(arguments.data, options, labelled=False, strict=True)
        print_notes(dataset.notes)
        write_frames(dataset, arguments.output)
    print(f"Wrote {len(dataset):,} frames to {arguments.output}")
