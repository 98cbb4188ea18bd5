"""Single updates of each trainer."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.testing import assert_close

from nnff.config import Settings
from nnff.data.reading import read_frames
from nnff.graph.observables import Observables
from nnff.jacobian.rows import iterate_jacobian_rows
from nnff.models.prediction import predict_observables
from nnff.training.planning import make_plan
from nnff.training.progress import TrainingProgress
from nnff.training.trainers import create_trainer
from nnff.training.trainers.base import create_noise_model
from nnff.training.trainers.rlekf import (
    combine_residuals,
    compute_energy_factors,
    compute_total_residuals,
)
from tests.samples import (
    SMALL_SETTINGS,
    label_with_emt,
    make_alloy,
    make_labelled_alloys,
)


def make_small_plan(**overrides):
    settings = SMALL_SETTINGS["dp"] | {"precision": "float64"} | overrides
    return make_plan(
        read_frames(make_labelled_alloys(4)), None, Settings.from_mapping(settings)
    )


def compute_first_step(plan, batch):
    trainer = create_trainer(plan)
    trainer.step(batch, TrainingProgress())
    return trainer.potential.parameters.numpy() - plan.initial_model.parameters


def test_rlekf_step_matches_dense_formula_of_paper():
    plan = make_small_plan(optimizer="rlekf", block_size=60)
    trainer, batch, atom_count = create_trainer(plan), plan.loader.load_batch([0]), 8
    potential = trainer.potential

    trainer.step(batch, TrainingProgress())

    block_mask = torch.block_diag(*(torch.ones(n, n) for n in plan.blocks.sizes))
    P, forgetting_factor = torch.eye(len(block_mask)).double(), 0.98
    rng = np.random.default_rng([0, 3, 0])
    for index in range(5):
        ((_, H),) = iterate_jacobian_rows(
            potential, batch.structures, include_stress=False
        )
        predicted = predict_observables(potential, batch.structures)
        if index == 0:
            residual = batch.labels.energies[0] - predicted.energies[0]
            e, h = abs(residual) / atom_count, np.sign(residual) * H[-1] / atom_count
        else:
            atoms = rng.permutation(atom_count)[:6]
            residuals = torch.tensor(batch.labels.forces - predicted.forces)[atoms]
            rows = H[:-1].view(atom_count, 3, -1)[atoms]
            e = residuals.abs().mean() / atom_count
            h = (residuals.sign()[..., None] * rows).sum(dim=(0, 1)) / (18 * atom_count)
        gain = P @ h / (forgetting_factor * len(plan.blocks.sizes) + h @ P @ h)
        potential = potential.with_parameters(potential.parameters + gain * e)
        P = block_mask * (P - torch.outer(gain, P @ h)) / forgetting_factor
        forgetting_factor = 0.9987 * forgetting_factor + 1 - 0.9987
    assert_close(
        trainer.potential.parameters, potential.parameters, rtol=1e-8, atol=1e-10
    )


def test_rlekf_minibatch_sums_rows_and_scales_mean_residual():
    plan = make_small_plan(optimizer="rlekf")
    potential = create_trainer(plan).potential

    def measure_energies(indices):
        batch = plan.loader.load_batch(indices)
        residuals = compute_total_residuals(
            batch, predict_observables(potential, batch.structures)
        )
        factors = compute_energy_factors(batch, residuals)
        return factors.energies, combine_residuals(factors, residuals)

    factors, residual = measure_energies([0, 1, 2])

    frame_factors, frame_residuals = zip(
        *(measure_energies([k]) for k in range(3)), strict=True
    )
    assert_allclose(factors, np.concatenate(frame_factors))
    assert_allclose(residual, np.mean(frame_residuals) * 3**0.5)


@pytest.mark.parametrize("optimizer", ["ekf", "rlekf", "bpm", "adam"])
def test_step_ignores_labels_of_zero_weight_frame(optimizer):
    plan = make_small_plan(optimizer=optimizer)
    batch = plan.loader.load_batch([0, 1])._replace(sample_weights=np.array([1.0, 0.0]))
    corrupted = Observables(*map(np.copy, batch.labels))
    for labels in corrupted:
        labels[len(labels) // 2 :] = 50 - 100 * labels[len(labels) // 2 :]

    actual = compute_first_step(plan, batch._replace(labels=corrupted))

    expected = compute_first_step(plan, batch)
    assert abs(expected).max() > 1e-6
    assert_allclose(actual, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("exclusion", ["zero weight", "no labels"])
def test_update_with_excluded_frame_equals_update_without_it(exclusion):
    plan = make_small_plan()
    batch = plan.loader.load_batch([0, 1])
    if exclusion == "zero weight":
        batch.sample_weights[1] = 0
    else:
        for labels in batch.labels:
            labels[len(labels) // 2 :] = np.nan

    def update_posterior(batch):
        posterior = replace(create_trainer(plan).posterior, frame_multiplicity=1.0)
        posterior.update_with_frames(batch)
        return posterior

    actual, expected = (
        update_posterior(batch),
        update_posterior(plan.loader.load_batch([0])),
    )

    assert_close(
        actual.potential.parameters, expected.potential.parameters, rtol=0, atol=1e-9
    )
    assert_close(
        actual.filter.draw_samples(2),
        expected.filter.draw_samples(2),
        rtol=0,
        atol=1e-9,
    )
    assert_allclose(actual.noise.variances, expected.noise.variances)


@pytest.mark.parametrize("missing", ["energies", "forces", "stresses"])
def test_update_with_missing_label_solves_ridge_regression_without_its_rows(missing):
    plan = make_small_plan()
    batch = plan.loader.load_batch([0])
    getattr(batch.labels, missing)[:] = np.nan
    posterior = replace(create_trainer(plan).posterior, frame_multiplicity=1.0)
    initial = posterior.potential

    posterior.update_with_frames(batch, weight=1e-3, downweight_outliers=False)

    def flatten(observables):
        return np.concatenate(
            [observables.forces, observables.energies, observables.stresses], axis=None
        )

    ((_, H),) = iterate_jacobian_rows(initial, batch.structures, include_stress=True)
    residuals = flatten(batch.labels) - flatten(
        predict_observables(initial, batch.structures)
    )
    scales = flatten(posterior.noise.compute_inverse_std(batch.structures, 1e-3))
    is_labelled = ~np.isnan(residuals)
    H, e = (H.numpy() * scales[:, None])[is_labelled], (residuals * scales)[is_labelled]
    expected = np.linalg.solve(
        np.diag(plan.initial_model.prior_std**-2) + H.T @ H, H.T @ e
    )
    assert abs(expected).max() > 1e-5
    assert_allclose(
        posterior.potential.parameters - initial.parameters, expected, atol=1e-10
    )


def test_ekf_step_backtracks_after_overshoot():
    plan = make_small_plan()
    batch, trainer = plan.loader.load_batch([0, 1]), create_trainer(plan)
    update = trainer.posterior.filter.update
    trainer.posterior.filter.update = lambda *arguments: 8 * update(*arguments)

    trainer.step(batch, TrainingProgress())

    step = trainer.potential.parameters.numpy() - plan.initial_model.parameters
    assert (
        0
        < np.linalg.norm(step)
        < 2.01 * np.linalg.norm(compute_first_step(plan, batch))
    )


def test_refit_energies_backtracks_after_overshoot():
    plan = make_small_plan()
    batch, trainer = plan.loader.load_batch([0, 1, 2]), create_trainer(plan)
    for _ in range(3):
        trainer.step(batch, TrainingProgress())
    update = trainer.posterior.filter.update
    trainer.posterior.filter.update = lambda *args, **kwargs: (
        12 * update(*args, **kwargs)
    )

    def compute_energy_error():
        predicted = predict_observables(trainer.potential, batch.structures)
        return np.linalg.norm(predicted.energies - batch.labels.energies)

    initial_error = compute_energy_error()
    trainer.posterior.refit_energies([batch])

    assert compute_energy_error() < 1.2 * initial_error


def test_small_frame_energies_are_weighted_per_atom_down_to_quarter_of_median():
    repeats = [(1, 1, 1), (2, 2, 1), (2, 2, 2), *[(4, 2, 2)] * 3, *[(4, 4, 4)] * 3]
    frames = [label_with_emt(make_alloy(0, ("Cu",), repeat)) for repeat in repeats]
    settings = Settings.from_mapping(SMALL_SETTINGS["mtp"] | {"valid_fraction": 0})
    plan = make_plan(read_frames(frames), None, settings)
    structures = plan.loader.load_batch([0, 1, 2, 3, 8]).structures

    inverse_std = create_noise_model(plan).compute_inverse_std(structures)

    per_atom = inverse_std.energies * structures.atom_counts
    assert_allclose(per_atom / per_atom[3], [0.5, 1, 1, 1, 2])


def test_gradient_trainer_descends_loss_of_filter():
    plan = make_small_plan()
    batch, ekf_trainer = plan.loader.load_batch([0, 1]), create_trainer(plan)
    expected = torch.zeros_like(ekf_trainer.potential.parameters)

    def record_gradient(measurements, *_):
        expected.sub_(sum(e @ H for H, e in measurements))
        return torch.zeros_like(expected)

    ekf_trainer.posterior.filter.update = record_gradient
    ekf_trainer.step(batch, TrainingProgress())
    trainer = create_trainer(make_small_plan(optimizer="bpm"))

    trainer.step(batch, TrainingProgress())

    actual = trainer.scaled_parameters.grad / trainer.prior_std
    assert_close(actual / actual.norm(), expected / expected.norm())


def test_ekf_step_is_rejected_if_no_halving_is_acceptable():
    plan = make_small_plan()
    trainer = create_trainer(plan)
    update = trainer.posterior.filter.update
    trainer.posterior.filter.update = lambda *arguments: 1e4 * update(*arguments)

    trainer.step(plan.loader.load_batch([0, 1]), TrainingProgress())

    assert_allclose(trainer.potential.parameters, plan.initial_model.parameters, rtol=0)
