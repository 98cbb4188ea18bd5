import numpy as np
import pytest
from ase.units import kcal, mol
from numpy.testing import assert_allclose

from nnff.data.options import ReadOptions
from nnff.data.reading import read_frames
from nnff.errors import InputError

ORTHOGONAL_BOX = "pp pp ff\n-1 3\n0 5\n0 6"


@pytest.fixture
def read_dump(tmp_path):
    def read_dump(columns, *rows, box=ORTHOGONAL_BOX, prefix="", **options):
        path = tmp_path / "md.lammpstrj"
        path.write_text(
            f"{prefix}ITEM: TIMESTEP\n50\nITEM: NUMBER OF ATOMS\n{len(rows)}\n"
            f"ITEM: BOX BOUNDS {box}\nITEM: ATOMS {columns}\n" + "\n".join(rows) + "\n"
        )
        return read_frames(path, ReadOptions(**options), labelled=False)[0]

    return read_dump


@pytest.mark.parametrize(
    ("columns", "values"),
    [("x y z", "5 1 3"), ("xu yu zu", "5 1 3"), ("zsu ysu xsu", "0.5 0.2 1.5")],
)
def test_coordinate_styles_give_equal_positions(read_dump, columns, values):
    frame = read_dump(f"element {columns}", f"Cu {values}")
    assert_allclose(frame.positions, [[5, 1, 3]])
    assert_allclose(frame.cell, np.diag([4, 5, 6]))
    assert frame.pbc.tolist() == [True, True, False]


@pytest.mark.parametrize(
    "box",
    [
        "xy xz yz pp pp pp\n-1 4.5 -1\n-0.25 5 0.5\n0 6 -0.25",
        "abc origin pp pp pp\n4 0 0 0\n-1 5 0 0\n0.5 -0.25 6 0",
    ],
)
def test_tilted_box_gives_cell(read_dump, box):
    frame = read_dump("element x y z", "Cu 0 0 0", box=box)
    assert_allclose(frame.cell, [[4, 0, 0], [-1, 5, 0], [0.5, -0.25, 6]])


@pytest.mark.parametrize(
    ("columns", "gold", "copper", "elements"),
    [
        ("type", "3", "1", "Cu,Ag,Au"),
        ("type element", "2 Au", "1 Cu", "O,H"),  # the file's names come first
        ("type element", "2 C", "1 C", "Cu,Au"),  # LAMMPS's default name
        ("type", "Au", "Cu", None),
        ("type mass", "1 196.967", "2 63.546", None),
    ],
)
def test_atoms_are_sorted_by_id_and_named(read_dump, columns, gold, copper, elements):
    rows = f"12 {gold} 2 0 0 0.5", f"9 {copper} 1 0 0 -0.5"
    atoms = read_dump(f"id {columns} x y z q", *rows, elements=elements).to_atoms()
    assert list(atoms.symbols) == ["Cu", "Au"]
    assert atoms.positions[:, 0].tolist() == [1, 2]
    assert atoms.get_initial_charges().tolist() == [-0.5, 0.5]
    assert (atoms.arrays["id"].tolist(), atoms.info["timestep"]) == ([9, 12], 50)


@pytest.mark.parametrize(("columns", "suffix"), [("type", ""), ("type element", " C")])
def test_types_are_never_taken_for_atomic_numbers(read_dump, columns, suffix):
    with pytest.raises(InputError, match=r"types 1, 2, \.\.\. with --elements"):
        read_dump(f"x y z {columns}", f"0 0 0 1{suffix}", f"1 0 0 2{suffix}")


def test_stated_units_are_obeyed(read_dump):
    arguments = "element x y z fx fy fz", "Cu 0 0 0 2 0 0"
    frame = read_dump(*arguments, prefix="ITEM: UNITS\nreal\nITEM: TIME\n0.5\n")
    assert frame.forces[0, 0] == pytest.approx(2 * kcal / mol)
    with pytest.raises(InputError, match="units 'lj'"):
        read_dump(*arguments, prefix="ITEM: UNITS\nlj\n")
