"""The HDF5 container: round trips, damage, and access without locks."""

import fcntl

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nnff.errors import InputError
from nnff.storage import container
from nnff.storage.container import (
    FORMAT_VERSION,
    get_file_type,
    load_arrays,
    read_versioned_tree,
    write_container,
)

MATRIX = np.random.default_rng(0).normal(size=(300, 20))
TREE = {"name": "Å", "none": None, "block": {"matrix": MATRIX, "sizes": [1, 2]}}


@pytest.fixture
def path(tmp_path):
    write_container(tmp_path / "file.h5", "covariance", TREE)
    return tmp_path / "file.h5"


def read_matrix(path):
    return read_versioned_tree(path, "covariance").tree["block"]["matrix"]


def test_tree_round_trips(path):
    tree, version = read_versioned_tree(path, "covariance")

    assert_array_equal(tree["block"].pop("matrix"), MATRIX)
    assert tree == TREE | {"block": {"sizes": [1, 2]}}
    assert (version, get_file_type(path)) == (FORMAT_VERSION, "covariance")


def test_large_array_stays_on_disk_and_can_be_copied_over_its_file(path, monkeypatch):
    monkeypatch.setattr(container, "MAX_SLICE_BYTES", 1000)
    tree = read_versioned_tree(path, "covariance").tree
    assert isinstance(tree["block"]["matrix"], h5py.Dataset)

    write_container(path, "covariance", tree | {"name": "copy"})

    copy = load_arrays(read_versioned_tree(path, "covariance").tree)
    assert copy["name"] == "copy" and isinstance(copy["block"]["matrix"], np.ndarray)
    assert_array_equal(copy["block"]["matrix"], MATRIX)


def test_zeroed_disk_blocks_are_detected(path):
    content = path.read_bytes()
    path.write_bytes(content.replace(MATRIX.tobytes(), bytes(MATRIX.nbytes)))

    with pytest.raises(InputError, match=r"damaged.*checksum"):
        read_matrix(path)


def test_flipped_bit_or_truncation_is_refused_or_harmless(path):
    content, rng, refusal_count = path.read_bytes(), np.random.default_rng(0), 0
    for trial in range(60):
        damaged = bytearray(content)
        # Every other trial aims at the headers, which are a small part of the file.
        damaged[rng.integers(len(content) if trial % 2 else 1024)] ^= 1 << trial % 8
        length = rng.integers(len(content)) if trial % 6 == 0 else len(content)
        path.write_bytes(damaged[:length])
        try:
            assert_array_equal(read_matrix(path), MATRIX)
        except InputError:
            refusal_count += 1
    assert refusal_count > 40


def test_file_is_read_while_h5py_has_it_open(path):
    with h5py.File(path, "r"):
        assert_array_equal(read_matrix(path), MATRIX)


def test_file_is_read_without_taking_a_lock(path):
    with path.open("rb") as stream:
        fcntl.flock(stream, fcntl.LOCK_EX)
        assert_array_equal(read_matrix(path), MATRIX)


def test_newer_version_and_other_type_are_refused(path):
    with pytest.raises(InputError, match="not an nnff model, but an nnff covariance"):
        read_versioned_tree(path, "model")
    with h5py.File(path, "r+") as file:
        file.attrs["version"] = FORMAT_VERSION + 1
    with pytest.raises(InputError, match=r"newer nnff.*Upgrade"):
        read_matrix(path)
