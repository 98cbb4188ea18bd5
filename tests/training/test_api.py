"""`nnff.train` applies or refuses each keyword, and reports as the command does."""

from dataclasses import replace

import ase.io
import pytest

import nnff
from nnff.cli.main import main
from nnff.config import Settings
from nnff.data.reading import read_frames
from nnff.training.planning import make_plan
from tests.samples import SMALL_SETTINGS, make_labelled_alloys

FRAMES = make_labelled_alloys(6)


def test_given_model_that_equals_the_default_is_not_ignored(trained):
    other_family = {"mtp": "dp", "dp": "mtp"}[trained.kind]

    with pytest.raises(nnff.InputError, match=f"--model is {other_family}, but"):
        nnff.train(FRAMES, init=trained, model=other_family)


def test_block_size_that_init_cannot_follow_is_refused(trained):
    with pytest.raises(nnff.InputError, match="--block-size is 20, but"):
        nnff.train(FRAMES, init=trained, block_size=20)


def test_training_frames_in_valid_are_not_validated_on():
    settings = SMALL_SETTINGS["mtp"] | {"epochs": 1}

    with pytest.warns(UserWarning, match="2 of the 4 frames of --valid are also"):
        model = nnff.train(FRAMES[:4], valid=FRAMES[2:], **settings)

    assert model.record["training"]["frames"] == 4
    assert model.record["validation"]["frames"] == 2


@pytest.mark.parametrize("name", ["resume", "overwrite"])
def test_directory_option_without_out_is_refused(name):
    with pytest.raises(nnff.InputError, match=f"{name}=True requires out"):
        nnff.train(FRAMES, **{name: True})


@pytest.mark.usefixtures("empty_plots")
def test_python_gives_the_warnings_of_the_command(trained, tmp_path, capsys):
    data, init = str(tmp_path / "data.xyz"), str(tmp_path / "init.h5")
    ase.io.write(data, FRAMES)
    replace(trained, covariance=None).save(init)

    with pytest.warns(UserWarning, match="no covariance") as caught:
        nnff.train(data, init=init, epochs=1)
    main(["train", data, "--init", init, "--epochs", "1", "--out", f"{tmp_path}/run"])

    printed = capsys.readouterr().err
    assert printed.count("Warning: ") == len(caught)
    assert all(f"Warning: {warning.message}\n" in printed for warning in caught)


@pytest.mark.parametrize("progress", [True, None])
def test_progress_bar_is_shown_on_request_but_not_in_a_log(capsys, progress):
    nnff.train(FRAMES, epochs=2, progress=progress, **SMALL_SETTINGS["mtp"])

    output = capsys.readouterr()
    assert output.out == ""
    if progress:
        assert "epoch 2" in output.err and "force RMSE" in output.err
    else:
        assert output.err == ""


@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_pair_vectors_have_the_given_precision(precision):
    settings = Settings(precision=precision, **SMALL_SETTINGS["mtp"])

    plan = make_plan(read_frames(FRAMES), None, settings)

    assert plan.loader.load_frame(0).structures.pair_vectors.dtype == precision
