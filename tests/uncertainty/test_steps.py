"""A corrected step changes the predictions as the linearization says."""

import numpy as np
import pytest
import torch

from nnff.graph.observables import Observables
from nnff.jacobian.rows import iterate_jacobian_rows
from nnff.models.prediction import predict_observables
from nnff.uncertainty.hyperparameters import UpdateHyperparameters
from nnff.uncertainty.steps import LinearizationPoint, RowSample, apply_step
from tests.samples import make_alloy, make_random_model, make_structures

NOISE_STD = 1e-4  # small, so that the ridge of a correction has little effect
RULE = UpdateHyperparameters(max_loss_ratio=1.0)


@pytest.fixture(scope="module")
def problem():
    """Labels that the linearized model fits exactly, after a large step."""
    model = make_random_model("two_layer")
    potential = model.create_potential(precision="float64")
    structures = make_structures(model, [make_alloy(seed) for seed in range(3)])
    H = torch.cat(
        [part.values for part in iterate_jacobian_rows(potential, structures, False)]
    )
    prior_std = torch.tensor(model.prior_std)
    noise = torch.randn(len(prior_std), generator=torch.Generator().manual_seed(0))
    step = 0.03 * prior_std * noise
    forces, energies = np.split((H @ step).numpy(), [3 * structures.center_count])
    residuals = Observables(energies, forces.reshape(-1, 3), np.zeros((3, 6)))
    scales = Observables(*((values != 0) / NOISE_STD for values in residuals))
    point = LinearizationPoint(
        structures, predict_observables(potential, structures), residuals, scales
    )
    sample = RowSample(np.arange(len(H)), torch.arange(len(H)), prior_std**-2)
    for rows in slice(0, 10), slice(10, len(H)):
        sample.record_rows(rows, H[rows] / NOISE_STD)
    return potential, point, step, sample


def test_correction_removes_second_order_error(problem):
    potential, point, step, sample = problem

    plain, corrected = (
        np.linalg.norm(
            point.compute_residuals(apply_step(potential, point, step, rows, RULE))
        )
        for rows in (None, sample)
    )

    assert plain > 0.01 * np.linalg.norm(point.scale_rows(point.residuals))
    assert corrected < 0.1 * plain


@pytest.mark.parametrize("factor", [-1, np.nan])
def test_step_that_only_raises_the_loss_is_rejected(problem, factor):
    potential, point, step, sample = problem

    result = apply_step(potential, point, factor * step, sample, RULE)

    assert result is potential
