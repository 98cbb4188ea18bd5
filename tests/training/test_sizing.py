"""Models of many elements stay in proportion to the data and the time."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import nnff
from nnff.config import Settings
from nnff.data.dataset import Dataset
from nnff.data.reading import read_frames
from nnff.jacobian.rows import iterate_jacobian_rows
from nnff.models.prediction import predict_observables
from nnff.training.planning import make_plan
from tests.samples import make_labelled_alloys


def make_many_element_plan(element_count, frame_count, **settings):
    rng = np.random.default_rng(0)
    frames = [
        replace(frame, numbers=20 + rng.permutation(32) % element_count)
        for frame in read_frames(
            make_labelled_alloys(2, 0, ("Cu",), (4, 4, 2)) * (frame_count // 2)
        )
    ]
    settings = Settings(cutoff=3.5, check_data=False, valid_fraction=0, **settings)
    return make_plan(Dataset(frames), None, settings)


@pytest.mark.parametrize("family_name", ["mtp", "dp"])
@pytest.mark.parametrize(("frame_count", "max_time"), [(40, None), (400, 1)])
def test_32_elements_give_small_model_for_little_data_or_time(
    family_name, frame_count, max_time
):
    plan = make_many_element_plan(32, frame_count, model=family_name, max_time=max_time)

    assert (
        len(plan.initial_model.parameters) <= 3 * 40 * 32
    )  # force labels of 40 frames


def test_additive_mixing_has_exact_jacobian_and_round_trips(tmp_path):
    plan = make_many_element_plan(16, 2, precision="float64")
    model, structures = plan.initial_model, plan.loader.load_frame(0).structures
    mixing = model.architecture.parameter_slices["radial.mixing"]
    potential = model.create_potential(precision="float64")
    step = torch.zeros_like(potential.parameters)
    step[mixing] = 1e-5 * torch.sin(torch.arange(mixing.stop - mixing.start))

    rows = torch.cat(
        [
            H
            for _, H in iterate_jacobian_rows(
                potential, structures, include_stress=False
            )
        ]
    )

    high, low = (
        predict_observables(
            potential.with_parameters(potential.parameters + s), structures
        ).forces
        for s in (step, -step)
    )
    assert mixing.stop - mixing.start == 2 * 16 * 9
    assert abs(high - low).max() > 1e-7
    assert_allclose(rows[:-1] @ step, (high - low).ravel() / 2, atol=1e-11)
    model.save(tmp_path / "model.h5")
    loaded = nnff.load(tmp_path / "model.h5").create_potential(precision="float64")
    assert_array_equal(
        predict_observables(loaded, structures).forces,
        predict_observables(potential, structures).forces,
    )
