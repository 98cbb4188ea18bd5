"""How Triton compiles the kernels, and their matrix product."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


@triton.jit
def add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Return total + left @ right, computed on the tensor cores."""
    if total.dtype == tl.float64:
        return tl.dot(left, right, total, out_dtype=tl.float64)
    else:
        # Three TF32 products have nearly the accuracy of float32.
        return tl.dot(left, right, total, input_precision="tf32x3")


def compile_kernel(*aligned_arguments: str) -> Callable[[Callable[..., None]], Any]:
    """Return a decorator that compiles one kernel for all sizes and addresses.

    By default, Triton compiles again whenever an argument's divisibility by 16 changes,
    which takes seconds. Only the `aligned_arguments` keep that specialization, for
    vectorized loads.
    """

    def compile_function(function: Callable[..., None]) -> Any:
        unspecialized = [
            name
            for name, parameter in inspect.signature(function).parameters.items()
            if parameter.annotation is not tl.constexpr
            and name not in aligned_arguments
        ]
        return triton.jit(
            function,
            do_not_specialize=unspecialized,
            do_not_specialize_on_alignment=unspecialized,
        )

    return compile_function
