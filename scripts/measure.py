"""Timed commands, cached results and tables, for the benchmark scripts."""

import argparse
import csv
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

NNFF_COMMAND = [sys.executable, "-m", "nnff"]
TIMING_SCRIPT = Path(__file__).with_name("time_nnff.py")
Result = dict[str, Any]


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="directory of NAME/{train,test}.xyz.gz")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("benchmarks"),
        help="output directory; runs that it already contains are not repeated",
    )
    return parser


def run_parts(
    parser: argparse.ArgumentParser,
    parts: Mapping[str, Callable[[argparse.Namespace], None]],
) -> None:
    """Run the `parts` that --parts selects, or all of them."""
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments)


def get_split_paths(arguments: argparse.Namespace, dataset: str) -> tuple[Path, Path]:
    """Return the training and test files of `dataset`."""
    directory = arguments.data / dataset
    return directory / "train.xyz.gz", directory / "test.xyz.gz"


def time_command(command: Sequence[Any], threads: int | None = None) -> Result:
    """Run `command`, and return its stdout, wall time and peak resident bytes."""
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    start_time = time.monotonic()
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, text=True, env=environment
    ) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, wait_status, usage = os.wait4(process.pid, 0)
    if wait_status:
        exit_code = os.waitstatus_to_exitcode(wait_status)
        raise SystemExit(f"Exit code {exit_code} from {command}")
    rss_unit_bytes = 1 if sys.platform == "darwin" else 1024
    return {
        "output": output,
        "seconds": time.monotonic() - start_time,
        "bytes": usage.ru_maxrss * rss_unit_bytes,
    }


def run_timing_task(*task_arguments: Any, threads: int, rank_count: int = 1) -> Result:
    """Return the result of a task of time_nnff.py, and its peak resident bytes."""
    command: list[Any] = [sys.executable]
    if rank_count > 1:
        command += ["-m", "torch.distributed.run", "--standalone"]
        command += ["--nproc-per-node", rank_count]
    result = time_command([*command, TIMING_SCRIPT, *task_arguments], threads)
    return {"bytes": result["bytes"]} | json.loads(result["output"])


def train_and_evaluate(
    train_path: Path, test_path: Path, output_directory: Path, *flags: Any
) -> Result:
    """Time `nnff train`, then evaluate the model. The result is cached."""
    result_path = output_directory / "result.json"
    if not result_path.exists():
        command = ["train", train_path, "--out", output_directory, "--overwrite"]
        result = time_command([*NNFF_COMMAND, *command, *flags])
        # A child's peak RSS includes its parent's, so this process avoids torch.
        model_path = output_directory / "model.h5"
        for command in ["eval", model_path, test_path], ["inspect", model_path]:
            output = time_command([*NNFF_COMMAND, *command, "--json"])["output"]
            result |= json.loads(output)
        with (output_directory / "history.csv").open() as file:
            result["history"] = [
                {name: float(value) for name, value in row.items() if value}
                for row in csv.DictReader(file)
            ]
        result_path.write_text(json.dumps(result))
        for large_file in "checkpoint.h5", "model.covariance.h5":
            (output_directory / large_file).unlink(missing_ok=True)
    return json.loads(result_path.read_text())


def train_default_model(
    arguments: argparse.Namespace, run_name: str, seed: int = 0
) -> tuple[Result, Path]:
    """Return the result and model path of DATA:MODEL:SECONDS; 0 seconds is no limit."""
    dataset, model, seconds = run_name.split(":")
    directory = arguments.out / "accuracy" / f"{dataset}-{model}-{seconds}-{seed}"
    flags = ["--model", model, "--seed", seed]
    if seconds != "0":
        flags += ["--max-time", seconds]
    result = train_and_evaluate(*get_split_paths(arguments, dataset), directory, *flags)
    return result, directory / "model.h5"


def write_subset(source_path: Path, atom_count: int, output_path: Path) -> Path:
    """Write a seeded random sample of frames with about `atom_count` atoms in total."""
    if not output_path.exists():
        import numpy as np

        from nnff.data.reading import read_frames
        from nnff.data.writing import write_frames

        frames = read_frames(source_path)
        indices = np.random.default_rng(0).permutation(len(frames))
        frame_count = frames.sizes[indices].cumsum().searchsorted(atom_count) + 1
        write_frames([frames[index] for index in indices[:frame_count]], output_path)
    return output_path


def format_errors(result: Result, prefix: str = "") -> str:
    """Return the energy and force RMSE, in meV/atom and meV/Å."""
    energy_rmse = 1000 * result[f"{prefix}energy_rmse"]
    force_rmse = 1000 * result[f"{prefix}force_rmse"]
    return f"{energy_rmse:.{2 if energy_rmse < 10 else 1}f} / {force_rmse:.1f}"


def find_time_to_error(history: list[Result], force_rmse: float) -> float | None:
    """Return the first time at which the validation error was at most `force_rmse`."""
    times = (row["seconds"] for row in history if row["valid_force_rmse"] <= force_rmse)
    return next(times, None)


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    for row in header, ["---"] * len(header), *rows:
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
