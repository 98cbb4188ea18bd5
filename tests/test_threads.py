"""The suite runs on one thread, so these tests run the paths that use several."""

from contextlib import contextmanager

import pytest
import torch
from numpy.testing import assert_allclose
from torch.testing import assert_close

import nnff
from nnff.jacobian.rows import iterate_jacobian_rows
from nnff.models.prediction import predict_per_atom
from tests.samples import (
    SMALL_SETTINGS,
    make_alloy,
    make_labelled_alloys,
    make_random_model,
    make_structures,
)


@contextmanager
def use_threads(thread_count):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@pytest.mark.parametrize("is_inference_mode", [False, True])
def test_predictions_and_rows_do_not_depend_on_thread_count(
    family_name, is_inference_mode
):
    model = make_random_model(family_name)

    def compute_results(thread_count):
        with use_threads(thread_count), torch.inference_mode(is_inference_mode):
            potential = model.create_potential(precision="float64")
            limits = potential.backend.limits._replace(max_prediction_pairs=50)
            potential.backend.limits = limits
            structures = make_structures(model, [make_alloy(0)])
            (part,) = iterate_jacobian_rows(potential, structures, True)
            return predict_per_atom(potential, structures).forces, part.values

    assert_close(compute_results(2), compute_results(1), rtol=1e-9, atol=1e-10)


def test_training_does_not_depend_on_thread_count():
    # There are enough pairs for predictions to be split into chunks.
    frames = make_labelled_alloys(12, repeat=(4, 4, 4))
    settings = SMALL_SETTINGS["mtp"] | {"epochs": 1, "precision": "float64"}

    def train_model(thread_count):
        with use_threads(thread_count):
            return nnff.train(frames, device="cpu", **settings)

    assert_allclose(train_model(2).parameters, train_model(1).parameters, atol=1e-6)
