import copy
import pickle
from dataclasses import replace
from functools import partial

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.fd import calculate_numerical_stress
from ase.constraints import FixAtoms
from ase.md.verlet import VelocityVerlet
from ase.optimize import BFGSLineSearch
from numpy.testing import assert_allclose, assert_array_equal

import nnff
from tests.samples import make_alloy, make_labelled_alloys, make_random_model


def test_reused_calculator_matches_new_calculator(trained):
    """The neighbor list is cached between calls, so each change must invalidate it."""
    reused, atoms = nnff.Calculator(trained), make_alloy(0, repeat=(3, 3, 3))
    changes = [
        lambda: atoms.rattle(0.05, seed=1),
        lambda: atoms.rattle(0.2, seed=2),
        lambda: atoms.set_cell(atoms.cell * 0.99, scale_atoms=True),
        lambda: atoms.set_cell(atoms.cell * 0.97),
        lambda: atoms.set_pbc([True, False, True]),
        lambda: atoms.set_atomic_numbers(atoms.numbers[::-1]),
        lambda: atoms.translate([9, 0, 0]),
        atoms.wrap,
        atoms.pop,
    ]
    for change in changes:
        change()
        expected = nnff.Calculator(trained).get_forces(atoms)
        assert_allclose(reused.get_forces(atoms), expected, atol=2e-4, rtol=1e-4)


def test_copies_keep_their_own_parameters():
    atoms = make_alloy(1)
    original = nnff.Calculator(make_random_model("mtp"), precision="float64")
    expected = original.get_forces(atoms)
    duplicates = [
        copy.copy(original),
        copy.deepcopy(original),
        pickle.loads(pickle.dumps(original)),
    ]

    original.set(precision="float32")

    for duplicate in duplicates:
        duplicate.reset()
        assert_array_equal(duplicate.get_forces(atoms), expected)


def test_dynamics_conserve_energy(trained):
    atoms = make_alloy(1, repeat=(3, 3, 3))
    atoms.calc = nnff.Calculator(trained)
    initial_energy = atoms.get_total_energy()

    VelocityVerlet(atoms, 1 * units.fs).run(300)

    assert atoms.get_kinetic_energy() > 0.02 * len(atoms)
    assert abs(atoms.get_total_energy() - initial_energy) < 1e-4 * len(atoms)


@pytest.mark.parametrize("fixed_indices", [[], [0, 1, 2]], ids=["free", "constrained"])
def test_line_search_converges_in_default_precision(trained, fixed_indices):
    atoms = make_alloy(1, repeat=(3, 3, 2))
    atoms.set_constraint(FixAtoms(fixed_indices))
    atoms.calc = nnff.Calculator(trained)

    assert BFGSLineSearch(atoms, logfile=None).run(fmax=1e-4, steps=100)


def test_automatic_precision_is_float32_far_from_a_minimum():
    model, atoms = make_random_model("mtp"), make_alloy(0)
    calculator = nnff.Calculator(model)
    calculator.get_forces(Atoms("Cu"))  # has no force, so it selects float64

    expected = nnff.Calculator(model, precision="float32").get_forces(atoms)
    assert_array_equal(calculator.get_forces(atoms), expected)


@pytest.mark.parametrize(
    ("atoms", "message"),
    [
        (Atoms("CuH", [[0, 0, 0], [0, 0, 2]]), "no H"),
        (Atoms("Cu2"), "atoms 0 and 1 overlap"),
        (Atoms("Cu2", [[0, 0, 0], [0, 0, np.nan]]), "not finite"),
        (Atoms("Cu", pbc=True), "cell"),
        (Atoms(), "no atoms"),
    ],
)
def test_invalid_structure_raises_on_every_call(atoms, message):
    calculator = nnff.Calculator(make_random_model("mtp"))
    calculator.get_potential_energy(make_alloy(0))
    calls = [
        partial(calculator.calculate, atoms),
        partial(calculator.get_potential_energy, atoms),
        calculator.get_potential_energy,
        partial(calculator.calculate_properties, atoms, ["energy"]),
    ]
    for call in calls:
        with pytest.raises(nnff.InputError, match=message):
            call()


@pytest.mark.parametrize(
    "keywords",
    [
        {"default_dtype": "float64"},
        {"restart": "previous"},
        {"precision": "double"},
        {"device": "tpu"},
    ],
)
def test_invalid_keyword_is_rejected(keywords):
    model, name = make_random_model("mtp"), next(iter(keywords))
    with pytest.raises(nnff.InputError, match=name):
        nnff.Calculator(model, **keywords)

    calculator = nnff.Calculator(model)
    with pytest.raises(nnff.InputError, match=name):
        calculator.set(**keywords)
    assert calculator.todict() == {}


def test_changed_precision_and_model_are_applied():
    model, other_model = make_random_model("mtp"), make_random_model("dp")
    atoms = make_alloy(0)
    calculator = nnff.Calculator(model, atoms=atoms)
    atoms.get_forces()

    calculator.set(precision="float64")
    expected = nnff.Calculator(model, precision="float64").get_forces(atoms)
    assert_array_equal(atoms.get_forces(), expected)
    assert calculator.todict() == {"precision": "float64"}

    calculator.model = other_model
    expected = nnff.Calculator(other_model, precision="float64").get_forces(atoms)
    assert_array_equal(atoms.get_forces(), expected)


def test_per_atom_stresses_sum_to_the_numerical_stress(family_name):
    atoms = make_alloy(0)
    atoms.calc = nnff.Calculator(make_random_model(family_name), precision="float64")

    expected = calculate_numerical_stress(atoms, eps=1e-6)  # roundoff ~ 1e-10

    assert np.abs(expected).max() > 1e-3  # zeros would pass trivially
    assert_allclose(atoms.get_stresses().sum(axis=0), expected, atol=1e-7)


def test_stress_requires_a_cell():
    with pytest.raises(PropertyNotImplementedError, match="volume"):
        nnff.Calculator(make_random_model("mtp")).get_stress(Atoms("Cu"))


def test_std_covers_errors_and_grows_away_from_the_data(trained):
    calculator = nnff.Calculator(trained)
    calculator.get_forces(make_alloy(1000))
    assert "forces_std" not in calculator.results

    near_std = calculator.get_property("forces_std", make_alloy(1000))
    far_std = calculator.get_property("forces_std", make_alloy(1000, rattle=0.3))
    report = nnff.evaluate(trained, make_labelled_alloys(30, first=1000))

    assert near_std.shape == (8, 3)
    assert far_std.mean() > 1.5 * near_std.mean()
    assert 0.8 < report.calibration.forces_within_two_deviations <= 1


def test_std_requires_a_model_with_uncertainty(trained):
    calculator = nnff.Calculator(replace(trained, uncertainty=None))

    with pytest.raises(nnff.InputError, match="no uncertainty"):
        calculator.get_property("forces_std", make_alloy(0))


def test_properties_are_exported_and_written_after_std(trained, tmp_path):
    atoms = make_alloy(0)
    atoms.calc = nnff.Calculator(trained)
    expected_std = atoms.calc.get_property("forces_std", atoms)
    expected_forces = atoms.get_forces()

    properties = atoms.get_properties(["forces", "forces_std", "heat_flux"])
    assert_array_equal(properties["forces_std"], expected_std)
    assert properties["natoms"] == len(atoms)
    atoms.calc.export_properties()["forces"][:] = 0  # must not alias the cache

    for name in ("frame.xyz", "frame.traj", "frame.db"):
        ase.io.write(tmp_path / name, atoms)
        actual = ase.io.read(tmp_path / name).get_forces()
        assert_allclose(actual, expected_forces, atol=1e-8)  # extxyz has 8 decimals


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu")]
)
def test_results_do_not_depend_on_torch_modes(trained, context):
    atoms, names = make_alloy(0), ["forces", "forces_std"]
    expected = nnff.Calculator(trained).calculate_properties(atoms, names)

    with context():
        calculator = nnff.Calculator(trained)
        inside = calculator.calculate_properties(atoms, names)
    calculator.reset()
    outside = calculator.calculate_properties(atoms, names)

    for name in names:
        assert_array_equal(inside[name], expected[name])
        assert_array_equal(outside[name], expected[name])


def test_heat_flux_is_the_time_derivative_of_the_energy_moment(family_name):
    atoms = make_alloy(0, repeat=(3, 2, 2))
    atoms.pbc = False  # Σ r_i E_i is defined only without periodic images
    atoms.calc = nnff.Calculator(make_random_model(family_name), precision="float64")
    assert not atoms.calc.get_property("heat_flux", atoms).any()  # at rest
    atoms.set_velocities(np.random.default_rng(0).normal(0, 0.05, (len(atoms), 3)))
    time_step = 2e-4 * units.fs  # truncation error ~ time_step², at most 3e-8 here

    def compute_energy_moment(time):
        moved = atoms.copy()
        moved.calc = atoms.calc
        VelocityVerlet(moved, time).run(1)
        kinetic = 0.5 * np.vecdot(moved.get_momenta(), moved.get_velocities())
        return (moved.get_potential_energies() + kinetic) @ moved.positions

    actual = atoms.calc.get_property("heat_flux", atoms)
    virial_flux = atoms.calc.get_property("virial_heat_flux", atoms)
    change = compute_energy_moment(time_step) - compute_energy_moment(-time_step)

    assert np.abs(virial_flux).max() > 1e-3  # convection alone would not pass
    assert_allclose(actual, change / (2 * time_step), atol=1e-7)


def test_heat_flux_of_a_periodic_cell_is_extensive(family_name):
    calculator = nnff.Calculator(make_random_model(family_name), precision="float64")
    atoms = make_alloy(0, repeat=(2, 1, 1))  # shorter than the cutoff
    atoms.set_velocities([[0.03, -0.01, 0.02], [-0.01, 0.04, 0]])

    expected = 12 * calculator.get_property("heat_flux", atoms)
    assert_allclose(calculator.get_property("heat_flux", atoms * (2, 3, 2)), expected)


def test_heat_flux_rejects_a_range_beyond_the_cutoff(monkeypatch):
    model = make_random_model("mtp")
    monkeypatch.setattr(type(model.architecture), "interaction_range", 9.0)

    with pytest.raises(PropertyNotImplementedError, match="heat flux"):
        nnff.Calculator(model).get_property("heat_flux", make_alloy(0))
