"""Frames keep the inputs of a DFT run through every way of storing them."""

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms, FixCartesian
from numpy.testing import assert_array_equal

from nnff.data import reading
from nnff.data.options import ReadOptions
from nnff.data.reading import read_frames
from nnff.data.writing import write_frames
from nnff.errors import InputError


@pytest.fixture
def atoms():
    atoms = bulk("Fe", cubic=True) * (2, 1, 1)
    atoms.set_initial_magnetic_moments([2.2, -2.2, 1.0, 0.0])
    atoms.set_tags([1, 2, 3, 4])
    atoms.set_constraint(FixAtoms([0, 2]))
    atoms.info = {"charge": -1, "kpts": np.array([4, 4, 2]), "name": "a 007"}
    atoms.calc = SinglePointCalculator(
        atoms, energy=-1.5, forces=np.ones((4, 3)), stress=np.arange(6) / 100
    )
    return atoms


def assert_same_inputs(actual, expected):
    assert actual.info.keys() == expected.info.keys()
    for name, value in expected.info.items():
        assert_array_equal(actual.info[name], value)
    assert actual.arrays.keys() == expected.arrays.keys()
    for name, value in expected.arrays.items():
        assert_array_equal(actual.arrays[name], value)
    assert_array_equal(actual.get_forces(), expected.get_forces())  # constrained
    assert actual.get_potential_energy() == expected.get_potential_energy()


@pytest.mark.parametrize("constraint", [FixAtoms([1]), FixCartesian(3, [1, 0, 1])])
@pytest.mark.parametrize("name", ["a.xyz", "a.h5"])
def test_written_frames_keep_dft_inputs(atoms, tmp_path, name, constraint):
    atoms.set_constraint(constraint)

    write_frames(read_frames(atoms), tmp_path / name)

    assert_same_inputs(read_frames(tmp_path / name)[0].to_atoms(), atoms)
    if name == "a.xyz":
        assert_same_inputs(ase.io.read(tmp_path / name), atoms)


def test_temporary_store_keeps_dft_inputs(atoms, monkeypatch):
    monkeypatch.setattr(reading, "MEMORY_BUDGET", 0)
    assert_same_inputs(read_frames(atoms)[0].to_atoms(), atoms)


@pytest.mark.parametrize("convert", [lambda dataset: dataset, list])
def test_read_options_apply_to_frames_or_are_refused(atoms, convert):
    source = convert(read_frames(atoms))

    assert read_frames(source, ReadOptions(stress_key="none"))[0].stress is None
    with pytest.raises(InputError, match="energy_key"):
        read_frames(source, ReadOptions(energy_key="dft_energy"))
