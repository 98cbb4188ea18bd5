"""The parameter gradient of a two-layer model, as one tangent direction of each frame.

A large frame is divided into pieces, which bounds the memory. A piece has the site
energies of its core atoms, and as further centers the atoms that send them messages.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from nnff.graph.observables import Observables
from nnff.graph.structures import StructureBatch
from nnff.graph.transfer import upload_arrays
from nnff.hardware import get_worker_count, map_in_parallel
from nnff.jacobian.chunks import VOIGT_STRAINS
from nnff.jacobian.messages.tangents import TangentPass
from nnff.models.messages.potential import MessagePotential

PIECE_SIZE_FACTOR = 4  # of the backend's `max_gradient_pairs`; a halo is repeated work


class _Piece(NamedTuple):
    atom_indices: np.ndarray  # ascending
    pair_indices: np.ndarray  # of those atoms
    frame_indices: np.ndarray  # that they are in
    structures: StructureBatch


def compute_parameter_gradient(
    potential: MessagePotential,
    structures: StructureBatch,
    coefficients: Observables,
    by_frame: bool = False,
) -> Tensor:
    frame_indices, center_indices = structures.frame_indices, structures.center_indices
    strains = np.tensordot(
        coefficients.stresses / structures.volumes[:, None], VOIGT_STRAINS, 1
    )
    representative_indices = np.full(potential.architecture.element_count, -1)
    representative_indices[structures.species] = np.arange(structures.center_count)

    def differentiate_core(core: np.ndarray) -> tuple[Tensor, Tensor]:
        piece = _select_piece(
            structures,
            core,
            representative_indices,
            potential.architecture.messages.cutoff,
        )
        centers, vectors = (
            center_indices[piece.pair_indices],
            piece.structures.pair_vectors,
        )
        t = coefficients.forces[centers]
        t = t - coefficients.forces[structures.neighbor_indices[piece.pair_indices]]
        t += np.einsum("pab,pb->pa", strains[frame_indices[centers]], vectors)
        is_core = np.isin(piece.atom_indices, core)
        alpha = np.where(
            is_core, coefficients.energies[frame_indices[piece.atom_indices]], 0
        )
        *direction, site_weights, frames = upload_arrays(
            [t, alpha, is_core, piece.frame_indices], potential.device
        )
        tangent_pass = TangentPass(potential, piece.structures, site_weights)
        tangents, *views = tangent_pass.create_tangents(1)
        for view, values in zip(views, direction, strict=True):
            view[0, ..., 0] = values
        results = tangent_pass.propagate_tangents(tangents)[:, 0, 0]
        return frames, tangent_pass.complete_rows(results)

    cores = structures.partition_atoms(
        structures.get_local_atoms(
            np.arange(structures.center_count), potential.process_group
        ),
        _choose_pair_count(potential, structures),
        multiple_of=get_worker_count(potential.device),
    )
    rows = potential.parameters.new_zeros(len(strains), len(potential.parameters))
    for frames, terms in map_in_parallel(differentiate_core, cores, potential.device):
        rows[frames] += terms
    return potential.process_group.all_reduce_sum(
        rows if by_frame else rows.sum(dim=0, keepdim=True)
    )


def _choose_pair_count(potential: MessagePotential, structures: StructureBatch) -> int:
    """Small frames have small halos, and are faster in pieces that fit the cache."""
    limit = potential.backend.limits.max_gradient_pairs
    frame_pairs = np.add.reduceat(structures.pair_counts, structures.frame_offsets)
    return int(np.clip(3 * frame_pairs.max(), limit // 4, PIECE_SIZE_FACTOR * limit))


def _select_piece(
    structures: StructureBatch,
    core: np.ndarray,
    representative_indices: np.ndarray,
    message_cutoff: float,
) -> _Piece:
    """`representative_indices` has one atom of each element, or -1 if there is none."""
    core_pairs = structures.get_pair_slice(slice(core[0], core[-1] + 1))
    distances = np.linalg.norm(structures.pair_vectors[core_pairs], axis=1)
    is_sender = distances < 1.001 * message_cutoff  # the model rounds differently
    atoms = np.union1d(core, structures.neighbor_indices[core_pairs][is_sender])
    # Only the element of any other neighbor matters, so one atom stands for them all.
    atoms = np.union1d(atoms, representative_indices[representative_indices >= 0])
    pairs = structures.get_atom_pairs(atoms)
    neighbors = structures.neighbor_indices[pairs]
    neighbors = np.where(
        np.isin(neighbors, atoms),
        neighbors,
        representative_indices[structures.species[neighbors]],
    )
    frames = structures.frame_offsets.searchsorted(atoms, side="right") - 1
    frames, atom_counts = np.unique(frames, return_counts=True)
    pair_counts = structures.pair_offsets[atoms + 1] - structures.pair_offsets[atoms]
    batch = StructureBatch(
        species=structures.species[atoms],
        pair_offsets=np.append(0, pair_counts.cumsum()),
        neighbor_indices=atoms.searchsorted(neighbors).astype(np.int32),
        pair_vectors=structures.pair_vectors[pairs],
        atom_counts=atom_counts,
        volumes=structures.volumes[frames],
    )
    return _Piece(atoms, pairs, frames, batch)
