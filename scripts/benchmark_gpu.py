"""Test, train and time inference on one CUDA device, in under eight minutes.

    python scripts/benchmark_gpu.py DATA --out benchmarks/gpu

DATA holds NAME/{train,test}.xyz.gz. The output directory gets results.json, the log of
the tests, and torch's profile of one update and one force call.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from ase.build import bulk

import nnff
from nnff.config import Settings
from nnff.data.reading import read_frames
from nnff.training.planning import make_plan
from nnff.training.progress import TrainingProgress
from nnff.training.trainers import create_trainer

REPOSITORY = Path(__file__).parents[1]
TRAINING_SECONDS = {"mlearn-si": 20, "aspirin": 60}
DIAMOND_REPEATS = 2, 8, 24  # 64, 4,096 and 110,592 atoms
PARTS = "tests", "training", "inference", "profile"


def run_tests(output_directory):
    """Run the test suite, whose default device is CUDA."""
    worker_count = min(12, os.cpu_count())
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"-n{worker_count}"]
    log_path = output_directory / "tests.log"
    with log_path.open("w") as log:
        process = subprocess.run(
            command,
            cwd=REPOSITORY,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdout=log,
            stderr=subprocess.STDOUT,
        )
    summary = log_path.read_text().splitlines()[-1]
    return {"exit_status": process.returncode, "summary": summary}


def train_model(data_directory, output_directory, max_time):
    """Run `nnff train` as a command, and evaluate the model on the test file."""
    command = [sys.executable, "-m", "nnff", "train", data_directory / "train.xyz.gz"]
    command += ["--out", output_directory, "--overwrite", "--device", "cuda"]
    start = time.perf_counter()
    subprocess.run([*command, "--max-time", str(max_time)], check=True)
    seconds = time.perf_counter() - start
    model = nnff.load(output_directory / "model.h5")
    errors = nnff.evaluate(model, data_directory / "test.xyz.gz", device="cuda")
    history = model.record["history"]
    epoch_ends = [row["seconds"] for row in history[1:]]
    return {
        "max_time": max_time,
        "seconds": seconds,
        "parameter_count": len(model.parameters),
        "epochs": history[-1]["epoch"],
        "first_epoch_end_seconds": epoch_ends[0],
        "seconds_per_epoch": statistics.median(np.diff(epoch_ends or [0, 0])),
        "energy_rmse": errors.energy_rmse,
        "force_rmse": errors.force_rmse,
        "force_mae": errors.force_mae,
    }


def create_silicon(repeat, model_path):
    atoms = bulk("Si", cubic=True) * repeat
    atoms.rattle(0.05, seed=0)
    atoms.calc = nnff.Calculator(model_path, device="cuda")
    return atoms


def time_force_calls(atoms, call_count=20):
    """Return the median seconds of a call through ASE, moving the atoms before each."""
    rng, durations = np.random.default_rng(0), []
    for _ in range(call_count):
        atoms.positions += rng.normal(0, 0.003, atoms.positions.shape)
        start = time.perf_counter()
        atoms.get_forces()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)


def time_inference(model_path):
    results = []
    for repeat in DIAMOND_REPEATS:
        atoms = create_silicon(repeat, model_path)
        seconds = time_force_calls(atoms)
        results.append(
            {
                "atom_count": len(atoms),
                "seconds_per_call": seconds,
                "atom_steps_per_second": len(atoms) / seconds,
            }
        )
    return results


def profile_function(title, function):
    """Return the table of the second call of `function`, after its wall time."""
    function()
    torch.cuda.synchronize()
    start = time.perf_counter()
    function()
    torch.cuda.synchronize()
    milliseconds = 1000 * (time.perf_counter() - start)
    with torch.profiler.profile() as profiler:
        function()
        torch.cuda.synchronize()
    table = profiler.key_averages().table(
        sort_by="self_device_time_total", row_limit=25, max_name_column_width=50
    )
    return f"{title}: {milliseconds:.1f} ms\n{table}"


def profile_update(data_directory, model_path):
    """Profile one update of the filter, with the size and batch of a finished run."""
    settings = nnff.load(model_path).record["settings"] | {"device": "cuda"}
    data = read_frames(data_directory / "train.xyz.gz")
    plan = make_plan(data, None, Settings.from_mapping(settings))
    trainer, progress = create_trainer(plan), TrainingProgress(fractional_epoch=10)
    atom_count = int(trainer.choose_batch_atom_count(progress))
    indices = plan.take_atoms(plan.training_indices, atom_count)
    return profile_function(
        f"One update with {atom_count} atoms of {data_directory.name}",
        lambda: trainer.step(plan.loader.load_batch(indices), progress),
    )


def write_profile(data_root, model_paths, path):
    tables = [profile_update(data_root / name, p) for name, p in model_paths.items()]
    atoms = create_silicon(DIAMOND_REPEATS[-1], model_paths["mlearn-si"])
    tables.append(
        profile_function(
            f"One force call with {len(atoms)} atoms",
            lambda: time_force_calls(atoms, 1),
        )
    )
    path.write_text("\n".join(tables))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/gpu"))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    output_directory = arguments.out.resolve()
    output_directory.mkdir(parents=True, exist_ok=True)
    model_paths = {
        name: output_directory / name / "model.h5" for name in TRAINING_SECONDS
    }
    results = {
        "gpu": torch.cuda.get_device_name(),
        "versions": {name: version(name) for name in ("torch", "triton", "vesin")},
    }

    def record_result(part, result):
        """Keep the parts that finished, even if a later one fails."""
        results[part] = result
        (output_directory / "results.json").write_text(json.dumps(results, indent=2))

    if "tests" in arguments.parts:
        record_result("tests", run_tests(output_directory))
    if "training" in arguments.parts:
        runs = {
            name: train_model(arguments.data / name, model_paths[name].parent, seconds)
            for name, seconds in TRAINING_SECONDS.items()
        }
        record_result("training", runs)
    if "inference" in arguments.parts:
        record_result("inference", time_inference(model_paths["mlearn-si"]))
    if "profile" in arguments.parts:
        write_profile(arguments.data, model_paths, output_directory / "profile.txt")
    print(json.dumps(results, indent=2))
    return results.get("tests", {}).get("exit_status", 0)


if __name__ == "__main__":
    sys.exit(main())
