"""Write a model for use outside ASE."""

from argparse import ArgumentParser, Namespace

import nnff
from nnff.cli.arguments import add_overwrite_flag
from nnff.cli.formatting import print_notes
from nnff.storage.outputs import protect_output


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--to", required=True, choices=["torch", "lammps"])
    parser.add_argument("-o", "--output", required=True, metavar="FILE")
    add_overwrite_flag(parser)


def run_command(arguments: Namespace) -> None:
    from nnff.export.lammps import export_lammps, get_script_path
    from nnff.export.torch_program import export_torch

    path = arguments.output
    with protect_output(
        path, "export", inputs=[arguments.model], overwrite=arguments.overwrite
    ):
        model = nnff.load(arguments.model)
        if arguments.to == "torch":
            export_torch(model, path)
        else:
            is_script_written = export_lammps(model, path)
    if arguments.to == "torch":
        print(f"Wrote {path}")
    elif is_script_written:
        print(f"Wrote {path} and the input script {get_script_path(path)}")
    else:
        print(f"Wrote {path}")
        script_path = get_script_path(path)
        print_notes(
            [f"{script_path}: kept, as it has been edited. Delete it to get a new one."]
        )
