"""Exchange rows between ghost atoms and their owners. ML-IAP exchanges only forces.

Every rank must make each call, also with no atoms.
"""

import numpy as np
import torch
from torch import Tensor

from nnff.errors import InputError
from nnff.export.lammps_pair.c_library import LammpsLibrary


class AtomIdExchange:
    """Matches ghosts to owners by atom ID. Rows are the owners', then the ghosts'.

    Rank `atom_id % rank_count` is told who owns an atom, and answers queries for it,
    so that no rank holds a table of all atoms.
    """

    def __init__(
        self, library: LammpsLibrary, owner_ids: np.ndarray, ghost_ids: np.ndarray
    ) -> None:
        registration = _Route(library, owner_ids % library.rank_count)
        query = _Route(library, ghost_ids % library.rank_count)
        known_ids, queried_ids = (
            registration.send_rows(owner_ids),
            query.send_rows(ghost_ids),
        )
        order = known_ids.argsort()
        sorted_ids = known_ids[order]
        is_valid = np.diff(sorted_ids).all() and np.isin(queried_ids, known_ids).all()
        if library.all_reduce_sum(np.array([int(not is_valid)]))[0]:
            raise InputError(
                "Atom IDs are missing or repeated, but nnff matches ghost atoms to "
                "their owners by ID. Use atom_modify id yes, and unique IDs."
            )
        entries = order[sorted_ids.searchsorted(queried_ids)]
        owner_rows = registration.send_rows(np.arange(len(owner_ids)))[entries]

        self._owner_count = len(owner_ids)
        self._route = _Route(
            library, query.send_replies(registration.source_ranks[entries])
        )
        self._owner_rows = torch.from_numpy(
            self._route.send_rows(query.send_replies(owner_rows))
        )

    def append_ghost_rows(self, owner_rows: Tensor) -> Tensor:
        requested = owner_rows.index_select(0, self._owner_rows)
        ghost_rows = torch.from_numpy(self._route.send_replies(requested.numpy()))
        return torch.cat([owner_rows, ghost_rows])

    def sum_ghost_rows(self, atom_rows: Tensor) -> Tensor:
        owner_rows, ghost_rows = atom_rows.tensor_split([self._owner_count])
        received = torch.from_numpy(self._route.send_rows(ghost_rows.numpy()))
        return owner_rows.index_add(0, self._owner_rows, received)


class _Route:
    """Sends row k of an array to rank `destination_ranks[k]`, and returns replies."""

    def __init__(self, library: LammpsLibrary, destination_ranks: np.ndarray) -> None:
        self._library = library
        self._order = destination_ranks.argsort(kind="stable")
        self._send_counts = np.bincount(destination_ranks, minlength=library.rank_count)
        ones = np.ones_like(self._send_counts)
        self._receive_counts = library.all_to_all(self._send_counts, ones, ones)

    @property
    def source_ranks(self) -> np.ndarray:
        """The sender of each row that `send_rows` returns."""
        return np.arange(self._library.rank_count).repeat(self._receive_counts)

    def send_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows that this rank receives."""
        return self._library.all_to_all(
            rows[self._order], self._send_counts, self._receive_counts
        )

    def send_replies(self, rows: np.ndarray) -> np.ndarray:
        """Given a reply to each received row, return the reply to each sent row."""
        received = self._library.all_to_all(
            rows, self._receive_counts, self._send_counts
        )
        replies = np.empty_like(received)
        replies[self._order] = received
        return replies
