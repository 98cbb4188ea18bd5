"""Sparse matrices that have the same pattern, but other values, for every atom."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class CsrPattern:
    """Compressed sparse rows, whose values are looked up in a vector of entries."""

    row_offsets: np.ndarray  # (row_count + 1,) each row's first nonzero
    column_indices: np.ndarray  # (nonzero_count,)
    entry_indices: np.ndarray  # (nonzero_count,) into the atom's entries

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[tuple[int, int]]]) -> "CsrPattern":
        """Each row lists its (column index, entry index)."""
        nonzeros = np.array([nonzero for row in rows for nonzero in row], np.uint32)
        row_offsets = np.cumsum([0, *map(len, rows)]).astype(np.uint32)
        return cls(row_offsets, nonzeros[:, 0].copy(), nonzeros[:, 1].copy())

    @property
    def row_count(self) -> int:
        return len(self.row_offsets) - 1


def expand_offsets(offsets: np.ndarray) -> np.ndarray:
    """Return the group of each element, given each group's first element."""
    return np.arange(len(offsets) - 1).repeat(np.diff(offsets))
