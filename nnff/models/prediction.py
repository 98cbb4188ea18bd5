"""Energies, forces and stresses of any potential, derived in one place."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from nnff.graph.atom_graph import AtomGraph
from nnff.graph.graph_chunks import GraphChunks
from nnff.graph.observables import Observables
from nnff.graph.structures import StructureBatch
from nnff.hardware import get_worker_count
from nnff.models.potential import Potential, SiteTerms


class PerAtomResults(NamedTuple):
    """All are float64."""

    energies: np.ndarray  # (atom_count,) eV
    forces: np.ndarray  # (atom_count, 3) eV/Å
    strain_derivatives: np.ndarray  # (atom_count, 6) eV; stress times volume
    extrapolation_scores: np.ndarray  # (atom_count,)

    def sum_by_frame(self, structures: StructureBatch) -> Observables:
        offsets = structures.frame_offsets
        strain_derivatives = np.add.reduceat(self.strain_derivatives, offsets)
        return Observables(
            energies=np.add.reduceat(self.energies, offsets),
            forces=self.forces,
            stresses=strain_derivatives / structures.volumes[:, None],
        )


def get_batch_graph(potential: Potential, structures: StructureBatch) -> AtomGraph:
    return structures.get_graph(potential.device, potential.architecture.element_count)


def compute_site_terms(potential: Potential, structures: StructureBatch) -> SiteTerms:
    """Evaluate in chunks. The terms of other processes' centers are zero."""
    chunks = create_chunks(potential, structures)
    with torch.inference_mode():  # makes each of the many small operations cheaper
        if chunks.is_whole_batch and potential.process_group.world_size == 1:
            return potential.compute_site_terms(chunks.graph.with_dtype(chunks.dtype))
        return potential.compute_chunked_terms(chunks)


def predict_per_atom(
    potential: Potential, structures: StructureBatch
) -> PerAtomResults:
    terms = compute_site_terms(potential, structures)
    forces, strain_derivatives = potential.backend.scatter_forces(
        get_batch_graph(potential, structures), terms.pair_gradients
    )
    results = terms.energies, forces, strain_derivatives, terms.extrapolation_scores
    # One buffer needs one reduction and one copy to the host.
    buffer = torch.cat([result.flatten() for result in results])
    values = potential.process_group.all_reduce_sum(buffer).cpu().numpy()
    arrays, start = [], 0
    for result in results:
        arrays.append(values[start : start + result.numel()].reshape(result.shape))
        start += result.numel()
    return PerAtomResults(*arrays)


def predict_observables(
    potential: Potential, structures: StructureBatch
) -> Observables:
    return predict_per_atom(potential, structures).sum_by_frame(structures)


def iterate_descriptors(
    potential: Potential, structures: StructureBatch
) -> Iterator[tuple[slice, AtomGraph, torch.Tensor]]:
    """Yield the centers, the graph and the descriptors of each chunk."""
    return potential.iterate_descriptors(create_chunks(potential, structures))


def create_chunks(potential: Potential, structures: StructureBatch) -> GraphChunks:
    graph = get_batch_graph(potential, structures)
    center_slices = _partition_centers(potential, structures)
    return GraphChunks(structures, graph, potential.dtype, center_slices)


def _partition_centers(potential: Potential, structures: StructureBatch) -> list[slice]:
    """Return the chunks of this process."""
    process_group = potential.process_group
    max_pair_count = potential.backend.limits.max_prediction_pairs
    whole_batch = [slice(0, structures.center_count)]
    if not potential.supports_chunks:
        return whole_batch if process_group.is_root else []
    is_small = structures.pair_count <= max_pair_count // 2
    if is_small and process_group.world_size == 1:
        return whole_batch
    centers = np.arange(structures.center_count)
    chunks = structures.partition_atoms(
        structures.get_local_atoms(centers, process_group),
        max_pair_count,
        multiple_of=1 if is_small else get_worker_count(potential.device),
    )
    return [slice(int(chunk[0]), int(chunk[-1]) + 1) for chunk in chunks]
