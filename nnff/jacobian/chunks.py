"""Chunks of centers with their seeds: planned on the host, assembled on the device.

A plan holds only indices, and every size is known on the host. So all plans of a batch
share one upload, and assembling a chunk never waits for the device.
"""

from typing import NamedTuple

import numpy as np
import torch
from ase.stress import voigt_notation
from torch import Tensor

from nnff.backends.tables import DeviceTables
from nnff.graph.atom_graph import AtomGraph, expand_offsets, get_group_slices
from nnff.graph.seeds import ElementSeeds, JacobianSeeds, Segments
from nnff.graph.structures import StructureBatch

# VOIGT_STRAINS[k] is the symmetric strain that is conjugate to stress component k.
VOIGT_STRAINS = np.zeros((6, 3, 3))
VOIGT_STRAINS[range(6), *np.transpose(voigt_notation)] = 0.5
VOIGT_STRAINS += VOIGT_STRAINS.transpose(0, 2, 1)

_NO_SEED = -16  # stays negative when a component's index is added


class ChunkSizes(NamedTuple):
    center_slices: list[slice]  # for each element
    seed_slices: list[slice]  # for each element
    pair_count: int
    max_seeds_per_center: int
    max_seeds_per_row: int


class ChunkPlan(NamedTuple):
    """`arrays` start with atoms, pair offsets, seed offsets and the seeds' rows."""

    sizes: ChunkSizes
    arrays: list[np.ndarray]


def plan_jacobian_chunk(
    structures: StructureBatch,
    atoms: np.ndarray,
    targets: range,
    frame_indices: np.ndarray,
    rows_per_frame: int,
    element_count: int,
) -> ChunkPlan:
    """Plan the contributions of the site energies of `atoms` to the rows of `targets`.

    The rows are the force components of `targets`, then those of the targets' frames.
    A center gets three seeds for each target that it has as a neighbor or is itself. A
    center that is a target also gets seeds for the rows of its frame.
    """
    atoms = _sort_by_element(structures, atoms)
    pair_counts = structures.pair_offsets[atoms + 1] - structures.pair_offsets[atoms]
    pair_offsets = np.append(0, pair_counts.cumsum())
    pairs = structures.get_atom_pairs(atoms)

    # A link is a center and a target; target number `target_count` is the frame.
    target_count, centers = len(targets), np.arange(len(atoms))
    first_keys = centers * (target_count + 1)
    neighbor_targets = structures.neighbor_indices[pairs] - targets.start
    center_targets = atoms - targets.start
    has_target = (neighbor_targets >= 0) & (neighbor_targets < target_count)
    is_target = (center_targets >= 0) & (center_targets < target_count)
    keys = [
        np.array([-1]),
        np.where(has_target, first_keys.repeat(pair_counts) + neighbor_targets, -1),
        np.where(is_target, first_keys + center_targets, -1),
        np.where(is_target, first_keys + target_count, -1),
    ]
    links, link_indices = np.unique(np.concatenate(keys), return_inverse=True)
    link_centers, link_targets = np.divmod(links[1:], target_count + 1)

    is_frame_link = link_targets == target_count
    seed_counts = np.where(is_frame_link, rows_per_frame, 3)
    link_offsets = np.append(0, seed_counts.cumsum())
    link_frames = frame_indices[atoms[link_centers]] - frame_indices[targets.start]
    first_rows = 3 * link_targets + np.where(
        is_frame_link, rows_per_frame * link_frames, 0
    )
    row_indices = (first_rows - link_offsets[:-1]).repeat(seed_counts)
    row_indices += np.arange(len(row_indices))
    seed_offsets = link_offsets[link_centers.searchsorted(np.arange(len(atoms) + 1))]
    first_seeds = np.append(_NO_SEED, link_offsets[:-1])[link_indices[1:]]

    sizes = _count_sizes(
        structures.species[atoms], len(pairs), seed_offsets, first_rows, element_count
    )
    return ChunkPlan(
        sizes, [atoms, pair_offsets, seed_offsets, row_indices, first_seeds]
    )


def assemble_jacobian_chunk(
    batch_graph: AtomGraph,
    sizes: ChunkSizes,
    arrays: list[Tensor],
    rows_per_frame: int,
    tables: DeviceTables,
) -> tuple[AtomGraph, JacobianSeeds]:
    atoms, pair_offsets, seed_offsets, row_indices, first_seeds = arrays
    components, fixed_tangents, strains = tables.get(_build_slot_tables, rows_per_frame)
    graph = _gather_graph(batch_graph, sizes, atoms, pair_offsets, strains.dtype)
    neighbor_seeds, self_seeds, frame_seeds = first_seeds[:, None].split(
        [graph.pair_count, graph.center_count, graph.center_count]
    )
    center_slots = torch.cat(
        [self_seeds + components[:3], frame_seeds + components[1:rows_per_frame]], dim=1
    )
    pair_slots = torch.cat(
        [
            neighbor_seeds + components[:3],
            center_slots.index_select(0, graph.center_indices),
        ],
        dim=1,
    ).clamp_(min=-1)
    pair_tangents = torch.addmm(fixed_tangents, graph.pair_vectors, strains)
    # A frame's first seed is its energy. Element 0 collects the centers with none.
    energy_coefficients = strains.new_zeros(len(row_indices) + 1)
    energy_coefficients.index_fill_(0, frame_seeds[:, 0].clamp(min=-1) + 1, 1)
    return graph, _create_seeds(
        sizes,
        seed_offsets,
        row_indices,
        energy_coefficients[1:],
        pair_slots,
        pair_tangents.unflatten(1, (-1, 3)),
    )


def plan_gradient_chunk(
    structures: StructureBatch,
    atoms: np.ndarray,
    atom_rows: np.ndarray,
    element_count: int,
) -> ChunkPlan:
    """Plan one seed for each of the ascending `atoms`. Rows count from the first's."""
    first_row = atom_rows[atoms[0]]
    atoms = _sort_by_element(structures, atoms)
    pair_counts = structures.pair_offsets[atoms + 1] - structures.pair_offsets[atoms]
    pair_offsets = np.append(0, pair_counts.cumsum())
    seed_offsets, row_indices = np.arange(len(atoms) + 1), atom_rows[atoms] - first_row
    sizes = _count_sizes(
        structures.species[atoms],
        int(pair_offsets[-1]),
        seed_offsets,
        row_indices,
        element_count,
    )
    return ChunkPlan(sizes, [atoms, pair_offsets, seed_offsets, row_indices])


def assemble_gradient_chunk(
    batch_graph: AtomGraph,
    sizes: ChunkSizes,
    arrays: list[Tensor],
    energy_coefficients: Tensor,
    force_coefficients: Tensor,
    strains: Tensor,
) -> tuple[AtomGraph, JacobianSeeds]:
    """The last three have a row for each atom of the batch."""
    atoms, pair_offsets, seed_offsets, row_indices = arrays
    graph = _gather_graph(batch_graph, sizes, atoms, pair_offsets, strains.dtype)
    pair_centers = atoms[graph.center_indices]
    tangents = (
        force_coefficients[pair_centers] - force_coefficients[graph.neighbor_indices]
    )
    tangents += (strains[pair_centers] * graph.pair_vectors[:, None]).sum(dim=2)
    return graph, _create_seeds(
        sizes,
        seed_offsets,
        row_indices,
        energy_coefficients[atoms],
        pair_slots=graph.center_indices[:, None],
        pair_tangents=tangents[:, None],
    )


def _sort_by_element(structures: StructureBatch, atoms: np.ndarray) -> np.ndarray:
    return atoms[structures.species[atoms].argsort(kind="stable")]


def _count_sizes(
    species: np.ndarray,
    pair_count: int,
    seed_offsets: np.ndarray,
    first_rows: np.ndarray,
    element_count: int,
) -> ChunkSizes:
    center_slices = get_group_slices(species, element_count)
    return ChunkSizes(
        center_slices=center_slices,
        seed_slices=[
            slice(*seed_offsets[[centers.start, centers.stop]].tolist())
            for centers in center_slices
        ],
        pair_count=pair_count,
        max_seeds_per_center=int(np.diff(seed_offsets).max()),
        max_seeds_per_row=int(np.bincount(first_rows).max()),
    )


def _gather_graph(
    batch_graph: AtomGraph,
    sizes: ChunkSizes,
    atoms: Tensor,
    pair_offsets: Tensor,
    dtype: torch.dtype,
) -> AtomGraph:
    shifts = batch_graph.pair_offsets[atoms] - pair_offsets[:-1]
    pairs = shifts[expand_offsets(pair_offsets, sizes.pair_count)]
    pairs += torch.arange(sizes.pair_count, device=pairs.device)
    return AtomGraph(
        center_species=batch_graph.center_species[atoms],
        element_indices=sizes.center_slices,
        pair_offsets=pair_offsets,
        neighbor_indices=batch_graph.neighbor_indices.index_select(0, pairs),
        pair_vectors=batch_graph.pair_vectors.index_select(0, pairs).to(dtype),
        atom_species=batch_graph.atom_species,
    )


def _create_seeds(
    sizes: ChunkSizes,
    seed_offsets: Tensor,
    row_indices: Tensor,
    energy_coefficients: Tensor,
    pair_slots: Tensor,
    pair_tangents: Tensor,
) -> JacobianSeeds:
    by_center = Segments(seed_offsets, len(row_indices), sizes.max_seeds_per_center)
    by_element = [
        ElementSeeds(
            element=element,
            seed_slice=seeds,
            center_indices=by_center.indices[seeds] - centers.start,
            row_indices=row_indices[seeds],
            max_seeds_per_row=sizes.max_seeds_per_row,
        )
        for element, (centers, seeds) in enumerate(
            zip(sizes.center_slices, sizes.seed_slices, strict=True)
        )
        if seeds.start < seeds.stop
    ]
    return JacobianSeeds(
        by_center=by_center,
        by_element=by_element,
        row_indices=row_indices,
        energy_coefficients=energy_coefficients,
        pair_slots=pair_slots,
        pair_tangents=pair_tangents,
    )


def _build_slot_tables(rows_per_frame: int) -> list[np.ndarray]:
    """Return 0 … 6, and the affine map from a pair vector to its slots' tangents.

    The slots are the forces on the neighbor, the forces on the center, then stresses. A
    force is minus a derivative, and a pair vector runs from center to neighbor.
    """
    stress_count = rows_per_frame - 1
    fixed_tangents = np.vstack([-np.eye(3), np.eye(3), np.zeros((stress_count, 3))])
    strains = np.vstack([np.zeros((6, 3, 3)), VOIGT_STRAINS[:stress_count]])
    return [np.arange(7), fixed_tangents.ravel(), strains.reshape(-1, 3).T]
