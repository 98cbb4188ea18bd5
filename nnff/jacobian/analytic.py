"""The Jacobian of a `MomentPotential`, in time that is linear in the atom count."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from nnff.graph.observables import Observables
from nnff.graph.structures import StructureBatch
from nnff.graph.transfer import upload_array_groups
from nnff.hardware import get_worker_count, map_in_parallel
from nnff.jacobian import chunks
from nnff.jacobian.accumulator import JacobianAccumulator, get_coefficient_row_shape
from nnff.jacobian.chunks import ChunkPlan, ChunkSizes
from nnff.jacobian.parts import iterate_parts, partition_rows
from nnff.jacobian.row_order import JacobianRows, count_frame_rows
from nnff.models.moments.potential import MomentPotential
from nnff.models.prediction import get_batch_graph

Job = TypeVar("Job")
UploadedChunk = tuple[ChunkSizes, list[Tensor]]


def iterate_jacobian_rows(
    potential: MomentPotential, structures: StructureBatch, include_stress: bool
) -> Iterator[JacobianRows]:
    rows_per_frame = count_frame_rows(include_stress)
    frame_indices, graph = (
        structures.frame_indices,
        get_batch_graph(potential, structures),
    )
    coefficient_count = math.prod(get_coefficient_row_shape(potential))
    parts = partition_rows(
        potential, structures, len(potential.parameters) + coefficient_count
    )

    def plan_job(targets: range) -> list[ChunkPlan]:
        pairs = structures.get_pair_slice(slice(targets.start, targets.stop))
        is_involved = np.zeros(structures.center_count, bool)
        is_involved[targets.start : targets.stop] = True
        is_involved[structures.neighbor_indices[pairs]] = True
        return [
            chunks.plan_jacobian_chunk(
                structures,
                atoms,
                targets,
                frame_indices,
                rows_per_frame,
                potential.architecture.element_count,
            )
            for atoms in structures.partition_atoms(
                np.flatnonzero(is_involved), potential.backend.limits.max_jacobian_pairs
            )
        ]

    all_jobs = [targets for part in parts for targets in part.jobs]
    load_job, (volumes,) = _schedule_uploads(
        plan_job, all_jobs, [structures.volumes], potential.device
    )

    def fill_job_rows(targets: range, job_rows: Tensor) -> None:
        accumulator = JacobianAccumulator(potential, job_rows)
        for sizes, arrays in load_job(targets):
            accumulator.add_seeds(
                *chunks.assemble_jacobian_chunk(
                    graph, sizes, arrays, rows_per_frame, potential.backend.tables
                )
            )
        accumulator.finalize_rows()

    return iterate_parts(
        potential, structures, parts, fill_job_rows, volumes, rows_per_frame
    )


def compute_parameter_gradient(
    potential: MomentPotential,
    structures: StructureBatch,
    coefficients: Observables,
    by_frame: bool = False,
) -> Tensor:
    graph, frame_indices = (
        get_batch_graph(potential, structures),
        structures.frame_indices,
    )
    atom_rows = frame_indices if by_frame else np.zeros_like(frame_indices)
    rows = potential.parameters.new_zeros(atom_rows[-1] + 1, len(potential.parameters))

    # Only the site energies that the nonzero coefficients depend on are differentiated.
    is_involved = np.count_nonzero(coefficients.forces, axis=1) > 0
    pair_mask = is_involved.repeat(structures.pair_counts)
    is_involved[structures.neighbor_indices[pair_mask]] = True
    has_frame_term = coefficients.stresses.any(axis=1) | (coefficients.energies != 0)
    is_involved |= has_frame_term[frame_indices]
    max_pair_count = potential.backend.limits.max_gradient_pairs
    is_small = structures.pair_count <= max_pair_count // 4
    jobs = structures.partition_atoms(
        structures.get_local_atoms(
            np.flatnonzero(is_involved), potential.process_group
        ),
        max_pair_count,
        multiple_of=1 if is_small else get_worker_count(potential.device),
    )

    def plan_job(job: int) -> list[ChunkPlan]:
        element_count = potential.architecture.element_count
        return [
            chunks.plan_gradient_chunk(structures, jobs[job], atom_rows, element_count)
        ]

    strains = np.tensordot(
        coefficients.stresses / structures.volumes[:, None], chunks.VOIGT_STRAINS, 1
    )
    atom_coefficients = [
        coefficients.energies[frame_indices],
        coefficients.forces,
        strains[frame_indices],
    ]
    load_job, uploaded = _schedule_uploads(
        plan_job, range(len(jobs)), atom_coefficients, potential.device
    )
    uploaded = [tensor.to(potential.dtype) for tensor in uploaded]

    def get_job_rows(job: int) -> Tensor:
        return rows[atom_rows[jobs[job][0]] : atom_rows[jobs[job][-1]] + 1]

    def run_job(job: int) -> Tensor:
        job_rows = torch.empty_like(get_job_rows(job))
        accumulator = JacobianAccumulator(potential, job_rows)
        for sizes, arrays in load_job(job):
            accumulator.add_seeds(
                *chunks.assemble_gradient_chunk(graph, sizes, arrays, *uploaded)
            )
        accumulator.finalize_rows()
        return job_rows

    partial_sums = map_in_parallel(run_job, range(len(jobs)), potential.device)
    for job, sums in enumerate(partial_sums):
        get_job_rows(job).add_(sums)
    return potential.process_group.all_reduce_sum(rows)


def _schedule_uploads(
    plan_job: Callable[[Job], list[ChunkPlan]],
    jobs: Sequence[Job],
    shared_arrays: list[np.ndarray],
    device: torch.device,
) -> tuple[Callable[[Job], list[UploadedChunk]], list[Tensor]]:
    """Return a function that gives a job's chunks on `device`, and `shared_arrays`.

    On a GPU, all jobs are planned now and share one copy. On the CPU nothing is copied,
    so each job is planned by its own worker.
    """

    def upload_jobs(
        jobs: Sequence[Job],
    ) -> tuple[dict[Job, list[UploadedChunk]], list[Tensor]]:
        plans = {job: plan_job(job) for job in jobs}
        groups = [plan.arrays for job in jobs for plan in plans[job]]
        tensors = upload_array_groups([*groups, shared_arrays], device)
        uploaded = {
            job: [(plan.sizes, next(tensors)) for plan in plans[job]] for job in jobs
        }
        return uploaded, next(tensors)

    if device.type == "cpu":
        return lambda job: upload_jobs([job])[0][job], upload_jobs([])[1]
    uploaded, shared_tensors = upload_jobs(jobs)
    return uploaded.__getitem__, shared_tensors
