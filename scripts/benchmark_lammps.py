"""Time a one-element model in LAMMPS, on a crystal at 300 K. See docs/lammps.md.

speed  a step of the exported script against an ASE force call, on one and two ranks
scale  time and peak memory of the exported script for about 10⁵ and 10⁶ atoms
peers  a Cu model against compiled Cu potentials: time, and errors on test frames
"""

import argparse
import os
import re
import shlex
import subprocess
import time
from collections import defaultdict
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import ase.io
import numpy as np
import torch
from ase import Atoms
from ase.build import bulk
from ase.calculators.lammps import Prism

import nnff
from nnff.export.lammps import export_lammps

SMALL_ATOM_COUNT = 4000
SETUP = "units metal\nread_data {data}\n{pair}\nneighbor 0.5 bin\n"
DYNAMICS = (
    "velocity all create 300 1 mom yes\ntimestep 0.0005\n"
    "fix 1 all nvt temp 300 300 0.05\nrun {step_count}\n"
)
# Pair commands, and the steps that take a few seconds. The files come with LAMMPS.
POTENTIALS = {
    "nnff": ("pair_style mliap unified model.pkl 0\npair_coeff * * Cu", 20),
    "ACE": ("pair_style pace\npair_coeff * * {directory}/Cu-PBE-core-rep.ace Cu", 3),
    "quadratic SNAP": (
        "pair_style snap\npair_coeff * * "
        "{directory}/Cu_Zuo_JPCA2020.quadratic.snapcoeff "
        "{directory}/Cu_Zuo_JPCA2020.quadratic.snapparam Cu",
        3,
    ),
    "EAM": (
        "pair_style eam/alloy\npair_coeff * * {directory}/Cu_mishin1.eam.alloy Cu",
        200,
    ),
}


class Measurement(NamedTuple):
    microseconds: list[float]  # per atom and step, for each `run`
    peak_bytes: int  # resident memory of the largest rank


def run_lammps(
    arguments: argparse.Namespace, script: str, rank_count: int = 1
) -> Measurement:
    Path("benchmark.in").write_text(script)
    command = [str(arguments.lmp), "-in", "benchmark.in"]
    if rank_count > 1:
        mpirun = [str(arguments.lmp.with_name("mpirun")), "-np", str(rank_count)]
        command = [*mpirun, *shlex.split(arguments.mpi_options), *command]
    path = f"{arguments.lmp.parent}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(output[-2000:])
    loops = re.findall(r"Loop time of (\S+) .* for ([1-9]\d*) steps with (\d+)", output)
    microseconds = [
        1e6 * float(seconds) / int(step_count) / int(atom_count)
        for seconds, step_count, atom_count in loops
    ]
    return Measurement(microseconds, usage.ru_maxrss * 1024)


def write_crystal(element: str, min_atom_count: int) -> Atoms:
    """Write the smallest cube of at least `min_atom_count` atoms to structure.data."""
    cell = bulk(element, cubic=True)
    atoms = cell * int(np.ceil(np.cbrt(min_atom_count / len(cell)) - 1e-9))
    atoms.rattle(0.05, seed=0)
    ase.io.write("structure.data", atoms, "lammps-data", masses=True)
    return atoms


def create_script(step_count: int, run_count: int = 1) -> str:
    runs = f"run {step_count}\n" * (run_count - 1)
    return f"variable steps index {step_count}\ninclude model.pkl.in\n{runs}"


def format_times(microseconds: list[float]) -> str:
    time_range = f"{min(microseconds):.3g} to {max(microseconds):.3g}"
    return f"{np.median(microseconds):.3g} µs per atom and step ({time_range})"


def time_ase_calls(model: nnff.Model, atoms: Atoms, call_count: int) -> list[float]:
    atoms.calc = nnff.Calculator(model, device="cpu")
    atoms.get_forces()
    microseconds = []
    for seed in range(call_count):
        atoms.rattle(0.002, seed=seed)
        start = time.perf_counter()
        atoms.get_forces()
        microseconds.append(1e6 * (time.perf_counter() - start) / len(atoms))
    return microseconds


def measure_speed(arguments: argparse.Namespace, model: nnff.Model) -> None:
    atoms = write_crystal(model.elements[0], SMALL_ATOM_COUNT)
    print(f"{len(atoms):,} atoms")
    times = defaultdict(list)
    for _ in range(3):  # alternating, because the speed of a shared host drifts
        times["ASE"] += time_ase_calls(model, atoms, call_count=30)
        for rank_count in 1, 2:
            result = run_lammps(arguments, create_script(15, run_count=3), rank_count)
            times[f"LAMMPS, {rank_count} ranks"] += result.microseconds
    for name, microseconds in times.items():
        print(f"{name}: {format_times(microseconds)}")


def measure_scale(arguments: argparse.Namespace, model: nnff.Model) -> None:
    for min_atom_count, rank_count in (108_000, 1), (1_000_000, 2):
        atoms = write_crystal(model.elements[0], min_atom_count)
        measurement = run_lammps(arguments, create_script(2), rank_count)
        print(
            f"{len(atoms):,} atoms, {rank_count} ranks: "
            f"{measurement.microseconds[0]:.3g} µs per atom and step, "
            f"{measurement.peak_bytes / 1e9:.2f} GB per rank"
        )


def compute_errors(
    arguments: argparse.Namespace, pair_commands: str, frames: list[Atoms]
) -> tuple[float, float]:
    """Return RMSEs in meV/atom, less the mean energy offset, and in meV/Å."""
    script = ""
    for index, frame in enumerate(frames):
        ase.io.write(f"{index}.data", frame, "lammps-data", masses=True)
        script += SETUP.format(data=f"{index}.data", pair=pair_commands)
        script += (
            f'run 0\nprint "$(pe)" file {index}.energy\nwrite_dump all custom '
            f"{index}.forces fx fy fz modify sort id format float %.10g\nclear\n"
        )
    run_lammps(arguments, script)
    energy_errors, force_errors = [], []
    for index, frame in enumerate(frames):
        energy = np.loadtxt(f"{index}.energy")
        forces = np.loadtxt(f"{index}.forces", skiprows=9)
        forces = Prism(frame.cell.array).vector_to_ase(forces)
        energy_errors.append((energy - frame.get_potential_energy()) / len(frame))
        force_errors.extend(forces - frame.get_forces())
    return 1e3 * np.std(energy_errors), 1e3 * np.sqrt(np.mean(np.square(force_errors)))


def compare_peers(arguments: argparse.Namespace, model: nnff.Model) -> None:
    atoms, frames = (
        write_crystal("Cu", SMALL_ATOM_COUNT),
        ase.io.read(arguments.test, ":"),
    )
    print(f"{len(atoms):,} atoms; errors on {len(frames)} frames")
    for name, (pair_template, step_count) in POTENTIALS.items():
        pair_commands = pair_template.format(directory=arguments.potentials)
        script = SETUP.format(data="structure.data", pair=pair_commands)
        script += DYNAMICS.format(step_count=step_count) + f"run {step_count}\n" * 2
        times = format_times(run_lammps(arguments, script).microseconds)
        energy_rmse, force_rmse = compute_errors(arguments, pair_commands, frames)
        print(f"{name}: {times}, {energy_rmse:.2f} meV/atom, {force_rmse:.1f} meV/Å")


def main() -> None:
    parts = {"speed": measure_speed, "scale": measure_scale, "peers": compare_peers}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("model", type=nnff.load)
    parser.add_argument("lmp", type=get_absolute_path)
    parser.add_argument("--mpi-options", default="")
    parser.add_argument("--potentials", type=get_absolute_path, help="of LAMMPS")
    parser.add_argument("--test", type=get_absolute_path, help="labelled Cu frames")
    arguments = parser.parse_args()
    if arguments.part == "peers" and not (arguments.potentials and arguments.test):
        parser.error("peers needs --potentials and --test")
    torch.set_num_threads(1)
    with TemporaryDirectory() as directory, chdir(directory):
        export_lammps(arguments.model, "model.pkl")
        parts[arguments.part](arguments, arguments.model)


def get_absolute_path(text: str) -> Path:
    return Path(text).absolute()


if __name__ == "__main__":
    main()
