"""Run one timing task in this process, and print its result as JSON."""

import argparse
import cProfile
import json
import time
import timeit
from collections.abc import Callable
from typing import Any

import ase.io
import numpy as np
import torch

import nnff
from nnff.config import Settings
from nnff.data.reading import read_frames
from nnff.distributed import ProcessGroup
from nnff.optimizers import onednn, triangular
from nnff.training.epoch_evaluation import evaluate_epoch
from nnff.training.job import Job, Stepped
from nnff.training.time_budget import Clock

PAPER_SETTINGS: dict[str, Any] = {
    "model": "dp",
    "embedding": [25] * 3,
    "axis": 16,
    "hidden": [50] * 3,
    "cutoff": 5,
    "block_size": 5120,
}
# The functions whose cumulative time makes up each phase. None calls another.
PHASE_FUNCTIONS: dict[str, list[Callable[..., Any]]] = {
    "products": [triangular.add_gram_matrix],
    "factorization": [triangular.copy_upper_to_lower, triangular.factorize_lower],
    "solves": [triangular.solve_lower],
    "evaluation": [evaluate_epoch],
    "communication": [ProcessGroup.reduce_to_root, ProcessGroup.exchange_columns],
}


def time_inference(structure_path: str, model_path: str) -> dict[str, float]:
    """Time energy and forces through ASE, displacing the atoms before each call."""
    atoms = next(ase.io.iread(structure_path))
    atoms.calc = nnff.Calculator(model_path, device="cpu")
    rng, durations = np.random.default_rng(0), []
    for _ in range(max(6, 20_000 // len(atoms))):
        atoms.positions += rng.normal(0, 1e-3, (len(atoms), 3))
        start_time = time.perf_counter()
        atoms.get_potential_energy()
        atoms.get_forces()
        durations.append(time.perf_counter() - start_time)
    return {"microseconds_per_atom": 1e6 * float(np.median(durations[1:])) / len(atoms)}


def time_rlekf(data_path: str, model_path: str) -> dict[str, float]:
    """Time one epoch of 80 frames, on the paper's network with blocks of 5120."""
    frames = read_frames(data_path)
    indices = np.random.default_rng(0).permutation(len(frames))[:80]
    sample = [frames[index] for index in indices]
    model = nnff.train(
        sample, optimizer="rlekf", epochs=1, valid_fraction=0, **PAPER_SETTINGS
    )
    model.save(model_path)
    before, after = model.record["history"]
    return {"seconds_per_frame": (after["seconds"] - before["seconds"]) / len(sample)}


def profile_epoch(data_path: str, settings_json: str) -> dict[str, Any] | None:
    """Profile the last epoch of a CPU run. Only the root rank returns a result.

    The setting `"paper": true` selects the paper's deep potential.
    """
    values = json.loads(settings_json) | {"device": "cpu"}
    if values.pop("paper", False):
        values |= PAPER_SETTINGS
    events = Job(data_path, Settings.from_mapping(values)).iterate_events(Clock())
    epoch_ends = (e.run for e in events if isinstance(e, Stepped) and e.history_row)
    run = next(run for run in epoch_ends if run.progress.epoch == values["epochs"] - 1)
    initial_update_count = run.progress.update_count
    start_time = time.perf_counter()
    with cProfile.Profile(builtins=False) as profiler:
        next(epoch_ends)
    seconds = time.perf_counter() - start_time
    if not run.plan.process_group.is_root:
        return None
    function_seconds = {entry.code: entry.totaltime for entry in profiler.getstats()}
    assert run.plan.blocks is not None
    return {
        "seconds": seconds,
        "update_count": run.progress.update_count - initial_update_count,
        "atom_count": run.plan.epoch_atom_count,
        "block_sizes": run.plan.blocks.sizes,
        "covariance_bytes": run.plan.blocks.memory // 2,
        "phase_seconds": {
            phase: sum(function_seconds.get(f.__code__, 0) for f in functions)
            for phase, functions in PHASE_FUNCTIONS.items()
        },
    }


def time_matrix_product() -> dict[str, float]:
    """Return the highest rate of a large float32 product in torch, NumPy or oneDNN."""
    A = torch.randn(3072, 3072)
    products: list[Callable[[], Any]] = [lambda: A @ A.T, lambda: A.numpy() @ A.numpy()]
    if onednn.is_available():
        products.insert(0, lambda: onednn.multiply_transposed(A, A))
    seconds = min(min(timeit.repeat(f, number=1, repeat=4)) for f in products)
    return {"gflops": 2e-9 * len(A) ** 3 / seconds}


TASKS: dict[str, Callable[..., Any]] = {
    "infer": time_inference,
    "rlekf": time_rlekf,
    "epoch": profile_epoch,
    "product": time_matrix_product,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("task_arguments", nargs="*")
    arguments = parser.parse_args()
    if result := TASKS[arguments.task](*arguments.task_arguments):
        print(json.dumps(result))
