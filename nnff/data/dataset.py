"""A read-only sequence of frames, in memory or on disk."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import overload

import numpy as np

from nnff.data.frames import LABELS, Frame
from nnff.data.store import Store


class Dataset(Sequence[Frame]):
    """The concatenation of parts, each a list in memory or a store on disk."""

    sizes: np.ndarray  # (frame_count,) atom counts
    elements: tuple[int, ...]  # atomic numbers, ascending
    coverage: dict[str, int]  # label -> number of frames that have it
    notes: tuple[str, ...]  # how the sources were read: keys, units
    warnings: tuple[str, ...]  # what was left out or looks wrong

    def __init__(
        self,
        *parts: Sequence[Frame] | Store,
        notes: Iterable[str] = (),
        warnings: Iterable[str] = (),
    ) -> None:
        self._parts = parts
        self._offsets = np.cumsum([0, *map(len, parts)])
        self._digest = ""
        self.notes = tuple(notes)
        self.warnings = tuple(warnings)
        self.coverage = dict.fromkeys(LABELS, 0)
        sizes = [np.zeros(0, dtype=np.int64)]
        elements: set[int] = set()
        for part in parts:
            if isinstance(part, Store):
                sizes.append(part.sizes)
                elements.update(part.elements)
                for label in LABELS:
                    self.coverage[label] += part.coverage[label]
                continue
            sizes.append(np.array([len(f.numbers) for f in part], dtype=np.int64))
            for frame in part:
                elements.update(frame.numbers.tolist())
                for label in LABELS:
                    self.coverage[label] += getattr(frame, label) is not None
        self.sizes = np.concatenate(sizes)
        self.elements = tuple(sorted(elements))

    def __len__(self) -> int:
        return len(self.sizes)

    @overload
    def __getitem__(self, index: int) -> Frame: ...
    @overload
    def __getitem__(self, index: slice) -> list[Frame]: ...
    def __getitem__(self, index: int | slice) -> Frame | list[Frame]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        index = range(len(self))[index]
        part_index = int(self._offsets.searchsorted(index, side="right")) - 1
        return self._parts[part_index][index - int(self._offsets[part_index])]

    def __iter__(self) -> Iterator[Frame]:
        for part in self._parts:
            for index in range(len(part)):
                yield part[index]

    def compute_digest(self) -> str:
        """Hash the frames in order. Paths, formats and metadata do not affect it."""
        if not self._digest:
            content = hashlib.sha256()
            for frame in self:
                content.update(frame.pack_structure() + frame.pack_labels())
            self._digest = content.hexdigest()
        return self._digest
