"""How the rows of a Jacobian are divided into parts, and among ranks and workers."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from nnff.graph.structures import StructureBatch
from nnff.hardware import get_worker_count, map_in_parallel
from nnff.jacobian.row_order import JacobianRows
from nnff.models.potential import Potential


class Part(NamedTuple):
    """This process's share of the force rows that are held at once."""

    first_atom: int
    jobs: list[range]  # the target atoms of each worker


def partition_rows(
    potential: Potential, structures: StructureBatch, column_count: int
) -> list[Part]:
    """Split the atoms so that rows of `column_count` fit the backend's memory limit."""
    bytes_per_atom = 3 * column_count * potential.parameters.itemsize
    max_atom_count = max(1, potential.backend.limits.max_row_bytes // bytes_per_atom)
    part_count = -(-structures.center_count // max_atom_count)
    parts = []
    for atoms in np.array_split(np.arange(structures.center_count), part_count):
        local_atoms = structures.get_local_atoms(atoms, potential.process_group)
        jobs = structures.partition_atoms(
            local_atoms, multiple_of=get_worker_count(potential.device)
        )
        parts.append(
            Part(
                first_atom=int(local_atoms[0] if len(local_atoms) else atoms[-1] + 1),
                jobs=[range(job[0], job[-1] + 1) for job in jobs],
            )
        )
    return parts


def iterate_parts(
    potential: Potential,
    structures: StructureBatch,
    parts: list[Part],
    fill_job_rows: Callable[[range, Tensor], None],
    volumes: Tensor,
    rows_per_frame: int,
) -> Iterator[JacobianRows]:
    """`fill_job_rows` writes the force rows of its target atoms.

    They are followed by its terms of the energy and strain rows of their frames.
    """
    process_group, parameters = potential.process_group, potential.parameters
    frame_indices = structures.frame_indices

    def get_frame_slice(targets: range) -> slice:
        return slice(frame_indices[targets[0]], frame_indices[targets[-1]] + 1)

    frame_rows = parameters.new_zeros(len(volumes), rows_per_frame, len(parameters))
    for part in parts:
        force_row_count = 3 * sum(map(len, part.jobs))
        is_last_rank = process_group.rank == process_group.world_size - 1
        has_frame_rows = part is parts[-1] and is_last_rank
        frame_row_count = len(volumes) * rows_per_frame if has_frame_rows else 0
        rows = parameters.new_empty(force_row_count + frame_row_count, len(parameters))

        def run_job(targets: range, part: Part = part, rows: Tensor = rows) -> Tensor:
            """Fill the force rows of `targets`, and return their frames' terms."""
            frames, row_count = get_frame_slice(targets), 3 * len(targets)
            job_rows = parameters.new_empty(
                row_count + rows_per_frame * (frames.stop - frames.start),
                len(parameters),
            )
            fill_job_rows(targets, job_rows)
            first_row = 3 * (targets.start - part.first_atom)
            rows[first_row : first_row + row_count] = job_rows[:row_count]
            return job_rows[row_count:].unflatten(0, (-1, rows_per_frame)).clone()

        partial_sums = map_in_parallel(run_job, part.jobs, potential.device)
        for targets, sums in zip(part.jobs, partial_sums, strict=True):
            frame_rows[get_frame_slice(targets)] += sums
        if part is parts[-1]:
            process_group.all_reduce_sum(frame_rows)
        if has_frame_rows:
            frame_rows[:, 1:] /= volumes.to(potential.dtype)[:, None, None]
            rows[force_row_count:] = frame_rows.flatten(0, 1)
        first_row = 3 * part.first_atom
        yield JacobianRows(slice(first_row, first_row + len(rows)), rows)
