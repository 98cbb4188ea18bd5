"""The analytic Jacobian of each backend against autograd and finite differences."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from ase import Atoms
from torch.testing import assert_close

from nnff.graph.observables import Observables
from nnff.jacobian import autograd
from nnff.jacobian.rows import (
    compute_parameter_gradient,
    flatten_observables,
    iterate_jacobian_rows,
)
from nnff.models.potential import Potential
from nnff.models.prediction import predict_observables
from tests.samples import (
    make_alloy,
    make_irregular_frames,
    make_random_model,
    make_structures,
)

CASES = {
    "mtp": ("mtp", ("Cu", "Au")),
    "dp": ("dp", ("Cu", "Au")),
    "trained mixing": ("mtp", ("Ni", "Cu", "Pd", "Ag", "Au")),
    "two layers": ("two_layer", ("Cu", "Au")),
}
ROUNDING = {"rtol": 1e-9, "atol": 1e-10}  # float64, through thousands of operations
for_each_backend = pytest.mark.parametrize("backend_name", ["numba", "torch"])


@pytest.fixture(scope="module", params=CASES)
def model(request):
    return make_random_model(*CASES[request.param])


@pytest.fixture(scope="module")
def structures(model):
    return make_structures(model, make_irregular_frames(tuple(model.elements)))


@pytest.fixture(scope="module")
def expected_rows(model, structures):
    parts = autograd.iterate_jacobian_rows(create_potential(model), structures, True)
    return torch.cat([part.values for part in parts])


def create_potential(model, backend_name="numba"):
    return model.architecture.create_potential(
        torch.tensor(model.parameters), model.guard, backend_name=backend_name
    )


def predict_vector(potential, structures):
    observables = predict_observables(potential, structures)
    return torch.tensor(flatten_observables(observables, include_stress=True))


def compute_rows(potential, structures):
    parts = iterate_jacobian_rows(potential, structures, include_stress=True)
    return torch.cat([part.values for part in parts])


def create_zero_coefficients(structures):
    frame_count = len(structures.volumes)
    shapes = frame_count, (structures.center_count, 3), (frame_count, 6)
    return Observables(*map(np.zeros, shapes))


def test_autograd_rows_match_finite_differences(model, structures, expected_rows):
    step_size = 1e-6  # truncation error ~ step_size², roundoff ~ 1e-15 / step_size
    potential = create_potential(model)
    direction = np.random.default_rng(0).normal(size=len(model.parameters))
    direction = torch.tensor(direction * model.prior_std)

    above, below = (
        predict_vector(
            potential.with_parameters(potential.parameters + step), structures
        )
        for step in (step_size * direction, -step_size * direction)
    )

    expected = (above - below) / (2 * step_size)
    assert expected.abs().max() > 0.1
    assert_close(expected_rows @ direction, expected, rtol=1e-6, atol=1e-6)


@for_each_backend
def test_predictions_match_autograd(model, structures, backend_name):
    potential = create_potential(model, backend_name)
    reference = Potential(
        model.architecture, potential.parameters, None, potential.process_group, "torch"
    )

    actual = predict_vector(potential, structures)

    assert_close(actual, predict_vector(reference, structures), **ROUNDING)


@for_each_backend
def test_rows_match_autograd(model, structures, expected_rows, backend_name):
    actual = compute_rows(create_potential(model, backend_name), structures)

    assert (expected_rows.abs().amax(dim=0) > 0).double().mean() > 0.9
    assert_close(actual, expected_rows, **ROUNDING)


@for_each_backend
def test_rows_do_not_depend_on_chunking(model, structures, expected_rows, backend_name):
    potential = create_potential(model, backend_name)
    potential.backend.limits = potential.backend.limits._replace(
        max_jacobian_pairs=30, max_row_bytes=150 * len(model.parameters)
    )

    parts = list(iterate_jacobian_rows(potential, structures, include_stress=True))

    assert len(parts) > 2
    assert sum(len(part.values) for part in parts) == len(expected_rows)
    for row_slice, values in parts:
        assert_close(values, expected_rows[row_slice], **ROUNDING)


@pytest.mark.parametrize("implementation", ["numba", "torch", "autograd"])
@pytest.mark.parametrize("is_dense", [True, False], ids=["dense", "one force"])
def test_gradient_equals_weighted_sum_of_rows(
    model, structures, expected_rows, implementation, is_dense
):
    coefficients, rng = create_zero_coefficients(structures), np.random.default_rng(0)
    for array in coefficients if is_dense else []:
        array[...] = rng.normal(size=array.shape)
    coefficients.forces[-1, 1] = 0.7

    if implementation == "autograd":
        potential = create_potential(model)
        (actual,) = autograd.compute_parameter_gradient(
            potential, structures, coefficients
        )
    else:
        potential = create_potential(model, implementation)
        (actual,) = compute_parameter_gradient(potential, structures, coefficients)

    row_weights = torch.tensor(flatten_observables(coefficients, include_stress=True))
    assert_close(actual, row_weights @ expected_rows, **ROUNDING)


def test_gradient_by_frame_equals_energy_rows(model, structures, expected_rows):
    potential, coefficients = (
        create_potential(model),
        create_zero_coefficients(structures),
    )
    # A frame then spans several chunks.
    potential.backend.limits = potential.backend.limits._replace(max_gradient_pairs=50)
    coefficients.energies[:] = 1

    actual = compute_parameter_gradient(
        potential, structures, coefficients, by_frame=True
    )

    is_energy = flatten_observables(coefficients, include_stress=True) > 0
    assert_close(actual, expected_rows[is_energy], **ROUNDING)


@for_each_backend
def test_isolated_atom_has_zero_force_rows(model, backend_name):
    structures = make_structures(model, [Atoms("Au")])

    rows = compute_rows(create_potential(model, backend_name), structures)

    assert not rows[:3].any()
    assert rows[3].isfinite().all() and rows[3].any()


def test_rows_are_those_of_unguarded_potential(trained):
    atoms = make_alloy(5, repeat=(2, 2, 1))
    atoms.set_cell(0.8 * atoms.cell, scale_atoms=True)
    structures = make_structures(trained, [atoms])
    guarded, unguarded = (
        replace(trained, guard=guard).create_potential(precision="float64")
        for guard in (trained.guard, None)
    )

    actual = compute_rows(guarded, structures)

    difference = predict_vector(guarded, structures) - predict_vector(
        unguarded, structures
    )
    assert difference.abs().max() > 0.01  # the guard is active
    assert_close(actual, compute_rows(unguarded, structures), **ROUNDING)


def test_rows_are_computed_in_inference_mode(model, structures, expected_rows):
    with torch.inference_mode():
        actual = compute_rows(create_potential(model), replace(structures))

    assert_close(actual, expected_rows, **ROUNDING)
