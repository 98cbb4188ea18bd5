"""The distribution of the filter's blocks, and so of its columns, over the ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nnff.distributed import ProcessGroup
from nnff.optimizers.blocks import assign_blocks


class BlockSharding:
    """Converts between all parameter columns and those of this rank's blocks.

    Columns are the last axis of a tensor.
    """

    def __init__(
        self, block_sizes: list[int], process_group: ProcessGroup, device: torch.device
    ) -> None:
        self.owner_ranks, self.max_element_count = assign_blocks(
            block_sizes, process_group.world_size
        )
        self.local_indices = [
            index
            for index, owner in enumerate(self.owner_ranks)
            if owner == process_group.rank
        ]
        column_owners = torch.tensor(self.owner_ranks).repeat_interleave(
            torch.tensor(block_sizes)
        )
        self.column_indices = [
            (column_owners == rank).nonzero()[:, 0].to(device)
            for rank in range(process_group.world_size)
        ]
        self._local_columns = self.column_indices[process_group.rank]
        self._local_sizes = [block_sizes[index] for index in self.local_indices]
        self._parameter_count = sum(block_sizes)
        self._process_group = process_group

    def select_local_columns(self, tensor: Tensor) -> Tensor:
        """Return a copy of the columns of this rank's blocks."""
        return tensor.index_select(-1, self._local_columns)

    def split_blocks(self, local_columns: Tensor) -> Sequence[Tensor]:
        """Return a view of `local_columns` for each of this rank's blocks."""
        return local_columns.split(self._local_sizes, dim=-1)

    def select_local_blocks(self, tensor: Tensor) -> Sequence[Tensor]:
        """Return a copy of the columns of each of this rank's blocks."""
        return self.split_blocks(self.select_local_columns(tensor))

    def gather_columns(self, local_columns: Tensor) -> Tensor:
        """Assemble all columns from each rank's `local_columns`, on every rank."""
        shape = (*local_columns.shape[:-1], self._parameter_count)
        tensor = local_columns.new_zeros(shape)
        tensor.index_copy_(-1, self._local_columns, local_columns)
        return self._process_group.all_reduce_sum(tensor)
