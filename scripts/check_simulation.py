"""Molecular dynamics, dimers, error bars and frame selection with default models."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from itertools import combinations_with_replacement

import ase.io
import numpy as np
from ase import Atoms, units
from ase.build import bulk
from ase.data import covalent_radii
from ase.md.bussi import Bussi
from ase.md.velocitydistribution import MaxwellBoltzmannDistribution
from ase.md.verlet import VelocityVerlet
from ase.neighborlist import neighbor_list
from measure import (
    create_parser,
    format_errors,
    get_split_paths,
    print_table,
    run_parts,
    train_default_model,
)

import nnff
from nnff.data.reading import read_frames

SILICON_RUN = "mlearn-si:mtp:60"
# The run whose model is used, the temperature in K and the time step in fs.
DYNAMICS_CASES = [
    (SILICON_RUN, 2500, 1),
    ("water:mtp:300", 350, 0.5),
    ("aspirin:mtp:600", 500, 0.5),
]
DURATION_PICOSECONDS = 50
SAMPLE_COUNT = 500
MODEL_SETTINGS = {"channels": (6, 4, 4, 3, 2, 1), "level": 16, "hidden": (2,)}
INITIAL_FRAME_COUNT = 8
ADDED_FRAME_COUNTS = 8, 16, 32


def prepare_dynamics(atoms: Atoms, model: nnff.Model, temperature: float) -> Atoms:
    atoms.calc = nnff.Calculator(model)
    MaxwellBoltzmannDistribution(
        atoms, temperature_K=temperature, rng=np.random.default_rng(0)
    )
    return atoms


def compute_relative_distances(atoms: Atoms) -> np.ndarray:
    """Return distances divided by the sums of covalent radii; inf on the diagonal."""
    radii = covalent_radii[atoms.numbers]
    distances = atoms.get_all_distances(mic=True) / (radii + radii[:, None])
    np.fill_diagonal(distances, np.inf)
    return distances


def check_dynamics(arguments: Namespace) -> None:
    rows = []
    for run, temperature, time_step in DYNAMICS_CASES:
        name, model = (
            run.split(":")[0],
            nnff.load(train_default_model(arguments, run)[1]),
        )
        atoms = prepare_dynamics(
            ase.io.read(get_split_paths(arguments, name)[1], 0), model, temperature
        )
        is_bonded, samples = compute_relative_distances(atoms) < 1.25, []
        rng = np.random.default_rng(0)
        md = Bussi(
            atoms, time_step * units.fs, temperature, taut=100 * units.fs, rng=rng
        )
        for _ in range(SAMPLE_COUNT):
            md.run(round(1000 * DURATION_PICOSECONDS / time_step / SAMPLE_COUNT))
            distances = compute_relative_distances(atoms)
            samples.append(
                [atoms.get_temperature(), distances.min(), distances[is_bonded].max()]
            )
        temperatures, shortest, longest = np.transpose(samples)
        longest_bond = "melts" if run == SILICON_RUN else f"{longest.max():.2f}"
        cells = f"{temperatures.mean():.0f}", f"{shortest.min():.2f}", longest_bond
        rows.append(
            [name, len(atoms), temperature, *cells, count_repulsive_dimers(model)]
        )
    header = ["Data", "Atoms", "Set (K)", "Mean (K)", "Shortest pair", "Longest bond"]
    print_table([*header, "Repulsive dimers"], rows)

    model = nnff.load(train_default_model(arguments, SILICON_RUN)[1])
    atoms = prepare_dynamics(
        bulk("Si", cubic=True) * 2, model, 2000
    )  # equilibrates to about half
    md, samples = VelocityVerlet(atoms, units.fs), []
    for _ in md.irun(10_000):
        samples.append(
            [1000 * atoms.get_total_energy() / len(atoms), atoms.get_temperature()]
        )
    (initial_energy, _), *_, (final_energy, temperature) = (
        p.mean(axis=0) for p in np.array_split(np.array(samples), 20)
    )
    print_table(
        ["NVE of Si at (K)", "Drift in 10 ps (meV/atom)"],
        [[f"{temperature:.0f}", f"{final_energy - initial_energy:.4f}"]],
    )


def count_repulsive_dimers(model: nnff.Model) -> str:
    """Count the pairs whose energy decreases from 0.3 Å to 0.7 of their minimum."""
    calculator, is_repulsive = nnff.Calculator(model), []
    for (i, a), (j, b) in combinations_with_replacement(enumerate(model.elements), 2):
        distances = np.linspace(
            0.3, 0.7 * model.architecture.min_pair_distances[i, j], 100
        )
        pairs = (Atoms([a, b], [(0, 0, 0), (r, 0, 0)]) for r in distances)
        energies = list(map(calculator.get_potential_energy, pairs))
        is_repulsive.append((np.diff(energies) < 0).all())
    return f"{sum(is_repulsive)} of {len(is_repulsive)}"


def check_error_bars(arguments: Namespace) -> None:
    rows = []
    for run in SILICON_RUN, "hfo2:mtp:300", "aspirin:mtp:600":
        calibration = train_default_model(arguments, run)[0]["calibration"]
        coverage = calibration["forces_within_two_deviations"]
        correlation = calibration["rank_correlation"]
        rows.append([run.split(":")[0], f"{coverage:.1%}", f"{correlation:.2f}"])
    print_table(
        ["Data", "Force errors within two deviations", "Rank correlation"], rows
    )

    train, test = (
        ase.io.read(file, ":") for file in get_split_paths(arguments, "mlearn-si")
    )
    calculator = nnff.Calculator(
        nnff.train(list(filter_by_phase(train, "crystal")), epochs=8)
    )
    rows = []
    for phase in "crystal", "liquid", "surface":
        force_stds = [
            calculator.get_property("forces_std", a)
            for a in filter_by_phase(test, phase)
        ]
        rows.append(
            [phase, len(force_stds), f"{1000 * np.vstack(force_stds).mean():.0f}"]
        )
    print_table(
        ["Trained on crystals, tested on", "Frames", "Mean deviation (meV/Å)"], rows
    )


def filter_by_phase(frames: list[Atoms], phase: str) -> Iterator[Atoms]:
    """Classify by coordination: mlearn's Vacancy frames at 300 K are in fact liquid."""
    for atoms in frames:
        is_liquid = len(neighbor_list("i", atoms, 3.0)) > 4.5 * len(atoms)
        is_surface = atoms.info["config_type"] == "Surface"
        if phase == ("surface" if is_surface else "liquid" if is_liquid else "crystal"):
            yield atoms


def check_selection(arguments: Namespace) -> None:
    """Add frames of Si to an initial set, by `select` or at random, and retrain."""
    train, test = map(read_frames, get_split_paths(arguments, "mlearn-si"))
    errors: dict[tuple[str, int], list[dict]] = {}
    for seed in range(3):
        shuffled = [
            train[k] for k in np.random.default_rng(seed).permutation(len(train))
        ]
        initial_frames, candidates = (
            shuffled[:INITIAL_FRAME_COUNT],
            shuffled[INITIAL_FRAME_COUNT:],
        )
        settings = MODEL_SETTINGS | {"epochs": 10, "seed": seed}
        selected_indices = nnff.select(
            nnff.train(initial_frames, **settings), candidates, ADDED_FRAME_COUNTS[-2]
        )
        sets = {
            ("select", n): [candidates[k] for k in selected_indices[:n]]
            for n in ADDED_FRAME_COUNTS[:-1]
        }
        sets |= {
            ("random", n): candidates[:n]
            for n in (*ADDED_FRAME_COUNTS, 2 * ADDED_FRAME_COUNTS[-1])
        }
        for key, added in sets.items():
            metrics = nnff.evaluate(
                nnff.train(initial_frames + added, **settings), test
            )
            errors.setdefault(key, []).append(asdict(metrics))
    rows = ([*key, *map(format_errors, results)] for key, results in errors.items())
    print_table(["Choice", "Frames added", "Seed 0", "Seed 1", "Seed 2"], rows)


if __name__ == "__main__":
    run_parts(
        create_parser(__doc__),
        {
            "dynamics": check_dynamics,
            "error_bars": check_error_bars,
            "selection": check_selection,
        },
    )
