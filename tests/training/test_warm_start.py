"""Resuming a stopped run, and fine-tuning a finished one."""

from dataclasses import replace

import numpy as np
import pytest
from ase import Atoms
from ase.build import fcc111
from ase.calculators.singlepoint import SinglePointCalculator
from numpy.testing import assert_allclose, assert_array_equal

import nnff
from nnff.config import Settings
from nnff.data.reading import read_frames
from nnff.serialization.migrations import read_container
from nnff.storage import container
from nnff.training.hyperparameters import FineTuningHyperparameters
from nnff.training.job import Interrupted, Job, Stepped
from nnff.training.time_budget import Clock, TimeBudget
from nnff.training.warm_start import create_warm_start
from nnff.uncertainty.posterior import Posterior
from tests.samples import (
    SMALL_SETTINGS,
    label_with_emt,
    make_alloy,
    make_labelled_alloys,
)

MTP = SMALL_SETTINGS["mtp"]


def remove_frames(model):
    """Such a model, like one of format version 1, can only update its filter."""
    return replace(model, covariance=model.covariance | {"frames": None})


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"block_size": 50},
        {"optimizer": "rlekf", "block_size": 50},
        {"optimizer": "bpm"},
        {"optimizer": "adam"},
    ],
    ids=str,
)
def test_resumed_run_equals_uninterrupted_run(tmp_path, overrides):
    settings = MTP | {"epochs": 4, "batch_size": 2} | overrides
    clock = Clock()
    for event in Job(
        make_labelled_alloys(14), Settings.from_mapping(settings), out=tmp_path
    ).iterate_events(clock):
        clock.is_interrupted = (
            isinstance(event, Stepped) and event.run.progress.update_count >= 17
        )
    assert isinstance(event, Interrupted)
    state = read_container(tmp_path / "checkpoint.h5", "checkpoint")["run"]
    assert state["progress"]["frame_offset"] > 0

    resumed = nnff.train(
        make_labelled_alloys(14), out=tmp_path, resume=True, **settings
    )

    assert_array_equal(
        resumed.parameters, nnff.train(make_labelled_alloys(14), **settings).parameters
    )


def test_finished_run_resumes_with_more_epochs(tmp_path):
    nnff.train(make_labelled_alloys(14), out=tmp_path, epochs=2, **MTP)

    longer = nnff.train(
        make_labelled_alloys(14), out=tmp_path, epochs=4, resume=True, **MTP
    )

    assert_array_equal(
        longer.parameters,
        nnff.train(make_labelled_alloys(14), epochs=4, **MTP).parameters,
    )


def test_resume_reports_changed_data_and_settings(tmp_path):
    nnff.train(make_labelled_alloys(6), out=tmp_path, epochs=1, **MTP)

    with pytest.raises(
        nnff.InputError, match=r"--seed was 0 and is 3; .*\(6 then, 7 now\)"
    ):
        nnff.train(make_labelled_alloys(7), out=tmp_path, resume=True, seed=3, **MTP)


def test_fine_tuning_learns_new_frames_without_forgetting(tmp_path):
    def make_dilute_alloys(seeds):
        return [
            label_with_emt(make_alloy(seed, ("Cu",) * 7 + ("Au",))) for seed in seeds
        ]

    nnff.train(make_labelled_alloys(40), out=tmp_path, epochs=5, **MTP)
    first = nnff.load(tmp_path / "model.h5")

    tuned = nnff.train(
        make_dilute_alloys(range(30)), init=tmp_path / "model.h5", epochs=6
    )
    (tmp_path / "model.covariance.h5").unlink()
    without_covariance = nnff.train(
        make_dilute_alloys(range(30)), init=tmp_path / "model.h5", epochs=6
    )

    def compute_force_rmse(model, frames):
        return nnff.evaluate(model, frames).force_rmse

    old, new = (
        make_labelled_alloys(10, first=1000),
        make_dilute_alloys(range(1000, 1010)),
    )
    assert compute_force_rmse(tuned, new) < 0.6 * compute_force_rmse(first, new)
    assert compute_force_rmse(tuned, old) < min(
        1.3 * compute_force_rmse(first, old),
        compute_force_rmse(without_covariance, old) / 3,
    )


def test_shorter_min_distances_change_only_repulsion(trained):
    old = trained.architecture
    extended = replace(
        trained, architecture=old.extend_to_min_distances(0.8 * old.min_pair_distances)
    )

    def compute_forces(model, atoms):
        return nnff.Calculator(model, precision="float64").get_forces(atoms)

    assert_allclose(
        compute_forces(extended, make_labelled_alloys(40)[3]),
        compute_forces(trained, make_labelled_alloys(40)[3]),
        atol=1e-9,
    )
    pair = Atoms("Cu2", [[0, 0, 0], [0.8 * old.min_pair_distances[0, 0], 0, 0]])
    assert (
        abs(compute_forces(extended, pair)).max()
        < 0.5 * abs(compute_forces(trained, pair)).max()
    )


def test_fine_tuning_learns_shorter_pair_distances():
    def make_copper_frames(seeds, rattle):
        return [
            label_with_emt(make_alloy(seed, ("Cu",), rattle=rattle)) for seed in seeds
        ]

    first = nnff.train(make_copper_frames(range(20), 0.02), epochs=5, **MTP)

    tuned = nnff.train(make_copper_frames(range(40), 0.2), init=first, epochs=6)

    assert (
        tuned.architecture.min_pair_distances
        < 0.8 * first.architecture.min_pair_distances
    )
    forces = np.concatenate(
        [a.get_forces() for a in make_copper_frames(range(40), 0.2)]
    )
    assert tuned.record["training"]["force_rmse"] < 0.05 * forces.std()


def test_large_covariance_round_trips_in_slices(tmp_path, monkeypatch):
    first = nnff.train(make_labelled_alloys(8), epochs=2, **MTP)
    monkeypatch.setattr(container, "MAX_SLICE_BYTES", 5000)
    first.save(tmp_path / "first.h5")
    nnff.load(tmp_path / "first.h5").save(tmp_path / "copy.h5")

    tuned = nnff.train(make_labelled_alloys(4, first=8), init=tmp_path / "copy.h5")

    assert_array_equal(
        tuned.parameters, nnff.train(make_labelled_alloys(4, 8), init=first).parameters
    )


def test_inherited_blocks_beyond_memory_budget_are_refused(trained):
    with pytest.raises(nnff.InputError, match=r"GMem is 1,000\. Give --memory \d+"):
        nnff.train(make_labelled_alloys(4), init=trained, memory=1000)


def test_fine_tuning_refuses_other_architecture_and_unknown_elements(trained):
    with pytest.raises(nnff.InputError, match=r"--cutoff is 5\.0, but .* has 4\.5"):
        nnff.train(make_labelled_alloys(4), init=trained, cutoff=5)
    with pytest.raises(nnff.InputError, match="the model has no Ag"):
        nnff.train(
            make_labelled_alloys(4, elements=("Ag",)), init=remove_frames(trained)
        )


def shift_energies(frames, offsets):
    return [
        replace(f, energy=f.energy + sum(offsets[number] for number in f.numbers))
        for f in read_frames(frames)
    ]


@pytest.mark.parametrize(
    "offsets", [{29: 0.1, 79: 0.1}, {29: -1300.0, 79: -3.7}], ids=str
)
def test_fine_tuning_refits_and_reports_energy_zero(trained, offsets):
    frames = make_labelled_alloys(4, 60) + make_labelled_alloys(
        4, 60, ("Cu", "Cu", "Au")
    )
    test_frames = make_labelled_alloys(6, first=1000)

    with pytest.warns(UserWarning, match="another energy zero .* Cu [+-].*, Au [+-]"):
        tuned = nnff.train(shift_energies(frames, offsets), init=trained, epochs=3)

    actual = nnff.evaluate(tuned, shift_energies(test_frames, offsets))
    expected = nnff.evaluate(nnff.train(frames, init=trained, epochs=3), test_frames)
    assert actual.force_rmse < 1.2 * expected.force_rmse
    assert actual.energy_rmse < expected.energy_rmse + 2e-3


def test_fine_tuning_on_novel_frames_keeps_energy_zero(trained):
    slab = fcc111("Cu", (2, 2, 3), vacuum=6, periodic=True)
    hot = [make_alloy(seed, rattle=0.25) for seed in range(3)]

    for frames in [slab], hot, make_labelled_alloys(3, elements=("Au",)):
        data = read_frames(list(map(label_with_emt, frames)))
        warm_start, _ = create_warm_start(
            trained, data, Settings(), FineTuningHyperparameters()
        )

        assert_array_equal(
            warm_start.model.architecture.reference_energies,
            trained.architecture.reference_energies,
        )


def test_fine_tuning_without_validation_frames_keeps_calibration(trained):
    tuned = nnff.train(make_labelled_alloys(4, first=60), init=trained, epochs=2)

    actual, expected = tuned.uncertainty, trained.uncertainty
    assert actual.force_scale == expected.force_scale
    assert actual.force_floor == expected.force_floor
    assert not np.array_equal(actual.posterior_samples, expected.posterior_samples)


def test_saved_parameters_belong_to_covariance_despite_better_epoch(trained):
    frames, trained = make_labelled_alloys(4, elements=("Cu",)), remove_frames(trained)

    # The initial model is exact for these, so their errors grow with each epoch.
    valid = [atoms.copy() for atoms in frames]
    for atoms in valid:
        forces = nnff.Calculator(replace(trained, guard=None)).get_forces(atoms)
        atoms.calc = SinglePointCalculator(atoms, forces=forces)

    tuned = nnff.train(frames, init=trained, valid=valid, epochs=4)

    assert min(tuned.record["history"], key=lambda row: row["score"])["epoch"] < 4
    expected = nnff.train(frames, init=trained, valid_fraction=0, epochs=4)
    assert_array_equal(tuned.parameters, expected.parameters)


@pytest.mark.parametrize("update_count", [2, 3, 7])
def test_fine_tuning_stopped_early_gives_frames_full_weight(
    trained, monkeypatch, update_count
):
    weights, update = np.zeros(4), Posterior.update_with_frames

    def record_weight(posterior, batch, weight):
        weights[batch.indices] += weight
        update(posterior, batch, weight)

    def request_update(budget, atom_count, progress, *_):
        return 0.0 if progress.update_count < update_count else None

    monkeypatch.setattr(Posterior, "update_with_frames", record_weight)
    monkeypatch.setattr(TimeBudget, "request_update", request_update)

    nnff.train(make_labelled_alloys(4, first=60), init=trained, batch_size=2)

    assert_allclose(weights, 1)
