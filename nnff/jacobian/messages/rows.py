"""The Jacobian rows of a two-layer model, each as one tangent direction."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnff.backends.protocol import TANGENT_LANE_COUNT
from nnff.graph.structures import PAIRS_PER_ATOM_OVERHEAD, StructureBatch
from nnff.graph.transfer import upload_arrays
from nnff.jacobian import parts
from nnff.jacobian.chunks import VOIGT_STRAINS
from nnff.jacobian.messages.tangents import TangentPass
from nnff.jacobian.row_order import JacobianRows, count_frame_rows
from nnff.models.messages.potential import MessagePotential


class _Directions(NamedTuple):
    """What each direction of each frame differentiates. · is the direction."""

    components: Tensor  # (frame, ·) of the positions of the group's atoms, or -1
    is_energy: Tensor  # (frame, ·)
    strains: Tensor  # (frame, 3, 3, ·)
    used_indices: Tensor  # into the flattened (frame, direction)
    row_indices: Tensor  # of each that is used


def iterate_jacobian_rows(
    potential: MessagePotential, structures: StructureBatch, include_stress: bool
) -> Iterator[JacobianRows]:
    rows_per_frame = count_frame_rows(include_stress)
    frame_indices = structures.frame_indices

    def fill_job_rows(targets: range, job_rows: Tensor) -> None:
        job_rows[3 * len(targets) :] = 0
        frames = range(frame_indices[targets[0]], frame_indices[targets[-1]] + 1)
        for group in _group_frames(potential, structures, frames):
            arrays = _plan_directions(structures, group, targets, rows_per_frame)
            directions = _Directions(*upload_arrays(arrays, potential.device))
            batch = structures.select_frames(group)
            _fill_rows(
                job_rows, TangentPass(potential, batch), directions, include_stress
            )

    coefficient_count = math.prod(potential.descriptor.radial.coefficient_shape)
    row_parts = parts.partition_rows(
        potential, structures, len(potential.parameters) + coefficient_count
    )
    volumes = potential.parameters.new_tensor(structures.volumes)
    return parts.iterate_parts(
        potential, structures, row_parts, fill_job_rows, volumes, rows_per_frame
    )


def _group_frames(
    potential: MessagePotential, structures: StructureBatch, frames: range
) -> list[np.ndarray]:
    """Frames of a group share each tile, so they should be of similar sizes."""
    indices = np.array(frames, int)
    indices = indices[structures.atom_counts[indices].argsort(kind="stable")]
    atom_costs = structures.pair_counts + PAIRS_PER_ATOM_OVERHEAD
    frame_costs = np.add.reduceat(atom_costs, structures.frame_offsets)
    group_indices = (
        frame_costs[indices].cumsum() // potential.backend.limits.max_jacobian_pairs
    )
    size_classes = np.log2(structures.atom_counts[indices]).astype(int)
    return np.split(indices, np.flatnonzero(np.diff(group_indices + size_classes)) + 1)


def _plan_directions(
    structures: StructureBatch, group: np.ndarray, targets: range, rows_per_frame: int
) -> list[np.ndarray]:
    """Return the fields of `_Directions`, for the frames `group` of a job's `targets`.

    A frame's directions are the force components of its targets. Its energy and strains
    follow in the job that has its last atom.
    """
    first_atoms = structures.frame_offsets[group, None]
    atom_counts = structures.atom_counts[group, None]
    first_targets, stops = (
        first_atoms.clip(min=targets.start),
        first_atoms + atom_counts,
    )
    force_counts = 3 * (stops.clip(max=targets.stop) - first_targets)
    counts = force_counts + np.where(stops <= targets.stop, rows_per_frame, 0)
    directions = np.arange(counts.max() + -counts.max() % TANGENT_LANE_COUNT)
    is_force, is_used = directions < force_counts, directions < counts
    frame_rows = np.where(is_used & ~is_force, directions - force_counts, -1)

    first_frame = structures.frame_indices[targets.start]
    row_indices = np.where(
        is_force,
        3 * (first_targets - targets.start) + directions,
        3 * len(targets) + rows_per_frame * (group[:, None] - first_frame) + frame_rows,
    )
    group_offsets = atom_counts.cumsum(axis=0) - atom_counts
    components = 3 * (group_offsets + first_targets - first_atoms) + directions
    strains = np.pad(VOIGT_STRAINS, ((1, 1), (0, 0), (0, 0)))[frame_rows]
    return [
        np.where(is_force, components, -1),
        frame_rows == 0,
        np.moveaxis(strains, 1, -1),
        np.flatnonzero(is_used),
        row_indices[is_used],
    ]


def _fill_rows(
    rows: Tensor, tangent_pass: TangentPass, directions: _Directions, has_strains: bool
) -> None:
    graph, frames = tangent_pass.graph, tangent_pass.frame_indices
    atom_components = torch.arange(3 * graph.center_count, device=rows.device).view(
        -1, 3, 1
    )
    step = TANGENT_LANE_COUNT * tangent_pass.max_tile_count
    results = []
    for start in range(0, directions.components.shape[1], step):

        def get_tiles(values: Tensor, start: int = start) -> Tensor:
            tiles = values[..., start : start + step].unflatten(
                -1, (-1, TANGENT_LANE_COUNT)
            )
            return tiles.movedim(-2, 0)

        components = get_tiles(directions.components)[:, frames, None]
        tangents, pair_tangents, energy_coefficients = tangent_pass.create_tangents(
            len(components)
        )
        # A force is minus a derivative, and a pair vector runs from center to neighbor.
        moves = (components == atom_components).to(rows.dtype)
        pair_tangents += moves.index_select(1, graph.center_indices)
        pair_tangents -= moves.index_select(1, graph.neighbor_indices)
        if has_strains:
            strains = get_tiles(directions.strains).to(rows.dtype)
            for axis in range(3):
                pair_tangents.addcmul_(
                    strains[:, :, axis].index_select(1, frames[graph.center_indices]),
                    graph.pair_vectors[:, axis, None, None],
                )
        energy_coefficients.copy_(get_tiles(directions.is_energy)[:, frames])
        results.append(
            tangent_pass.propagate_tangents(tangents).clone(
                memory_format=torch.contiguous_format
            )
        )
    used_results = torch.cat(results, dim=1).flatten(0, 2)[directions.used_indices]
    rows[directions.row_indices] = tangent_pass.complete_rows(used_results)
