"""Variants of the outputs of DFT codes: each is the sample with a few lines changed."""

import re

import numpy as np
import pytest
from ase.units import Bohr, Hartree, Rydberg
from numpy.testing import assert_allclose

from nnff.data.options import ReadOptions
from nnff.data.reading import read_frames
from nnff.errors import InputError


def delete_matches(path, pattern, count=1):
    text, match_count = re.subn(pattern, "", path.read_text(), count=count)
    assert match_count
    path.write_text(text)


def test_outcar_step_without_positions_lends_no_labels(samples):
    delete_matches(samples / "OUTCAR", r" POSITION.*\n(.*\n){4}")
    with pytest.warns(UserWarning, match="lacks the positions.*frame 0"):
        (frame,) = read_frames(samples / "OUTCAR")
    assert (frame.energy, frame.forces[0, 0]) == (-14.25, 1.0)
    assert frame.stress[0] == pytest.approx(0.002, abs=1e-7)


def test_outcar_ignores_machine_learned_results(read_edited):
    prediction = (
        "  ML FORCE on cell =-STRESS\n  in kB 9.0 9.0 9.0 9.0 9.0 9.0\n"
        " POSITION   TOTAL-FORCE (eV/Angst) (ML)\n ---\n"
        + 2 * " 9.0 9.0 9.0 9.0 9.0 9.0\n"
        + " ---\n  free  energy ML TOTEN  =  -9.0 eV\n"
    )
    expected = read_edited("OUTCAR", {}).compute_digest()
    line = "  free  energy   TOTEN"
    assert read_edited("OUTCAR", {line: prediction + line}).compute_digest() == expected


def test_outcar_separates_fields_that_touch(read_edited):
    row = "  0.500000000  0.250000000  6.000000000"
    dataset = read_edited("OUTCAR", {row: "-10.500000000-10.250000000106.000000000"})
    assert dataset[0].cell[2].tolist() == [-10.5, -10.25, 106]


@pytest.mark.parametrize(
    ("name", "line", "addition"),
    [
        ("OUTCAR", "NELMDL= -5\n", "   ISIF   =      1    stress and relaxation\n"),
        ("vasprun.xml", '"NELM"> 60</i>\n', '<i type="int" name="ISIF"> 1</i>\n'),
    ],
)
def test_vasp_omits_stress_of_which_only_trace_is_valid(
    read_edited, name, line, addition
):
    assert read_edited(name, {})[0].stress is not None

    frame = read_edited(name, {line: line + addition})[0]

    assert frame.stress is None
    assert frame.forces is not None


def test_key_option_without_effect_is_reported(read_edited):
    with pytest.warns(UserWarning, match="No frame has the key of --energy-key E0"):
        read_edited("OUTCAR", {}, energy_key="E0")


def test_qbox_atomic_units_are_converted(tmp_path):
    (tmp_path / "qbox.xml").write_text(
        """<fpmd:simulation>
<release> 1.67 </release>
<species name="h">
<symbol>H</symbol>
<atomic_number>1</atomic_number>
<mass>1.0</mass>
</species>
<cmd>run 0</cmd>
<iteration count="1">
<etotal> -0.5 </etotal>
<atomset>
<unit_cell a="9 0 0" b="0 9 0" c="0 0 9"/>
<atom name="H1" species="h">
<position> 1 0 0 </position>
<velocity> 0 0 0 </velocity>
<force> 0.1 0 0 </force>
</atom>
</atomset>
</iteration>
</fpmd:simulation>
"""
    )

    frame = read_frames(tmp_path / "qbox.xml", ReadOptions(format="qbox"))[0]

    assert_allclose(
        [frame.energy, frame.positions[0, 0], frame.forces[0, 0]],
        [-0.5 * Hartree, Bohr, 0.1 * Hartree / Bohr],
    )


def test_espresso_takes_last_energy_of_hybrid_functional(read_edited):
    line = "     convergence has been achieved in   5 iterations\n"
    second_loop = "     Self-consistent Calculation\n!!   total energy = -2.5 Ry\n"
    dataset = read_edited("espresso.out", {line: line + second_loop})
    assert len(dataset) == 2
    assert dataset[0].energy == pytest.approx(-2.5 * Rydberg)


def test_espresso_joins_isolated_molecule_across_boundary(read_edited):
    replacements = {
        "     celldm": " Assuming isolated system, Martyna-Tuckerman method\n celldm",
        "(   0.0250000": "(   1.0250000",  # by one cell vector
    }
    frame = read_edited("espresso.out", replacements)[0]
    assert not frame.pbc.any() and frame.stress is None
    assert_allclose(frame.positions[1] - frame.positions[0], [0.9, 0.2, 0.2], atol=1e-6)


def test_castep_obeys_units_and_omits_constrained_forces(read_edited):
    frame = read_edited("sample.castep", {"(eV/A)": "(Ha/Bohr)"})[0]
    assert frame.forces[0, 0] == pytest.approx(0.5 * Hartree / Bohr)
    with pytest.warns(UserWarning, match="constraints"):
        dataset = read_edited("sample.castep", {" 0.12500 *": " 0.00000 (cons'd) *"})
    assert dataset.coverage["forces"] == 1


def test_gaussian_takes_energy_of_excited_state(read_edited):
    line = " cycles\n"
    excitation = " Total Energy, E(TD-HF/TD-DFT) =  -0.25\n"
    frame = read_edited("gaussian.log", {line: line + excitation})[0]
    assert frame.energy == -0.25 * Hartree


def test_gaussian_forces_need_input_orientation(samples):
    path = samples / "gaussian.log"
    table = r" +Input orientation:\n(.*\n){7}"
    delete_matches(path, table)
    frame = read_frames(path)[0]  # the log repeats the first input
    assert_allclose(frame.positions, [[0.1, 0.2, 0.3], [1, 0.4, 0.5]])
    assert frame.metadata.info == {"charge": -1, "multiplicity": 1}

    delete_matches(path, table)
    with pytest.raises(InputError, match=r"frame 1: .*input orientation"):
        read_frames(path)
    assert len(read_frames(path, ReadOptions(forces_key="none"))) == 2


@pytest.mark.parametrize(
    ("replacements", "field", "factor"),
    [
        ({"[GPa]": "[kbar]"}, "stress", 0.1),
        (
            {"STRESS| Analytical stress tensor": "STRESS TENSOR", "STRESS|": ""},
            "stress",
            1,
        ),
        ({"[hartree/bohr]": "[eV/angstrom]"}, "forces", Bohr / Hartree),
        (
            {
                "FORCES| Atomic forces [hartree/bohr]": "ATOMIC FORCES in [a.u.]",
                "FORCES|": "",
            },
            "forces",
            1,
        ),
    ],
)
def test_cp2k_obeys_units_in_both_layouts(read_edited, replacements, field, factor):
    original = getattr(read_edited("cp2k-energy.log", {})[0], field)
    actual = getattr(read_edited("cp2k-energy.log", replacements)[0], field)
    assert_allclose(actual, factor * original, rtol=1e-8)


def test_cp2k_restores_cell_digits_and_periodicity(read_edited):
    replacements = {
        "4.000000\n": "4.000400\n",
        "Periodicity        XYZ": "Periodicity XY",
    }
    frame = read_edited("cp2k-energy.log", replacements)[0]
    assert_allclose(frame.cell[0], [4.0004, 0, 0])
    assert frame.pbc.tolist() == [True, True, False]


def test_cp2k_reads_last_of_repeated_calculations(samples):
    path = samples / "cp2k-energy.log"
    text = path.read_text()
    path.write_text(
        text.replace("-0.53", "-0.63") + text + text.replace("0.40", "0.45")
    )
    assert [frame.energy for frame in read_frames(path)] == pytest.approx([-14.5] * 2)


def test_cp2k_pairs_forces_by_step(samples):
    delete_matches(samples / "cp2k/oh-frc-1.xyz", r"(.*\n){4}")
    first, second = read_frames(samples / "cp2k/md.log")
    assert first.forces is None
    assert second.forces[0, 0] == pytest.approx(1.0)


def test_cp2k_pairs_restarted_trajectory_by_step_and_energy(samples):
    path = samples / "cp2k/oh-pos-1.xyz"
    abandoned_step = "2\n i = 1, time = 0.500, E = -0.7000000000\nO 0 0 0\nH 2 0 0\n"
    path.write_text(abandoned_step + path.read_text())
    with pytest.warns(UserWarning, match="1 of 3 frames left out"):
        dataset = read_frames(samples / "cp2k/md.log")
    assert [frame.positions[1, 0] for frame in dataset] == [1.0, 1.1]


def test_cp2k_takes_cell_from_cell_file_or_refuses(samples):
    delete_matches(samples / "cp2k/md.log", r" MD\| Cell lengths.*\n")
    with pytest.raises(InputError, match=r"frame 1: .*oh-1\.cell"):
        read_frames(samples / "cp2k/md.log")
    (samples / "cp2k/oh-1.cell").write_text(
        "# Step\n1 0.5 6 0.1 0 0.1 6 0 0 0 6 215.9\n"
    )
    assert read_frames(samples / "cp2k/md.log")[1].cell[0].tolist() == [6, 0.1, 0]


def test_cp2k_omits_forces_zeroed_by_constraint(samples):
    path = samples / "cp2k/oh-frc-1.xyz"
    path.write_text(re.sub("O .*", "O 0.0 0.0 0.0", path.read_text()))
    with pytest.warns(UserWarning, match="fixed atoms"):
        assert read_frames(samples / "cp2k/md.log").coverage["forces"] == 0


def test_cp2k_trajectory_alone_is_not_read_as_ev(samples):
    with pytest.raises(InputError, match="trajectory of CP2K"):
        read_frames(samples / "cp2k/oh-pos-1.xyz")


def test_runner_columns_follow_begin_line(read_edited):
    begin = "begin position(3) element forces(3) charges energies"
    frame = read_edited("input.data", {"begin": begin}, units="eV,angstrom")[0]
    assert np.array_equal(frame.forces[0], [0, 0, 0.5])


def test_mlip_stress_of_unknown_sign_must_be_disabled(read_edited):
    with pytest.raises(InputError, match="--stress-key none"):
        read_edited("sample.cfg", {"PlusStress": "Stress"}, elements="O,H")
    assert len(read_edited("sample.cfg", {}, elements="O,H", stress_key="none")) == 2
