"""Fine-tuning that trains again on the new frames and those stored with a model."""

from dataclasses import replace

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nnff
from nnff.config import Settings
from nnff.data.dataset import Dataset
from nnff.data.reading import read_frames
from nnff.training import stored_frames
from nnff.training.job import Job, Stepped
from nnff.training.planning import make_plan
from nnff.training.stored_frames import store_frames, unpack_frames
from nnff.training.time_budget import Clock
from nnff.training.warm_start import WarmStart
from tests.samples import SMALL_SETTINGS, make_labelled_alloys

MTP = SMALL_SETTINGS["mtp"]
COPPER = make_labelled_alloys(8, elements=("Cu",))
ALLOYS = make_labelled_alloys(6)


@pytest.fixture(scope="module")
def copper_model():
    return nnff.train(COPPER, epochs=3, **MTP)


def count_stored_frames(model):
    return len(model.read_covariance()["frames"]["index"])


def test_new_element_gives_model_of_training_on_all_frames(copper_model, tmp_path):
    copper_model.save(tmp_path / "model.h5")

    # The structures that are given again must not count twice.
    tuned = nnff.train(COPPER[6:] + ALLOYS, init=tmp_path / "model.h5", epochs=3)

    expected = nnff.train(COPPER + ALLOYS, epochs=3, **MTP)
    assert tuned.elements == ["Cu", "Au"]
    assert_array_equal(tuned.parameters, expected.parameters)
    assert tuned.uncertainty.force_scale == expected.uncertainty.force_scale


def test_familiar_frames_update_filter_until_they_add_up(copper_model):
    model = copper_model
    for count, added_atom_count in (9, 8), (10, 16), (11, 0):
        frames = make_labelled_alloys(1, first=count, elements=("Cu",))

        model = nnff.train(frames, init=model, epochs=3)

        assert count_stored_frames(model) == count
        assert model.record["refit"]["added_atom_count"] == added_atom_count


def test_limit_too_short_for_refit_updates_filter_with_warning(copper_model):
    refit = copper_model.record["refit"] | {"processed_atom_count": 1000}
    model = replace(copper_model, record=copper_model.record | {"refit": refit})
    frames = make_labelled_alloys(5, first=20, elements=("Cu",))

    with pytest.warns(UserWarning, match="at least --epochs 10"):
        tuned = nnff.train(frames, init=model, epochs=2)

    assert tuned.record["refit"]["added_atom_count"] == 40


@pytest.mark.parametrize(("factor", "text"), [(-1, "-"), (1 / 51.42, "0.0")])
def test_single_frame_with_wrong_force_sign_or_unit_is_refused(
    copper_model, factor, text
):
    frame = read_frames(COPPER)[0]

    with pytest.raises(nnff.InputError, match=f"its forces are {text}.* times those"):
        nnff.train([replace(frame, forces=factor * frame.forces)], init=copper_model)


@pytest.mark.usefixtures("empty_plots")
def test_refit_resumes_without_init(copper_model, tmp_path):
    settings, clock = {"epochs": 3, "batch_size": 2}, Clock()
    job = Job(ALLOYS, Settings(**settings), init=copper_model, out=tmp_path)
    for event in job.iterate_events(clock):
        clock.is_interrupted = (
            isinstance(event, Stepped) and event.run.progress.update_count >= 9
        )

    resumed = nnff.train(ALLOYS, out=tmp_path, resume=True, **settings)

    expected = nnff.train(ALLOYS, init=copper_model, **settings)
    assert_array_equal(resumed.parameters, expected.parameters)
    assert count_stored_frames(resumed) == 14


def test_refit_grows_only_default_size(copper_model):
    small = make_plan(read_frames(COPPER[:2]), None, Settings(cutoff=4.5)).initial_model
    data = read_frames(make_labelled_alloys(40, elements=("Cu",), repeat=(3, 3, 4)))

    def count_refitted_parameters(model):
        warm_start = WarmStart(model, None, False, earlier_frames=[])
        plan = make_plan(data, None, Settings(check_data=False), warm_start)
        return len(plan.initial_model.parameters)

    assert count_refitted_parameters(small) > len(small.parameters)
    assert count_refitted_parameters(copper_model) == len(copper_model.parameters)


def test_only_covariance_file_holds_frames(copper_model, tmp_path):
    copper_model.save(tmp_path / "model.h5")

    coordinate = COPPER[3].positions[1].tobytes()
    assert coordinate not in (tmp_path / "model.h5").read_bytes()
    with h5py.File(tmp_path / "model.covariance.h5") as file:
        assert coordinate in file["trainer/frames/atoms"][...].tobytes()


def test_stored_frames_lack_only_ignored_labels():
    data = read_frames(ALLOYS)

    stored = unpack_frames(store_frames(data, Settings(energy_weight=0)))

    expected = Dataset([replace(frame, energy=None) for frame in data])
    assert Dataset(stored).compute_digest() == expected.compute_digest()


def test_subset_of_large_set_keeps_rare_kinds(monkeypatch):
    monkeypatch.setattr(stored_frames, "MAX_STORED_ATOMS", 200)
    dimers = make_labelled_alloys(2, repeat=(2, 1, 1))
    data = read_frames(make_labelled_alloys(40) + COPPER[:3] + dimers)

    stored = Dataset(unpack_frames(store_frames(data, Settings())))

    assert 190 < stored.sizes.sum() <= 200
    assert np.count_nonzero(stored.sizes == 2) == 2
    assert sum(79 not in frame.numbers for frame in stored) == 3
