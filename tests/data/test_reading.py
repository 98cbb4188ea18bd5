"""Sources, units, elements, and the binary formats."""

import subprocess
import sys

import dpdata
import numpy as np
import pytest
from ase.units import Bohr, Hartree
from numpy.testing import assert_allclose

from nnff.data.options import ReadOptions
from nnff.data.reading import read_frames
from nnff.errors import InputError

N2P2 = """begin set=train
atom 0 0 0 O 0 0 1 0 0
atom 2 0 0 H 0 0 -1 0 0
energy -2
end
BEGIN
Atom\t0 0 0 h 0 0 0 0 0
Energy -0.5
END
"""
SLAB = """BEGIN_CFG
 Size 2
 SuperCell
  4 0 0
  1 5 0
 AtomData: id type direct_y direct_x direct_z
  1 1 0 0 0
  2 0 0.2 0.5 0
 Feature config_type thin slab
 Energy
  -3.5
END_CFG
"""


def write_text(path, text):
    path.write_text(text)
    return path


def test_reading_imports_no_torch():
    code = "import sys, nnff.data.reading;sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("gone.xyz", None, "no such file"),
        ("a.xyz", b"", "empty"),
        ("a.xyz", b"\xef\xbb\xbf \r\n", "empty"),
        ("a.xyz", "1\nenergy=1\nH 0 0 0\n".encode("utf-16"), "not UTF-8"),
        ("a.xyz.gz", b"1\nenergy=1\nH 0 0 0\n", "suffix"),
        ("a.xyz.xz", b"\xfd7zXZ\x00\x00\x04", "truncated"),
        ("a.pkl", b"\x80\x04K\x01.", "not in a format"),
    ],
)
def test_unusable_file_is_named(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}[:,] .*{message}"):
        read_frames(tmp_path / name)


@pytest.mark.parametrize("sources", [[], None, [3]])
def test_invalid_source_type_is_refused(sources):
    with pytest.raises(InputError, match="Atoms"):
        read_frames(sources)


@pytest.mark.parametrize("option", [{"units": "hartree"}, {"elements": "O,Qq"}])
def test_invalid_option_is_named(option):
    with pytest.raises(InputError, match=f"--{next(iter(option))}"):
        read_frames("unread.xyz", ReadOptions(**option))


def test_units_option_prefers_n2p2_files(tmp_path):
    n2p2 = write_text(tmp_path / "input.data", N2P2)
    xyz = write_text(tmp_path / "a.xyz", "1\nenergy=-1\nH 0 0 0\n")
    options = ReadOptions(units="Hartree, Bohr")

    with pytest.warns(UserWarning, match="a.xyz: .*--units is not applied"):
        data = read_frames([n2p2, str(xyz)], options)

    assert [frame.energy for frame in data] == [-2 * Hartree, -0.5 * Hartree, -1]
    assert data[0].positions[1, 0] == 2 * Bohr
    assert data[0].forces[0, 0] == Hartree / Bohr
    assert not data[0].pbc.any()
    assert (data.sizes.tolist(), data.elements) == ([2, 1, 1], (1, 8))
    assert read_frames(data) is data
    assert read_frames(xyz, options)[0].energy == -Hartree


@pytest.mark.parametrize("newline", ["\r", "\r\n"])
def test_line_ends_do_not_change_the_format(tmp_path, newline):
    path = tmp_path / "input.data"
    path.write_text(N2P2, newline=newline)
    assert read_frames(path, ReadOptions(units="eV,angstrom"))[0].energy == -2


def test_cfg_slab_has_fractional_coordinates(tmp_path):
    path = write_text(tmp_path / "slab.cfg", SLAB)
    frame = read_frames(path, ReadOptions(elements="o,H"))[0]
    assert frame.numbers.tolist() == [1, 8]
    assert_allclose(frame.positions[1], [2.2, 1, 0])
    assert frame.pbc.tolist() == [True, True, False]
    assert (frame.energy, frame.forces, frame.config_type) == (-3.5, None, "thin slab")
    with pytest.raises(InputError, match="type 1, but --elements O ends"):
        read_frames(path, ReadOptions(elements="O"))


def test_sgdml_archive_needs_units(tmp_path):
    path = tmp_path / "md.npz"
    arrays = {"z": [1], "R": np.ones((2, 1, 3)), "E": [[1.0], [2.0]]}
    np.savez(path, **arrays)
    with pytest.raises(InputError, match="--units"):
        read_frames(path)
    np.savez(path, **arrays, e_unit="kcal/mol", r_unit="Ang")
    assert read_frames(path)[1].energy == pytest.approx(2 * 0.04336410, rel=1e-6)


def test_pickled_array_is_never_loaded(tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    np.savez(tmp_path / "md.npz", nuclear_charges=[1], coords=np.array([Payload()]))
    with pytest.raises(InputError, match="plain arrays"):
        read_frames(tmp_path / "md.npz")
    assert not (tmp_path / "ran").exists()


def make_system(types, seed):
    rng = np.random.default_rng(seed)
    tensors = rng.normal(size=(4, 3, 3))
    return dpdata.LabeledSystem(
        data={
            "atom_names": ["H", "O"],
            "atom_numbs": np.bincount(types).tolist(),
            "atom_types": np.array(types),
            "orig": np.zeros(3),
            "cells": 5 * np.eye(3) + rng.random((4, 3, 3)),
            "coords": rng.random((4, len(types), 3)),
            "energies": rng.normal(size=4),
            "forces": rng.normal(size=(4, len(types), 3)),
            "virials": tensors + tensors.transpose(0, 2, 1),
        }
    )


@pytest.mark.parametrize("layout", ["raw", "npy", "npy/mixed", "hdf5"])
def test_deepmd_systems_match_dpdata(tmp_path, layout):
    systems = dpdata.MultiSystems(make_system([0, 1, 0], 1), make_system([1, 1, 0], 2))
    path = tmp_path / "run [1]"
    systems.to(f"deepmd/{layout}", str(path))
    expected = [atoms for system in systems for atoms in system.to("ase/structure")]
    expected.sort(key=lambda atoms: atoms.get_potential_energy())

    frames = sorted(read_frames(path), key=lambda frame: frame.energy)

    for frame, atoms in zip(frames, expected, strict=True):
        assert frame.numbers.tolist() == atoms.numbers.tolist()
        # dpdata may write single precision.
        assert_allclose(frame.positions, atoms.positions, atol=1e-6)
        assert_allclose(frame.forces, atoms.get_forces(), atol=1e-6)
        assert_allclose(frame.stress, atoms.get_stress(), atol=1e-6)


def test_deepmd_sets_keep_their_own_labels(tmp_path):
    make_system([0, 1], 0).to("deepmd/npy", str(tmp_path), set_size=2)
    (tmp_path / "set.000/virial.npy").unlink()
    assert [f.stress is None for f in read_frames(tmp_path)] == [1, 1, 0, 0]

    np.save(tmp_path / "set.001/energy.npy", [1.0])
    with pytest.raises(InputError, match=r"frame 3: .*cut off .*energy"):
        read_frames(tmp_path)


def test_unknown_type_name_needs_elements_option(tmp_path):
    make_system([0, 1], 0).to("deepmd/raw", str(tmp_path))
    write_text(tmp_path / "type_map.raw", "HO\nOW\n")
    with pytest.raises(InputError, match=r"HO OW.*--elements"):
        read_frames(tmp_path)
    assert read_frames(tmp_path, ReadOptions(elements="H,O")).elements == (1, 8)


@pytest.mark.parametrize("cell_shape", [(3, 3), (2, 3, 3), (2, 9)])
def test_npz_archive_keeps_cell_and_virial(tmp_path, cell_shape):
    cell = np.array([[2.0, 0, 0], [1, 5, 0], [0, 0, 10]])
    arrays = {
        "z": [1],
        "R": np.ones((2, 1, 3)),
        "E": [1.0, 2.0],
        "virials": np.ones((2, 6)),
    }
    np.savez(
        tmp_path / "a.npz", **arrays, CELL=np.resize(cell, cell_shape), PBC=[1, 1, 0]
    )

    frame = read_frames(tmp_path / "a.npz", ReadOptions(units="eV,angstrom"))[1]

    assert (frame.energy, frame.pbc.tolist()) == (2, [True, True, False])
    assert_allclose(frame.cell, cell)
    assert_allclose(frame.stress, -0.01)
