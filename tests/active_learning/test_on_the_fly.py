"""`nnff.OnTheFlyCalculator`."""

import numpy as np
import pytest
from ase import units
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.io import read
from ase.md.langevin import Langevin
from ase.optimize import BFGS
from numpy.testing import assert_allclose, assert_array_equal

import nnff
from nnff.active_learning import on_the_fly
from nnff.active_learning.on_the_fly import REFIT_SCHEDULE
from tests.active_learning.references import TINY_MODEL, RecordingEMT
from tests.samples import make_alloy


def create_calculator(reference, out, **options):
    return nnff.OnTheFlyCalculator(reference, out=out, **TINY_MODEL | options)


def test_dynamics_calls_reference_rarely_until_structure_is_novel(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(on_the_fly, "REFIT_SCHEDULE", REFIT_SCHEDULE)
    atoms, reference, rng = bulk("Cu") * 2, RecordingEMT(), np.random.default_rng(0)
    atoms.calc = calculator = create_calculator(reference, tmp_path, tolerance=0.05)

    Langevin(
        atoms, 5 * units.fs, temperature_K=500, friction=0.3, fixcm=False, rng=rng
    ).run(150)

    call_count = len(reference.structures)
    assert 1 < call_count < 150 / 5
    assert calculator.reference_calls == call_count
    assert len(read(tmp_path / "labels.xyz", ":")) == call_count
    expected = EMT().get_forces(atoms)
    assert expected.std() > 0.2
    assert_allclose(atoms.get_forces(), expected, atol=0.15)  # three tolerances
    assert (
        nnff.Calculator(tmp_path / "model.h5").get_property("forces_std", atoms).all()
    )

    atoms.set_cell(0.88 * atoms.cell.array, scale_atoms=True)
    assert_allclose(atoms.get_forces(), EMT().get_forces(atoms), atol=1e-12)
    assert len(reference.structures) == call_count + 1


def test_relaxation_ends_at_minimum_of_reference(tmp_path):
    atoms = make_alloy(0, rattle=0.08)
    expected = atoms.copy()
    atoms.calc, expected.calc = create_calculator(EMT(), tmp_path), EMT()

    for each in atoms, expected:
        BFGS(each, logfile=None).run(fmax=0.02, steps=50)

    assert atoms.get_potential_energy() == pytest.approx(
        expected.get_potential_energy(), abs=0.005
    )


def test_labels_are_shared_and_outlive_calculator(tmp_path):
    copper, alloy, reference = make_alloy(0, ("Cu",)), make_alloy(1), RecordingEMT()
    with (
        create_calculator(reference, tmp_path) as first,
        create_calculator(reference, tmp_path) as second,
    ):
        expected = first.get_forces(copper)
        assert_array_equal(second.get_forces(copper), expected)
        second.get_forces(alloy)
        assert first.model.elements == ["Cu", "Au"]
    assert not (tmp_path / ".nnff-lock").exists()

    with pytest.raises(nnff.InputError, match=r"reference is EMT\(asap_cutoff=True"):
        create_calculator(EMT(asap_cutoff=True), tmp_path)
    reopened = create_calculator(reference, tmp_path)

    assert_array_equal(reopened.get_forces(copper), expected)
    assert len(reference.structures) == 2


def test_failed_call_falls_back_on_model(tmp_path):
    faults = {0: OSError("no license"), 2: "unconverged"}
    calculator = create_calculator(RecordingEMT(faults), tmp_path)

    with pytest.warns(UserWarning, match="structure is skipped"):
        with pytest.raises(nnff.InputError, match=r"no license.*no model"):
            calculator.get_forces(make_alloy(0))
        calculator.get_forces(make_alloy(1))
        forces = calculator.get_forces(make_alloy(2))

    assert np.isfinite(forces).all()
    assert len(read(tmp_path / "labels.xyz", ":")) == 1
    assert len(read(tmp_path / "failed.xyz", ":")) == 2


def test_directory_of_another_command_is_refused(tmp_path):
    with pytest.warns(UserWarning, match="Label the 2 structures"):
        assert nnff.learn(make_alloy(0), out=tmp_path) is None

    with pytest.raises(nnff.InputError, match="holds a run of nnff learn"):
        create_calculator(EMT(), tmp_path)
