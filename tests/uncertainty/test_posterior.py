import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from nnff.data.reading import read_frames
from nnff.graph.batches import BatchLoader
from nnff.graph.residuals import compute_residuals
from nnff.jacobian.rows import iterate_jacobian_rows
from nnff.models.prediction import predict_observables
from nnff.uncertainty.posterior import Posterior
from tests.samples import label_with_emt, make_alloy

FRAMES = [label_with_emt(make_alloy(seed, rattle=0.1)) for seed in range(200, 203)]


@pytest.fixture
def posterior(trained):
    return Posterior.from_model(trained, trained.read_covariance(), torch.device("cpu"))


@pytest.fixture
def loader(trained):
    return BatchLoader(
        read_frames(FRAMES), trained.architecture.atomic_numbers, trained.cutoff
    )


def test_predict_std_matches_covariance(posterior, loader):
    structures = loader.load_frame(0).structures
    (part,) = iterate_jacobian_rows(posterior.potential, structures, False)

    _, actual = posterior.predict_std(structures)

    expected = posterior.filter.compute_variances(part.values[:-1]).sqrt()
    # An RMS over 96 samples has a relative std of 1 / √192 = 7%.
    assert_allclose(actual.ravel(), expected, rtol=0.25)
    assert actual.mean() == pytest.approx(float(expected.mean()), rel=0.07)


def test_update_with_frames_lowers_error_and_std(posterior, loader):
    batch = loader.load_frame(0)

    def compute_error_and_std():
        predicted = predict_observables(posterior.potential, batch.structures)
        _, force_std = posterior.predict_std(batch.structures)
        return (batch.labels.forces - predicted.forces).std(), force_std.mean()

    initial_error, initial_std = compute_error_and_std()
    posterior.update_with_frames(batch, weight=10, downweight_outliers=False)
    posterior.refresh_samples()

    error, std = compute_error_and_std()
    assert error < 0.8 * initial_error
    assert std < initial_std


def test_select_frames_leaves_covariance_unchanged(posterior, loader):
    expected = posterior.filter.draw_samples(2)

    assert sorted(posterior.select_frames(loader, 3)) == [0, 1, 2]
    assert_array_equal(posterior.filter.draw_samples(2), expected)


def test_noise_model_is_not_mutated(posterior, loader):
    batch, noise = loader.load_frame(0), posterior.noise
    residuals = compute_residuals(
        batch, predict_observables(posterior.potential, batch.structures)
    )
    expected = noise.variances.copy()

    noise.weigh_residuals(batch, residuals)
    updated = noise.observe_residuals(batch, residuals)

    assert_array_equal(noise.variances, expected)
    assert (updated.variances != expected).all()
