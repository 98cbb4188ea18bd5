"""`nnff validate`, from the command line to its files."""

import json
from dataclasses import replace

import ase.io
import numpy as np
import pytest
from ase import Atoms
from matplotlib.image import imread
from pytest import approx

import nnff
from nnff.cli.main import main
from nnff.validation import defects, dynamics, ensemble, phonons
from nnff.validation.reference import resolve_reference
from tests.samples import make_copper


@pytest.fixture(autouse=True)
def small_cells(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(dynamics, "STEP_COUNT", 100)
    monkeypatch.setattr(defects, "MIN_SUPERCELL_HEIGHT", 7)
    monkeypatch.setattr(defects, "MIN_SLAB_THICKNESS", 6)
    monkeypatch.setattr(phonons, "MIN_SUPERCELL_HEIGHT", 8)
    monkeypatch.setattr(ensemble, "SAMPLE_COUNT", 4)


def test_validate_reports_crystal_beside_reference(copper_model_path, tmp_path, capsys):
    make_copper(12.0).copy().write("copper.xyz")
    flags = "--json --trials 2 --plot figure.png --reference ase.calculators.emt:EMT"

    status = main(["validate", str(copper_model_path), "copper.xyz", *flags.split()])

    report = json.loads(capsys.readouterr().out)
    (actual,) = report["structures"]
    expected = actual["reference"]
    assert (status, report["passed"]) == (0, True)
    assert not (tmp_path / "holes.xyz").exists()
    assert np.shape(actual["elastic_constants"]) == (6, 6)
    assert actual["volume_per_atom"] == approx(expected["volume_per_atom"], rel=0.005)
    assert actual["bulk_modulus"] == approx(expected["bulk_modulus"], rel=0.1)
    # The training data has strains, but no surface.
    surface = actual["surfaces"]["111"]
    relative_std = actual["volume_per_atom_std"] / actual["volume_per_atom"]
    assert 0 < relative_std < surface["energy_std"] / surface["energy"]
    assert imread("figure.png").std() > 0.02


def test_validate_prints_table_for_molecule(copper_model_path, capsys):
    Atoms("Cu2", [(0, 0, 0), (2.3, 0, 0)]).write("dimer.xyz")

    main(["validate", str(copper_model_path), "dimer.xyz", "--trials", "0"])

    output = capsys.readouterr().out
    assert "Bond Cu0-Cu1" in output and "Mode 1" in output and "Mode 2" not in output
    assert "outside the training data" in output


def test_validate_saves_holes_without_labels_or_data_loss(
    copper_model_path, tmp_path, capsys
):
    model = nnff.load(copper_model_path)
    parameters = model.parameters.copy()
    parameters[model.architecture.parameter_slices["network.0.0"]] *= -1
    replace(model, parameters=parameters, covariance=None).save("inverted.h5")
    (tmp_path / "holes.xyz").write_text("labelled by the user")

    status = main(["validate", "inverted.h5", "--trials", "0"])

    assert status == 1 and "holes-2.xyz" in capsys.readouterr().out
    assert (tmp_path / "holes.xyz").read_text() == "labelled by the user"
    for atoms in ase.io.read("holes-2.xyz", ":"):
        assert atoms.calc is None and atoms.info["reason"]


def test_validate_refuses_data_set_and_unknown_element(copper_model_path):
    with pytest.raises(nnff.InputError, match="nnff eval"):
        nnff.validate(copper_model_path, [make_copper()] * 21)
    with pytest.raises(nnff.InputError, match="Au"):
        nnff.validate(copper_model_path, Atoms("Au"))


def test_reference_is_loaded_from_file_or_working_directory(tmp_path):
    source = "from ase.calculators.emt import EMT\ndef create(): return EMT()\nbad = 3"
    (tmp_path / "my_reference.py").write_text(source)

    for specification in "my_reference.py:create", "my_reference:create":
        assert resolve_reference(specification).name == "emt"
    for specification in "my_reference.py:bad", "my_reference.py:absent", "absent":
        with pytest.raises(nnff.InputError, match="MODULE:NAME"):
            resolve_reference(specification)
