"""Held-out frames are independent of the training frames."""

from dataclasses import replace

import numpy as np
import pytest
from ase import units
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.md.verlet import VelocityVerlet
from numpy.testing import assert_array_equal

import nnff
from nnff.data.dataset import Dataset
from nnff.data.reading import read_frames
from nnff.graph.batches import BatchLoader
from nnff.training.hyperparameters import SplitHyperparameters
from nnff.training.splitting import reproduce_version_1_split, split_frames
from tests.samples import (
    SMALL_SETTINGS,
    label_with_emt,
    make_alloy,
    make_labelled_alloys,
)

TIME_STEP = 3  # fs


def run_dynamics(seed, step_count):
    """Return a trajectory of Cu near 600 K, after 150 fs of equilibration."""
    atoms = bulk("Cu", cubic=True) * (2, 2, 1)
    momenta = np.random.default_rng(seed).normal(size=(len(atoms), 3))
    momenta -= momenta.mean(axis=0)
    atoms.set_momenta(momenta / momenta.std() * np.sqrt(63.5 * 1200 * units.kB))
    atoms.calc = EMT()
    dynamics = VelocityVerlet(atoms, TIME_STEP * units.fs)
    dynamics.run(50)
    return list(
        read_frames([label_with_emt(atoms) for _ in dynamics.irun(step_count - 1)])
    )


@pytest.fixture(scope="module")
def trajectory():
    return run_dynamics(0, 150)


def split_with_defaults(frames, seed=0):
    dataset = Dataset(frames)
    loader = BatchLoader(dataset, np.array(dataset.elements), 4.5)
    return split_frames(
        dataset, loader, round(0.08 * len(frames)), seed, SplitHyperparameters()
    )


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("variant", ["shuffled", "wrapped", "without forces"])
def test_validation_frames_are_distant_in_time(trajectory, variant, seed):
    steps = np.random.default_rng(seed).permutation(len(trajectory))
    frames = [trajectory[step] for step in steps]
    if variant == "wrapped":
        frames = [replace(f, positions=f.positions % f.cell.diagonal()) for f in frames]
    elif variant == "without forces":
        frames = [replace(frame, forces=None) for frame in frames]

    split = split_with_defaults(frames, seed)

    gaps = abs(
        steps[split.validation_indices, None] - steps[split.training_indices]
    ).min(axis=1)
    assert TIME_STEP * gaps.min() >= 15  # a random split has 3 fs
    assert len(split.training_indices) > 0.5 * len(frames)


@pytest.mark.parametrize("variant", ["exact", "rotated and permuted", "perturbed"])
def test_duplicates_are_held_out_together(variant):
    originals = make_labelled_alloys(25)
    copies = [atoms.copy() for atoms in originals]
    for seed, atoms in enumerate(copies):
        if variant == "perturbed":
            atoms.rattle(0.003, seed=seed)
        elif variant != "exact":
            copies[seed] = atoms[::-1]
            copies[seed].rotate(30, "z", rotate_cell=True)

    split = split_with_defaults(
        list(read_frames(originals + list(map(label_with_emt, copies))))
    )

    assert len(set(split.validation_indices % 25)) == 4
    assert not set(split.validation_indices % 25) & set(split.training_indices % 25)


def test_independent_frames_are_split_at_random():
    rattles = np.linspace(0, 0.15, 50)
    frames = read_frames(
        [
            label_with_emt(make_alloy(k, ("Cu",), (2, 2, 4), r))
            for k, r in enumerate(rattles)
        ]
    )

    split = split_with_defaults(list(frames))

    assert not len(split.buffer_indices)
    assert_array_equal(
        split.validation_indices,
        reproduce_version_1_split(frames, 4, 0).validation_indices,
    )


def test_reported_error_and_error_bars_hold_on_independent_trajectory(trajectory):
    model = nnff.train(trajectory, epochs=4, **SMALL_SETTINGS["mtp"])

    independent = nnff.evaluate(model, run_dynamics(1, 150)[::5])

    reported = model.record["last_validation"]["force_rmse"]
    assert reported == pytest.approx(independent.force_rmse, rel=0.3)
    assert independent.calibration.forces_within_two_deviations >= 0.9


def test_supercells_are_held_out_with_their_cells():
    cells = make_labelled_alloys(20)
    supercells = [label_with_emt(atoms * (1, 1, 2)) for atoms in cells]

    split = split_with_defaults(list(read_frames(cells + supercells)))

    assert len(split.validation_indices) == 3
    assert not set(split.validation_indices % 20) & set(split.training_indices % 20)
