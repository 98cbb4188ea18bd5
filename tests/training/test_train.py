"""Training from Python, on frames labelled by EMT."""

import csv
from dataclasses import replace

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from numpy.testing import assert_allclose, assert_array_equal

import nnff
from nnff.data.reading import read_frames
from tests.samples import (
    SMALL_SETTINGS,
    label_with_emt,
    make_alloy,
    make_labelled_alloys,
)

MTP = SMALL_SETTINGS["mtp"]
TEST_FRAMES = make_labelled_alloys(10, first=1000)


def predict_energy_and_forces(model, atoms):
    atoms = atoms.copy()
    atoms.calc = nnff.Calculator(model)
    return atoms.get_potential_energy(), atoms.get_forces()


def replace_labels(frames, **changes):
    return [
        replace(frame, **{name: compute(frame) for name, compute in changes.items()})
        for frame in read_frames(frames)
    ]


@pytest.fixture(scope="module")
def baseline_errors():
    return nnff.evaluate(
        nnff.train(make_labelled_alloys(50), epochs=5, **MTP), TEST_FRAMES
    )


def test_ekf_fits_emt(baseline_errors):
    forces = np.concatenate([atoms.get_forces() for atoms in TEST_FRAMES])

    assert baseline_errors.force_rmse < 0.02 * forces.std()
    assert baseline_errors.energy_rmse < 2e-3
    assert baseline_errors.stress_rmse < 3e-3


@pytest.mark.parametrize("optimizer", ["ekf", "rlekf", "bpm", "adam"])
def test_each_optimizer_improves_each_model_family(family_name, optimizer):
    model = nnff.train(
        make_labelled_alloys(24),
        valid=TEST_FRAMES,
        optimizer=optimizer,
        epochs=6,
        batch_size=1,
        **SMALL_SETTINGS[family_name],
    )

    initial_row, errors = model.record["history"][0], nnff.evaluate(model, TEST_FRAMES)
    assert errors.force_rmse < 0.6 * initial_row["valid_force_rmse"]
    assert (model.uncertainty is None) == (optimizer in ("bpm", "adam"))


@pytest.mark.parametrize("blocks", [{"block_size": 40}, {"memory": "900KiB"}])
def test_ekf_trains_with_several_blocks(blocks):
    model = nnff.train(make_labelled_alloys(40), epochs=4, **MTP | blocks)

    assert len(model.covariance["filter"]["block_sizes"]) > 2
    assert nnff.evaluate(model, TEST_FRAMES).force_rmse < 0.15  # of forces near 1 eV/Å


def test_seed_and_epochs_determine_parameters(family_name):
    first, repeated, other = (
        nnff.train(
            make_labelled_alloys(12), epochs=2, seed=seed, **SMALL_SETTINGS[family_name]
        )
        for seed in (5, 5, 6)
    )

    assert_array_equal(first.parameters, repeated.parameters)
    assert not np.allclose(first.parameters, other.parameters)


def test_run_without_limits_stops():
    history = nnff.train(make_labelled_alloys(12), **MTP).record["history"]

    assert 8 <= history[-1]["epoch"] <= 60
    assert history[-1]["train_force_rmse"] < 0.05 * history[0]["train_force_rmse"]


def test_energy_offset_does_not_change_errors(baseline_errors):
    shift = {"energy": lambda frame: frame.energy - 1000 * len(frame.numbers)}

    model = nnff.train(
        replace_labels(make_labelled_alloys(50), **shift), epochs=5, **MTP
    )

    shifted = nnff.evaluate(model, replace_labels(TEST_FRAMES, **shift))
    assert_allclose(
        [shifted.energy_rmse, shifted.force_rmse],
        [baseline_errors.energy_rmse, baseline_errors.force_rmse],
        rtol=0.02,
    )


def test_single_perfect_crystal_gives_finite_predictions(family_name):
    crystal = label_with_emt(bulk("Cu", a=3.6))

    model = nnff.train([crystal], epochs=3, **SMALL_SETTINGS[family_name])

    assert_allclose(
        predict_energy_and_forces(model, crystal)[0],
        crystal.get_potential_energy(),
        atol=5e-3,
    )
    assert np.isfinite(
        predict_energy_and_forces(model, make_alloy(0, ("Cu",)))[1]
    ).all()


def test_unseen_pair_is_finite_and_reported(family_name):
    model = nnff.train(
        make_labelled_alloys(6, elements=("Cu",))
        + make_labelled_alloys(6, elements=("Au",)),
        epochs=2,
        **SMALL_SETTINGS[family_name],
    )

    with pytest.warns(UserWarning, match="Cu-Au"):
        energy, forces = predict_energy_and_forces(model, make_alloy(0))

    assert np.isfinite(energy) and np.isfinite(forces).all()
    with pytest.warns(nnff.ExtrapolationWarning, match="Cu-Au"):
        nnff.evaluate(model, TEST_FRAMES)


@pytest.mark.parametrize("optimizer", ["ekf", "rlekf", "adam"])
def test_atoms_without_neighbors_give_finite_energy_and_zero_force(optimizer):
    distant_pair = label_with_emt(Atoms("CuAu", [[0, 0, 0], [0, 0, 9]]))

    model = nnff.train(
        [distant_pair, label_with_emt(Atoms("Cu")), *make_labelled_alloys(6)],
        epochs=2,
        batch_size=1,
        optimizer=optimizer,
        **MTP,
    )

    energy, forces = predict_energy_and_forces(model, distant_pair)
    assert np.isfinite(energy) and not forces.any()


def test_missing_labels_are_not_treated_as_zero():
    frames = list(read_frames(make_labelled_alloys(50)))
    omissions = [
        {"energy": None},
        {"stress": None},
        {"forces": None, "stress": None},
        {},
        {},
    ]
    partial = [replace(f, **omissions[k % 5]) for k, f in enumerate(frames)]
    # The baseline has the same force labels, since the error depends on their number.
    baseline = [replace(f, weight=float(k % 5 != 2)) for k, f in enumerate(frames)]

    actual, expected = (
        nnff.evaluate(nnff.train(data, epochs=5, **MTP), TEST_FRAMES)
        for data in (partial, baseline)
    )

    assert actual.force_rmse < 1.5 * expected.force_rmse
    assert actual.energy_rmse < 2e-3


def test_energies_without_forces_are_fitted():
    frames = replace_labels(
        make_labelled_alloys(120), forces=lambda _: None, stress=lambda _: None
    )
    energy_std = np.std(
        [atoms.get_potential_energy() / len(atoms) for atoms in TEST_FRAMES]
    )

    assert (
        nnff.evaluate(nnff.train(frames, epochs=8, **MTP), TEST_FRAMES).energy_rmse
        < 0.2 * energy_std
    )


def test_zero_weight_frames_do_not_increase_error(baseline_errors):
    mislabelled = replace_labels(
        make_labelled_alloys(20, first=500),
        weight=lambda _: 0.0,
        forces=lambda f: -f.forces,
    )

    model = nnff.train(
        [*read_frames(make_labelled_alloys(50)), *mislabelled], epochs=5, **MTP
    )

    assert (
        nnff.evaluate(model, TEST_FRAMES).force_rmse < 1.3 * baseline_errors.force_rmse
    )


def test_mislabelled_frame_is_downweighted_and_reported(baseline_errors):
    frames = list(read_frames(make_labelled_alloys(50)))
    frames[7] = replace(
        frames[7], forces=100 * frames[7].forces, energy=frames[7].energy + 50
    )

    with pytest.warns(UserWarning, match=r"\(1 in all\):\n.*frame 7 is off"):
        errors = nnff.evaluate(nnff.train(frames, epochs=5, **MTP), TEST_FRAMES)

    assert errors.force_rmse < 1.2 * baseline_errors.force_rmse
    assert errors.energy_rmse < 1.2 * baseline_errors.energy_rmse + 2e-4


def test_dimers_among_large_cells_are_fitted():
    dimers = [
        label_with_emt(Atoms("Cu2", [(0, 0, 0), (r, 0, 0)]))
        for r in np.linspace(1.7, 3, 6)
    ]
    cells = make_labelled_alloys(30, elements=("Cu",), repeat=(4, 4, 4))

    model = nnff.train([*cells, *dimers], epochs=4, valid_fraction=0, **MTP)

    assert dimers[0].get_forces().max() > 10
    assert nnff.evaluate(model, dimers).force_rmse < 0.2


@pytest.mark.parametrize("source", ["frames", "values"])
def test_isolated_atom_energies_are_reproduced(source):
    isolated_atoms = {symbol: label_with_emt(Atoms(symbol)) for symbol in ("Cu", "Au")}
    energies = {
        symbol: atoms.get_potential_energy() for symbol, atoms in isolated_atoms.items()
    }
    frames = list(make_labelled_alloys(40))
    if source == "frames":
        frames += isolated_atoms.values()

    model = nnff.train(
        frames,
        epochs=6,
        reference_energies=energies if source == "values" else None,
        **MTP,
    )

    assert_allclose(
        [
            predict_energy_and_forces(model, atoms)[0]
            for atoms in isolated_atoms.values()
        ],
        list(energies.values()),
        atol=3e-3,
    )
    assert nnff.evaluate(model, TEST_FRAMES).energy_rmse < 3e-3


@pytest.mark.parametrize("optimizer", ["ekf", "adam"])
def test_history_row_of_saved_epoch_matches_evaluate(tmp_path, empty_plots, optimizer):
    frames = make_labelled_alloys(20)
    model = nnff.train(
        frames, valid=TEST_FRAMES, epochs=4, out=tmp_path, optimizer=optimizer, **MTP
    )

    with (tmp_path / "history.csv").open() as file:
        row = list(csv.DictReader(file))[model.record["saved_epoch"]]
    for split, split_frames in ("train", frames), ("valid", TEST_FRAMES):
        errors = nnff.evaluate(tmp_path / "model.h5", split_frames)
        for name in "energy_rmse", "force_rmse", "stress_rmse", "force_mae":
            assert_allclose(
                float(row[f"{split}_{name}"]), getattr(errors, name), rtol=1e-6
            )


def test_divergence_is_reported_and_best_model_kept():
    with pytest.warns(
        RuntimeWarning, match="diverged in epoch 1: its .* --learning-rate"
    ):
        model = nnff.train(
            make_labelled_alloys(20),
            optimizer="adam",
            learning_rate=1e4,
            epochs=5,
            **MTP,
        )

    assert nnff.evaluate(model, TEST_FRAMES).force_rmse < 3


def test_insufficient_memory_budget_is_refused():
    with pytest.raises(nnff.InputError, match="--memory to at least"):
        nnff.train(make_labelled_alloys(4), memory=100, **MTP)


def test_zero_energy_weight_makes_energies_irrelevant():
    frames = list(read_frames(make_labelled_alloys(16)))
    shifted = [
        replace(f, energy=f.energy - 30 * (k % 3 == 0)) for k, f in enumerate(frames)
    ]

    actual, expected = (
        nnff.train(data, epochs=2, energy_weight=0, **MTP) for data in (shifted, frames)
    )

    assert_array_equal(actual.parameters, expected.parameters)
    for rows in zip(actual.record["history"], expected.record["history"], strict=True):
        assert rows[0]["score"] == rows[1]["score"]


def test_one_atom_cells_are_validated_and_fitted():
    frames = [
        label_with_emt(make_alloy(seed, ("Cu",), (1, 1, 1))) for seed in range(50)
    ]

    model = nnff.train(frames[:40], epochs=6, **MTP)

    energy_std = np.std([frame.get_potential_energy() for frame in frames])
    assert model.record["validation"]["frames"] == 3
    assert nnff.evaluate(model, frames[40:]).energy_rmse < 0.05 * energy_std


def test_model_no_better_than_its_start_is_not_returned():
    rng = np.random.default_rng(0)
    frames = replace_labels(
        make_labelled_alloys(40),
        forces=lambda frame: rng.normal(size=frame.forces.shape),
        stress=lambda _: None,
    )

    with pytest.raises(RuntimeError, match="no better than its starting point"):
        nnff.train(frames, epochs=3, valid_fraction=0.2, **MTP)


def test_data_without_weighted_labels_is_refused():
    frames = replace_labels(make_labelled_alloys(4), forces=lambda _: None)

    with pytest.raises(nnff.InputError, match="other labels have weight 0"):
        nnff.train(frames, energy_weight=0, stress_weight=0, **MTP)
