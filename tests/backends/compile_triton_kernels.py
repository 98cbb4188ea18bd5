"""Compile each Triton kernel for sm_90 with no GPU, and print its name.

The argument types are recorded from a prediction and a Jacobian that launch nothing.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from nnff.backends.triton_backend.backend import TritonBackend
from nnff.jacobian.rows import iterate_jacobian_rows
from nnff.models.prediction import predict_per_atom
from tests.backends.test_tangents import make_tangent_problem
from tests.samples import make_alloy, make_random_model, make_structures

compiled_names = set()


def compile_kernel(_, kernel, grid, *arguments, num_warps=4, **constants):
    if kernel.__name__ in compiled_names:
        return
    signature = dict(zip(kernel.arg_names, map(mangle_type, arguments), strict=False))
    signature |= dict.fromkeys(constants, "constexpr")
    compiled = triton.compile(
        ASTSource(kernel, signature, constants),
        target=GPUTarget("cuda", 90, 32),
        options={"num_warps": num_warps},
    )
    assert compiled.asm["cubin"]
    compiled_names.add(kernel.__name__)
    print(kernel.__name__)


if __name__ == "__main__":
    TritonBackend._launch_kernel = compile_kernel
    model = make_random_model("mtp")
    potential = model.architecture.create_potential(
        torch.tensor(model.parameters, dtype=getattr(torch, sys.argv[1])),
        backend_name="triton",
    )
    structures = make_structures(model, [make_alloy(0)])
    predict_per_atom(potential, structures)
    list(iterate_jacobian_rows(potential, structures, include_stress=True))
    potential.backend.propagate_tangents(*make_tangent_problem(potential.dtype))
