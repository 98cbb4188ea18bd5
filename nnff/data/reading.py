"""Reading files, directories and `ase.Atoms` into one validated data set."""

import os
import warnings
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from ase import Atoms

from nnff.data.checks import check_frame_count
from nnff.data.dataset import Dataset
from nnff.data.elements import parse_elements_option
from nnff.data.frames import Frame
from nnff.data.options import ReadOptions
from nnff.data.policy import ElectronicStateCheck, filter_frames, make_no_labels_error
from nnff.data.readers import n2p2, nnff_store
from nnff.data.readers.ase_formats import read_atoms
from nnff.data.readers.detection import detect_reader, get_reader
from nnff.data.readers.interface import FormatReader
from nnff.data.readers.text import translate_io_errors
from nnff.data.source import LabelRequest, ReadLog, ReadResult, Source
from nnff.data.store import Store
from nnff.data.units import Units, parse_units_option
from nnff.errors import InputError
from nnff.storage.files import PathLike

Sources = PathLike | Atoms | Dataset | Iterable[PathLike | Atoms | Frame]
Part = list[Frame] | Store

MEMORY_BUDGET = 64 * 2**20  # bytes of frames; a larger part goes to a temporary store
_FRAME_OVERHEAD_BYTES = 1500  # of Python's objects
_BYTES_PER_ATOM = 56  # atomic number, position and force
_DEFAULT_OPTIONS = ReadOptions()


def read_frames(
    sources: Sources,
    options: ReadOptions = _DEFAULT_OPTIONS,
    *,
    labelled: bool = True,
    strict: bool = False,
) -> Dataset:
    """Read `sources` in order, in eV and Å, and warn of all that is left out.

    With `labelled`, a source without any label is an error. With `labelled` or
    `strict`, so are ambiguous labels; otherwise they are left out.
    """
    labels = LabelRequest(options, required=labelled, strict=labelled or strict)
    builder = _DatasetBuilder(options, labels)
    if isinstance(sources, Dataset):
        builder.check_options_apply_to_frames()
        if not labels.disabled:
            return sources
        parts = [builder.read_frames(sources)]
        return Dataset(*parts, notes=sources.notes, warnings=sources.warnings)

    is_single = isinstance(sources, str | bytes | Atoms)
    items: Any = (
        sources if isinstance(sources, Iterable) and not is_single else [sources]
    )
    parts = []
    for item_type, group in groupby(items, _get_item_type):
        if item_type is Atoms:
            parts.append(builder.read_atoms(group))
        elif item_type is Frame:
            builder.check_options_apply_to_frames()
            parts.append(builder.read_frames(group))
        else:
            parts += builder.read_paths([Path(path) for path in group])
    if not parts:
        raise InputError("No data was given. Name a file, or pass a list of Atoms.")
    check_frame_count(sum(map(len, parts)), "the data")

    log = builder.log
    dataset = Dataset(
        *parts, notes=log.list_notes(), warnings=log.list_warnings(labels)
    )
    for message in dataset.warnings:
        warnings.warn(message, stacklevel=2)
    return dataset


class _DatasetBuilder:
    """Reads the parts of one data set."""

    def __init__(self, options: ReadOptions, labels: LabelRequest) -> None:
        self.options = options
        self.labels = labels
        self.log = ReadLog()
        self._state_check = ElectronicStateCheck()
        self._units = (
            None if options.units is None else parse_units_option(options.units)
        )
        self._are_units_applied = False  # to a format that does not fix its units
        self._reader = None if options.format is None else get_reader(options.format)
        if options.elements is not None:
            parse_elements_option(options.elements)

    def check_options_apply_to_frames(self) -> None:
        """Frames are in eV and Å with their labels chosen, so only `none` applies."""
        inapplicable = [
            f"{quantity}_key={key!r}"
            for quantity, key in self.labels.keys.items()
            if key.lower() != quantity
        ]
        if self._units is not None and not self._units.is_identity:
            inapplicable.append(f"units={self.options.units!r}")
        if inapplicable:
            raise InputError(
                f"{inapplicable[0]} cannot apply to frames that were already read. "
                "Pass it only where the file is read."
            )

    def read_frames(self, frames: Iterable[Frame]) -> Part:
        source = Source("the list of frames", self.options, self.labels, self.log)
        return _collect_frames(filter_frames(frames, source))

    def read_atoms(self, structures: Iterable[Atoms]) -> Part:
        source = self._create_source("the list of Atoms", not self._are_units_applied)
        if self._reader:
            source.add_warning("--format applies only to files.")
        return _collect_frames(
            self._apply_policy(read_atoms(structures, source), source)
        )

    def read_paths(self, paths: list[Path]) -> Iterator[Part]:
        readers = [self._reader or detect_reader(path) for path in paths]
        # n2p2 files need --units, so beside them other files keep their usual units.
        has_n2p2 = n2p2.READER in readers
        self._are_units_applied |= any(reader.accepts_units for reader in readers)
        jobs = []
        for path, reader in zip(paths, readers, strict=True):
            if has_n2p2:
                accepts_units = reader is n2p2.READER
            elif self._are_units_applied:
                accepts_units = reader.accepts_units
            else:
                accepts_units = reader.has_default_units
            jobs.append((reader, self._create_source(str(path), accepts_units)))

        for is_store, group in groupby(jobs, lambda job: job[0] is nnff_store.READER):
            if is_store and not self.labels.disabled:
                yield from (self._open_store(source) for _, source in group)
            else:
                yield _collect_frames(
                    chain.from_iterable(self._read_path(*job) for job in group)
                )

    def _create_source(self, name: str, accepts_units: bool) -> Source:
        units: Units | None = self._units if accepts_units else None
        source = Source(name, self.options, self.labels, self.log, units)
        if not accepts_units and self._units and not self._units.is_identity:
            source.add_warning("read in its format's units; --units is not applied.")
        return source

    def _read_path(self, reader: FormatReader, source: Source) -> Iterator[Frame]:
        with translate_io_errors(source.path):
            yield from self._apply_policy(reader.read_frames(source), source)

    def _apply_policy(
        self, results: Iterable[ReadResult], source: Source
    ) -> Iterator[Frame]:
        return self._state_check.check_frames(filter_frames(results, source), source)

    def _open_store(self, source: Source) -> Store:
        store = Store.open(source.path)
        if self.labels.required and not any(store.coverage.values()):
            raise make_no_labels_error(source.name)
        return store


def _get_item_type(item: object) -> type:
    if isinstance(item, str | os.PathLike):
        return Path
    for item_type in (Atoms, Frame):
        if isinstance(item, item_type):
            return item_type
    raise InputError(
        f"Data is given as paths or ase.Atoms, not as {type(item).__name__}."
    )


def _collect_frames(frames: Iterable[Frame]) -> Part:
    """Keep `frames` in memory if they fit `MEMORY_BUDGET`, and on disk otherwise."""
    stream = _limit_frame_count(frames)
    collected: list[Frame] = []
    byte_count = 0
    for frame in stream:
        collected.append(frame)
        byte_count += _FRAME_OVERHEAD_BYTES + _BYTES_PER_ATOM * len(frame.numbers)
        byte_count += frame.metadata.nbytes
        if byte_count > MEMORY_BUDGET:
            return Store.create_temporary(chain(_drain_list(collected), stream))
    return collected


def _limit_frame_count(frames: Iterable[Frame]) -> Iterator[Frame]:
    for frame_count, frame in enumerate(frames, start=1):
        check_frame_count(frame_count, frame.source_location)
        yield frame


def _drain_list(frames: list[Frame]) -> Iterator[Frame]:
    """Yield the frames in order, and release each from the list."""
    frames.reverse()
    while frames:
        yield frames.pop()
