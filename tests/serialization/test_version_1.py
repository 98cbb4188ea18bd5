"""Files of format version 1 give the same numbers, resume and fine-tune.

`version_1/generate.py` wrote the files and `expected.json` with the released code.
"""

import json
import pickle
import shutil
from pathlib import Path

import ase.io
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnff
from nnff.cli.main import main

FIXTURES = Path(__file__).parent / "version_1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
PROBES = ase.io.read(FIXTURES / "probes.xyz", ":")


@pytest.mark.parametrize("family", ["mtp", "dp"])
@pytest.mark.parametrize("probe_index", [0, 1], ids=["typical", "compressed"])
def test_model_gives_same_predictions(family, probe_index):
    calculator = nnff.Calculator(FIXTURES / family / "model.h5", precision="float64")
    expected = EXPECTED["models"][family]["predictions"][probe_index]

    for name in "energy", "forces", "stress":
        actual = calculator.get_property(name, PROBES[probe_index])
        # Version 1 rounded the pair vectors of some calls to float32.
        assert_allclose(actual, expected[name], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("family", ["mtp", "dp"])
def test_model_gives_same_error_bars(family):
    calculator = nnff.Calculator(FIXTURES / family / "model.h5", precision="float64")

    actual = calculator.get_property("forces_std", PROBES[0])

    expected = EXPECTED["models"][family]["predictions"][0]["forces_std"]
    assert_allclose(actual, expected, rtol=1e-4)  # the samples are float32


@pytest.mark.parametrize("family", ["mtp", "dp"])
def test_model_saved_again_gives_same_predictions(family, tmp_path):
    original = nnff.load(FIXTURES / family / "model.h5")
    original.save(tmp_path / "copy.h5")
    copy = nnff.load(tmp_path / "copy.h5")

    for name in "energy", "forces", "forces_std":
        assert_array_equal(
            nnff.Calculator(copy).get_property(name, PROBES[1]),
            nnff.Calculator(original).get_property(name, PROBES[1]),
        )
    assert copy.read_covariance() is not None


def test_covariance_is_found_under_its_version_1_name(tmp_path):
    shutil.copy(FIXTURES / "dp/model.h5", tmp_path / "cu.model")
    shutil.copy(FIXTURES / "dp/model.covariance.h5", tmp_path / "cu.covariance.h5")

    assert nnff.load(tmp_path / "cu.model").read_covariance() is not None


@pytest.mark.parametrize("family", ["mtp", "dp"])
def test_model_is_described_by_inspect(family, capsys):
    assert main(["inspect", str(FIXTURES / family / "model.h5"), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert main(["inspect", str(FIXTURES / family / "model.h5")]) == 0

    assert (summary["model"], summary["elements"]) == (family, ["Cu", "Au"])
    assert summary["settings"]["epochs"] == 4
    assert "validation" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:These frames look wrong")
@pytest.mark.parametrize("family", ["mtp", "dp"])
def test_model_fine_tunes_from_its_covariance(family):
    tuned = nnff.train(
        FIXTURES / "new.xyz", init=FIXTURES / family / "model.h5", epochs=3
    )

    # Fine-tuning is a new run, which may hold out other frames than version 1 did.
    for name, expected in EXPECTED["models"][family]["fine_tuned_force_rmse"].items():
        assert nnff.evaluate(tuned, FIXTURES / name).force_rmse < 1.5 * expected


@pytest.mark.filterwarnings("ignore:These frames look wrong")
@pytest.mark.usefixtures("empty_plots")
@pytest.mark.parametrize("name", EXPECTED["checkpoints"])
def test_checkpoint_resumes_with_its_split_and_hyperparameters(name, tmp_path):
    expected = EXPECTED["checkpoints"][name]
    options = dict(expected["options"])
    data = FIXTURES / options.pop("data", "train.xyz")
    if "init" in options:
        options["init"] = FIXTURES / options["init"]
    shutil.copytree(FIXTURES / "checkpoints" / name, tmp_path / "run")

    model = nnff.train(data, out=tmp_path / "run", resume=True, **options)

    # Another split or hyperparameter changes these by percents; float32 pair vectors
    # change them by far less than the tolerance.
    assert_allclose(
        [row["train_force_rmse"] for row in model.record["history"]],
        [row["train_force_rmse"] for row in expected["history"]],
        rtol=1e-3,
    )
    assert model.record["validation"]["frames"] == len(expected["validation_indices"])


def test_data_set_holds_same_frames(tmp_path):
    output_path = tmp_path / "frames.xyz"
    assert main(["convert", str(FIXTURES / "train.h5"), "-o", str(output_path)]) == 0

    for actual, expected in zip(
        ase.io.read(output_path, ":"),
        ase.io.read(FIXTURES / "train.xyz", ":"),
        strict=True,
    ):
        assert actual == expected
        for name in "energy", "forces", "stress":
            assert_array_equal(actual.calc.results[name], expected.calc.results[name])


@pytest.mark.parametrize("family", ["mtp", "dp"])
def test_settings_file_is_valid_as_config(family):
    model = nnff.train(
        FIXTURES / "train.h5", config=FIXTURES / family / "settings.toml", epochs=1
    )

    original = nnff.load(FIXTURES / family / "model.h5")
    assert (model.kind, model.cutoff) == (family, 4.5)
    for name in "hidden", "channels", "level", "embedding", "axis":
        assert model.record["settings"].get(name) == original.record["settings"].get(
            name
        )


def test_lammps_export_holds_the_same_model():
    """`tests/export/lammps_scenarios.py` runs this file and its script in LAMMPS."""
    pair_style = pickle.loads((FIXTURES / "lammps.pkl").read_bytes())
    calculator = nnff.Calculator(pair_style.model, precision="float64")

    expected = EXPECTED["models"]["mtp"]["predictions"][0]
    for name in "energy", "forces":
        actual = calculator.get_property(name, PROBES[0])
        assert_allclose(actual, expected[name], rtol=1e-6, atol=1e-6)
