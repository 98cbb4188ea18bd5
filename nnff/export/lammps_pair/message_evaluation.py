"""Evaluate a model with a second layer on the atoms of one rank.

Ghost atoms take their states from their owners, and return the gradients of those.
The sweeps between these exchanges share the pair arrays of the whole rank.
"""

from dataclasses import replace

import numpy as np
import torch

from nnff.export.lammps_pair import kernels
from nnff.export.lammps_pair.block_evaluation import (
    CenterResults,
    RankArrays,
    gather_listed_pairs,
    store_site_terms,
)
from nnff.export.lammps_pair.c_library import LammpsLibrary, NeighborList
from nnff.export.lammps_pair.ghost_exchange import AtomIdExchange
from nnff.models.messages.potential import MessagePotential
from nnff.models.messages.sweeps import compute_flux_gradients
from nnff.models.prediction import create_chunks


@torch.inference_mode()
def evaluate_rank_with_messages(
    potential: MessagePotential,
    neighbor_list: NeighborList,
    arrays: RankArrays,
    library: LammpsLibrary,
) -> CenterResults:
    """Add to the accumulators of `arrays`. Every rank must call this."""
    pairs = gather_listed_pairs(potential, neighbor_list, arrays.positions)
    center_indices, atom_count = pairs.center_indices, len(arrays.positions)
    is_ghost = np.zeros(atom_count, bool)
    is_ghost[pairs.neighbor_indices] = True
    is_ghost[center_indices] = False
    ghost_indices = np.flatnonzero(is_ghost)
    atom_ids = library.get_atom_ids(atom_count)
    exchange = AtomIdExchange(
        library, atom_ids[center_indices], atom_ids[ghost_indices]
    )

    atom_indices = np.concatenate([center_indices, ghost_indices])
    batch_indices = np.empty(atom_count, np.int32)
    batch_indices[atom_indices] = np.arange(len(atom_indices))
    structures = pairs.create_batch(
        species=arrays.species[atom_indices].astype(np.int64),
        neighbor_indices=batch_indices[pairs.neighbor_indices],
    )
    chunks = create_chunks(potential, structures)
    if not len(center_indices):
        chunks = replace(chunks, center_slices=[])
    flux_virials = arrays.flux_virials
    sweeps = potential.run_sweeps(chunks, exchange, needs_flux=flux_virials is not None)

    if flux_virials is not None:
        for axis in range(3):
            gradients = compute_flux_gradients(potential, chunks, sweeps, axis)
            kernels.add_forces(
                *pairs.topology, gradients.numpy(), flux_virials[:, axis]
            )
    return store_site_terms(potential, structures, pairs, sweeps.terms, arrays)
