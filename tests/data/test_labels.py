"""Labels are found under any name, and never guessed, zeroed or made up."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms
from ase.db import connect
from ase.io import write
from ase.units import Bohr, Ha
from numpy.testing import assert_allclose

from nnff.data.options import ReadOptions
from nnff.data.reading import read_frames
from nnff.data.writing import write_frames
from nnff.errors import InputError

FORCES = [[1, 0, 0], [-1, 0, 0]]
CELL = 'Lattice="2 0 0 0 5 0 0 1 10"'  # 100 Å³
STRESS = [0.01, 0.02, 0.03, 0.04, 0.05, 0.06]
VIRIAL = '"-1 -6 -5 -6 -2 -4 -5 -4 -3"'


def format_dimer(keys, *columns, cell=CELL):
    """Two atoms, with 1, 2, ... times FORCES in the named columns."""
    names = "".join(f":{name}:R:3" for name in columns)
    factors = range(1, len(columns) + 1)
    return (
        f"2\n{cell} Properties=species:S:1:pos:R:3{names} {keys}\n"
        f"H 0 0 0{''.join(f' {k} 0 0' for k in factors)}\n"
        f"H 0.7 0 0{''.join(f' {-k} 0 0' for k in factors)}\n"
    )


@pytest.fixture
def read_text(tmp_path):
    def read_text(text, labelled=True, **options):
        path = tmp_path / "data.xyz"
        path.write_text(text)
        return read_frames(path, ReadOptions(**options), labelled=labelled)

    return read_text


def test_every_spelling_gives_the_same_labels(read_text):
    data = read_text(
        format_dimer(f"energy=-1.5 virial={VIRIAL}", "forces")
        + format_dimer(f"Energy=-1.5 Virial={VIRIAL}", "force")
        + format_dimer(f"REF_energy=-1.5 REF_virials={VIRIAL}", "REF_forces")
        + format_dimer(
            f'dft_energy=-1.5 stress="{" ".join(map(str, STRESS))}"', "Forces"
        )
        + format_dimer(f"ENERGY = -1.5 VIRIAL={VIRIAL}", "FORCE").upper()
        + format_dimer(f"energy=-1.5 kinetic_energy=3 virial={VIRIAL}", "force").lower()
    )
    assert len(data) == 6
    for frame in data:
        assert frame.energy == -1.5
        assert frame.forces.tolist() == FORCES
        assert_allclose(frame.stress, STRESS, rtol=1e-14)
    assert "'energy' in 2" in data.notes[0] and "'REF_energy' in 1" in data.notes[0]


def test_missing_labels_error_lists_keys(read_text):
    text = format_dimer("ene=-1.5", "frc")
    with pytest.raises(InputError, match=r"no labels.*ene, frc.*--forces-key frc"):
        read_text(text)
    assert read_text(text, labelled=False).coverage["energy"] == 0
    assert read_text(text, energy_key="ENE", forces_key="frc")[0].energy == -1.5


def test_forces_under_unknown_name_are_not_ignored(read_text):
    text = format_dimer("energy=-1.5", "momenta", "frc")
    with pytest.raises(InputError, match=r"no forces.*--forces-key frc"):
        read_text(text)
    assert read_text(text, forces_key="none")[0].forces is None


def test_misspelled_key_is_refused(read_text):
    with pytest.raises(InputError, match=r"key enrgy.*Found: energy.*--energy-key"):
        read_text(format_dimer("energy=-1.5", "forces"), energy_key="enrgy")


def test_prediction_beside_reference_needs_key_option(read_text):
    text = format_dimer(
        f"energy=-1 MACE_energy=-2 virial={VIRIAL}", "forces", "MACE_forces"
    )
    with pytest.raises(InputError, match=r"--energy-key MACE_energy \| energy"):
        read_text(text)
    # The only virial belongs to the set that the user rejected.
    keys = {"energy_key": "mace_energy", "forces_key": "mace_forces"}
    with pytest.raises(InputError, match="--virial-key virial"):
        read_text(text, **keys)
    frame = read_text(text, **keys, virial_key="none")[0]
    assert (frame.energy, frame.forces[0, 0], frame.stress) == (-2, 2, None)
    with pytest.warns(UserWarning, match="labels are left out.*--energy-key"):
        assert read_text(text, labelled=False)[0].energy is None


def test_copies_of_one_label_need_no_choice(read_text):
    keys = f'energy=-1 REF_energy=-1 virial={VIRIAL} stress="{str(STRESS)[1:-1]}"'
    assert_allclose(read_text(format_dimer(keys))[0].stress, STRESS)


@pytest.mark.parametrize("name", [None, "fixed.traj", "fixed.db", "fixed.json"])
def test_fixed_atom_keeps_its_force(name, tmp_path):
    atoms = Atoms("H2", [[0, 0, 0], [0.7, 0, 0]], constraint=FixAtoms([0]))
    atoms.calc = SinglePointCalculator(atoms, energy=-1, forces=FORCES)
    assert not atoms.get_forces()[0].any()
    if name:
        write(tmp_path / name, atoms)
    assert read_frames(tmp_path / name if name else atoms)[0].forces.tolist() == FORCES


def test_labels_are_found_in_database_keys(tmp_path):
    with connect(tmp_path / "rows.db") as database:
        atoms = Atoms("H2", [[0, 0, 0], [0.7, 0, 0]])
        database.write(atoms, dft_energy=-1.5, data={"dft_forces": np.array(FORCES)})
    frame = read_frames(tmp_path / "rows.db")[0]
    assert (frame.energy, frame.forces.tolist()) == (-1.5, FORCES)


def test_free_energy_is_used_with_note(read_text):
    data = read_text(format_dimer("energy=-1.0 free_energy=-1.1"))
    assert data[0].energy == -1.1
    assert any("free energy" in note for note in data.notes)
    assert (
        read_text(format_dimer("energy=-1.0 free_energy=-1.1"), energy_key="energy")[
            0
        ].energy
        == -1
    )


def test_left_handed_cell_keeps_virial_sign(read_text):
    text = format_dimer(f"virial={VIRIAL}", cell='Lattice="0 5 0 2 0 0 0 1 10"')
    assert_allclose(read_text(text)[0].stress, STRESS, rtol=1e-14)


def test_stress_in_kbar_is_refused(read_text):
    text = format_dimer('energy=-1 stress="16 32 48 1 2 3"')
    with pytest.raises(InputError, match=r"frame 0: a stress of 48 .*eV/Å³"):
        read_text(text)
    assert read_text(text, stress_key="none")[0].stress is None
    assert read_text(text, units="eV,angstrom")[0].stress[2] == 48


def test_missing_labels_are_left_out_not_zero(read_text):
    data = read_text(
        format_dimer(f"energy=-1 virial={VIRIAL}", "forces")
        + format_dimer(f'energy=-2 virial={VIRIAL} pbc="F F F"', "forces")
        + format_dimer("energy=-3")
        + format_dimer("energy=0 config_energy_weight=0", "forces")
    )
    assert data.coverage == {"energy": 3, "forces": 3, "stress": 1}
    assert data[1].stress is data[2].forces is data[3].energy is None


def test_weights_and_config_types_are_read_as_written(read_text):
    data = read_text(
        format_dimer("energy=-1 Weight=0.5 Config_type=007")
        + format_dimer('energy=-1 config_weight=3 config_type="1 stress=2"')
        + format_dimer("energy=-1")
    )
    assert [frame.weight for frame in data] == [0.5, 3, 1]
    assert [frame.config_type for frame in data] == ["007", "1 stress=2", ""]


def test_shared_calculator_results_are_refused():
    calculator = EMT()
    structures = [bulk("Cu", a=a) for a in (3.5, 3.6, 3.7)]

    def label_with_emt():
        for atoms in structures:
            atoms.calc = calculator
            energies.append(atoms.get_potential_energy())
            yield atoms

    energies = []
    assert [frame.energy for frame in read_frames(label_with_emt())] == energies
    assert len(set(energies)) == 3
    with pytest.raises(InputError, match=r"frame 0: .*another structure"):
        read_frames(structures)


def test_frames_do_not_alias_atoms():
    atoms = bulk("Cu")
    frame = read_frames(atoms, labelled=False)[0]
    atoms.positions += 1
    assert not frame.positions.any()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_dimer("energy=nan"), "energy holds NaN"),
        (format_dimer("energy=-1,5"), "energy has shape"),
        (format_dimer("energy=n/a"), "energy is 'n/a'"),
        (
            format_dimer("energy=-1", "forces").replace(" -1 0", " inf 0"),
            "forces holds inf",
        ),
        (format_dimer("energy=-1").replace("0.7", "NaN"), "positions holds NaN"),
        (format_dimer("energy=-1 weight=-2"), "negative"),
        (format_dimer('energy=-1 stress="1 2 3"'), "not 6 or 9 numbers"),
        (format_dimer('energy=-1 pbc="T T T"', cell=""), "cell is missing or flat"),
        (
            format_dimer("energy=-1").replace("H 0.7", "Qq 0.7"),
            "'Qq' is not an element",
        ),
        (format_dimer("energy=-1").replace("H 0.7", "X 0.7"), "remove dummy atoms"),
        (format_dimer("energy=-1").replace("0.7 0 0", "0.7 0"), "fewer columns"),
        (format_dimer("energy=-1").replace("pos:R:3", "pos:R:999999999"), "columns"),
        (format_dimer("energy=-1")[:-10], "cut off"),
        ("1\nenergy=-1\nH 0.12345678 0.12345678 0.123", "cut off"),
        (format_dimer("energy=-1 energy=-2"), "two different values"),
        (format_dimer("energy=-0.2 free_energy=-107.3"), "--energy-key energy . free"),
        (format_dimer("energy=-1 energy_unit=joule"), "'joule' is not a known unit"),
        (format_dimer("energy=-1 energy_unit=Ha", "forces"), "no unit of forces"),
        (format_dimer("energy=-1").replace("H ", "1 "), "--elements"),
        ("1\n-184.5\nH 0 0 0 4.6 0 0\n", "MD17.*--units"),
        ("0\nenergy=-1\n", "0 atoms"),
        ("2000000000\nenergy=-1\n", "from 1 to 1,000,000"),
        ("H 0 0 0\n", "expected the number of atoms"),
    ],
)
def test_invalid_frame_is_named(read_text, text, message):
    with pytest.raises(InputError, match=rf"data\.xyz, frame 1: .*{message}"):
        read_text(format_dimer("energy=-1") + text)


def test_blank_lines_and_missing_final_newline_are_accepted(read_text):
    data = read_text(
        f"\n{format_dimer('energy=-1')}\n\n{format_dimer('energy=-2').rstrip()}"
    )
    assert [frame.energy for frame in data] == [-1, -2]


@pytest.mark.parametrize(
    ("keys", "column"),
    [
        ("E=-1.5 cut_off_energy=400.0", "forces"),
        ("energy=-1.5 E=0.25 Etot=-1.25", "atomic_forces"),
        ('note= energy=-1.5 name="" other=', "forces"),
        ("it's a = b  energy = -0.15D1", "forces"),
        ('energy=-1.5 stress="nan nan nan nan nan nan"', "forces"),
    ],
)
def test_unusual_comment_gives_same_labels(read_text, keys, column):
    frame = read_text(format_dimer(keys, column))[0]
    assert (frame.energy, frame.forces.tolist(), frame.stress) == (-1.5, FORCES, None)


@pytest.mark.parametrize(
    "cell",
    [
        "Lattice=[[2, 0, 0], [0, 5, 0], [0, 1, 10]] pbc=[T, T, T]",
        "lattice = {2 0 0 0 5 0 0 1 10} PBC='1 1 1'",
        'cell="2,0,0, 0,5,0, 0,1,10"',
    ],
)
def test_cell_spellings_give_same_cell(read_text, cell):
    frame = read_text(format_dimer("energy=-1", cell=cell))[0]
    assert frame.cell.tolist() == [[2, 0, 0], [0, 5, 0], [0, 1, 10]] and frame.pbc.all()


def test_gradient_is_negated_and_isotope_is_its_element(read_text):
    frame = read_text(format_dimer("energy=-1", "gradient").replace("H 0.7", "D 0.7"))[
        0
    ]
    assert_allclose(frame.forces, -np.array(FORCES))
    assert frame.numbers.tolist() == [1, 1]


def test_energy_under_unknown_name_is_not_ignored(read_text):
    with pytest.raises(InputError, match=r"no energy.*--energy-key E_dft"):
        read_text(format_dimer("E_dft=-1.5 time=-2.0", "forces"))


@pytest.mark.parametrize(
    ("keys", "column", "options", "energy", "force"),
    [
        (
            "energy=1 energy-unit=hartree force-unit=hartree/bohr",
            "forces",
            {},
            Ha,
            Ha / Bohr,
        ),
        ("energy_Ry=1", "forces_eV_per_A", {}, Ha / 2, 1),
        ("energy_Eh=1", "forces_Eh_a0", {}, Ha, Ha / Bohr),
        ("energy_Ryd_pbe=1", "forces_Ry_au_pbe", {}, Ha / 2, Ha / 2 / Bohr),
        ("energy_AU=1", "neg_gradient_AU", {}, Ha, Ha / Bohr),
        ("energy=1 unit=hartree frc_unit=Ry/a.u.", "forces", {}, Ha, Ha / 2 / Bohr),
        ("energy=1 unit_style=real", "forces", {}, 0.0433641, 0.0433641),
        ("energy=1 atomic_units=T", "forces", {}, Ha, Ha / Bohr),
        ("energy=1 unit=monomer unit_cell=primitive", "minus_forces", {}, 1, -1),
        ('energy=1 meV forces_units="kJ/(mol nm)"', "forces", {}, 1e-3, 1.03643e-3),
        ("energy=1 units=atomic", "forces", {"units": "meV,nm"}, Ha, Ha / Bohr),
        (
            "energy=1",
            "forces",
            {"units": "hartree,angstrom,hartree/bohr"},
            Ha,
            Ha / Bohr,
        ),
    ],
)
def test_stated_units_are_obeyed(
    read_text, tmp_path, keys, column, options, energy, force
):
    write_frames(read_text(format_dimer(keys, column), **options), tmp_path / "out.xyz")

    frame = read_frames(tmp_path / "out.xyz")[0]  # must not be converted again

    assert_allclose([frame.energy, frame.forces[0, 0]], [energy, force], rtol=1e-5)


def test_units_stated_only_in_first_frame_are_ambiguous(read_text):
    text = format_dimer("energy=1.0 units=atomic") + format_dimer("energy=2.0")

    with pytest.raises(InputError, match="frame 1: the frame states no units"):
        read_text(text)
    assert [frame.energy for frame in read_text(text, units="eV,angstrom")] == [Ha, 2]


@pytest.mark.parametrize("name", [None, "data.traj", "data.db"])
def test_units_option_applies_to_ase_containers(tmp_path, name):
    source = [Atoms("H", [(1, 0, 0)])]
    source[0].calc = SinglePointCalculator(source[0], energy=-0.5)
    if name:
        write(tmp_path / name, source)
        source = tmp_path / name

    frame = read_frames(source, ReadOptions(units="hartree,bohr"))[0]

    assert_allclose([frame.energy, frame.positions[0, 0]], [-0.5 * Ha, Bohr])


def test_cif_is_read_and_written(tmp_path):
    write(tmp_path / "copper.cif", bulk("Cu", a=3.6, cubic=True))

    write_frames(
        read_frames(tmp_path / "copper.cif", labelled=False), tmp_path / "a.xyz"
    )

    frame = read_frames(tmp_path / "a.xyz", labelled=False)[0]
    assert frame.volume == pytest.approx(3.6**3)


@pytest.mark.parametrize("cell", ['box="4 4 4"', 'cell="4 4 4 90 90 90"'])
def test_cell_of_unknown_form_is_not_read_as_molecule(read_text, cell):
    with pytest.raises(InputError, match="may hold a cell"):
        read_text(format_dimer("energy=-1.5", cell=cell))
    assert not read_text(format_dimer('energy=-1.5 pbc="F F F"', cell=cell))[
        0
    ].pbc.any()


@pytest.mark.parametrize("flag", ["scf_converged=no", "electronic_converged=F"])
def test_convergence_flag_omits_frame(read_text, flag):
    with pytest.warns(UserWarning, match="did not converge: frame 0"):
        data = read_text(
            format_dimer(f"energy=-1.5 {flag}") + format_dimer("energy=-2")
        )
    assert [frame.energy for frame in data] == [-2]


def test_stated_stress_unit_is_obeyed(read_text):
    frame = read_text(format_dimer('stresses="16 32 48 1 2 3" stress_unit=kbar'))[0]
    assert frame.stress[0] == pytest.approx(16 / 1602.1766)


def test_database_units_are_obeyed(tmp_path):
    database = connect(tmp_path / "rows.db")
    database.write(Atoms("H", [[1, 0, 0]]), data={"energy": np.array([2.0])})
    database.metadata = {
        "_property_unit_dict": {"energy": "Ha"},
        "_distance_unit": "Bohr",
    }
    frame = read_frames(tmp_path / "rows.db")[0]
    assert (frame.energy, frame.positions[0, 0]) == (2 * Ha, Bohr)


@pytest.mark.parametrize("name", ["a.traj", "a.xyz"])
def test_terapascal_pressure_is_accepted(tmp_path, name):
    atoms = bulk("Cu", a=2.7)
    stress = [-6.3, -6.2, -6.25, 0.1, 0, 0]  # 1,000 GPa
    atoms.calc = SinglePointCalculator(atoms, energy=9.0, stress=stress)
    write(tmp_path / name, atoms)
    assert_allclose(read_frames(tmp_path / name)[0].stress, stress)


def test_pressure_in_gpa_at_ordinary_density_is_refused(read_text):
    text = format_dimer('stress="-6 -6 -6 0 0 0"')
    with pytest.raises(InputError, match="too large"):
        read_text(text)
    assert read_text(text, units="eV,A,GPa")[0].stress[0] == pytest.approx(
        -6 / 160.21766
    )


def test_different_charges_of_one_composition_are_reported(read_text):
    with pytest.warns(UserWarning, match="differ in total charge.*frame 1"):
        read_text(
            format_dimer("energy=-1 charge=0") + format_dimer("energy=-2 charge=1")
        )
