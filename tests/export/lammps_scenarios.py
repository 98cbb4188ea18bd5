"""LAMMPS sessions that `test_lammps_runs.py` joins into one process.

Starting a rank takes seconds, and a session milliseconds. Each scenario is a generator:
it writes its files into `directory`, yields its commands, and then checks the output.
"""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.lj import LennardJones
from ase.calculators.mixing import LinearCombinationCalculator, SumCalculator
from numpy.testing import assert_allclose, assert_array_equal

import nnff
from nnff.export.lammps import export_lammps, get_script_path
from nnff.models.guard import WARNING_SCORE
from tests.export.lammps_harness import (
    PAIR_COMMANDS,
    assert_matches_ase,
    create_calculator,
    make_lammps_alloy,
    read_last_step,
    record_last_step,
    train_alloy_model,
    write_data,
    write_inputs,
)
from tests.samples import SMALL_SETTINGS, make_labelled_alloys, make_random_model

VERSION_1 = Path(__file__).parents[1] / "serialization" / "version_1"
HEATING = "velocity all create 2000 1 mom yes\ntimestep 0.002\n"


def include_script(script_path, **variables):
    """Run an exported script for 10 steps, and then record one more."""
    shutil.copy(script_path, script_path.with_name("exported.in"))
    definitions = (
        f'variable {name} index "{value}"\n' for name, value in variables.items()
    )
    return (
        f"variable steps index 10\n{''.join(definitions)}include exported.in\n"
        + record_last_step("run 1", elements="${types}", extra_columns="mass")
    )


def check_exported_script(directory):
    """The types are in the reverse of the model's order, and a dump goes to select."""
    model, atoms = train_alloy_model(), make_lammps_alloy()
    export_lammps(model, directory / "model.pkl")
    write_data(directory, atoms, specorder=["Au", "Cu"], masses=True)
    yield include_script(directory / "model.pkl.in", dump_every=5)

    actual = assert_matches_ase(directory, precision="float32")
    assert_array_equal(actual.numbers, atoms.numbers)
    dump_path = directory / "trajectory.lammpstrj"
    assert sorted(nnff.select(model, dump_path, 3)) == [0, 1, 2]


def check_tiny_cell_with_four_elements_and_an_unusual_file_name(directory):
    elements, name = ("Ni", "Cu", "Pd", "Au"), "it's my ${model} #1 &.pkl"
    model = make_random_model("mtp", elements)
    atoms = make_lammps_alloy(elements=elements, repeat=(4, 1, 1))
    export_lammps(model, directory / name)
    write_data(directory, atoms, atom_type_labels=True)
    yield include_script(get_script_path(directory / name))

    actual = assert_matches_ase(directory, create_calculator(model), "float32")
    assert_array_equal(actual.numbers, atoms.numbers)
    assert_allclose(actual.get_masses(), atoms.get_masses())


def check_version_1_export(directory):
    for name in "lammps.pkl", "lammps.pkl.in":
        shutil.copy(VERSION_1 / name, directory)
    atoms = make_lammps_alloy()
    write_data(directory, atoms)
    yield include_script(directory / "lammps.pkl.in", elements="Au Cu")

    calculator = create_calculator(VERSION_1 / "mtp" / "model.h5")
    actual = assert_matches_ase(directory, calculator, "float32")
    assert_array_equal(actual.numbers, atoms.numbers)


def check_non_periodic_box_with_idle_ranks(directory, family_name="dp"):
    """Of four ranks, one has a trimer, one an isolated atom, and two have no atoms."""
    positions = [(2, 2, 2), (4.4, 2, 2), (3, 4.2, 2.5), (38, 38, 38)]
    atoms = Atoms("CuAuCuAu", positions, cell=[40] * 3)
    model = make_random_model(family_name)
    setup = write_inputs(directory, atoms, model, boundary="f f f")
    outputs = "fix nnff_score all store/state 0 x\n"
    outputs += "fix nnff_virial all store/state 0 x y z x y z x y z\n"
    yield setup + PAIR_COMMANDS + outputs + record_last_step("run 0")

    assert not assert_matches_ase(directory, create_calculator(model)).pbc.any()


def check_slab_with_a_short_ghost_cutoff_and_pairwise_virial(directory):
    """LAMMPS extends `comm_modify cutoff` to the range that the pair style reports."""
    atoms = make_lammps_alloy()
    atoms.center(vacuum=4, axis=2)
    setup = write_inputs(directory, atoms, boundary="p p f")
    options = "comm_modify cutoff 1.0\npair_modify nofdotr\n"
    pair_commands = PAIR_COMMANDS.replace(" 0", " 1")  # also lists ghosts' neighbors
    yield setup + pair_commands + options + record_last_step("run 0")

    assert_matches_ase(directory)


def check_npt(directory):
    atoms = make_lammps_alloy()
    barostat = "fix 1 all npt temp 1000 1000 0.1 tri 50000 50000 0.3\n"
    setup = write_inputs(directory, atoms) + PAIR_COMMANDS + HEATING + barostat
    yield setup + record_last_step("run 40", 40)

    actual = assert_matches_ase(directory, precision="float32")
    assert abs(actual.get_volume() / atoms.get_volume() - 1) > 0.01


def check_deform(directory):
    """The fix acts after the forces, so the compared step is one that it skips."""
    atoms = make_lammps_alloy()
    fixes = "fix 1 all nve\nfix 2 all deform 2 x scale 1.084 yz delta -0.8\n"
    setup = write_inputs(directory, atoms) + PAIR_COMMANDS + HEATING + fixes
    yield setup + record_last_step("run 21", 21)

    actual = assert_matches_ase(directory, precision="float32")
    assert_allclose(actual.get_volume(), 1.08 * atoms.get_volume())


def check_minimize_with_box_relax(directory):
    atoms = bulk("Cu", a=3.85, cubic=True)
    atoms.symbols = "CuAuCuAu"
    atoms *= 2
    atoms.rattle(0.02, seed=0)
    setup = write_inputs(directory, atoms) + PAIR_COMMANDS
    minimize = "fix 1 all box/relax aniso 0 vmax 0.01\nminimize 0 1e-6 500 1000"
    yield setup + record_last_step(minimize, 1000)

    actual = assert_matches_ase(directory)
    assert np.abs(actual.info["forces"]).max() < 1e-6  # below float32's roundoff
    assert np.abs(actual.info["stress"]).max() < 1e-6


def check_atom_swap(directory):
    """At 1 K, the fix accepts only swaps that lower the energy."""
    atoms = make_lammps_alloy()
    setup = write_inputs(directory, atoms) + PAIR_COMMANDS
    yield setup + record_last_step("fix 1 all atom/swap 1 5 7 1 types 1 2\nrun 4")

    assert_matches_ase(directory)
    frames = ase.io.read(directory / "atoms.dump", ":", format="lammps-dump-text")
    energies = [create_calculator().get_potential_energy(frame) for frame in frames]
    assert np.diff(energies).max() < 1e-9
    assert energies[-1] < energies[0] - 0.1


def check_gcmc_of_an_ideal_gas(directory):
    """A constant isolated-atom energy must only shift the chemical potential."""
    model = make_random_model("mtp")
    architecture = replace(model.architecture, reference_energies=np.full(2, -3.0))
    model = replace(model, architecture=architecture)
    isolated_energy = create_calculator(model).get_potential_energy(Atoms("Cu"))
    assert isolated_energy < -2
    positions = np.random.default_rng(0).uniform(0, 2000, (10, 3))
    atoms = Atoms("Cu10", positions, cell=[2000] * 3, pbc=True)
    setup = (
        write_inputs(directory, atoms, model)
        + "neighbor 0.5 nsq\natom_modify sort 0 0\n"
    )
    temperature = 5000
    thermal_wavelength = 17.458 / np.sqrt(atoms.get_masses()[0] * temperature)  # Å
    density = len(atoms) / atoms.get_volume()
    ideal_potential = units.kB * temperature * np.log(density * thermal_wavelength**3)

    def run_gcmc(name, chemical_potential):
        return (
            f"fix 1 all gcmc 1 4 0 1 7 {temperature} {chemical_potential} 0 "
            "full_energy\n"
            f'fix 2 all print 1 "$(atoms)" file {name}.txt screen no\nrun 25\nclear\n'
        )

    yield (
        f"{setup}{PAIR_COMMANDS}{run_gcmc('actual', ideal_potential + isolated_energy)}"
        f"{setup}pair_style zero 4.5\npair_coeff * *\n"
        + run_gcmc("expected", ideal_potential)
    )

    expected_counts = np.loadtxt(directory / "expected.txt")
    assert np.diff(expected_counts).min() < 0 < np.diff(expected_counts).max()
    assert_array_equal(np.loadtxt(directory / "actual.txt"), expected_counts)


def check_gcmc_deletion_from_a_solid(directory, family_name="mtp"):
    """At 30 K, a deletion is accepted only if it costs less than about -μ."""
    model = train_alloy_model(family_name)
    atoms, calculator = make_lammps_alloy(), create_calculator(model)
    energy = calculator.get_potential_energy(atoms)
    costs = [
        calculator.get_potential_energy(atoms[np.arange(len(atoms)) != index]) - energy
        for index in np.flatnonzero(atoms.symbols == "Cu")
    ]
    chemical_potential = -np.median(costs)
    setup = (
        write_inputs(directory, atoms, model) + PAIR_COMMANDS + "group copper type 1\n"
    )
    exchange = f"fix 1 copper gcmc 1 1 0 1 7 30 {chemical_potential} 0 full_energy\n"
    yield setup + exchange + record_last_step("run 20")

    assert len(assert_matches_ase(directory, calculator)) < len(atoms)
    frames = ase.io.read(directory / "atoms.dump", ":", format="lammps-dump-text")
    grand_potentials = [
        calculator.get_potential_energy(frame) - chemical_potential * len(frame)
        for frame in frames
    ]
    assert np.diff(grand_potentials).max() < 0.03  # eV; 12 kT


def check_dynamical_matrix_and_numdiff(directory):
    atoms, calculator = make_lammps_alloy(repeat=(2, 2, 2)), create_calculator()
    setup = write_inputs(directory, atoms) + PAIR_COMMANDS
    yield (
        f"{setup}group first id 1 2\n"
        "dynamical_matrix first regular 1e-6 file matrix.txt\n"
        "fix numerical all numdiff 1 1e-5\n"
        + record_last_step("run 1", extra_columns="f_numerical[*]")
    )

    def compute_displaced_forces(index, axis, displacement):
        displaced = atoms.copy()
        displaced.positions[index, axis] += displacement
        return calculator.get_forces(displaced)[:2].ravel()

    hessian = [
        (compute_displaced_forces(*k, -1e-4) - compute_displaced_forces(*k, 1e-4))
        / 2e-4
        for k in np.ndindex(2, 3)
    ]
    masses = atoms.get_masses()[:2].repeat(3)
    actual = np.loadtxt(directory / "matrix.txt").reshape(6, 6)
    # The file has 8 decimals. In float32, the errors would be of order 1.
    assert_allclose(actual * np.sqrt(np.outer(masses, masses)), hessian, atol=1e-4)
    arrays = read_last_step(directory).arrays
    numerical_forces = np.column_stack([arrays[f"f_numerical[{k}]"] for k in (1, 2, 3)])
    assert_allclose(numerical_forces, calculator.get_forces(atoms), atol=1e-6)


def check_restart_continues_the_trajectory(directory):
    setup = write_inputs(directory, make_lammps_alloy())
    dynamics = PAIR_COMMANDS + "fix nnff_score all store/state 0 x\nfix 1 all nve\n"
    yield (
        f"variable nnff_precision index float64\n{setup}{dynamics}{HEATING}"
        "run 5\nwrite_restart state.restart\nrun 5\nwrite_data uninterrupted.data\n"
        f"clear\nread_restart state.restart\n{dynamics}{record_last_step('run 5', 5)}"
    )

    actual = assert_matches_ase(directory)
    expected = ase.io.read(directory / "uninterrupted.data", format="lammps-data")
    offsets = actual.cell.scaled_positions(actual.positions - expected.positions)
    assert_allclose(offsets, offsets.round(), atol=1e-10)


def check_hybrid_overlay(directory):
    yield write_inputs(directory, make_lammps_alloy()) + (
        "pair_style hybrid/overlay lj/cut 6.0 mliap unified model.pkl 0\n"
        "pair_coeff * * lj/cut 0.05 2.4\npair_coeff * * mliap Cu Au\n"
        f"pair_modify shift yes\n{record_last_step('run 0')}"
    )

    lennard_jones = LennardJones(epsilon=0.05, sigma=2.4, rc=6.0)
    assert_matches_ase(directory, SumCalculator([create_calculator(), lennard_jones]))


def check_hybrid_scaled_with_two_models(directory):
    other_model = make_random_model("dp")
    export_lammps(other_model, directory / "other.pkl")
    yield write_inputs(directory, make_lammps_alloy()) + (
        f"{PAIR_COMMANDS}write_data unused.data\n"  # initializes, but computes nothing
        "pair_style hybrid/scaled 0.3 mliap unified model.pkl 0 "
        "0.7 mliap unified other.pkl 0\n"
        "pair_coeff * * mliap 1 Cu Au\npair_coeff * * mliap 2 Cu Au\n"
        + record_last_step("run 0")
    )

    calculators = [create_calculator(), create_calculator(other_model)]
    assert_matches_ase(directory, LinearCombinationCalculator(calculators, [0.3, 0.7]))


def check_hybrid_with_one_model_for_each_type(directory, family_name="dp"):
    """Each sub-style has its own neighbor list, without the other's atoms."""
    other_model = make_random_model(family_name)
    export_lammps(other_model, directory / "other.pkl")
    yield write_inputs(directory, make_lammps_alloy()) + (
        "pair_style hybrid mliap unified model.pkl 0 mliap unified other.pkl 0 zero 3\n"
        "pair_coeff * * mliap 1 Cu NULL\npair_coeff * * mliap 2 NULL Au\n"
        f"pair_coeff 1 2 zero\n{record_last_step('run 0')}"
    )

    atoms = read_last_step(directory)
    for symbol, model in ("Cu", train_alloy_model()), ("Au", other_model):
        is_member = atoms.symbols == symbol
        for name in "energies", "forces":
            expected = create_calculator(model).get_property(name, atoms[is_member])
            assert_allclose(atoms.info[name][is_member], expected, atol=1e-7)


def check_heat_flux(directory, family_name="mtp"):
    """The commands are those of docs/lammps.md."""
    documentation = (Path(__file__).parents[2] / "docs" / "lammps.md").read_text()
    _, flux_commands, *_ = documentation.partition("## Heat flux")[2].split("```")
    model = train_alloy_model(family_name)
    calculator = create_calculator(model)
    setup = (
        write_inputs(directory, make_lammps_alloy(), model) + PAIR_COMMANDS + HEATING
    )
    yield (
        f"{setup}fix 1 all nve\n{flux_commands}\n"
        'fix 2 all ave/time 5 1 5 c_flux[*] file flux.txt format " %.12g"\n'
        + record_last_step("run 5", 5, extra_columns="vx vy vz")
    )

    atoms = assert_matches_ase(directory, calculator, "float32")
    expected = calculator.get_property("heat_flux", atoms) * 1000 * units.fs
    assert np.abs(expected).min() > 0.1
    assert_allclose(np.loadtxt(directory / "flux.txt")[-1, 1:], expected, atol=1e-3)


def check_extrapolation_score_halts_and_warns_once(directory):
    model = train_alloy_model()
    export_lammps(model, directory / "model.pkl")
    write_data(directory, make_lammps_alloy(repeat=(2, 2, 2), rattle=0.05), masses=True)
    script_path = directory / "model.pkl.in"
    compression = "fix squeeze all deform 2 x scale 0.6 y scale 0.6 z scale 0.6\n"
    record = record_last_step(
        "run 60", elements="${types}", extra_columns="f_nnff_score"
    )
    script = script_path.read_text().replace(
        "run          ${steps}", compression + record
    )
    script_path.write_text(script)
    yield "variable halt_score index 20\ninclude model.pkl.in\ntimer timeout off\n"

    frames = ase.io.read(directory / "atoms.dump", ":", format="lammps-dump-text")
    scores = [frame.arrays["f_nnff_score"].ravel() for frame in frames]
    assert scores[-2].max() <= 20 < scores[-1].max()
    expected = create_calculator().get_property("extrapolation_score", frames[-1])
    assert_allclose(scores[-1], expected, rtol=1e-3)
    first_step = next(k for k, row in enumerate(scores) if row.max() > WARNING_SCORE)
    log = (directory / "log.lammps").read_text()
    assert log.count("has an extrapolation score") == 1
    assert f"At step {first_step}, atom {scores[first_step].argmax() + 1} has" in log


def check_unseen_pair_warns_once(directory):
    frames = [make_labelled_alloys(4, elements=(symbol,)) for symbol in ("Cu", "Au")]
    model = nnff.train([*frames[0], *frames[1]], epochs=2, **SMALL_SETTINGS["mtp"])
    yield write_inputs(directory, make_lammps_alloy(), model) + PAIR_COMMANDS + "run 3"

    assert (directory / "log.lammps").read_text().count("had no Cu-Au pairs") == 1


def check_two_layers_in_a_tiny_cell_with_exclusions(directory):
    """The two types do not interact, and each atom is a neighbor of its own images."""
    model, atoms = train_alloy_model("two_layer"), make_lammps_alloy(repeat=(4, 2, 1))
    yield write_inputs(directory, atoms, model) + (
        f"{PAIR_COMMANDS}neigh_modify exclude type 1 2\n"
        "fix nnff_score all store/state 0 x\n"
        + record_last_step("run 0", extra_columns="f_nnff_score")
    )

    atoms, calculator = read_last_step(directory), create_calculator(model)
    results = atoms.info | {"extrapolation_score": atoms.arrays["f_nnff_score"].ravel()}
    for is_member in atoms.symbols == "Cu", atoms.symbols == "Au":
        for name in "energies", "forces", "stresses", "extrapolation_score":
            expected = calculator.get_property(name, atoms[is_member])
            assert_allclose(results[name][is_member], expected, rtol=1e-6, atol=1e-7)


def check_large_system(directory):
    """32,000 atoms fill several blocks. ML-IAP's own list would not fit in memory."""
    atoms, copy_count = make_lammps_alloy(repeat=(4, 4, 2)), 10**3
    yield write_inputs(directory, atoms) + (
        f"replicate 10 10 10\n{PAIR_COMMANDS}run 1\n"
        'print "$(pe) $(fnorm)" file totals.txt\n'
    )

    calculator = create_calculator()
    expected = [
        copy_count * calculator.get_potential_energy(atoms),
        np.sqrt(copy_count) * np.linalg.norm(calculator.get_forces(atoms)),
    ]
    assert_allclose(np.loadtxt(directory / "totals.txt"), expected, rtol=1e-4)


SCENARIOS = {
    name: function
    for name, function in list(globals().items())
    if name.startswith("check_")
}
SCENARIOS |= {
    f"{function.__name__}_two_layer": partial(function, family_name="two_layer")
    for function in (
        check_non_periodic_box_with_idle_ranks,
        check_gcmc_deletion_from_a_solid,
        check_hybrid_with_one_model_for_each_type,
        check_heat_flux,
    )
}
