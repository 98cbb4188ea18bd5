"""The float32 matrix product of oneDNN, which torch exposes only as a private operator.

On AMD processors it is twice as fast as the MKL product behind `torch.mm`.
"""

from functools import cache

import torch
from torch import Tensor

# oneDNN compiles a kernel for each shape, so callers round dimensions to this multiple.
DIMENSION_MULTIPLE = 64


def multiply_transposed(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right.T`. oneDNN repacks `right`, so it should be the smaller."""
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


def supports_operand(left: Tensor) -> bool:
    """Return whether `multiply_transposed` accepts `left` and outperforms torch."""
    return (
        left.is_cpu
        and left.dtype == torch.float32
        and left.shape[1] >= DIMENSION_MULTIPLE
        and is_available()
    )


@cache
def is_available() -> bool:
    """Return whether torch uses MKL and has the operator with the known signature."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()):
        return False
    operand = torch.arange(6, dtype=torch.float32, device="cpu").view(2, 3)
    try:
        return torch.equal(multiply_transposed(operand, operand), operand @ operand.T)
    except (AttributeError, RuntimeError):
        return False
