import sys

import pytest

import nnff
from nnff.export.lammps_types import (
    AtomType,
    assign_types,
    match_elements,
    read_atom_types,
)


def test_read_atom_types_accepts_any_section_order(tmp_path):
    (tmp_path / "data").write_text(
        "Masses\n\n3 atom types\n\nAtom Type Labels\n\n1 O\n2 heavy\n3 other\n\n"
        "Atoms # atomic\n\n1 1 0 0 0\n\nMasses\n\nheavy 2.014 # H\n1 16\n3 1 # light\n"
    )
    expected = [AtomType("O", 16), AtomType("H", 2.014), AtomType(None, 1)]
    assert read_atom_types(str(tmp_path / "data"), 3) == expected


@pytest.mark.parametrize(
    ("masses", "user_elements", "model_elements", "expected"),
    [
        ([16, 1.008], None, "H O", "O H"),
        ([58.93, 58.69], None, "Ni Co", "Co Ni"),
        ([16, 2.014], ["O", "H"], "H O", "O H"),
        ([1, 1], ["O", "H"], "H O", "O H"),
        ([None], None, "Si", "Si"),
    ],
)
def test_match_elements_uses_masses_or_user_elements(
    masses, user_elements, model_elements, expected
):
    atom_types = [AtomType(mass=mass) for mass in masses]
    assert (
        match_elements(atom_types, user_elements, model_elements.split(), "data")
        == expected.split()
    )


@pytest.mark.parametrize(
    ("masses", "user_elements", "model_elements", "message"),
    [
        ([1, 1], None, "H O", "no label or mass"),
        ([40], None, "Ar Ca", "no label or mass"),
        ([None], None, "H O", "no label or mass"),
        ([72.63], None, "Si", "is Ge, but the model has only Si"),
        ([16, 1], ["H", "O"], "H O", "is O in the file, but H in"),
        ([16, 1], ["O"], "H O", "has 2 atom types"),
    ],
)
def test_match_elements_rejects_ambiguous_types(
    masses, user_elements, model_elements, message
):
    atom_types = [AtomType(mass=mass) for mass in masses]
    with pytest.raises(nnff.InputError, match=message):
        match_elements(atom_types, user_elements, model_elements.split(), "data")


def test_assign_types_reports_a_python_without_lammps(monkeypatch):
    monkeypatch.setitem(sys.modules, "lammps", None)

    with pytest.raises(nnff.InputError, match="first on PATH"):
        assign_types(None, "structure.data", "auto", "Cu")
