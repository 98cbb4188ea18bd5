"""Default models beyond their data: holes, pressure, melting, scores and properties.

It prints one JSON object for each data set, and keeps the models in --out.
"""

import json
import time
import warnings
from argparse import Namespace
from dataclasses import replace

import ase.io
import numpy as np
from ase import Atoms, units
from ase.md.nptberendsen import NPTBerendsen
from measure import create_parser, get_split_paths

import nnff
from nnff.cli.validation_report import encode_validation
from nnff.models.guard import WARNING_SCORE
from nnff.validation.dynamics import check_dynamics
from nnff.validation.relaxation import relax_structure
from nnff.validation.safety import create_bounds
from nnff.validation.scans import create_lattice, find_extra_minima, scan_lattices
from nnff.validation.search import check_random_cells

# The lattice, its bond length (Å), its supercell, its bulk modulus (GPa), and a
# temperature (K) at which that supercell melts within a picosecond or two.
CRYSTALS = {
    "mlearn-mo": ("bcc", 2.744, 4, 260, 5500),
    "mlearn-si": ("diamond", 2.368, 3, 90, 3500),
    "mlearn-cu": ("fcc", 2.557, 4, 150, 2500),
    "mlearn-li": ("bcc", 2.968, 4, 40, 900),
}
MIN_WELL_DEPTH = 1e-3  # eV/atom
STEPS_PER_STAGE = 250  # of 2 fs


def load_or_train(arguments: Namespace, name: str) -> nnff.Model:
    path = arguments.out / f"{name}-{arguments.model}-{arguments.epochs}.h5"
    if not path.exists():
        nnff.train(
            get_split_paths(arguments, name)[0],
            model=arguments.model,
            epochs=arguments.epochs,
            seed=arguments.seed,
        ).save(path)
    return nnff.load(path)


def check_test_frames(model: nnff.Model, path: str) -> dict:
    guarded = nnff.evaluate(model, path)
    unguarded = nnff.evaluate(replace(model, guard=None, uncertainty=None), path)
    return {
        "frames": guarded.frames,
        "flagged": guarded.extrapolating_frames,
        "energy_rmse": [guarded.energy_rmse, unguarded.energy_rmse],
        "force_rmse": [guarded.force_rmse, unguarded.force_rmse],
        "calibration": vars(guarded.calibration),
    }


def check_lattices(model: nnff.Model, name: str) -> tuple[dict, float]:
    """Also return the smallest equilibrium volume of any lattice."""
    lattice, bond_length, *_ = CRYSTALS[name]
    calculator = nnff.Calculator(model, precision="float64")
    scans = scan_lattices(calculator, model.elements[0], bond_length)
    crystal = create_lattice(model.elements[0], lattice, bond_length)
    ground = relax_structure(calculator, crystal, pressure=0).atoms
    ground_energy = ground.get_potential_energy() / len(ground)
    result = {
        "extra_minima": [
            scan.name
            for scan in scans
            for _ in find_extra_minima(scan, ground_energy, MIN_WELL_DEPTH)
        ],
        "lowest_energy": min(scan.energies.min() for scan in scans) - ground_energy,
    }
    return result, min(scan.volumes[scan.energies.argmin()] for scan in scans)


def run_npt(model: nnff.Model, name: str, stages: list[tuple[float, float]]) -> list:
    """Return the mean Å³/atom and the RMS displacement after each (K, GPa) stage."""
    lattice, bond_length, repeat, bulk_modulus, _ = CRYSTALS[name]
    atoms = create_lattice(model.elements[0], lattice, bond_length) * repeat
    atoms.calc = nnff.Calculator(model, precision="float32")
    momentum_std = np.sqrt(atoms.get_masses()[0] * units.kB * 2 * stages[0][0])
    atoms.set_momenta(np.random.default_rng(0).normal(0, momentum_std, (len(atoms), 3)))
    start, results = atoms.get_scaled_positions(wrap=False), []
    for temperature, pressure in stages:
        dynamics = NPTBerendsen(
            atoms,
            2 * units.fs,
            temperature_K=temperature,
            pressure_au=pressure * units.GPa,
            taut=50 * units.fs,
            taup=100 * units.fs,
            compressibility_au=1 / (bulk_modulus * units.GPa),
        )
        volumes = [atoms.get_volume() for _ in dynamics.irun(STEPS_PER_STAGE)]
        shifts = (atoms.get_scaled_positions(wrap=False) - start) @ atoms.cell
        volume = np.mean(volumes[-STEPS_PER_STAGE // 4 :]) / len(atoms)
        results.append([round(volume, 2), round(np.sqrt(3) * shifts.std(), 2)])
    return results


def check_crystal(arguments: Namespace, name: str) -> dict:
    model = load_or_train(arguments, name)
    lattice, bond_length, *_, hot = CRYSTALS[name]
    lattices, min_volume = check_lattices(model, name)
    bounds = create_bounds(model)
    search, cells = check_random_cells(
        nnff.Calculator(model, precision="float32"),
        bounds,
        {bounds.atomic_numbers[0]: min_volume},
        arguments.trials,
        np.random.default_rng(0),
    )
    start_time = time.process_time()
    crystal = create_lattice(model.elements[0], lattice, bond_length)
    validation = nnff.validate(model, crystal)
    seconds = time.process_time() - start_time
    (properties,) = encode_validation(validation, "")["structures"]
    for key in "atoms", "equation_of_state", "phonons":
        del properties[key]
    pressures = 0, 10, 20, 30, 20, 10, 0, 0
    temperatures = 300, hot, hot, hot, hot / 2, hot / 4, 300, 300
    return {
        "test": check_test_frames(model, get_split_paths(arguments, name)[1]),
        "lattices": lattices,
        "lattices_unguarded": check_lattices(replace(model, guard=None), name)[0],
        "random_failures": [failure.reason for failure in search.failures],
        "random_min_volume": min(cell.get_volume() / len(cell) for cell in cells),
        "pressure_cycle": run_npt(model, name, [(300, each) for each in pressures]),
        "melt_quench": run_npt(model, name, [(each, 0) for each in temperatures]),
        "validate_failures": [failure.reason for failure in validation.failures],
        "validate_cpu_seconds": seconds,
        "properties": properties,
    }


def check_acetylacetone(arguments: Namespace) -> dict:
    model, directory = load_or_train(arguments, "acac"), arguments.data / "acac"
    scan = ase.io.read(directory / "dihedral.xyz.gz", ":")
    guarded, unguarded = (
        nnff.predict(replace(model, guard=guard), scan) for guard in (model.guard, None)
    )
    energies = {
        "dft": np.array([atoms.get_potential_energy() for atoms in scan]),
        "guarded": guarded.energies,
        "unguarded": unguarded.energies,
    }
    is_wrong = abs(guarded.energy_errors * len(scan[0])) > 0.1  # eV
    is_flagged = np.max(guarded.extrapolation_scores, axis=1) > WARNING_SCORE
    barrier_end = 2 * len(scan) // 3
    validation = nnff.validate(model, scan[0])
    dynamics = check_dynamics(
        nnff.Calculator(model),
        [validation.structures[0].atoms] * 3,
        create_bounds(model),
        3000,
        np.random.default_rng(0),
    )
    return {
        "test": check_test_frames(model, directory / "test.xyz.gz"),
        "test_600K": check_test_frames(model, directory / "test-600K.xyz.gz"),
        "barrier_lowest_end": {
            name: [
                round(value - curve[0], 3)
                for value in (curve[:barrier_end].max(), curve.min(), curve[-1])
            ]
            for name, curve in energies.items()
        },
        "wrong_but_not_flagged": int((is_wrong & ~is_flagged).sum()),
        "validate_failures": [failure.reason for failure in validation.failures],
        "failures_at_3000K": [failure.reason for failure in dynamics.failures],
    }


def time_calls(model: nnff.Model, atoms: Atoms) -> dict:
    """Return the least µs per atom of several calls, interleaved."""
    calls = {
        "unguarded": (nnff.Calculator(replace(model, guard=None)), "forces"),
        "guarded": (nnff.Calculator(model), "forces"),
        "forces_std": (nnff.Calculator(model), "forces_std"),
    }
    seconds = dict.fromkeys(calls, np.inf)
    for seed in range(25):
        atoms.rattle(1e-4, seed=seed)
        for name, (calculator, quantity) in calls.items():
            start_time = time.perf_counter()
            calculator.get_property(quantity, atoms)
            seconds[name] = min(seconds[name], time.perf_counter() - start_time)
    return {name: round(1e6 * each / len(atoms), 2) for name, each in seconds.items()}


def check_cost(arguments: Namespace) -> dict:
    silicon = create_lattice("Si", "diamond", 2.368) * 10
    silicon.rattle(0.05)
    compressed = silicon.copy()
    compressed.set_cell(0.85 * silicon.cell, scale_atoms=True)
    molecule = ase.io.read(get_split_paths(arguments, "acac")[1], 0)
    silicon_model = load_or_train(arguments, "mlearn-si")
    return {
        "2,000 Si": time_calls(silicon_model, silicon),
        "2,000 Si, compressed": time_calls(silicon_model, compressed),
        "acac": time_calls(load_or_train(arguments, "acac"), molecule),
    }


def main() -> None:
    parser = create_parser(__doc__)
    parts = [*CRYSTALS, "acac", "cost"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--model", default="mtp")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--trials", type=int, default=200, help="random cells")
    arguments = parser.parse_args()
    arguments.out.mkdir(exist_ok=True)
    warnings.simplefilter("ignore", nnff.ExtrapolationWarning)
    for name in arguments.parts:
        if name in CRYSTALS:
            result = check_crystal(arguments, name)
        else:
            result = {"acac": check_acetylacetone, "cost": check_cost}[name](arguments)
        print(json.dumps({name: result}, default=float), flush=True)


if __name__ == "__main__":
    main()
