import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nnff
from nnff.config import Settings
from nnff.training.hyperparameters import Hyperparameters
from nnff.training.job import Job
from tests.samples import SMALL_SETTINGS, make_labelled_alloys

MTP = SMALL_SETTINGS["mtp"]
OVERRIDDEN = Hyperparameters().override_values(
    {"noise.noise_ratios": (3, 1, 1), "ekf.window_fraction": 0.5}
)


def train_overridden(epochs, out=None):
    settings = Settings.from_mapping(MTP | {"epochs": epochs})
    job = Job(make_labelled_alloys(8), settings, out=out, hyperparameters=OVERRIDDEN)
    return job.run_to_completion().evaluation.model


def test_overrides_affect_training_and_persist_in_model_and_checkpoint(tmp_path):
    frames = make_labelled_alloys(8)
    train_overridden(epochs=1, out=tmp_path)

    resumed = nnff.train(frames, out=tmp_path, resume=True, epochs=2, **MTP)

    assert (
        Hyperparameters.from_record(nnff.load(tmp_path / "model.h5").record)
        == OVERRIDDEN
    )
    assert_array_equal(resumed.parameters, train_overridden(epochs=2).parameters)
    assert not np.allclose(
        resumed.parameters, nnff.train(frames, epochs=2, **MTP).parameters
    )


def test_override_values_rejects_unknown_name():
    with pytest.raises(TypeError, match="window_size"):
        Hyperparameters().override_values({"ekf.window_size": 1})


@pytest.mark.parametrize("record", [{}, {"hyperparameters": {"ekf.removed": 1}}])
def test_from_record_uses_defaults_for_other_versions(record):
    assert Hyperparameters.from_record(record) == Hyperparameters()
