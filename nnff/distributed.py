"""The process group of a training run, and its collective operations.

Every rank runs the same loop on the same batches, and must call the collectives in the
same order. In a single process they return immediately.
"""

import atexit
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nnff.errors import InputError, RankError
from nnff.storage.container import iterate_row_slices


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1  # the number of ranks on this machine

    @property
    def is_root(self) -> bool:
        """Whether this is the rank that writes files and prints."""
        return self.rank == 0

    def keep_on_root(self, rows: Tensor, residuals: Tensor) -> tuple[Tensor, Tensor]:
        """Empty a replicated measurement on non-root ranks, so that it counts once."""
        if self.is_root:
            return rows, residuals
        return rows[:0], residuals[:0]

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum over the ranks, in place."""
        if self.world_size > 1:
            with _translate_communication_errors():
                dist.all_reduce(tensor)
        return tensor

    def reduce_to_root(self, tensor: Tensor) -> None:
        """Sum over the ranks into the root's `tensor`; the others become undefined."""
        if self.world_size > 1:
            with _translate_communication_errors():
                dist.reduce(tensor, 0)

    def all_reduce_max(self, *numbers: float) -> list[float]:
        """Return the maximum of each number over the ranks."""
        if self.world_size == 1:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.float64)
        with _translate_communication_errors():
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def all_reduce_any(self, condition: bool) -> bool:
        """Return whether `condition` is true on any rank."""
        return bool(self.all_reduce_max(condition)[0])

    def all_gather(self, value: Any) -> list[Any]:
        """Return every rank's `value`, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            with _translate_communication_errors():
                dist.all_gather_object(values, value)
        return values

    def exchange_columns(
        self, rows: Tensor, column_indices: Sequence[Tensor]
    ) -> Tensor:
        """Return columns `column_indices[rank]` of all ranks' `rows`, in rank order."""
        if self.world_size == 1:
            return rows
        row_counts = torch.zeros(self.world_size, dtype=torch.int64)
        row_counts[self.rank] = len(rows)
        column_count = len(column_indices[self.rank])
        received = rows.new_empty(
            int(self.all_reduce_sum(row_counts).sum()), column_count
        )
        sent = torch.cat(
            [rows.index_select(1, indices).flatten() for indices in column_indices]
        )
        receive_sizes = (row_counts * column_count).tolist()
        send_sizes = [len(rows) * len(indices) for indices in column_indices]
        with _translate_communication_errors():
            dist.all_to_all_single(received.view(-1), sent, receive_sizes, send_sizes)
        return received

    def all_gather_vector(self, values: Tensor) -> Tensor:
        """Concatenate every rank's `values`, in rank order."""
        if self.world_size == 1:
            return values
        column_indices = [values.new_zeros(1, dtype=torch.int64)] * self.world_size
        return self.exchange_columns(values[:, None], column_indices)[:, 0]

    def send_to_root(self, state: dict[str, Any], source_rank: int) -> dict[str, Any]:
        """Return `source_rank`'s scalars and arrays on the root, and `state` elsewhere.

        The root stores received arrays in a temporary file, because those of all ranks
        may exceed its memory. This needs no directory that the ranks share.
        """
        if source_rank == 0 or self.rank not in (0, source_rank):
            return state
        with _translate_communication_errors():
            if self.is_root:
                return _receive_state(source_rank)
            _send_state(state)
        return state


SINGLE_PROCESS = ProcessGroup()


def init_process_group(device: torch.device) -> ProcessGroup:
    """Join the process group, if a launcher such as torchrun started this process."""
    if int(os.environ.get("WORLD_SIZE", 1)) < 2:
        return SINGLE_PROCESS
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if device.type == "cuda":
        torch.cuda.set_device(_choose_gpu_index(device, local_world_size))
    if not dist.is_initialized():
        try:
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            )
        except (ValueError, RuntimeError) as error:
            raise RankError(
                "WORLD_SIZE is set, but the process group cannot be initialized "
                f"({error}). Start nnff with torchrun, or unset WORLD_SIZE."
            ) from error
        atexit.register(dist.destroy_process_group)
    return ProcessGroup(dist.get_rank(), dist.get_world_size(), local_world_size)


def _choose_gpu_index(device: torch.device, local_world_size: int) -> int:
    """Return the index of this rank's GPU. NCCL requires a distinct one per rank."""
    if device.index is not None:
        if local_world_size > 1:
            raise InputError(
                f"--device {device} assigns one GPU to {local_world_size} ranks. Use "
                "--device cuda, and select the GPUs with CUDA_VISIBLE_DEVICES."
            )
        return device.index
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if local_rank >= torch.cuda.device_count():
        raise InputError(
            f"LOCAL_RANK is {local_rank}, but the GPU count of this machine is "
            f"{torch.cuda.device_count()}. Lower --nproc-per-node, or use --device cpu."
        )
    return local_rank


def _send_state(state: dict[str, Any]) -> None:
    arrays = {
        key: value for key, value in state.items() if isinstance(value, np.ndarray)
    }
    scalars = {key: value for key, value in state.items() if key not in arrays}
    layouts = {key: (array.shape, array.dtype) for key, array in arrays.items()}
    dist.send_object_list([scalars, layouts], 0)
    for array in arrays.values():
        for row_slice in iterate_row_slices(array):
            dist.send(torch.from_numpy(np.ascontiguousarray(array[row_slice])), 0)


def _receive_state(source_rank: int) -> dict[str, Any]:
    message: list[Any] = [None, None]
    dist.recv_object_list(message, source_rank)
    state, layouts = message
    # The file is unlinked immediately, and freed with the last of its datasets.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        file = h5py.File(Path(directory, "block.h5"), "w")
    for name, (shape, dtype) in layouts.items():
        state[name] = array = file.create_dataset(name, shape, dtype)
        for row_slice in iterate_row_slices(array):
            buffer = np.empty((row_slice.stop - row_slice.start, *shape[1:]), dtype)
            dist.recv(torch.from_numpy(buffer), source_rank)
            try:
                array[row_slice] = buffer
            except OSError as error:
                raise InputError(
                    f"{tempfile.gettempdir()}: insufficient disk space for the blocks "
                    f"of rank {source_rank}. Set TMPDIR to a larger disk, then use "
                    "--resume."
                ) from error
    return state


@contextmanager
def _translate_communication_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise RankError(
            f"Another rank has stopped or cannot be reached ({reason}). Repeat the "
            "command with --resume to continue from the last checkpoint."
        ) from error
