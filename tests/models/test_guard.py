"""The extrapolation score, and the energy outside the training data."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.fd import calculate_numerical_forces
from numpy.testing import assert_allclose, assert_array_equal

import nnff
from nnff.models.guard import WARNING_SCORE
from nnff.models.guard.baseline import Baseline
from nnff.models.guard.blending import BOUND_WIDTH
from tests.samples import (
    SMALL_SETTINGS,
    label_with_emt,
    make_alloy,
    make_copper,
    make_labelled_alloys,
)

pytestmark = pytest.mark.filterwarnings("ignore::nnff.ExtrapolationWarning")


def make_scaled_alloy(scale, seed=20):
    atoms = make_alloy(seed)
    atoms.set_cell(atoms.cell * scale, scale_atoms=True)
    return atoms


def compute_max_scores(model, frames):
    calculator = nnff.Calculator(model)
    return np.array(
        [calculator.get_property("extrapolation_score", a).max() for a in frames]
    )


def compute_pressure(calculator, atoms):
    return -calculator.get_property("stress", atoms)[:3].mean() / units.GPa


def assert_single_minimum(model):
    calculator = nnff.Calculator(model, precision="float64")
    energies = [
        calculator.get_potential_energy(make_scaled_alloy(scale))
        for scale in np.linspace(0.6, 1.3, 36)
    ]
    is_rising = np.diff(energies) > 0
    assert np.count_nonzero(np.diff(is_rising)) == 1 and is_rising[-1]


def assert_guard_adds_no_force_error(model, frames):
    assert compute_max_scores(model, frames).max() > 1  # or the guard would be inactive
    actual = nnff.evaluate(replace(model, uncertainty=None), frames)
    expected = nnff.evaluate(replace(model, guard=None, uncertainty=None), frames)
    assert actual.force_rmse < 1.03 * expected.force_rmse


def test_guard_leaves_training_frames_unchanged(trained):
    frames = make_labelled_alloys(40)
    guarded, unguarded = map(nnff.Calculator, [trained, replace(trained, guard=None)])

    assert compute_max_scores(trained, frames).max() <= 1
    for atoms in frames[::8]:
        assert_array_equal(guarded.get_forces(atoms), unguarded.get_forces(atoms))


def test_score_separates_independent_frames_from_compressed_ones(trained):
    independent = make_labelled_alloys(40, first=100)
    compressed = [make_scaled_alloy(0.8, seed) for seed in range(3)]

    assert compute_max_scores(trained, independent).max() < WARNING_SCORE
    assert compute_max_scores(trained, compressed).min() > WARNING_SCORE


def test_guard_adds_no_force_error_in_larger_cells(trained):
    frames = make_labelled_alloys(10, first=100, repeat=(3, 3, 4))

    assert_guard_adds_no_force_error(trained, frames)


def test_guard_adds_no_force_error_in_hotter_frames():
    def make_frames(rattle, seeds):
        return [label_with_emt(make_alloy(seed, rattle=rattle)) for seed in seeds]

    model = nnff.train(make_frames(0.04, range(40)), epochs=4, **SMALL_SETTINGS["mtp"])
    frames = make_frames(0.1, range(100, 130))

    assert_guard_adds_no_force_error(model, frames)


@pytest.mark.parametrize("score", [1.2, 2.5, 8, 100])
def test_forces_match_finite_differences_in_bounds_and_blend(trained, score):
    atoms = make_alloy(0)
    scores = nnff.Calculator(trained).get_property("extrapolation_score", atoms)
    guard = replace(
        trained.guard,
        projections=trained.guard.projections * score / np.median(scores),
        floor_depths=np.array([-1.0, 9]),  # Cu atoms are below the floor,
        ceiling_heights=np.array([9, -1.0]),  # and Au atoms above the ceiling
        blend_onsets=np.full(2, 3),
    )
    atoms.calc = nnff.Calculator(replace(trained, guard=guard), precision="float64")

    expected = calculate_numerical_forces(atoms, 1e-6)

    assert abs(expected - nnff.Calculator(trained).get_forces(atoms)).max() > 1e-2
    assert_allclose(atoms.get_forces(), expected, rtol=1e-5, atol=1e-6)


def test_guard_without_blending_keeps_scores_and_changes_no_force(trained):
    atoms = make_scaled_alloy(0.8)
    guarded, scoring, unguarded = (
        nnff.Calculator(replace(trained, guard=guard)).calculate_properties(atoms, [])
        for guard in (trained.guard, trained.guard.without_blending(), None)
    )

    assert_array_equal(scoring["extrapolation_score"], guarded["extrapolation_score"])
    assert_array_equal(scoring["forces"], unguarded["forces"])
    assert not np.allclose(guarded["forces"], unguarded["forces"])


def test_calculator_warns_once_outside_training_data(trained):
    calculator = nnff.Calculator(trained)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        calculator.get_forces(make_scaled_alloy(1))
        assert not caught
        for scale in 0.8, 0.75:
            calculator.get_forces(make_scaled_alloy(scale))

    (warning,) = caught
    assert warning.category is nnff.ExtrapolationWarning
    assert "extrapolation_score" in str(warning.message)


def test_calculator_warns_of_undetermined_composition(trained):
    atoms = make_alloy(0)  # every training frame is half gold
    atoms.symbols[atoms.symbols.search("Au")[0]] = "Cu"

    with pytest.warns(nnff.ExtrapolationWarning, match="ratio of elements"):
        nnff.Calculator(trained).get_potential_energy(atoms)


def test_scaled_cell_has_single_minimum(trained):
    assert_single_minimum(trained)


@pytest.mark.parametrize("scale", [0.9, 1.15, 1.3])
def test_site_energy_of_compound_does_not_decrease_with_score(trained, scale):
    atoms = make_scaled_alloy(scale)
    scores = nnff.Calculator(trained).get_property("extrapolation_score", atoms)

    energies = []
    for min_score in np.geomspace(1.5, 1e4, 8):
        projections = trained.guard.projections * min_score / scores.min()
        model = replace(trained, guard=replace(trained.guard, projections=projections))
        calculator = nnff.Calculator(model, precision="float64")
        energies.append(calculator.get_property("energies", atoms))

    # An energy above the ceiling converges to it from at most this distance.
    tolerances = BOUND_WIDTH * trained.guard.baseline.coefficients.residual
    decreases = np.maximum.accumulate(energies) - energies
    assert decreases.max() <= 1.01 * tolerances.max()  # 1% for the softplus tail
    assert not np.allclose(energies[-1], energies[0])


@pytest.mark.parametrize("optimizer", ["bpm", "adam"])
def test_model_without_covariance_has_single_minimum(optimizer):
    model = nnff.train(
        make_labelled_alloys(40),
        optimizer=optimizer,
        epochs=20,
        **SMALL_SETTINGS["mtp"],
    )

    assert_single_minimum(model)
    assert compute_max_scores(model, [make_scaled_alloy(0.8)]) > WARNING_SCORE


def test_guard_removes_hole_of_any_depth(trained):
    """Negating the network's output turns its repulsive wall into a hole."""
    slices = trained.architecture.parameter_slices
    parameters = trained.parameters.copy()
    for name, layer in slices.items():
        if name.startswith("network"):
            parameters[layer] *= -3
    inverted = replace(trained, parameters=parameters)
    atoms = make_scaled_alloy(0.6)

    actual = nnff.Calculator(inverted, precision="float64").get_potential_energy(atoms)

    expected = nnff.Calculator(trained, precision="float64").get_potential_energy(atoms)
    assert actual == pytest.approx(expected, rel=0.01)


def test_fine_tuned_guard_covers_old_and_new_frames(trained):
    new_frames = [label_with_emt(make_scaled_alloy(0.86, seed)) for seed in range(6)]
    assert compute_max_scores(trained, new_frames).max() > WARNING_SCORE

    tuned = nnff.train(new_frames, init=trained, epochs=6)

    assert compute_max_scores(tuned, new_frames).max() <= 1
    assert compute_max_scores(tuned, make_labelled_alloys(40)).max() < WARNING_SCORE
    assert_single_minimum(tuned)


def test_atom_leaves_cluster_at_finite_cost_with_exact_forces(trained):
    cluster = make_alloy(3)
    cluster.pbc = False
    cluster.calc = nnff.Calculator(trained, precision="float64")
    index = cluster.positions.sum(axis=1).argmax()

    energies = []
    for step in range(30):
        energies.append(cluster.get_potential_energy())
        if step % 6 == 0:
            expected = calculate_numerical_forces(cluster, 1e-5, iatoms=[index])[0]
            assert_allclose(cluster.get_forces()[index], expected, atol=1e-6)
        cluster.positions[index] += 0.1

    assert_array_equal(cluster.get_forces()[index], 0)
    assert 0 < max(energies) - energies[0] < 8  # EMT's cohesive energy is 3.5 eV


def test_pressure_beyond_data_of_one_volume_is_close_to_emt():
    def make_copper(scale, seed):
        atoms = bulk("Cu", a=3.6 * scale, cubic=True) * (2, 2, 1)
        atoms.rattle(0.07, seed=seed)
        return label_with_emt(atoms)

    frames = [make_copper(1, seed) for seed in range(30)]
    calculator = nnff.Calculator(nnff.train(frames, epochs=6, **SMALL_SETTINGS["mtp"]))

    for atoms in make_copper(1.05, 99), make_copper(0.95, 99):
        expected = compute_pressure(atoms.calc, atoms)
        assert compute_pressure(calculator, atoms) == pytest.approx(expected, rel=0.5)


def test_floor_of_one_element_limits_hole_just_outside_data(copper_model_path):
    model = nnff.load(copper_model_path)
    atoms = make_copper(cubic=True)
    atoms.rattle(0.05, seed=0)
    scores = nnff.Calculator(model).get_property("extrapolation_score", atoms)
    # Every atom is now just outside the data, and 1 eV below the lowest site energy.
    guard = replace(
        model.guard,
        projections=model.guard.projections * 1.5 / scores.min(),
        blend_onsets=np.array([1e6]),
        min_energies=model.guard.min_energies + 1,
    )
    atoms.calc = nnff.Calculator(replace(model, guard=guard), precision="float64")
    lowest = model.architecture.reference_energies + guard.min_energies

    assert (atoms.get_potential_energies() > lowest - 0.25).all()
    expected = calculate_numerical_forces(atoms, 1e-6)
    assert_allclose(atoms.get_forces(), expected, rtol=1e-5, atol=1e-6)


def test_baseline_recovers_known_coefficients():
    rng = np.random.default_rng(0)
    terms = np.column_stack([np.ones(50), rng.uniform(1, 9, (50, 3))])
    rows = np.column_stack([terms, terms @ [-4, 0.3, 0, 2]])

    baseline = Baseline.solve_equations(1, (rows.T @ rows)[None], np.zeros((1, 5, 5)))

    assert_allclose(np.ravel(baseline.coefficients)[:4], [0.3, 0, 2, -4], atol=1e-6)


def test_isolated_atom_keeps_its_reference_energy():
    model = nnff.train(
        make_labelled_alloys(20),
        epochs=3,
        reference_energies={"Cu": 3.51, "Au": 3.8},
        **SMALL_SETTINGS["mtp"],
    )

    energy = nnff.Calculator(model).get_potential_energy(Atoms("Cu"))

    assert energy == pytest.approx(3.51, abs=0.02)
