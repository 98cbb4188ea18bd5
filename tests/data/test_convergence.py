"""One policy for every code: unconverged frames are left out, counted and named."""

import pytest

from nnff.data.reading import read_frames
from nnff.errors import InputError

# The edits that make the SCF of the first frame fail.
FAILURES = [
    ("OUTCAR", {"60;": "2;", "-0.1000000E-06": "-0.1000000E-01"}),
    (
        "OUTCAR",
        {"1(   2)  ---------": "1(   2)\n--- aborting loop EDIFF was not reached"},
    ),
    ("vasprun.xml", {"> 60<": "> 2<", "-14.49999990": "-14.40000000"}),
    ("espresso.out", {"has been achieved in   5": "NOT achieved after 5"}),
    ("espresso.out", {"0.00000010 Ry": "0.00100000 Ry"}),  # scf_must_converge=.false.
    ("cp2k/md.log", {"SCF run converged in     5": "WARNING :: SCF run NOT converged"}),
    (
        "sample.castep",
        {
            "Final energy, E             =  -14.2": "*Warning* max. SCF cycles\n"
            "Final energy, E = -14.2"
        },
    ),
    (
        "gaussian.log",
        {
            " SCF Done:  E(RB3LYP) =  -0.53": " >>> Convergence criterion not met.\n"
            " SCF Done:  E(RB3LYP) =  -0.53"
        },
    ),
    ("sample.xyz", {"REF_energy=-14.5": "REF_energy=nan scf_converged=F"}),
]


@pytest.mark.parametrize(("name", "replacements"), FAILURES)
def test_unconverged_frame_is_left_out_and_named(read_edited, name, replacements):
    with pytest.warns(UserWarning, match="1 of 2 frames .* did not converge: frame 0"):
        dataset = read_edited(name, replacements)

    assert [frame.energy for frame in dataset] == pytest.approx([-14.25])
    assert dataset[0].source_location.endswith("frame 1")


@pytest.mark.parametrize(
    ("name", "replacements"),
    [
        ("OUTCAR", {"60;": "2;", "0.1E-04": "1e-9"}),
        ("vasprun.xml", {"> 60<": "> 1<", "0.00001000": "0.00000001"}),
        ("espresso.out", {"has been achieved in": "NOT achieved after"}),
        (
            "cp2k-energy.log",
            {"*** SCF run converged in": "Leaving inner SCF loop after"},
        ),
    ],
)
def test_file_without_converged_frame_is_refused(read_edited, name, replacements):
    with pytest.raises(InputError, match="no usable frame: the SCF did not converge"):
        read_edited(name, replacements)


@pytest.mark.parametrize(
    ("name", "replacements"),
    [
        ("OUTCAR", {"60;": "2;"}),  # on the last permitted iteration
        ("vasprun.xml", {"> 60<": "> 2<"}),
        ("cp2k/md.log", {"OPTIMIZATION\n": "OPTIMIZATION\n  Leaving inner SCF loop\n"}),
    ],
)
def test_late_convergence_is_accepted(read_edited, name, replacements):
    assert len(read_edited(name, replacements)) == 2


def test_failure_in_output_that_ase_reads_is_refused(samples):
    path = samples / "orca.out"
    path.write_text("* O   R   C   A *\n * SCF NOT CONVERGED AFTER 125 CYCLES *\n")
    with pytest.raises(InputError, match=r"did not converge \(line 2"):
        read_frames(path)
