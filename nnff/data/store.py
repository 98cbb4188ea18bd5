"""The HDF5 store: frames as plain arrays, read one at a time.

    index   (frames, 4)  int64    atom count, bytes of text, labels present, CRC-32
    frames  (frames, 20) float64  cell 9, pbc 3, energy, stress 6, weight
    atoms   (atoms, 7)   float64  atomic number, position 3, force 3
    text    (bytes,)     uint8    per frame, JSON: [location, config_type, metadata]

In format version 1 a frame's text is its location, a zero byte and its config_type.
A frame takes three short reads. Of the index, 29 bytes per frame stay in memory.
"""

import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import h5py
import numpy as np

from nnff.data.checks import MAX_ATOMS, check_frame_count
from nnff.data.frames import LABELS, Frame
from nnff.data.metadata import Metadata
from nnff.errors import InputError
from nnff.storage.container import (
    compute_checksum,
    create_container,
    create_temporary_container,
    get_array,
    get_format_version,
    open_container,
    translate_read_errors,
)
from nnff.storage.files import PathLike

FILE_TYPE = "frames"
_BATCH_BYTES = 2**22
_TEMPORARY_NAME = "the temporary store"


class _TableLayout(NamedTuple):
    row_shape: tuple[int, ...]
    dtype: str
    chunk_rows: int


_TABLES = {
    "index": _TableLayout((4,), "<i8", 2**7),
    "frames": _TableLayout((20,), "<f8", 2**7),
    "atoms": _TableLayout((7,), "<f8", 2**9),
    "text": _TableLayout((), "u1", 2**15),
}
# The columns of the tables `index`, `frames` and `atoms`.
_ATOM_COUNT, _TEXT_BYTES, _LABEL_BITS, _CHECKSUM = range(4)
_CELL, _PBC, _ENERGY, _STRESS, _WEIGHT = slice(9), slice(9, 12), 12, slice(13, 19), 19
_NUMBER, _POSITION, _FORCE = 0, slice(1, 4), slice(4, 7)
_BITS = {label: 1 << bit for bit, label in enumerate(LABELS)}


class FrameRows(NamedTuple):
    frame: np.ndarray  # (20,) its row of the table `frames`
    atoms: np.ndarray  # (atom_count, 7)
    label_bits: int


class Store:
    """An open store. Each frame is verified against its checksum as it is read."""

    def __init__(self, file: h5py.File, name: str) -> None:
        self._file = file  # kept open
        self._name = name
        with translate_read_errors(name, FILE_TYPE):
            self._version = get_format_version(file)
            self._tables = {name: _open_table(file, name) for name in _TABLES}
            check_frame_count(len(self._tables["index"]), name)
            index = self._tables["index"][:]
            elements = np.asarray(file.attrs["elements"], dtype="<i8")
            if compute_checksum(index, elements) != file.attrs["checksum"]:
                raise ValueError("the checksum of the index does not match")
            _check_table_lengths(self._tables, index)
        self.elements = tuple(elements.tolist())
        self.sizes = index[:, _ATOM_COUNT].copy()
        lengths = index[:, [_ATOM_COUNT, _TEXT_BYTES]]
        self._offsets = np.cumsum(np.vstack([[0, 0], lengths]), axis=0)
        self._label_bits = index[:, _LABEL_BITS].astype(np.uint8)
        self._checksums = index[:, _CHECKSUM].astype(np.uint32)
        self.coverage = {
            label: int(np.count_nonzero(self._label_bits & bit))
            for label, bit in _BITS.items()
        }

    @classmethod
    def open(cls, path: PathLike) -> "Store":
        return cls(open_container(path, FILE_TYPE), str(path))

    @classmethod
    def create_temporary(cls, frames: Iterable[Frame]) -> "Store":
        """Keep `frames`, with their source locations, in a file that has no name."""
        try:
            file = create_temporary_container(FILE_TYPE)
            _write_tables(file, frames)
        except OSError as error:
            raise InputError(
                f"{tempfile.gettempdir()}: no space for the frames that do not fit in "
                "memory. Set TMPDIR to a larger disk, or use nnff convert -o DATA.h5."
            ) from error
        return cls(file, _TEMPORARY_NAME)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> Frame:
        source_location = f"{self._name}, frame {index}"
        offsets = self._offsets[index : index + 2].tolist()
        (atom_start, text_start), (atom_stop, text_stop) = offsets
        with translate_read_errors(source_location, FILE_TYPE):
            row = self._tables["frames"][index]
            atoms = self._tables["atoms"][atom_start:atom_stop]
            text = self._tables["text"][text_start:text_stop]
            if compute_checksum(row, atoms, text) != self._checksums[index]:
                raise ValueError("the checksum of the frame does not match")
        if self._version == 1:
            origin, _, config_type = text.tobytes().decode().partition("\0")
            metadata = ""
        else:
            origin, config_type, metadata = json.loads(text.tobytes())
        return replace(
            decode_rows(row, atoms, int(self._label_bits[index])),
            config_type=config_type,
            source_location=origin
            if self._name == _TEMPORARY_NAME
            else source_location,
            metadata=Metadata.from_json(metadata),
        )


def write_store(frames: Iterable[Frame], path: PathLike) -> None:
    with create_container(path, FILE_TYPE) as file:
        _write_tables(file, frames)


def _write_tables(file: h5py.File, frames: Iterable[Frame]) -> None:
    """Write all `frames`. A failure closes `file`, and a full disk is an OSError."""
    try:
        for name, (row_shape, dtype, chunk_rows) in _TABLES.items():
            file.create_dataset(
                name,
                (0, *row_shape),
                dtype,
                maxshape=(None, *row_shape),
                chunks=(chunk_rows, *row_shape),
            )
        elements: set[int] = set()
        for batch in _iterate_batches(frames):
            for name, rows in batch.items():
                table = file[name]
                table.resize(len(table) + len(rows), axis=0)
                table[len(table) - len(rows) :] = rows
            elements.update(np.unique(batch["atoms"][:, _NUMBER]).astype(int).tolist())
        file.attrs["elements"] = numbers = np.array(sorted(elements), dtype="<i8")
        file.attrs["checksum"] = compute_checksum(file["index"][:], numbers)
        try:
            file.flush()
        except RuntimeError as error:
            raise OSError("the disk may be full") from error
    except BaseException:
        with suppress(OSError, RuntimeError):
            file.close()
        raise


def _iterate_batches(frames: Iterable[Frame]) -> Iterator[dict[str, np.ndarray]]:
    """Yield the rows of each table, about `_BATCH_BYTES` at a time."""
    pending: list[dict[str, np.ndarray]] = []
    byte_count = 0

    def concatenate_pending() -> dict[str, np.ndarray]:
        return {
            name: np.concatenate([rows[name] for rows in pending]) for name in _TABLES
        }

    for frame in frames:
        pending.append(_encode_frame(frame))
        byte_count += sum(rows.nbytes + 200 for rows in pending[-1].values())
        if byte_count > _BATCH_BYTES:
            yield concatenate_pending()
            pending, byte_count = [], 0
    if pending:
        yield concatenate_pending()


def encode_rows(frame: Frame) -> FrameRows:
    """Return the numbers of `frame`. A missing label is NaN."""
    row = np.full(20, np.nan, dtype="<f8")
    row[_CELL], row[_PBC], row[_WEIGHT] = frame.cell.ravel(), frame.pbc, frame.weight
    atoms = np.full((len(frame.numbers), 7), np.nan, dtype="<f8")
    atoms[:, _NUMBER], atoms[:, _POSITION] = frame.numbers, frame.positions
    labels = frame.get_labels()
    row[_ENERGY] = labels.get("energy", np.nan)
    row[_STRESS] = labels.get("stress", np.nan)
    atoms[:, _FORCE] = labels.get("forces", np.nan)
    return FrameRows(row, atoms, sum(_BITS[label] for label in labels))


def decode_rows(row: np.ndarray, atoms: np.ndarray, label_bits: int) -> Frame:
    return Frame(
        numbers=atoms[:, _NUMBER].astype(np.int64),
        positions=atoms[:, _POSITION].copy(),
        cell=row[_CELL].reshape(3, 3),
        pbc=row[_PBC].astype(bool),
        energy=float(row[_ENERGY]) if label_bits & _BITS["energy"] else None,
        forces=atoms[:, _FORCE].copy() if label_bits & _BITS["forces"] else None,
        stress=row[_STRESS] if label_bits & _BITS["stress"] else None,
        weight=float(row[_WEIGHT]),
    )


def _encode_frame(frame: Frame) -> dict[str, np.ndarray]:
    """Return the rows that `frame` adds to each table."""
    row, atoms, bits = encode_rows(frame)
    fields = [frame.source_location, frame.config_type, frame.metadata.to_json()]
    text = np.frombuffer(json.dumps(fields).encode(), dtype=np.uint8)
    index_row = [len(atoms), len(text), bits, compute_checksum(row, atoms, text)]
    index = np.array([index_row], dtype="<i8")
    return {"index": index, "frames": row[None], "atoms": atoms, "text": text}


def _open_table(file: h5py.File, name: str) -> h5py.Dataset:
    table = get_array(file, name)
    row_shape, dtype, _ = _TABLES[name]
    if table.shape[1:] != row_shape or table.dtype != dtype:
        raise ValueError(f"{name} is {table.dtype} of shape {table.shape}")
    return table


def _check_table_lengths(tables: dict[str, h5py.Dataset], index: np.ndarray) -> None:
    atom_counts = index[:, _ATOM_COUNT]
    expected = [len(index), int(atom_counts.sum()), int(index[:, _TEXT_BYTES].sum())]
    actual = [len(tables[name]) for name in ("frames", "atoms", "text")]
    if actual != expected:
        raise ValueError(f"its tables have {actual} rows; expected {expected}")
    if not 1 <= atom_counts.min() <= atom_counts.max() <= MAX_ATOMS:
        raise ValueError(f"a frame holds from 1 to {MAX_ATOMS:,} atoms")
