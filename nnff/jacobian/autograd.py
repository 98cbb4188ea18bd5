"""The Jacobian of any architecture, by autograd through `compute_site_energies`.

Each row is a reverse pass over its whole frame, so the cost is quadratic in a frame's
atom count. It lets a new family be trained before it has kernels, and is the reference
that analytic Jacobians are tested against.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from nnff.backends.torch_backend import TorchBackend
from nnff.graph.observables import Observables
from nnff.graph.structures import StructureBatch
from nnff.jacobian.row_order import JacobianRows, count_frame_rows, flatten_observables
from nnff.models.potential import Potential
from nnff.models.prediction import get_batch_graph

MAX_ROW_PAIRS = 50_000  # rows times pairs, in one batched reverse pass


def iterate_jacobian_rows(
    potential: Potential, structures: StructureBatch, include_stress: bool
) -> Iterator[JacobianRows]:
    process_group, parameter_count = potential.process_group, len(potential.parameters)
    frame_count, rows_per_frame = (
        len(structures.volumes),
        count_frame_rows(include_stress),
    )
    frame_rows = potential.parameters.new_zeros(
        frame_count, rows_per_frame, parameter_count
    )
    for index, first_atom in enumerate(structures.frame_offsets.tolist()):
        force_rows = frame_rows[0, :0]
        if index % process_group.world_size == process_group.rank:
            frame = structures.get_frame(index)
            row_count = 3 * frame.center_count + rows_per_frame
            identity = torch.eye(
                row_count, 3 * frame.center_count + 7, device=potential.device
            )
            rows = _compute_frame_rows(potential, frame, identity)
            force_rows, frame_rows[index] = (
                rows[:-rows_per_frame],
                rows[-rows_per_frame:],
            )
        yield _locate_rows(force_rows, 3 * first_atom)
    frame_rows = process_group.all_reduce_sum(frame_rows).flatten(0, 1)
    yield _locate_rows(
        frame_rows if process_group.is_root else frame_rows[:0],
        3 * structures.center_count,
    )


def compute_parameter_gradient(
    potential: Potential,
    structures: StructureBatch,
    coefficients: Observables,
    by_frame: bool = False,
) -> Tensor:
    process_group, frame_count = potential.process_group, len(structures.volumes)
    rows = potential.parameters.new_zeros(frame_count, len(potential.parameters))
    for index in range(process_group.rank, frame_count, process_group.world_size):
        frame, first_atom = structures.get_frame(index), structures.frame_offsets[index]
        frame_coefficients = Observables(
            energies=coefficients.energies[index, None],
            forces=coefficients.forces[first_atom : first_atom + frame.center_count],
            stresses=coefficients.stresses[index, None],
        )
        cotangents = rows.new_tensor(
            flatten_observables(frame_coefficients, True)[None]
        )
        rows[index] = _compute_frame_rows(potential, frame, cotangents)[0]
    return process_group.all_reduce_sum(
        rows if by_frame else rows.sum(dim=0, keepdim=True)
    )


def compute_frame_observables(
    potential: Potential, parameters: Tensor, frame: StructureBatch
) -> Tensor:
    """Return forces, energy and stress as one differentiable float64 vector."""
    graph = get_batch_graph(potential, frame).with_dtype(potential.dtype)
    graph = graph.with_differentiable_vectors()
    energy = potential.architecture.compute_site_energies(parameters, graph).sum()
    (pair_gradients,) = torch.autograd.grad(
        energy, graph.pair_vectors, create_graph=True
    )
    backend = TorchBackend(potential.device, potential.dtype)
    forces, strain_derivatives = backend.scatter_forces(graph, pair_gradients)
    stress = strain_derivatives.sum(dim=0) / frame.volumes[0]
    return torch.cat([forces.flatten(), energy[None], stress])


@torch.inference_mode(False)
@torch.enable_grad()
def _compute_frame_rows(
    potential: Potential, frame: StructureBatch, cotangents: Tensor
) -> Tensor:
    """Return `cotangents` times the Jacobian of the frame's observables."""
    parameters = potential.parameters.clone().requires_grad_()
    observables = compute_frame_observables(potential, parameters, frame)
    chunk_size = max(1, MAX_ROW_PAIRS // max(1, frame.pair_count))
    rows = [
        torch.autograd.grad(
            observables, parameters, chunk, retain_graph=True, is_grads_batched=True
        )[0]
        for chunk in cotangents.double().split(chunk_size)
    ]
    return torch.cat(rows)


def _locate_rows(rows: Tensor, first_row: int) -> JacobianRows:
    return JacobianRows(slice(first_row, first_row + len(rows)), rows)
