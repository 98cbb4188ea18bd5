"""Measure fine-tuning, `nnff learn` and `nnff.OnTheFlyCalculator`.

    python scripts/benchmark_learning.py TASK --out DIR [--system NAME] [--seeds 0 1 2]

Each result is printed as one JSON object, with errors in meV and times as the CPU
seconds of this process. The system `ethanol` needs `pip install tblite`, and the task
`distillation` needs `pip install chgnet`. The tasks `efficiency`, `learning` and
`stability` share one run, so each continues from those before it.
"""

import argparse
import json
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase import Atoms, units
from ase.build import add_adsorbate, bulk, fcc100, fcc111, molecule
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms
from ase.io import read, write
from ase.md.langevin import Langevin
from ase.md.nptberendsen import NPTBerendsen
from ase.mep import NEB
from ase.optimize import BFGS, FIRE

import nnff
from nnff.active_learning.bonds import find_covalent_bonds
from nnff.active_learning.capacity import Capacity
from nnff.active_learning.exploration import BROKEN_BOND_STRAIN
from nnff.active_learning.job import LearningJob, Validating
from nnff.active_learning.refitting import refit_model
from nnff.active_learning.settings import LearningOptions
from nnff.config import Settings
from nnff.data.reading import read_frames

EFFICIENCY_EPOCH_COUNT = 20
# Positions do not depend on masses. With these, a molecule's frames decorrelate sooner.
SAMPLING_MASS, SAMPLING_TIMESTEP = 12.0, 2.0  # u, fs
MOLYBDENUM_GROUPS = "Elastic", "AIMD-NVT", "Vacancy", "Surface"


class System(NamedTuple):
    atoms: Atoms
    create_reference: Callable
    temperatures: tuple[float, float]  # K
    timestep: float  # fs
    has_barostat: bool = False
    label_count: int = 20  # of the task `efficiency`


class CountingEMT(EMT):
    call_count = 0

    def calculate(self, *arguments, **keywords):
        CountingEMT.call_count += 1
        super().calculate(*arguments, **keywords)


def create_alloy(symbols, lattice_constant, repeat, seed=0):
    atoms = bulk("Cu", a=lattice_constant, cubic=True) * repeat
    rng = np.random.default_rng(seed)
    atoms.symbols = rng.permutation(np.resize(symbols, len(atoms)))
    return atoms


def create_xtb():
    from tblite.ase import TBLite

    return TBLite(method="GFN2-xTB", verbosity=0)


SYSTEMS = {
    "CuAu32": System(create_alloy(["Cu", "Au"], 3.85, 2), EMT, (300, 1500), 5),
    "NiPd32": System(create_alloy(["Ni", "Pd"], 3.72, 2), EMT, (300, 1500), 5),
    "NiPdAg32": System(create_alloy(["Ni", "Pd", "Ag"], 3.85, 2), EMT, (300, 1500), 5),
    "CuAu16": System(create_alloy(["Cu", "Au"], 3.85, (2, 2, 1)), EMT, (300, 1500), 5),
    "Al16": System(create_alloy(["Al"], 4.04, (2, 2, 1)), EMT, (300, 1200), 4, True),
    "Cu16": System(create_alloy(["Cu"], 3.6, (2, 2, 1)), EMT, (300, 2400), 5, True),
    "ethanol": System(
        molecule("CH3CH2OH"), create_xtb, (300, 800), 0.5, label_count=40
    ),
}


def create_dynamics(atoms, system, temperature, rng):
    timestep = system.timestep * units.fs
    if system.has_barostat:
        return NPTBerendsen(
            atoms,
            timestep,
            temperature_K=temperature,
            pressure_au=0,
            taut=25 * timestep,
            taup=100 * timestep,
            compressibility_au=1 / (40 * units.GPa),
        )
    friction = 0.01 / timestep
    return Langevin(
        atoms,
        timestep,
        temperature_K=temperature,
        friction=friction,
        fixcm=False,
        rng=rng,
    )


def start_atoms(structure, calculator, temperature, rng):
    atoms = structure.copy()
    atoms.calc = calculator
    variances = atoms.get_masses()[:, None] * units.kB * temperature
    atoms.set_momenta(rng.normal(size=(len(atoms), 3)) * variances**0.5)
    return atoms


def copy_with_labels(atoms):
    labels = {"energy": atoms.get_potential_energy(), "forces": atoms.get_forces()}
    if atoms.pbc.all():
        labels["stress"] = atoms.get_stress()
    copy = atoms.copy()
    copy.calc = SinglePointCalculator(copy, **labels)
    return copy


def run_ramp(system, frame_count, seed, step_count=30):
    """Return frames of reference dynamics that is heated through the range."""
    rng, structure = np.random.default_rng([seed, 1]), system.atoms.copy()
    if not structure.pbc.any():
        structure.set_masses(np.full(len(structure), SAMPLING_MASS))
        system = system._replace(timestep=SAMPLING_TIMESTEP)
    atoms = start_atoms(
        structure, system.create_reference(), system.temperatures[0], rng
    )
    if atoms.pbc.all():  # another arrangement of the alloy than learning starts from
        atoms.numbers = rng.permutation(atoms.numbers)
    frames = []
    for temperature in np.linspace(*system.temperatures, frame_count):
        create_dynamics(atoms, system, temperature, rng).run(step_count)
        frames.append(copy_with_labels(atoms))
    return frames


def load_test_frames(name, out):
    path = out / f"test-{name}.xyz"
    if not path.exists():
        frame_count = 60 if SYSTEMS[name].atoms.pbc.any() else 150
        write(path, run_ramp(SYSTEMS[name], frame_count, seed=1000))
    return read(path, ":")


def compute_force_rmse(model, frames):
    return round(1000 * nnff.evaluate(model, frames).force_rmse, 2)


def measure_learning(name, seed, out):
    system, start = SYSTEMS[name], time.process_time()
    directory = out / f"learn-{name}-{seed}"
    model = nnff.learn(
        system.atoms,
        calculator=system.create_reference,
        temperature=system.temperatures,
        out=directory,
        seed=seed,
        max_labels=LearningOptions().max_labels,
        resume=True,
    )
    yield {
        "seconds": round(time.process_time() - start),
        "labels": len(read(directory / "labels.xyz", ":")),
        "force_rmse": compute_force_rmse(model, load_test_frames(name, out)),
    }


def measure_efficiency(name, seed, out):
    """Train alike on selected labels, and on once and twice as many evenly spaced."""
    system = SYSTEMS[name]
    count = system.label_count
    directory, test_frames = out / f"learn-{name}-{seed}", load_test_frames(name, out)
    options = LearningOptions(temperature=system.temperatures, max_labels=count)
    job = LearningJob(
        system.atoms, directory, options, Settings(seed=seed), system.create_reference
    )
    with closing(job.iterate_events()) as events:
        next(event for event in events if isinstance(event, Validating))
    settings = Settings(epochs=EFFICIENCY_EPOCH_COUNT, valid_fraction=0, seed=seed)
    capacity = Capacity.from_model(nnff.load(directory / "model.h5"), settings)
    ramp, result = run_ramp(system, 2 * count, seed), {}
    for key, frames in {
        f"selected_{count}": read(directory / "labels.xyz", ":"),
        f"even_{count}": ramp[1::2],
        f"even_{2 * count}": ramp,
    }.items():
        model = refit_model(read_frames(frames), settings, capacity)
        result[key] = compute_force_rmse(model, test_frames)
    default_model = nnff.train(ramp, seed=seed)
    result[f"default_{2 * count}"] = compute_force_rmse(default_model, test_frames)
    yield result


def measure_stability(name, seed, out):
    """Run 100 ps at the top temperature, or until a covalent bond breaks."""
    system, rng = SYSTEMS[name], np.random.default_rng(seed)
    path = out / f"learn-{name}-{seed}" / "model.h5"
    temperature, calculator = system.temperatures[1], nnff.Calculator(path)
    atoms = start_atoms(system.atoms, calculator, temperature, rng)
    if 1 in atoms.numbers:  # deuterium allows twice the timestep
        atoms.set_masses(atoms.get_masses().clip(min=2))
        system = system._replace(timestep=2 * system.timestep)
    dynamics, frames = create_dynamics(atoms, system, temperature, rng), []
    bonds = find_covalent_bonds(system.atoms)
    for _ in range(100):
        dynamics.run(round(1000 / system.timestep))
        if bonds.compute_max_strain(atoms) > BROKEN_BOND_STRAIN:
            break
        frame = atoms.copy()
        frame.calc = system.create_reference()
        frames.append(copy_with_labels(frame))
    yield {"intact_ps": len(frames), "force_rmse": compute_force_rmse(path, frames)}


def measure_on_the_fly(name, seed, out):
    system, rng = SYSTEMS[name], np.random.default_rng(seed)
    calculator = nnff.OnTheFlyCalculator(EMT(), out / f"on-the-fly-{name}-{seed}")
    atoms = start_atoms(system.atoms, calculator, 300, rng)
    start, errors = time.process_time(), []
    for temperature in np.linspace(*system.temperatures, 100):
        create_dynamics(atoms, system, temperature, rng).run(100)
        errors.append(atoms.get_forces() - EMT().get_forces(atoms))
    yield {
        "steps": 10_000,
        "reference_calls": calculator.reference_calls,
        "force_rmse": round(1000 * np.sqrt(np.mean(np.square(errors))), 2),
        "seconds": round(time.process_time() - start),
    }


def measure_updates(name, seed, out):
    """Time each call that learns a 108-atom frame, the reference's time included."""
    atoms = create_alloy(["Cu", "Au"], 3.85, 3)
    calculator = nnff.OnTheFlyCalculator(EMT(), out / f"updates-{seed}", tolerance=1e-6)
    seconds = []
    for index in range(12):
        rattled = atoms.copy()
        rattled.rattle(0.1, seed=index)
        start = time.process_time()
        calculator.get_forces(rattled)
        seconds.append(round(time.process_time() - start, 2))
    yield {"seconds": seconds}


def iterate_hops() -> Iterator[tuple[str, Atoms, Atoms]]:
    initial = fcc100("Al", size=(2, 2, 3))
    add_adsorbate(initial, "Au", 1.7, "hollow")
    initial.center(axis=2, vacuum=4)
    initial.set_constraint(FixAtoms(mask=initial.get_tags() > 1))
    final = initial.copy()
    final.positions[-1, 0] += final.cell[0, 0] / 2
    yield "Au on Al(100)", initial, final
    initial = create_alloy(["Cu", "Au"], 3.85, 2)
    vacancy = initial.pop(0).position
    final = initial.copy()
    final.positions[0] = vacancy
    yield "vacancy in CuAu", initial, final


def measure_barriers(name, seed, out):
    for index, (hop, initial, final) in enumerate(iterate_hops()):
        for end in initial, final:
            end.calc = EMT()
            BFGS(end, logfile=None).run(fmax=0.02)
        for optimizer in BFGS, FIRE:
            result = {"hop": hop, "optimizer": optimizer.__name__}
            directory = out / f"barrier-{index}-{optimizer.__name__}"
            for key in "reference", "on_the_fly":
                images = [initial, *(initial.copy() for _ in range(5)), final]
                CountingEMT.call_count = 0
                for image in images[1:-1]:
                    image.calc = CountingEMT()
                    if key == "on_the_fly":
                        image.calc = nnff.OnTheFlyCalculator(image.calc, directory)
                band = NEB(images, climb=True, method="improvedtangent")
                band.interpolate()
                optimizer(band, logfile=None).run(fmax=0.05, steps=200)
                energies = [image.get_potential_energy() for image in images]
                result[f"{key}_barrier"] = round(
                    1000 * (max(energies) - energies[0]), 1
                )
                result[f"{key}_calls"] = CountingEMT.call_count
            yield result


def measure_fine_tuning(name, seed, out):
    """Add one kind of frame at a time by `init`, and compare with training on all."""
    crystal = create_alloy(["Cu"], 3.62, (2, 2, 1))
    slab = fcc111("Cu", (2, 2, 4), vacuum=6, periodic=True)
    systems = {
        "cold": System(crystal, EMT, (300, 300), 5),
        "liquid": System(create_alloy(["Cu"], 3.9, (2, 2, 1)), EMT, (2500, 2500), 5),
        "surface": System(slab, EMT, (600, 600), 5),
        "alloy": SYSTEMS["CuAu16"],
    }
    ramps = {kind: run_ramp(system, 20, seed) for kind, system in systems.items()}
    ramps["more liquid"] = run_ramp(systems["liquid"], 12, seed + 1)
    model = None
    for frames in ramps.values():
        model = nnff.train(frames[1::2], init=model, epochs=20, seed=seed)
    everything = [frame for frames in ramps.values() for frame in frames[1::2]]
    at_once = nnff.train(everything, epochs=20, seed=seed)
    for kind, frames in ramps.items():
        yield {"kind": kind} | compare_models(model, at_once, frames[::2])


def compare_models(fine_tuned, at_once, frames):
    """Return their force RMSE, and the share of errors within two error bars."""
    result = {}
    for key, model in ("rounds", fine_tuned), ("at_once", at_once):
        calculator = nnff.Calculator(model)
        ratios = [
            (calculator.get_forces(frame) - frame.get_forces())
            / calculator.get_property("forces_std", frame)
            for frame in frames
        ]
        result[key] = compute_force_rmse(model, frames)
        result[f"{key}_coverage"] = round(np.mean(abs(np.concatenate(ratios)) < 2), 3)
    return result


def measure_dft_fine_tuning(name, seed, out):
    """Add one group of the mlearn Mo frames at a time by `init`."""
    directory = Path(os.environ["NNFF_SHARED"]) / "data" / "mlearn-mo"
    frames, test_frames = (
        read(directory / f"{part}.xyz.gz", ":") for part in ("train", "test")
    )

    def select_group(frames, group):
        return [frame for frame in frames if frame.info["config_type"] == group]

    model = None
    for group in MOLYBDENUM_GROUPS:
        model = nnff.train(select_group(frames, group), init=model, epochs=3, seed=seed)
    at_once = nnff.train(frames, epochs=3, seed=seed)
    for group in MOLYBDENUM_GROUPS:
        yield {"group": group} | compare_models(
            model, at_once, select_group(test_frames, group)
        )


def measure_distillation(name, seed, out):
    from chgnet.model.dynamics import CHGNetCalculator

    reference, atoms = CHGNetCalculator(), bulk("Si", a=5.46, cubic=True) * (2, 1, 1)
    system, directory = (
        System(atoms, lambda: reference, (600, 600), 3),
        out / "distilled",
    )
    model = nnff.learn(
        atoms, calculator=reference, temperature=600, max_labels=20, out=directory
    )
    frames = run_ramp(
        system._replace(create_reference=lambda: nnff.Calculator(model)), 15, seed
    )
    result = {}
    for key, calculator in ("nnff", nnff.Calculator(model)), ("chgnet", reference):
        calculator.get_forces(atoms)
        start, labelled = time.process_time(), []
        for frame in frames:
            frame.calc = calculator
            labelled.append(copy_with_labels(frame))
        result[f"{key}_ms"] = round(
            1000 * (time.process_time() - start) / len(frames), 2
        )
    force_rms = np.sqrt(np.mean([frame.get_forces() ** 2 for frame in labelled]))
    yield result | {
        "force_rmse": compute_force_rmse(model, labelled),
        "force_rms": round(1000 * float(force_rms)),
    }


TASKS = {
    "fine-tuning": measure_fine_tuning,
    "dft-fine-tuning": measure_dft_fine_tuning,
    "learning": measure_learning,
    "efficiency": measure_efficiency,
    "stability": measure_stability,
    "on-the-fly": measure_on_the_fly,
    "updates": measure_updates,
    "barriers": measure_barriers,
    "distillation": measure_distillation,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--system", choices=SYSTEMS, default="CuAu32")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", nnff.ExtrapolationWarning)
    for task in arguments.tasks:
        for seed in arguments.seeds:
            for result in TASKS[task](arguments.system, seed, arguments.out):
                header = {"task": task, "system": arguments.system, "seed": seed}
                print(json.dumps(header | result), flush=True)


if __name__ == "__main__":
    main()
