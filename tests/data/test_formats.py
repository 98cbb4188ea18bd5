"""Published files, compared with values that other programs read from them."""

import json
import os
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms
from numpy.testing import assert_allclose

from nnff.data.options import ReadOptions
from nnff.data.reading import read_frames
from nnff.data.writing import write_frames
from nnff.errors import InputError

SHARED = os.environ.get("NNFF_SHARED")
pytestmark = pytest.mark.skipif(not SHARED, reason="NNFF_SHARED is not set")
FORMATS = Path(SHARED or "", "formats")
EXPECTED = (
    json.loads((FORMATS / "expected.json").read_text())["files"] if SHARED else {}
)


def get_read_options(name):
    words = EXPECTED[name].get("options", [])
    flags = (flag[2:].replace("-", "_") for flag in words[::2])
    return ReadOptions(**dict(zip(flags, words[1::2], strict=True)))


@pytest.mark.parametrize("name", EXPECTED)
def test_file_has_published_values(name):
    entry = EXPECTED[name]
    dataset = read_frames(FORMATS / name, get_read_options(name))

    assert len(dataset) == entry["n_frames"]
    if "n_frames_with_stress" in entry:
        assert dataset.coverage["stress"] == entry["n_frames_with_stress"]
    for frame, expected in ((dataset[0], entry["first"]), (dataset[-1], entry["last"])):
        atoms = Atoms(frame.numbers)
        assert atoms.get_chemical_formula("hill") == expected["formula"]
        assert atoms.symbols[0] == expected["first_symbol"]
        assert frame.pbc.tolist() == expected["pbc"]
        energy = expected.get("free_energy", expected["energy"])
        # Packages differ in their physical constants from the seventh digit.
        assert frame.energy == pytest.approx(energy, rel=2e-7)
        assert_allclose(frame.cell, expected["cell"], atol=1e-6)
        assert_allclose(frame.positions[0], expected["first_position"], atol=1e-6)
        assert_allclose(frame.forces[0], expected["first_force"], atol=1e-6)
        if expected["stress"] is None:
            assert frame.stress is None
        else:
            assert_allclose(frame.stress, expected["stress"], rtol=1e-6, atol=1e-10)


@pytest.mark.parametrize("name", [n for n in EXPECTED if "options" in EXPECTED[n]])
def test_missing_option_is_requested(name):
    with pytest.raises(InputError, match=EXPECTED[name]["options"][0]):
        read_frames(FORMATS / name)


def test_competing_labels_are_all_listed():
    with pytest.raises(InputError) as error:
        read_frames(FORMATS / "extxyz-gap/Si-competing-labels.xyz")
    for word in ("frame 0", "dft_energy", "gap_energy", "--forces-key", "dft_virial"):
        assert word in str(error.value)


@pytest.mark.parametrize("name", EXPECTED)
def test_conversion_is_lossless(name, tmp_path):
    dataset = read_frames(FORMATS / name, get_read_options(name))
    for target in ("out.xyz", "out.h5"):
        write_frames(dataset, tmp_path / target)
        assert (
            read_frames(tmp_path / target).compute_digest() == dataset.compute_digest()
        )
    atoms = ase.io.read(tmp_path / "out.xyz", 0)
    assert atoms.get_potential_energy() == dataset[0].energy
    assert np.array_equal(atoms.get_forces(), dataset[0].forces)
    if dataset[0].stress is not None:
        assert np.array_equal(atoms.get_stress(), dataset[0].stress)
