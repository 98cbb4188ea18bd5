"""A run's output directory loses nothing, however the run ends."""

import os
import shutil
from contextlib import closing
from pathlib import Path

import ase.io
import pytest
from numpy.testing import assert_array_equal

import nnff
from nnff.config import Settings
from nnff.storage import locking
from nnff.training.job import Interrupted, Job, Stepped
from nnff.training.time_budget import Clock
from tests.samples import make_labelled_alloys

pytestmark = pytest.mark.usefixtures("empty_plots")

SETTINGS = {"cutoff": 4.5, "channels": (3, 2), "level": 4, "hidden": (1,), "epochs": 3}
DIVERGING = {"optimizer": "adam", "learning_rate": 1e4}
FRAMES = make_labelled_alloys(12)
RUN_FILES = {
    "model.h5",
    "model.covariance.h5",
    "checkpoint.h5",
    "settings.toml",
    "history.csv",
    "learning-curve.png",
    "parity.png",
}


def train(out, **options):
    return nnff.train(FRAMES, out=out, **SETTINGS | options)


def start_job(out, clock=None, resume=False, overwrite=False, **settings):
    """Return a job's events, advanced to the end of its first epoch."""
    settings = Settings.from_mapping(SETTINGS | settings)
    job = Job(FRAMES, settings, out=out, resume=resume, overwrite=overwrite)
    events = job.iterate_events(clock or Clock())
    next(e for e in events if isinstance(e, Stepped) and e.run.progress.epoch)
    return events


def interrupt_job(out, **options):
    clock = Clock()
    events = start_job(out, clock, **options)
    clock.is_interrupted = True
    *_, last_event = events
    assert isinstance(last_event, Interrupted)
    return last_event


def read_files(directory):
    return {p.name: p.read_bytes() for p in directory.iterdir() if p.is_file()}


def assert_complete(model_path):
    model = nnff.load(model_path)
    assert model.read_covariance() is not None  # which has the same parameters
    assert nnff.Calculator(model).get_property("forces_std", FRAMES[0]).min() > 0


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    train(directory)
    return directory


@pytest.fixture
def out(finished_run, tmp_path):
    """A directory that holds a finished run."""
    return Path(shutil.copytree(finished_run, tmp_path / "run"))


def test_finished_run_leaves_only_its_files(out):
    assert {path.name for path in out.iterdir()} == RUN_FILES


def test_interrupted_run_saves_a_complete_model(tmp_path):
    assert interrupt_job(tmp_path).model_path == tmp_path / "model.h5"

    assert_complete(tmp_path / "model.h5")
    assert nnff.load(tmp_path / "model.h5").record["status"] == "interrupted"


def test_old_run_stays_whole_until_an_interrupted_overwrite_is_resumed(out):
    before = read_files(out)

    model_path = interrupt_job(out, overwrite=True, seed=1).model_path

    assert read_files(out) == before
    assert_complete(model_path)

    train(out, resume=True, seed=1)

    assert {path.name for path in out.iterdir()} == RUN_FILES
    assert all(read_files(out)[name] != before[name] for name in RUN_FILES)
    assert_array_equal(
        nnff.load(out / "model.h5").parameters, train(None, seed=1).parameters
    )


def test_finished_model_stays_when_more_epochs_are_interrupted(out):
    before = read_files(out)

    interrupt_job(out, resume=True, epochs=9)

    assert read_files(out) == before


def test_old_run_stays_whole_and_resumable_through_divergence(out):
    before = read_files(out)

    with pytest.warns(RuntimeWarning, match="diverged"):
        train(out, overwrite=True, **DIVERGING)

    assert read_files(out) == before
    with pytest.warns(UserWarning, match="run that wrote this model failed"):
        nnff.load(out / "unfinished/model.h5")
    assert train(out, resume=True, epochs=4).history["epoch"][-1] == 4


def test_old_run_stays_whole_through_an_exception(out):
    before = read_files(out)

    start_job(out, overwrite=True, seed=1).close()

    assert read_files(out) == before


def test_overwrite_deletes_a_covariance_that_the_new_model_lacks(out):
    train(out, overwrite=True, optimizer="rlekf")

    assert {p.name for p in out.iterdir()} == RUN_FILES - {"model.covariance.h5"}


@pytest.mark.parametrize("name", ["model.covariance.h5", "model.h5", "checkpoint.h5"])
def test_replacement_that_stopped_halfway_is_completed(out, monkeypatch, name):
    rename = os.replace

    def fail_at_name(source, target):
        if Path(target) == out / name:
            raise OSError("as if killed")
        rename(source, target)

    with monkeypatch.context() as patch, pytest.raises(nnff.InputError):
        patch.setattr("os.replace", fail_at_name)
        train(out, overwrite=True, seed=1)
    start_job(out, resume=True, seed=1, epochs=4).close()

    assert nnff.load(out / "model.h5").record["settings"]["seed"] == 1
    assert_complete(out / "model.h5")


def test_model_is_saved_when_a_plot_fails(tmp_path, monkeypatch):
    def fail_to_draw(*_):
        raise RuntimeError("latex could not be found")

    monkeypatch.setattr("nnff.training.run_directory.ParityPlot.draw", fail_to_draw)

    with pytest.warns(UserWarning, match="plots could not be drawn: latex"):
        train(tmp_path)

    assert_complete(tmp_path / "model.h5")


def test_second_run_in_the_directory_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(locking, "LEASE_SECONDS", 1.0)
    with closing(start_job(tmp_path)) as first_events:
        with pytest.raises(nnff.InputError, match="in use by another nnff command"):
            train(tmp_path, overwrite=True, seed=1)
        list(first_events)

    assert nnff.load(tmp_path / "model.h5").record["settings"]["seed"] == 0


def test_run_that_lost_its_lock_writes_nothing_more(tmp_path):
    first_events = start_job(tmp_path)
    (tmp_path / locking.LOCK_NAME).unlink()  # as when its lease has expired
    train(tmp_path, overwrite=True, seed=1)
    before = read_files(tmp_path)

    with pytest.raises(nnff.InputError, match="taken over"):
        list(first_events)

    assert read_files(tmp_path) == before


@pytest.mark.parametrize("has_comment", [True, False])
def test_users_settings_file_is_kept(tmp_path, finished_run, has_comment):
    text = "# mine\n" if has_comment else (finished_run / "settings.toml").read_text()
    config = tmp_path / "settings.toml"
    config.write_text(text)

    train(tmp_path, config=config, epochs=1)
    train(tmp_path, overwrite=True, epochs=2)

    assert config.read_text() == text
    assert "epochs = 2" in (tmp_path / "settings-used.toml").read_text()


def test_users_files_with_both_names_of_settings_are_kept(tmp_path):
    for name in "settings.toml", "settings-used.toml":
        (tmp_path / name).write_text("mine")

    with pytest.raises(nnff.InputError, match=r"settings-used\.toml: exists"):
        train(tmp_path)

    assert set(read_files(tmp_path).values()) == {b"mine"}


@pytest.mark.parametrize("name", ["history.csv", "parity.png", "model.covariance.h5"])
def test_users_file_with_a_runs_name_is_refused(tmp_path, name):
    (tmp_path / name).write_text("mine")

    with pytest.raises(nnff.InputError, match=f"holds {name}.*--overwrite"):
        train(tmp_path, resume=True)

    assert read_files(tmp_path) == {name: b"mine"}


def test_training_data_is_never_replaced(tmp_path):
    ase.io.write(tmp_path / "history.csv", FRAMES, format="extxyz")

    with pytest.raises(nnff.InputError, match="also an input"):
        nnff.train(tmp_path / "history.csv", out=tmp_path, overwrite=True)


def test_resume_without_a_checkpoint_keeps_the_finished_model(out):
    (out / "checkpoint.h5").unlink()

    with pytest.raises(nnff.InputError, match="no checkpoint to resume"):
        train(out, resume=True)


def test_resume_refuses_a_changed_init(out, tmp_path):
    first, other = out / "model.h5", train(None, seed=1)
    with pytest.raises(nnff.InputError, match="--init was not given"):
        train(out, resume=True, init=other)

    train(tmp_path / "tuned", init=first, epochs=1)
    with pytest.raises(nnff.InputError, match="--init was another model"):
        train(tmp_path / "tuned", resume=True, init=other)
    assert train(tmp_path / "tuned", resume=True, init=first).history["epoch"][-1] == 3
