"""The versioned HDF5 container of models, covariances, checkpoints and data sets.

The attributes `format` and `version` identify a file. Its datasets are plain numeric
arrays, so nothing is pickled. No file lock is taken, as many cluster file systems have
none; a file is never modified once it has its final name.

`write_container` and `read_versioned_tree` handle a tree of dicts: each array is a
dataset at its own path, and all other leaves are one JSON text. A data set is too large
to be read whole, so it uses `create_container` and `open_container` and lays out its
own tables.
"""

import json
import os
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import h5py
import numpy as np

from nnff.errors import InputError, translate_exceptions
from nnff.storage.files import PathLike, write_atomically

FORMAT_VERSION = 2
MAX_SLICE_BYTES = 16 << 20
MAX_EXPANSION_RATIO = 100  # of an array's size to its file's, against forged shapes
# From this version of HDF5's file format on, its own headers have checksums.
HDF5_VERSION = ("v110", "v110")

Tree = dict[str, Any]
Array: TypeAlias = np.ndarray | h5py.Dataset


class VersionedTree(NamedTuple):
    tree: Tree
    version: int


@contextmanager
def create_container(path: PathLike, file_type: str) -> Iterator[h5py.File]:
    """Yield a new file, which replaces `path` only once it is complete."""
    # Through a Python file object, a full disk is an OSError and no lock is taken.
    # A chunk cache would defer that error to a destructor, which crashes HDF5.
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("wb+") as stream,
        h5py.File(stream, "w", libver=HDF5_VERSION, rdcc_nbytes=0) as file,
    ):
        _write_header(file, file_type)
        yield file


def create_temporary_container(file_type: str) -> h5py.File:
    """Return an open file with no name, which no crash can leave on the disk."""
    descriptor, path = tempfile.mkstemp(prefix="nnff-", suffix=".h5")
    os.close(descriptor)
    try:
        file = h5py.File(path, "w", libver=HDF5_VERSION, rdcc_nbytes=0, locking=False)
    finally:
        Path(path).unlink()
    _write_header(file, file_type)
    return file


def open_container(path: PathLike, file_type: str) -> h5py.File:
    """Open a file of `file_type` whose version this nnff reads."""
    if not Path(path).is_file():
        raise InputError(f"{path}: no such file. Give the path of an nnff {file_type}.")
    with translate_read_errors(path, file_type), ExitStack() as cleanup:
        file = cleanup.enter_context(_open_read_only(path))
        if (actual_type := _get_declared_type(file)) != file_type:
            actual = f"an nnff {actual_type}" if actual_type else "another HDF5 file"
            raise InputError(f"{path}: not an nnff {file_type}, but {actual}.")
        if (version := get_format_version(file)) > FORMAT_VERSION:
            raise InputError(
                f"{path}: written by a newer nnff in format version {version}; this "
                f"nnff reads up to version {FORMAT_VERSION}. Upgrade nnff."
            )
        cleanup.pop_all()
    return file


def get_format_version(file: h5py.File) -> int:
    return int(file.attrs["version"])


def get_file_type(path: PathLike) -> str | None:
    """Return the type that `path` declares, or None if it is not a container."""
    try:
        with _open_read_only(path) as file:
            return _get_declared_type(file)
    except Exception:  # h5py has no exception class of its own
        return None


def get_array(file: h5py.File, name: str) -> h5py.Dataset:
    """Return the dataset `name`, which must be numeric and stored in `file` itself."""
    if not isinstance(file.get(name, getlink=True), h5py.HardLink):
        raise ValueError(f"it has no array {name}")
    array = file[name]
    if array.external or array.is_virtual or array.dtype.kind not in "fiu":
        raise ValueError(f"{name} is not a plain numeric array")
    if array.nbytes > MAX_EXPANSION_RATIO * file.id.get_filesize():
        raise ValueError(f"{name} declares {array.nbytes:,} bytes, more than the file")
    return array


def write_container(path: PathLike, file_type: str, tree: Tree) -> None:
    arrays: dict[str, Array] = {}
    text = json.dumps(_extract_arrays(tree, "", arrays))
    arrays["json"] = np.frombuffer(text.encode(), np.uint8)
    with create_container(path, file_type) as file:
        file.attrs["checksum"] = _compute_tree_checksum(arrays)
        for name, array in arrays.items():
            dataset = file.create_dataset(name, array.shape, array.dtype)
            for rows in iterate_row_slices(array):
                dataset[rows] = array[rows]


def read_versioned_tree(path: PathLike, file_type: str) -> VersionedTree:
    """Verify the checksum, and return the tree as its format version lays it out.

    A covariance can exceed one process's memory, so an array above `MAX_SLICE_BYTES`
    stays on disk as an `h5py.Dataset`. `load_arrays` reads those too.
    """
    with translate_read_errors(path, file_type), ExitStack() as cleanup:
        file = cleanup.enter_context(open_container(path, file_type))
        names: list[str] = []
        file.visit(names.append)
        arrays: dict[str, Array] = {}
        for name in names:
            if isinstance(file[name], h5py.Dataset):
                array = get_array(file, name)
                arrays[name] = array if array.nbytes > MAX_SLICE_BYTES else array[...]
        if _compute_tree_checksum(arrays) != file.attrs["checksum"]:
            raise ValueError("its checksum does not match")
        tree = json.loads(arrays.pop("json")[...].tobytes())
        for name, array in arrays.items():
            *parents, leaf = name.split("/")
            branch = tree
            for parent in parents:
                branch = branch[parent]
            branch[leaf] = array
        if any(isinstance(array, h5py.Dataset) for array in arrays.values()):
            cleanup.pop_all()  # the file closes when its last dataset is released
        return VersionedTree(tree, get_format_version(file))


def load_arrays(tree: Tree) -> Tree:
    """Return a copy of `tree` whose arrays are all in memory."""
    loaded = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            loaded[key] = load_arrays(value)
        else:
            loaded[key] = value[...] if isinstance(value, h5py.Dataset) else value
    return loaded


def iterate_row_slices(array: Array) -> Iterator[slice]:
    """Partition the first axis into slices of about `MAX_SLICE_BYTES`."""
    row_count = max(1, MAX_SLICE_BYTES * len(array) // max(1, array.nbytes))
    for start in range(0, len(array), row_count):
        yield slice(start, min(start + row_count, len(array)))


def compute_checksum(*arrays: np.ndarray, initial: int = 0) -> int:
    """Return the CRC-32 of the arrays' bytes.

    HDF5's Fletcher-32 filter is no substitute: a chunk that is overwritten with zeros,
    as an incomplete copy leaves it, has the valid checksum 0.
    """
    checksum = initial
    for array in arrays:
        checksum = zlib.crc32(array.ravel().data, checksum)
    return checksum


def translate_read_errors(
    path: PathLike, file_type: str
) -> AbstractContextManager[None]:
    return translate_exceptions(
        f"{path}: damaged, truncated or not an nnff {file_type}",
        "Copy the file again, or repeat the command that wrote it.",
    )


def _open_read_only(path: PathLike) -> h5py.File:
    # HDF5 refuses to open a file twice with one driver and different locking flags, and
    # the caller may have it open with h5py's defaults; hence not the default driver.
    # Without a chunk cache, a read fetches the rows asked for, not their whole chunk.
    return h5py.File(path, "r", driver="stdio", locking=False, rdcc_nbytes=0)


def _write_header(file: h5py.File, file_type: str) -> None:
    file.attrs["format"] = np.bytes_(f"nnff-{file_type}")
    file.attrs["version"] = FORMAT_VERSION


def _get_declared_type(file: h5py.File) -> str | None:
    declared = file.attrs.get("format")
    if isinstance(declared, bytes) and declared.startswith(b"nnff-"):
        return declared.decode().removeprefix("nnff-")
    return None


def _extract_arrays(branch: Tree, prefix: str, arrays: dict[str, Array]) -> Tree:
    """Add the arrays of `branch` to `arrays` by path, and return its other leaves."""
    remainder = {}
    for key, value in branch.items():
        if isinstance(value, Array):
            arrays[prefix + key] = value if value.ndim else value.reshape(1)
        elif isinstance(value, dict):
            remainder[key] = _extract_arrays(value, f"{prefix}{key}/", arrays)
        else:
            remainder[key] = value
    return remainder


def _compute_tree_checksum(arrays: dict[str, Array]) -> int:
    """Return the CRC-32 of every array's path, shape, dtype and bytes."""
    checksum = 0
    for name, array in sorted(arrays.items()):
        header = f"{name}{array.shape}{array.dtype.str}".encode()
        checksum = zlib.crc32(header, checksum)
        for rows in iterate_row_slices(array):
            checksum = compute_checksum(array[rows], initial=checksum)
    return checksum
