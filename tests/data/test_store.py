"""Written frames are read back exactly, and large data stays on disk."""

import subprocess
import sys
import tracemalloc
from dataclasses import replace

import ase.io
import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnff.data import reading
from nnff.data.dataset import Dataset
from nnff.data.frames import Frame
from nnff.data.options import ReadOptions
from nnff.data.reading import read_frames
from nnff.data.writing import write_frames
from nnff.errors import InputError


def make_random_frame(seed, atom_count=None):
    rng = np.random.default_rng(seed)
    atom_count = atom_count or rng.integers(1, 6)
    pbc = rng.random(3) < 0.6
    return Frame(
        rng.integers(1, 119, atom_count),
        rng.normal(size=(atom_count, 3)) * 10.0 ** rng.integers(-9, 3),
        4 * np.eye(3) + rng.random((3, 3)),
        pbc,
        energy=1e4 * rng.normal() if seed % 2 else None,
        forces=rng.normal(size=(atom_count, 3)) if seed % 3 else None,
        stress=0.1 * rng.normal(size=6) if seed % 5 and pbc.any() else None,
        weight=float(rng.choice([0, 1, 0.3])),
    )


def assert_same_frame(actual, expected):
    for name in vars(actual).keys() - {"source_location", "metadata"}:
        assert np.array_equal(getattr(actual, name), getattr(expected, name)), name


NAMES = st.text() | st.sampled_from(["007", "1e5", "T", "nan", "1 2", "_JSON 1", " "])


@pytest.mark.parametrize("name", ["a.h5", "a.xyz", "a.EXTXYZ.GZ", "a.xyz.bz2"])
@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 10**6), NAMES), min_size=1, max_size=4))
def test_round_trip_is_lossless(tmp_path_factory, name, cases):
    frames = [
        replace(make_random_frame(seed), config_type=text) for seed, text in cases
    ]
    path = tmp_path_factory.mktemp("frames") / name
    write_frames(iter(frames), path)

    data = read_frames(path, labelled=False)

    for actual, frame in zip(data, frames, strict=True):
        assert_same_frame(actual, frame)
    assert data.compute_digest() == Dataset(frames).compute_digest()
    assert data.coverage == Dataset(frames).coverage
    assert data.elements == tuple(np.unique(np.hstack([f.numbers for f in frames])))
    if name == "a.xyz":
        assert ase.io.read(path, 0).info.get("config_type", "") == cases[0][1]


@pytest.mark.parametrize(
    "change", [{"energy": None}, {"energy": 0.0}, {"weight": 2.0}, {"config_type": "a"}]
)
def test_digest_depends_on_every_label(change):
    frame = make_random_frame(1)
    assert (
        Dataset([frame]).compute_digest()
        != Dataset([replace(frame, **change)]).compute_digest()
    )


@pytest.fixture
def store(tmp_path):
    write_frames(map(make_random_frame, range(30)), tmp_path / "frames.h5")
    return tmp_path / "frames.h5"


def test_stores_and_files_are_concatenated(store):
    xyz = store.with_suffix(".xyz")
    write_frames([make_random_frame(31)], xyz)
    data = read_frames([store, xyz, store])

    for index, seed in ((0, 0), (29, 29), (30, 31), (np.int64(31), 0), (-1, 29)):
        assert_same_frame(data[index], make_random_frame(seed))
    assert [frame.source_location for frame in data[29:31]] == [
        f"{store}, frame 29",
        f"{xyz}, frame 0",
    ]
    with pytest.raises(IndexError):
        data[61]
    assert read_frames(store, ReadOptions(stress_key="none")).coverage["stress"] == 0


def test_modified_value_fails_checksum(store):
    with h5py.File(store, "r+") as file:
        file["frames"][7, 12] += 1e-9
    with pytest.raises(InputError, match="frame 7: damaged"):
        list(read_frames(store))


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("version", 3, "Upgrade"),
        ("format", "other", "neither a store"),
        ("elements", [1], "damaged"),
    ],
)
def test_newer_foreign_or_damaged_file_is_refused(store, attribute, value, message):
    with h5py.File(store, "r+") as file:
        file.attrs[attribute] = value
    with pytest.raises(InputError, match=message):
        read_frames(store)


def test_truncated_store_is_refused(store):
    store.write_bytes(store.read_bytes()[:-100])
    with pytest.raises(InputError, match="truncated"):
        read_frames(store)


@pytest.mark.parametrize("name", ["a.h5", "a.xyz"])
def test_failed_write_keeps_existing_file(tmp_path, name):
    def yield_then_fail():
        yield make_random_frame(2)
        raise InputError("a bad frame")

    write_frames([make_random_frame(1)], tmp_path / name)
    for frames in (yield_then_fail(), []):
        with pytest.raises(InputError):
            write_frames(frames, tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert_same_frame(read_frames(tmp_path / name)[0], make_random_frame(1))


def test_full_disk_gives_one_message(store):
    code = f"""
import resource
from nnff.data.reading import read_frames
from nnff.data.writing import write_frames
from nnff.errors import InputError
frames = 100 * list(read_frames({str(store)!r}))
for limit in (100, 3000, 50_000, 600_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        write_frames(frames, {str(store)!r})
    except InputError as error:
        print(error)
"""
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("cannot be written") == 4
    assert len(read_frames(store)) == 30


def test_frames_beyond_memory_budget_go_to_disk(tmp_path, monkeypatch):
    path = tmp_path / "large.xyz"
    write_frames((make_random_frame(seed, 40) for seed in range(300)), path)
    digest = read_frames(path).compute_digest()
    monkeypatch.setattr(reading, "MEMORY_BUDGET", 10_000)

    tracemalloc.start()
    data = read_frames(path)
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert retained_bytes < 300 * 40 * 24  # less than the positions alone
    assert data.compute_digest() == digest
    assert data[299].source_location == f"{path}, frame 299"
