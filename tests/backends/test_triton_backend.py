"""The Triton kernels against the torch reference: on a GPU, or else interpreted."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from ase import Atoms

from nnff.backends import create_backend
from nnff.basis.layout import MomentLayout
from nnff.basis.splines import INTERVAL_COUNT, Splines
from nnff.graph.observables import Observables
from nnff.jacobian.rows import compute_parameter_gradient, iterate_jacobian_rows
from nnff.models.prediction import get_batch_graph, predict_per_atom
from tests.samples import make_alloy, make_random_model, make_structures

pytest.importorskip("triton")
# The interpreter also computes on the uninitialized padding of a tile.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
# The interpreter takes milliseconds for each tile, so it gets a few atoms.
REPEAT = (3, 3, 2) if HAS_GPU else (1, 1, 2)
# Rounding, through sums of thousands of terms that partly cancel.
MAX_RELATIVE_ERRORS = {torch.float64: 1e-11, torch.float32: 1e-4}
DTYPES = list(MAX_RELATIVE_ERRORS) if HAS_GPU else [torch.float64]


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param


def create_potentials(model, dtype):
    """Return the Triton potential, and the reference in float64."""
    parameters = torch.tensor(model.parameters, device=DEVICE)
    return (
        model.architecture.create_potential(
            parameters.to(dtype), backend_name="triton"
        ),
        model.architecture.create_potential(parameters, backend_name="torch"),
    )


def assert_relatively_close(actual, expected, dtype):
    actual, expected = (
        torch.as_tensor(values).double() for values in (actual, expected)
    )
    assert expected.norm() > 0
    assert (actual - expected).norm() <= MAX_RELATIVE_ERRORS[dtype] * expected.norm()


@pytest.fixture(scope="module")
def model(family_name):
    return make_random_model(family_name)


@pytest.fixture(scope="module")
def structures(model):
    return make_structures(model, [make_alloy(1, repeat=REPEAT), Atoms("Au")])


def test_predictions_match_reference(model, structures, dtype):
    actual, expected = (
        predict_per_atom(p, structures) for p in create_potentials(model, dtype)
    )

    for actual_values, expected_values in zip(actual, expected, strict=True):
        assert_relatively_close(actual_values, expected_values, dtype)


def test_jacobian_rows_match_reference(model, structures, dtype):
    if model.architecture.family.layer_count == 2 and not HAS_GPU:
        pytest.skip("too slow in the interpreter; test_tangents.py has its kernel")
    actual, expected = (
        torch.cat([part.values for part in iterate_jacobian_rows(p, structures, True)])
        for p in create_potentials(model, dtype)
    )

    for columns in model.architecture.parameter_slices.values():
        assert_relatively_close(actual[:, columns], expected[:, columns], dtype)


@pytest.mark.skipif(not HAS_GPU, reason="too slow in the interpreter")
@pytest.mark.parametrize("elements", [("Cu",), ("Ni", "Cu", "Pd", "Ag", "Au")])
def test_chunked_rows_and_gradients_match_reference(family_name, elements, dtype):
    model = make_random_model(family_name, elements)
    frames = [make_alloy(seed, elements, repeat=(4, 4, 3)) for seed in range(3)]
    structures, rng = make_structures(model, frames), np.random.default_rng(0)
    shapes = len(frames), (structures.center_count, 3), (len(frames), 6)
    coefficients = Observables(*(rng.normal(size=shape) for shape in shapes))
    potentials = create_potentials(model, dtype)
    potentials[0].backend.limits = potentials[0].backend.limits._replace(
        max_gradient_pairs=900, max_jacobian_pairs=700, max_row_bytes=1 << 20
    )

    rows = (
        torch.cat([part.values for part in iterate_jacobian_rows(p, structures, True)])
        for p in potentials
    )
    gradients = (
        compute_parameter_gradient(p, structures, coefficients, by_frame=True)
        for p in potentials
    )

    assert_relatively_close(*rows, dtype)
    assert_relatively_close(*gradients, dtype)


@pytest.mark.parametrize("max_l", [1, 4, 7, 10])
def test_pair_kernels_match_reference_for_many_channels(max_l, dtype):
    model, generator = make_random_model("mtp"), torch.Generator().manual_seed(max_l)
    structures = make_structures(model, [make_alloy(2, repeat=(1, 1, 2))])
    graph = get_batch_graph(create_potentials(model, dtype)[0], structures)
    layout = MomentLayout(np.arange(48) % (max_l + 1))  # more than one tile of channels
    knots = torch.linspace(0, 1, INTERVAL_COUNT + 3)[:, None]
    points = torch.sin(knots * 20 * torch.randn(4, 1, 48, generator=generator))
    points *= (1 - knots / knots[-3]).clamp(min=0) ** 2
    gradients = torch.randn(2, layout.component_count, generator=generator)

    def run_kernels(name, dtype):
        backend, typed_graph = (
            create_backend(DEVICE, dtype, name),
            graph.with_dtype(dtype),
        )
        # A cutoff below the neighbor list's adds pairs that must count as zero.
        splines = Splines(points.to(DEVICE, dtype), model.cutoff - 0.3)
        return (
            backend.compute_moments(typed_graph, splines, layout),
            backend.compute_pair_gradients(
                typed_graph, splines, layout, gradients.to(DEVICE, dtype)
            ),
            *backend.compute_pair_terms(typed_graph, splines, max_l),
        )

    results = run_kernels("triton", dtype), run_kernels("torch", torch.float64)

    for actual, expected in zip(*results, strict=True):
        assert_relatively_close(actual, expected, dtype)


@pytest.mark.skipif(not HAS_GPU, reason="too slow in the interpreter")
def test_frame_without_pairs_matches_reference(dtype):
    model = make_random_model("mtp")
    structures = make_structures(model, [Atoms("Au")])

    actual, expected = (
        torch.cat([part.values for part in iterate_jacobian_rows(p, structures, False)])
        for p in create_potentials(model, dtype)
    )

    assert_relatively_close(actual, expected, dtype)


@pytest.mark.skipif(HAS_GPU, reason="the other tests compile the kernels on a GPU")
def test_kernels_compile_for_sm_90():
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.backends.compile_triton_kernels", "float32"]

    output = subprocess.check_output(command, env=environment, text=True)

    assert len(set(output.split())) == 11  # the kernels' names
