import subprocess
import sys

import numpy as np
import torch
from ase import Atoms
from ase.neighborlist import neighbor_list
from numpy.testing import assert_allclose

import nnff
from nnff.export.torch_program import export_torch
from tests.samples import make_alloy, make_random_model

SCRIPT_WITHOUT_NNFF = """
import json, sys
import numpy as np, torch

sys.modules["nnff"] = sys.modules["numba"] = None
extra = {"nnff.json": ""}
program = torch.export.load("model.pt2", extra_files=extra).module()
print(json.loads(extra["nnff.json"])["cutoff"])
for k in range(int(sys.argv[1])):
    results = program(*map(torch.tensor, np.load(f"in{k}.npz").values()))
    np.savez(f"out{k}.npz", **results)
"""


def test_program_runs_without_nnff_for_any_number_of_atoms(trained, tmp_path):
    compressed = make_alloy(2)
    compressed.set_cell(compressed.cell * 0.75, scale_atoms=True)
    isolated_atom = Atoms("Au", cell=[20, 20, 20])
    frames = [
        make_alloy(0),
        make_alloy(1, repeat=(4, 3, 3)),
        compressed,
        make_alloy(3, ("Cu",), (1, 1, 1)),
        isolated_atom,
        Atoms("H"),
    ]
    export_torch(trained, tmp_path / "model.pt2")
    for index, atoms in enumerate(frames):
        np.savez(
            tmp_path / f"in{index}.npz",
            atoms.numbers,
            *neighbor_list("ijD", atoms, trained.cutoff),
        )

    command = [sys.executable, "-c", SCRIPT_WITHOUT_NNFF, str(len(frames))]
    assert float(subprocess.check_output(command, cwd=tmp_path)) == trained.cutoff

    *known, unknown = (np.load(tmp_path / f"out{k}.npz") for k in range(len(frames)))
    assert np.isnan(unknown["energy"])
    for atoms, actual in zip(frames, known, strict=False):
        atoms.calc = nnff.Calculator(trained, precision="float64")
        assert_allclose(actual["energy"], atoms.get_potential_energy(), atol=1e-9)
        assert_allclose(actual["energies"], atoms.get_potential_energies(), atol=1e-9)
        assert_allclose(actual["forces"], atoms.get_forces(), atol=1e-8)
        assert_allclose(
            -actual["virial"] / atoms.get_volume(), atoms.get_stress(), atol=1e-9
        )


def test_one_element_program_accepts_unsorted_pairs(tmp_path):
    model, atoms = make_random_model("dp", ("Cu",)), make_alloy(0, ("Cu",))
    pairs = neighbor_list("ijD", atoms, model.cutoff)
    order = np.random.default_rng(0).permutation(len(pairs[0]))
    export_torch(model, tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2").module()

    actual = program(
        torch.tensor(atoms.numbers), *(torch.tensor(a[order]) for a in pairs)
    )

    atoms.calc = nnff.Calculator(model, precision="float64")
    assert_allclose(actual["forces"], atoms.get_forces(), atol=1e-8)
