import ase.io
import numpy as np
import pytest
from numpy.testing import assert_allclose

import nnff
from nnff.cli.main import main
from tests.samples import label_with_emt, make_alloy

FLOAT32 = {"rtol": 1e-4, "atol": 1e-5}


def test_predict_writes_results_of_calculator(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cluster = make_alloy(2)
    cluster.pbc, cluster.cell = False, None
    frames = [label_with_emt(make_alloy(0)), make_alloy(1, repeat=(2, 2, 1)), cluster]
    ase.io.write("frames.xyz", frames)
    trained.save("model.h5")
    calculator = nnff.Calculator(trained, precision="float32")

    assert main(["predict", "model.h5", "frames.xyz", "-o", "out.xyz", "--std"]) == 0

    actual = ase.io.read("out.xyz", ":")
    for atoms in actual:
        names = (
            ["energy", "forces", "stress"] if atoms.pbc.any() else ["energy", "forces"]
        )
        assert set(atoms.calc.results) == set(names)
        for name in names:
            expected = calculator.get_property(name, atoms)
            assert_allclose(atoms.calc.results[name], expected, **FLOAT32)
        for name in "extrapolation_score", "forces_std":
            expected = calculator.get_property(name, atoms)
            assert_allclose(atoms.arrays[name], expected, rtol=0.02)
    label = actual[0].get_forces() - actual[0].arrays["forces_error"]
    assert_allclose(label, frames[0].get_forces(), atol=1e-7)
    assert nnff.evaluate(trained, "out.xyz").force_rmse < 1e-4


def test_predict_returns_errors_of_labelled_frames_only(trained):
    frames = [
        label_with_emt(make_alloy(0)),
        make_alloy(1),
        label_with_emt(make_alloy(2)),
    ]

    predictions = nnff.predict(trained, frames)

    force_error = predictions.forces[2] - frames[2].get_forces()
    energy_error = (predictions.energies[2] - frames[2].get_potential_energy()) / 8
    assert predictions.force_errors[2] == pytest.approx(
        np.sqrt(np.mean(force_error**2))
    )
    assert predictions.energy_errors[2] == pytest.approx(energy_error)
    assert np.isnan(predictions.force_errors[1])
    assert {frame.index for frame in predictions.find_worst_frames()} == {0, 2}
    assert repr(predictions) == "<Predictions for 3 frames>"


def test_descriptors_are_invariant_and_follow_atom_order(trained):
    atoms = make_alloy(3)
    moved = atoms[::-1]
    moved.rotate(40, (1, 2, 3), rotate_cell=True)

    first, second = nnff.predict(trained, [atoms, moved], descriptors=True).descriptors

    assert first.std(axis=0).max() > 0.1
    assert_allclose(second[::-1], first, rtol=1e-3, atol=1e-3)


def test_predict_counts_frames_outside_training_data(trained):
    compressed = make_alloy(4)
    compressed.set_cell(compressed.cell * 0.8, scale_atoms=True)

    with pytest.warns(nnff.ExtrapolationWarning, match="1 of 2 frames"):
        nnff.predict(trained, [make_alloy(4), compressed])


def test_predict_keeps_existing_file(trained, tmp_path):
    path = tmp_path / "labels.xyz"
    path.write_text("labels")

    with pytest.raises(nnff.InputError, match="overwrite"):
        nnff.predict(trained, make_alloy(0), path)

    assert path.read_text() == "labels"
