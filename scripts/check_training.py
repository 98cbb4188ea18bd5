"""Robustness of training to corrupt labels, to fine-tuning and to SIGKILL."""

import shutil
import subprocess
import time
from argparse import Namespace
from dataclasses import asdict, replace
from importlib.resources import files
from pathlib import Path

import numpy as np
from measure import (
    NNFF_COMMAND,
    create_parser,
    format_errors,
    get_split_paths,
    print_table,
    run_parts,
    time_command,
)

import nnff
from nnff.data.reading import read_frames
from nnff.serialization.migrations import read_container
from nnff.storage.files import TEMPORARY_PREFIX

SETTINGS = {"channels": (6, 4, 4, 3, 2, 1), "level": 18, "hidden": (2,), "epochs": 8}
CONTAINER_TYPES = {
    "model.h5": "model",
    "checkpoint.h5": "checkpoint",
    "model.covariance.h5": "covariance",
}


def check_labels(arguments: Namespace) -> None:
    train, test = map(read_frames, get_split_paths(arguments, "mlearn-si"))
    frames = list(train)
    indices = np.random.default_rng(0).permutation(len(frames))
    corrupted = frames.copy()
    for count, index in enumerate(indices[: round(0.02 * len(frames))]):
        frame = frames[index]
        assert frame.energy is not None and frame.forces is not None
        energy = frame.energy + 50 * (-1) ** count
        corrupted[index] = replace(frame, energy=energy, forces=100 * frame.forces)
    first_half, second_half = (
        [frames[index] for index in half] for half in np.array_split(indices, 2)
    )

    models = {
        "All frames": nnff.train(frames, **SETTINGS),
        "2% corrupted": nnff.train(corrupted, **SETTINGS),
        "One half": nnff.train(first_half, **SETTINGS),
    }
    models["Then `--init` on the other"] = nnff.train(
        second_half, init=models["One half"]
    )
    rows = (
        [name, format_errors(asdict(nnff.evaluate(model, test)))]
        for name, model in models.items()
    )
    print_table(["Trained on", "Test RMSE"], rows)


def check_kills(arguments: Namespace) -> None:
    """Kill runs at random times, every second one while it is writing a file."""
    directory, rng = arguments.out / "kills", np.random.default_rng(0)
    shutil.rmtree(directory, ignore_errors=True)
    sample_path = str(files("nnff.data") / "silicon.xyz")
    command = [*NNFF_COMMAND, "train", sample_path, "--epochs", str(arguments.epochs)]
    time_command([*command, "--out", directory / "uninterrupted"])
    expected = nnff.load(directory / "uninterrupted/model.h5").parameters
    run_directory = directory / "run"
    kill_count, interrupted_write_count, matches = 0, 0, []
    while kill_count < arguments.kills or run_directory.exists():
        stale_files = list_temporary_files(run_directory)
        with subprocess.Popen(
            [*command, "--out", str(run_directory), "--resume"],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        ) as process:
            assert process.stderr is not None
            next(line for line in process.stderr if line.startswith(b"Blocks"))
            time.sleep(rng.exponential(0.5))
            if kill_count % 2:
                wait_for_write(process, run_directory, stale_files)
            if kill_count < arguments.kills:
                process.kill()
            process.communicate()
        if process.returncode > 0:
            raise SystemExit(f"Exit code {process.returncode} from {process.args!r}")
        for name, container_type in CONTAINER_TYPES.items():
            if (run_directory / name).exists():
                read_container(
                    run_directory / name, container_type
                )  # raises if corrupt
        if process.returncode:
            kill_count += 1
            if list_temporary_files(run_directory) - stale_files:
                interrupted_write_count += 1
        else:
            actual = nnff.load(run_directory / "model.h5").parameters
            matches.append(np.array_equal(actual, expected))
            shutil.rmtree(run_directory)
    header = ["Kills, after which all files opened", "While writing", "Runs finished"]
    row = [kill_count, interrupted_write_count, len(matches), sum(matches)]
    print_table([*header, "With equal parameters"], [row])


def list_temporary_files(directory: Path) -> set[Path]:
    return set(directory.glob(f"{TEMPORARY_PREFIX}*"))


def wait_for_write(
    process: subprocess.Popen, directory: Path, stale_files: set[Path]
) -> None:
    """Return when `directory` has a new temporary file, or `process` has exited."""
    while process.poll() is None and list_temporary_files(directory) <= stale_files:
        time.sleep(1e-4)


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--kills", type=int, default=50, help="the number of kills")
    parser.add_argument("--epochs", type=int, default=40, help="of each killed run")
    run_parts(parser, {"labels": check_labels, "kills": check_kills})
