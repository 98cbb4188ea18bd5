"""`propagate_tangents` of every backend, against derivatives in closed form."""

import pytest
import torch
from torch.testing import assert_close

from nnff.backends import create_backend
from nnff.backends.protocol import TANGENT_LANE_COUNT, TangentBlocks
from nnff.basis.polynomial_maps import PolynomialMap

# Items 0 and 2 share a target, and item 1 has only zeros in the first tile.
SOURCES, TARGETS = [[0, 6], [2, 7], [4, 6]], [[8], [10], [8]]
POINTS = torch.tensor([[0.5, -1.0, 2.0, 3.0], [1.5, 0.25, -2.0, 1.0], [2, 3, 5, 7]])


def add_nodes(builder, xy, z, constant):
    """Return (x y z, constant · x²)."""
    x, y = xy
    product, square = builder.add_sum([(1, x, y)]), builder.add_sum([(1, x, x)])
    return [
        builder.add_dot_product([product], z),
        builder.add_sum([(1, square, *constant)]),
    ]


def make_tangent_problem(dtype, device="cpu"):
    linearized = PolynomialMap(add_nodes, [2, 1, 1], 2).linearize([0, 1])
    backend = create_backend(torch.device("cpu"), dtype, "torch")
    values = backend.evaluate_polynomials(
        linearized.value_polynomials, POINTS.to(dtype)
    )
    generator = torch.Generator().manual_seed(0)
    tangents = torch.randn(2, 12, TANGENT_LANE_COUNT, generator=generator, dtype=dtype)
    tangents[0, [2, 3, 7]] = 0
    return (
        linearized.tangent_graphs[0],
        values.contiguous().to(device),
        TangentBlocks(torch.tensor(SOURCES, device=device), (2, 1)),
        TangentBlocks(torch.tensor(TARGETS, device=device), (2,)),
        tangents.to(device),
    )


@pytest.mark.parametrize("name", ["torch", "numba", "triton"])
def test_tangents_match_closed_form(name):
    pytest.importorskip(name)
    device = "cuda" if name != "numba" and torch.cuda.is_available() else "cpu"
    *arguments, tangents = make_tangent_problem(torch.float64, device)
    expected = tangents.clone()
    for (x, y, z, constant), (first, last), (target,) in zip(
        POINTS.tolist(), SOURCES, TARGETS, strict=True
    ):
        dx, dy, dz = tangents[:, [first, first + 1, last]].unbind(dim=1)
        expected[:, target] += y * z * dx + x * z * dy + x * y * dz
        expected[:, target + 1] += 2 * constant * x * dx

    backend = create_backend(torch.device(device), torch.float64, name)
    backend.propagate_tangents(*arguments, tangents)

    assert_close(tangents, expected, rtol=1e-14, atol=1e-13)
