"""A batch on a device, divided into ranges of centers that are evaluated at once."""

from dataclasses import dataclass

import torch

from nnff.graph.atom_graph import AtomGraph
from nnff.graph.structures import StructureBatch


@dataclass(frozen=True)
class GraphChunks:
    structures: StructureBatch
    graph: AtomGraph  # of the whole batch
    dtype: torch.dtype
    center_slices: list[slice]  # of this process

    @property
    def is_whole_batch(self) -> bool:
        return self.center_slices == [slice(0, self.graph.center_count)]

    def get_chunk(self, centers: slice) -> AtomGraph:
        return self.structures.slice_graph(self.graph, centers).with_dtype(self.dtype)
