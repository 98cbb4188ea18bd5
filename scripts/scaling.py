"""The cost of training as a function of the frame, atom, element and rank counts.

The parts `size` and `elements` use strained and rattled fcc alloys labelled by EMT.
`size` measures only time and memory, so it repeats a few frames.
"""

import json
import math
from argparse import Namespace
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from ase.build import bulk
from ase.calculators.emt import EMT
from measure import (
    Result,
    create_parser,
    format_errors,
    get_split_paths,
    print_table,
    run_parts,
    run_timing_task,
    train_and_evaluate,
    write_subset,
)

from nnff.data.frames import Frame
from nnff.data.writing import write_frames
from nnff.optimizers.kalman import MAX_INNOVATION_ROWS

ELEMENTS = "Cu", "Ag", "Au", "Ni", "Pd", "Pt", "Al", "C"  # EMT's, except H, N and O
SMALL_SETTINGS = {"channels": [5, 3, 2, 1], "level": 13, "hidden": [2], "cutoff": 5}
FILTER_PHASES = "products", "factorization", "solves"
PHASES = *FILTER_PHASES, "evaluation", "communication"
TIME_HEADER = "Epoch (s)", "Jacobian and other", *PHASES


def generate_alloys(
    element_count: int, supercell: tuple[int, int, int], seed: int
) -> Iterator[Frame]:
    rng = np.random.default_rng(seed)
    while True:
        atoms = bulk("Cu", a=3.8, cubic=True) * supercell
        atoms.symbols = rng.choice(ELEMENTS[:element_count], len(atoms))
        deformation = np.eye(3) + rng.normal(0, 0.02, (3, 3))
        atoms.set_cell(atoms.cell @ deformation, scale_atoms=True)
        atoms.positions += rng.normal(0, 0.1, (len(atoms), 3))
        atoms.calc = EMT()
        labels = atoms.get_potential_energy(), atoms.get_forces(), atoms.get_stress()
        yield Frame(atoms.numbers, atoms.positions, atoms.cell[:], atoms.pbc, *labels)


def write_dataset(path: Path, frames: Iterator[Frame], frame_count: int) -> Path:
    """Write the first `frame_count` frames, unless `path` exists."""
    if not path.exists():
        write_frames(islice(frames, frame_count), path)
    return path


def format_phase_times(result: Result) -> list[str]:
    """Return the cells under `TIME_HEADER`."""
    phase_seconds = [result["phase_seconds"][phase] for phase in PHASES]
    other_seconds = result["seconds"] - sum(phase_seconds)
    return [f"{t:.1f}" for t in (result["seconds"], other_seconds, *phase_seconds)]


def estimate_costs(result: Result, rank_count: int) -> tuple[float, float, float]:
    """Return the root's GFLOP, MB sent and seconds per epoch, from a one-rank `result`.

    This is the cost model of docs/parallel.md, for three force rows per atom.
    """
    sizes = np.array(result["block_sizes"], float)
    row_count, parameter_count = 3 * result["atom_count"], sizes.sum()
    update_count = result["update_count"]
    if len(sizes) == 1:
        flop_count = row_count * parameter_count**2 / rank_count
        flop_count += update_count * parameter_count**3 / 3
        sent_bytes = 4 * update_count * parameter_count**2
        serial_seconds = result["phase_seconds"]["factorization"]
    else:
        chunk_count = max(update_count, math.ceil(row_count / MAX_INNOVATION_ROWS))
        flop_count = 2 * row_count * (sizes**2).sum() / rank_count
        flop_count += chunk_count * (sizes**3).sum() / 3 / rank_count
        sent_bytes = 4 * row_count * parameter_count / rank_count
        sent_bytes += 8 * row_count**2 / chunk_count
        serial_seconds = 0
    seconds = serial_seconds + (result["seconds"] - serial_seconds) / rank_count
    return 1e-9 * flop_count, 1e-6 * sent_bytes, seconds


def measure_dataset_sizes(arguments: Namespace) -> None:
    """Time one epoch of a small model on many small frames and on few large ones."""
    cases = [(10_000, (1, 1, 1)), (100_000, (1, 1, 1))]
    cases += [(40, (5, 5, 5)), (4, (10, 10, 13))]
    settings = json.dumps(SMALL_SETTINGS | {"epochs": 1, "valid_fraction": 0})
    rows = []
    for frame_count, supercell in cases:
        atom_count = 4 * math.prod(supercell)
        frames = islice(generate_alloys(1, supercell, 0), max(1, 2000 // atom_count))
        path = arguments.out / f"scaling/{frame_count}x{atom_count}.h5"
        write_dataset(path, cycle(frames), frame_count)
        result = run_timing_task("epoch", path, settings, threads=2)
        microseconds = f"{1e6 * result['seconds'] / result['atom_count']:.0f}"
        gigabytes = f"{result['bytes'] / 1e9:.2f}"
        rows.append([f"{frame_count:,}", f"{atom_count:,}", microseconds, gigabytes])
    print_table(["Frames", "Atoms per frame", "µs/atom", "GB"], rows)


def measure_element_counts(arguments: Namespace) -> None:
    directory, rows = arguments.out / "scaling", []
    flags = "--channels", "5,3,3,2,1", "--level", 15, "--hidden", 2, "--epochs", 4
    for element_count in 1, 2, 4, 8:
        name = f"{element_count}-elements"
        train_path, test_path = (
            write_dataset(
                directory / f"{name}-{frame_count}.h5",
                generate_alloys(element_count, (2, 2, 2), seed=frame_count),
                frame_count,
            )
            for frame_count in (300, 40)
        )
        result = train_and_evaluate(train_path, test_path, directory / name, *flags)
        start, end = (row["seconds"] for row in result["history"][-2:])
        microseconds = (
            f"{1e6 * (end - start) / (32 * result['training']['frames']):.0f}"
        )
        rows.append(
            [element_count, result["weights"], microseconds, format_errors(result)]
        )
    print_table(["Elements", "Parameters", "µs/atom per epoch", "RMSE"], rows)


def profile_phases(arguments: Namespace) -> None:
    """Split an epoch into phases, and compare the filter with a matrix product."""
    peak_gflops, rows = run_timing_task("product", threads=2)["gflops"], []
    for dataset, max_time in ("mlearn-si", 60), ("aspirin", 120):
        train_path, _ = get_split_paths(arguments, dataset)
        settings = json.dumps({"epochs": 2, "max_time": max_time})
        result = run_timing_task("epoch", train_path, settings, threads=2)
        filter_seconds = sum(result["phase_seconds"][phase] for phase in FILTER_PHASES)
        gflops = estimate_costs(result, rank_count=1)[0] / filter_seconds
        rate = f"{gflops:.0f} ({gflops / peak_gflops:.0%})"
        parameter_count = sum(result["block_sizes"])
        rows.append([dataset, parameter_count, *format_phase_times(result), rate])
    header = ["Data", "Parameters", *TIME_HEADER, f"GFLOP/s (of {peak_gflops:.0f})"]
    print_table(header, rows)


def measure_rank_counts(arguments: Namespace) -> None:
    """Compare one single-threaded rank with two, and with the cost model."""
    water_path, _ = get_split_paths(arguments, "water")
    mtp_settings = {"channels": [6, 4, 4, 3, 2, 1], "level": 18, "hidden": [2]}
    cases = {
        "mtp": (10_000, mtp_settings | {"epochs": 2}),
        "paper's dp": (700, {"paper": True, "epochs": 1}),
    }
    time_rows, cost_rows = [], []
    for name, (atom_count, settings) in cases.items():
        path = arguments.out / f"scaling/water-{atom_count}.h5"
        write_subset(water_path, atom_count, path)
        task = "epoch", path, json.dumps(settings | {"valid_fraction": 0})
        results = {n: run_timing_task(*task, threads=1, rank_count=n) for n in (1, 2)}
        for rank_count, result in results.items():
            megabytes = f"{result['covariance_bytes'] / 1e6:.0f}"
            time_rows.append([name, rank_count, *format_phase_times(result), megabytes])
        costs = *estimate_costs(results[1], rank_count=2), results[2]["seconds"]
        cost_rows.append([name, *(f"{cost:.1f}" for cost in costs)])
    print_table(["Model", "Ranks", *TIME_HEADER, "P (MB)"], time_rows)
    header = ["Predicted GFLOP", "Predicted MB", "Predicted (s)", "Measured (s)"]
    print_table(["On two ranks", *header], cost_rows)


if __name__ == "__main__":
    parts = {
        "size": measure_dataset_sizes,
        "elements": measure_element_counts,
        "profile": profile_phases,
        "ranks": measure_rank_counts,
    }
    run_parts(create_parser(__doc__), parts)
