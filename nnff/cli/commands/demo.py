"""Train, evaluate and export on the bundled silicon sample."""

from argparse import ArgumentParser, Namespace
from importlib.resources import as_file, files
from itertools import chain, count
from pathlib import Path

import nnff
from nnff.cli.evaluation_report import format_evaluation
from nnff.config import Settings
from nnff.errors import InputError

EPOCHS = 25
MAX_SECONDS = 40
TEST_FRAMES = slice(3, None, 7)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out", metavar="DIR", help="default: nnff-demo, or the next free name"
    )


def run_command(arguments: Namespace) -> int:
    from nnff.cli.training import run_job
    from nnff.data.reading import read_frames
    from nnff.data.writing import write_frames
    from nnff.export.torch_program import export_torch
    from nnff.training.job import Job

    directory = Path(arguments.out) if arguments.out else _find_unused_directory()
    train_path, test_path = directory / "train.xyz", directory / "test.xyz"
    plot_path, export_path = directory / "test-parity.png", directory / "model.pt2"
    model_path = directory / "model.h5"
    for path in model_path, train_path, test_path, plot_path, export_path:
        if path.exists():
            raise InputError(
                f"{path}: exists, and the demo would replace it. Choose another --out."
            )

    with as_file(files("nnff.data") / "silicon.xyz") as sample_path:
        frames = list(read_frames(sample_path))
    test_frames = frames[TEST_FRAMES]
    training_frames = [frame for frame in frames if frame not in test_frames]
    settings = Settings(epochs=EPOCHS, max_time=MAX_SECONDS)
    job = Job(training_frames, settings, out=directory)
    if exit_status := run_job(job, arguments.start_time):
        return exit_status
    write_frames(training_frames, train_path)
    write_frames(test_frames, test_path)

    evaluation = nnff.evaluate(model_path, test_path, plot=plot_path)
    print(f"\nOn {len(test_frames)} frames that training never saw:")
    print(format_evaluation(evaluation))
    export_torch(model_path, export_path)
    print(f"\nExported {export_path}, which runs with torch alone.")
    print(f"In ASE: atoms.calc = nnff.Calculator({str(model_path)!r})")
    return 0


def _find_unused_directory() -> Path:
    names = chain(["nnff-demo"], (f"nnff-demo-{number}" for number in count(2)))
    return next(Path(name) for name in names if not Path(name).exists())
