"""Calibration of `forces_std` and `energy_std`."""

from dataclasses import replace

import numpy as np
import pytest
from ase.build import bulk
from numpy.testing import assert_allclose

import nnff
from nnff.data.reading import read_frames
from nnff.graph.batches import BatchLoader
from nnff.models.prediction import predict_per_atom
from nnff.uncertainty.error_bars import (
    ForceSampler,
    compute_raw_energy_std,
    compute_raw_std,
)
from tests.samples import (
    SMALL_SETTINGS,
    label_with_emt,
    make_alloy,
    make_labelled_alloys,
)

pytestmark = pytest.mark.filterwarnings("ignore::nnff.ExtrapolationWarning")


def test_fast_std_matches_jacobian_for_same_samples(trained):
    dataset = read_frames(make_labelled_alloys(3))
    loader = BatchLoader(dataset, trained.architecture.atomic_numbers, trained.cutoff)
    structures = loader.load_batch(range(3)).structures
    potential = replace(trained, guard=None).create_potential(precision="float64")
    samples = trained.uncertainty.posterior_samples[:2]
    expected_energies, expected_forces = compute_raw_std(potential, structures, samples)

    variances = ForceSampler(potential, samples, 1e-6).compute_variances(
        structures, predict_per_atom(potential, structures)
    )

    assert_allclose(variances[:, 0], np.mean(expected_forces**2, axis=1), rtol=1e-3)
    actual_energies = compute_raw_energy_std(potential, structures, samples)
    assert_allclose(actual_energies, expected_energies, rtol=1e-6)


def test_std_covers_errors_of_independent_frames(family_name):
    model = nnff.train(
        make_labelled_alloys(150), epochs=4, **SMALL_SETTINGS[family_name]
    )

    actual = nnff.evaluate(model, make_labelled_alloys(100, first=500)).calibration

    # The scales rest on 12 held-out frames.
    assert 0.88 < actual.forces_within_two_deviations < 0.99
    assert actual.energies_within_two_deviations > 0.85
    assert actual.rank_correlation > 0.3
    if family_name == "mtp":  # the covariance of `dp` misses this extrapolation
        larger = make_labelled_alloys(20, first=700, repeat=(3, 3, 4))
        actual = nnff.evaluate(model, larger).calibration
        assert actual.energies_within_two_deviations > 0.85


def test_std_is_extensive_for_repeated_cell(trained):
    calculator, atoms = nnff.Calculator(trained, precision="float64"), make_alloy(7)

    def compute_std(name, repeat):
        return calculator.get_property(name, atoms * (repeat, 1, 1))

    assert_allclose(compute_std("energy_std", 3), 3 * compute_std("energy_std", 1))
    assert_allclose(
        compute_std("forces_std", 3)[:8], compute_std("forces_std", 1), 1e-6
    )


def test_energy_std_covers_offset_of_unseen_composition():
    def label_with_offsets(atoms):
        energy = label_with_emt(atoms).get_potential_energy()
        return label_with_emt(atoms, energy=energy - 40.0 * atoms.numbers.sum())

    frames = [label_with_offsets(make_alloy(seed)) for seed in range(12)]
    calculator = nnff.Calculator(nnff.train(frames, epochs=2, **SMALL_SETTINGS["mtp"]))
    atoms = label_with_offsets(make_alloy(50, elements=("Cu", "Cu", "Cu", "Au")))

    error = calculator.get_potential_energy(atoms) - atoms.get_potential_energy()

    assert 100 < abs(error) < 2 * calculator.get_property("energy_std", atoms)
    assert calculator.get_property("energy_std", make_alloy(50)) < 1


def test_force_std_is_positive_after_training_on_one_atom_cells():
    rng, frames = np.random.default_rng(0), []
    for _ in range(20):
        atoms = bulk("Cu")
        atoms.set_cell(atoms.cell @ (np.eye(3) + rng.normal(0, 0.03, (3, 3))))
        frames.append(label_with_emt(atoms))
    model = nnff.train(frames, epochs=3, **SMALL_SETTINGS["mtp"])
    displaced = label_with_emt(make_alloy(0, elements=("Cu",), rattle=0.05))
    calculator = nnff.Calculator(model)

    errors = calculator.get_forces(displaced) - displaced.get_forces()

    assert calculator.get_property("forces_std", displaced).mean() > 0.1 * errors.std()
