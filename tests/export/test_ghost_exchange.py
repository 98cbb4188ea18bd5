"""The exchange by atom ID, with a thread for each rank in place of MPI."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from nnff.export.lammps_pair.ghost_exchange import AtomIdExchange


class ThreadLibrary:
    def __init__(self, rank, buffers, barrier):
        self.rank, self.rank_count = rank, len(buffers)
        self.buffers, self.barrier = buffers, barrier

    def gather_values(self, value):
        self.buffers[self.rank] = value
        self.barrier.wait()
        values = list(self.buffers)
        self.barrier.wait()
        return values

    def all_reduce_sum(self, values):
        return sum(self.gather_values(values))

    def all_to_all(self, rows, send_counts, receive_counts):
        sent = self.gather_values(np.split(rows, send_counts.cumsum()[:-1]))
        received = [parts[self.rank] for parts in sent]
        assert_array_equal(list(map(len, received)), receive_counts)
        return np.concatenate(received)


@pytest.mark.parametrize("rank_count", [2, 3, 7])
def test_ghosts_are_matched_to_their_owners(rank_count):
    rng = np.random.default_rng(rank_count)
    atom_ids = rng.choice(10**9, 40, replace=False)
    owner_ranks = rng.integers(1, rank_count, len(atom_ids))  # rank 0 has no atoms
    ghost_ids = [rng.choice(atom_ids, 20 * rank) for rank in range(rank_count)]
    buffers, barrier = [None] * rank_count, Barrier(rank_count, timeout=60)

    def exchange_rows(rank):
        owner_ids = atom_ids[owner_ranks == rank]
        library = ThreadLibrary(rank, buffers, barrier)
        exchange = AtomIdExchange(library, owner_ids, ghost_ids[rank])
        rows = exchange.append_ghost_rows(torch.from_numpy(owner_ids))
        return owner_ids, rows, exchange.sum_ghost_rows(torch.ones_like(rows))

    with ThreadPoolExecutor(rank_count) as pool:
        results = list(pool.map(exchange_rows, range(rank_count)))

    for rank, (owner_ids, rows, copy_counts) in enumerate(results):
        assert_array_equal(rows, np.concatenate([owner_ids, ghost_ids[rank]]))
        ghost_counts = (np.concatenate(ghost_ids) == owner_ids[:, None]).sum(axis=1)
        assert_array_equal(copy_counts, 1 + ghost_counts)
