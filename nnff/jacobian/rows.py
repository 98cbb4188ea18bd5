"""The Jacobian of any potential. The extrapolation guard is never differentiated."""

from collections.abc import Iterator
from functools import singledispatch

from torch import Tensor

from nnff.graph.observables import Observables
from nnff.graph.structures import StructureBatch
from nnff.jacobian import analytic, autograd
from nnff.jacobian.messages import gradient as message_gradient
from nnff.jacobian.messages import rows as message_rows
from nnff.jacobian.row_order import JacobianRows, flatten_observables
from nnff.models.messages.potential import MessagePotential
from nnff.models.moments.potential import MomentPotential
from nnff.models.potential import Potential

__all__ = [
    "JacobianRows",
    "compute_parameter_gradient",
    "flatten_observables",
    "iterate_jacobian_rows",
]


@singledispatch
def iterate_jacobian_rows(
    potential: Potential, structures: StructureBatch, include_stress: bool
) -> Iterator[JacobianRows]:
    """Yield the rows in parts, in the order that `row_order` defines.

    Each process gets a contiguous range of every part, which may be empty.
    """
    return autograd.iterate_jacobian_rows(potential, structures, include_stress)


@singledispatch
def compute_parameter_gradient(
    potential: Potential,
    structures: StructureBatch,
    coefficients: Observables,
    by_frame: bool = False,
) -> Tensor:
    """Return the gradient of Σ coefficient · observable, without forming the Jacobian.

    It is (1, parameter_count), or with `by_frame` has a row for each frame.
    """
    return autograd.compute_parameter_gradient(
        potential, structures, coefficients, by_frame
    )


iterate_jacobian_rows.register(MomentPotential, analytic.iterate_jacobian_rows)
compute_parameter_gradient.register(
    MomentPotential, analytic.compute_parameter_gradient
)
iterate_jacobian_rows.register(MessagePotential, message_rows.iterate_jacobian_rows)
compute_parameter_gradient.register(
    MessagePotential, message_gradient.compute_parameter_gradient
)
