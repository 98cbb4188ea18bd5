"""Every text format, on made-up outputs that encode the same two frames."""

import gzip
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from nnff.data.options import ReadOptions
from nnff.data.readers import log_parser
from nnff.data.reading import read_frames
from nnff.errors import InputError

CELL = np.array([[4, 0, 0], [1, 5, 0], [0.5, 0.25, 6]])
FORCES = np.array([[0.5, -0.25, 0.125], [-0.5, 0.25, -0.125]])
STRESS = np.arange(1, 7) / 1000
EXPECTED_FRAMES = [
    {
        "cell": CELL,
        "positions": [[0.1, 0.2, 0.3], [1.0, 0.4, 0.5]],
        "energy": -14.5,
        "forces": FORCES,
        "stress": STRESS,
    },
    {
        "cell": 1.02 * CELL,
        "positions": [[0.1, 0.2, 0.3], [1.1, 0.5, 0.4]],
        "energy": -14.25,
        "forces": 2 * FORCES,
        "stress": 2 * STRESS,
    },
]
# File name -> format, frame count, and the fields that the format lacks.
SAMPLES = {
    "sample.xyz": ("extxyz", 2, ()),
    "OUTCAR": ("vasp-out", 2, ()),
    "vasprun.xml": ("vasp-xml", 2, ()),
    "espresso.out": ("espresso-out", 2, ()),
    "cp2k/md.log": ("cp2k", 2, ()),
    "cp2k-energy.log": ("cp2k", 1, ()),
    "sample.castep": ("castep", 2, ()),
    "gaussian.log": ("gaussian-out", 2, ("cell", "stress")),
    "sample.cfg": ("mlip", 2, ()),
    "input.data": ("n2p2", 2, ("stress",)),
    "MOVEMENT": ("pwmat", 2, ()),
    "sample.dump": ("lammps-dump", 2, ("energy", "stress")),
    "aenet.xsf": ("aenet", 1, ("stress",)),
    "fitsnap.json": ("fitsnap", 2, ()),
}
OPTIONS = ReadOptions(elements="O,H", units="eV,angstrom")
TOLERANCE = 1e-5  # the files round fractional coordinates to six decimals


def assert_expected_values(frame, frame_index, missing_fields=()):
    assert frame.numbers.tolist() == [8, 1]
    assert frame.pbc.tolist() == ["cell" not in missing_fields] * 3
    for name, expected in EXPECTED_FRAMES[frame_index].items():
        actual = getattr(frame, name)
        if name in missing_fields:
            assert actual is None or not actual.any()
        else:
            assert_allclose(actual, expected, atol=TOLERANCE, err_msg=name)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SAMPLES)
def test_sample_has_expected_values(samples, name):
    _, frame_count, missing_fields = SAMPLES[name]

    dataset = read_frames(samples / name, OPTIONS)

    assert len(dataset) == frame_count
    for index, frame in enumerate(dataset):
        assert_expected_values(frame, index, missing_fields)
        assert frame.source_location == f"{samples / name}, frame {index}"


@pytest.mark.parametrize("name", SAMPLES)
def test_name_compression_and_line_ends_do_not_matter(samples, name):
    path = (samples / name).with_name("mysql été [1] @2.gz")
    text = (samples / name).read_text().replace("\n", "\r\n") + "\r\n\r\n"
    path.write_bytes(gzip.compress(text.encode("utf-8-sig")))
    expected = read_frames(samples / name, OPTIONS).compute_digest()

    assert read_frames(path, OPTIONS).compute_digest() == expected
    named_format = OPTIONS.with_values(format=SAMPLES[name][0].upper())
    assert read_frames(path, named_format).compute_digest() == expected


@pytest.mark.parametrize("name", SAMPLES)
def test_final_newline_does_not_matter(samples, name):
    expected = read_frames(samples / name, OPTIONS).compute_digest()
    for path in filter(Path.is_file, samples.rglob("*")):
        path.write_text(path.read_text().rstrip())
    assert read_frames(samples / name, OPTIONS).compute_digest() == expected


@pytest.mark.parametrize("name", SAMPLES)
def test_truncated_file_never_gives_wrong_value(samples, name):
    path = samples / name
    text = path.read_text()
    for length in range(1, len(text), 23):
        path.write_text(text[:length])
        try:
            with warnings.catch_warnings(action="ignore"):
                dataset = read_frames(path, OPTIONS)
        except InputError:
            continue
        for index, frame in enumerate(dataset):
            absent = {"energy", "forces", "stress"} - frame.get_labels().keys()
            assert_expected_values(frame, index, {*absent, *SAMPLES[name][2]})


@pytest.mark.parametrize(
    ("name", "last_text"),
    [
        ("OUTCAR", "1.10000"),
        ("vasprun.xml", "4.08000000"),
        ("espresso.out", "estimated scf accuracy"),
        ("cp2k/md.log", "SCF run converged"),
        ("sample.castep", "Final energy"),
        ("gaussian.log", "Forces (Hartrees"),
        ("MOVEMENT", "Force ("),
        ("sample.dump", "1 1 0"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*lacks the positions")
def test_killed_run_keeps_complete_steps(samples, name, last_text):
    text = (samples / name).read_text()
    (samples / name).write_text(text[: text.rindex(last_text)])

    with pytest.warns(UserWarning, match="left out, because .*cut off"):
        dataset = read_frames(samples / name, OPTIONS)

    assert len(dataset) == 1
    assert_expected_values(dataset[0], 0, SAMPLES[name][2])


@pytest.mark.parametrize("name", ["OUTCAR", "espresso.out", "sample.castep"])
def test_appended_runs_are_all_read(samples, name):
    (samples / name).write_text(2 * (samples / name).read_text())
    for index, frame in zip([0, 1, 0, 1], read_frames(samples / name), strict=True):
        assert_expected_values(frame, index)


def test_format_option_overrides_detection(samples):
    path = samples / "plain.txt"
    path.write_text("1\nenergy=-1.5\nH 0 0 0\n")
    assert read_frames(path, ReadOptions(format="xyz"))[0].energy == -1.5
    with pytest.raises(InputError, match="no frames"):
        read_frames(samples / "OUTCAR", ReadOptions(format="cp2k"))
    with pytest.raises(InputError, match=r"--format vasp6: .*vasp-out"):
        read_frames(path, ReadOptions(format="vasp6"))


@pytest.mark.parametrize("name", ["OUTCAR", "vasprun.xml", "gaussian.log"])
def test_internal_error_is_not_blamed_on_file(samples, name, monkeypatch):
    def raise_internal_error(*args, **kwargs):
        raise IndexError("a bug")

    monkeypatch.setattr(log_parser, "build_frame", raise_internal_error)
    with pytest.raises(IndexError):
        read_frames(samples / name)
