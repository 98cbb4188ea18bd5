"""The commands, as users type them."""

import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import ase.io
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import nnff
from nnff.cli.evaluation_report import format_error_table
from nnff.cli.formatting import UNITS
from nnff.cli.main import main
from tests.samples import label_with_emt, make_alloy, make_labelled_alloys

SMALL_FLAGS = ["--cutoff=4.5", "--channels=4,3,2,1", "--level=14", "--hidden=2"]


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    """A directory with valid data, invalid data and one finished run."""
    directory = tmp_path_factory.mktemp("mes données")
    ase.io.write(directory / "train.xyz", make_labelled_alloys(20))
    ase.io.write(directory / "unlabelled.xyz", make_alloy(0))
    ase.io.write(
        directory / "silver.xyz",
        [*make_labelled_alloys(1), *make_labelled_alloys(1, elements=("Ag",))],
    )
    ase.io.write(
        directory / "nan.xyz",
        [*make_labelled_alloys(2), label_with_emt(make_alloy(0), energy=np.nan)],
    )
    overlapping = make_alloy(0)
    overlapping.positions[5] = overlapping.positions[2] + overlapping.cell[0] + 1e-3
    ase.io.write(
        directory / "overlap.xyz",
        [*make_labelled_alloys(3), label_with_emt(overlapping, stress=np.zeros(6))],
    )
    (directory / "truncated.xyz").write_bytes(
        (directory / "train.xyz").read_bytes()[:-200]
    )
    (directory / "empty.xyz").touch()
    (directory / "typo.toml").write_text("epoch = 3")
    assert not main(
        [
            "train",
            str(directory / "train.xyz"),
            "--out",
            str(directory / "done"),
            "--epochs",
            "2",
            *SMALL_FLAGS,
        ]
    )
    return directory


@pytest.fixture(autouse=True)
def enter_working_directory(working_directory, monkeypatch):
    monkeypatch.chdir(working_directory)


def test_train_reports_its_plan_and_settings_file_reproduces_the_run(capsys):
    assert not main(
        ["train", "train.xyz", "--out", "again", "--config", "done/settings.toml"]
    )

    output = capsys.readouterr()
    for fragment in "20 frames", "N_b = ", "GMem", "epoch   2", "meV/Å":
        assert fragment in output.err
    assert "again/model.h5" in output.out
    expected_names = {
        "model.h5",
        "settings.toml",
        "history.csv",
        "learning-curve.png",
        "parity.png",
    }
    assert expected_names <= {path.name for path in Path("again").iterdir()}
    assert_array_equal(
        nnff.load("again/model.h5").parameters, nnff.load("done/model.h5").parameters
    )


def test_eval_prints_what_the_api_returns(capsys):
    main(["eval", "done/model.h5", "train.xyz", "--json"])
    actual = json.loads(capsys.readouterr().out)
    main(["eval", "done/model.h5", "train.xyz"])

    expected = nnff.evaluate("done/model.h5", "train.xyz")
    for name in (
        "frames",
        "energy_rmse",
        "energy_mae",
        "force_rmse",
        "force_mae",
        "stress_rmse",
    ):
        assert actual[name] == getattr(expected, name)
    assert (
        f"{1000 * expected.by_element['Au'].force_rmse:.2f}" in capsys.readouterr().out
    )


@pytest.mark.parametrize("path", ["done/model.h5", "train.xyz"])
def test_inspect_takes_a_model_or_data(capsys, path):
    main(["inspect", path, "--json"])
    assert list(json.loads(capsys.readouterr().out)["elements"]) == ["Cu", "Au"]
    main(["inspect", path])
    assert "Cu-Au" in capsys.readouterr().out


def test_convert_keeps_the_labels():
    main(["convert", "train.xyz", "-o", "store.h5"])
    main(["convert", "store.h5", "-o", "back.xyz"])

    assert_allclose(
        ase.io.read("back.xyz", 3).get_stress(),
        make_labelled_alloys(20)[3].get_stress(),
    )


def test_select_writes_the_frames_that_the_api_picks():
    main(
        [
            "select",
            "done/model.h5",
            "train.xyz",
            "unlabelled.xyz",
            "-n",
            "3",
            "-o",
            "3.xyz",
        ]
    )

    candidates = ase.io.read("train.xyz", ":") + ase.io.read("unlabelled.xyz", ":")
    picked = nnff.select("done/model.h5", candidates, 3)
    assert ase.io.read("3.xyz", ":") == [candidates[index] for index in picked]


@pytest.mark.parametrize(
    "command",
    [
        "convert train.xyz -o repeated.h5",
        "select done/model.h5 train.xyz -n 1 -o repeated.xyz",
        "export done/model.h5 --to lammps -o repeated.pkl",
    ],
)
def test_command_replaces_its_own_output_until_that_is_modified(command):
    argv, path = command.split(), Path(command.split()[-1])
    assert main(argv) == main(argv) == 0

    path.write_bytes(path.read_bytes() + b" ")

    assert main(argv) == 1
    assert main([*argv, "--overwrite"]) == 0


def test_evaluate_warns_of_unseen_pairs_as_the_command_does(capsys):
    model = nnff.load("done/model.h5")
    distances = np.where(np.eye(2), model.architecture.min_pair_distances, np.inf)
    architecture = replace(model.architecture, min_pair_distances=distances)
    replace(model, architecture=architecture, covariance=None).save("unmixed.h5")

    with pytest.warns(UserWarning, match="Cu-Au") as caught:
        nnff.evaluate("unmixed.h5", "train.xyz")
    main(["eval", "unmixed.h5", "train.xyz"])

    assert capsys.readouterr().err.count(f"Warning: {caught[0].message}") == 1


def test_table_columns_stay_apart_for_large_values():
    errors = {f"{label}_{metric}": 1e9 for label in UNITS for metric in ("rmse", "mae")}

    table = format_error_table({"a\x1b[2J": errors | {"frames": 10**9}})

    assert table.splitlines()[-1].split() == (
        ["a\\x1b[2J", "1000000000"] + 6 * ["1000000000000.00"]
    )


def test_closed_pipe_gives_no_traceback():
    read_end, write_end = os.pipe()
    os.close(read_end)

    command = [sys.executable, "-m", "nnff", "inspect", "unlabelled.xyz"]
    result = subprocess.run(command, stdout=write_end, stderr=subprocess.PIPE)
    os.close(write_end)

    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, b"")


@pytest.mark.parametrize(
    ("command", "fragments"),
    [
        ("train missing.xyz", ["missing.xyz"]),
        ("train empty.xyz", ["empty.xyz"]),
        ("train truncated.xyz", ["truncated.xyz, frame 19"]),
        ("train unlabelled.xyz", ["unlabelled.xyz", "--energy-key"]),
        ("train nan.xyz", ["nan.xyz, frame 2"]),
        (
            "train overlap.xyz",
            ["overlap.xyz, frame 3", "atoms 2 and 5 overlap", "Remove"],
        ),
        ("train train.xyz --valid silver.xyz", ["silver.xyz, frame 1", "no Ag"]),
        ("train train.xyz --config typo.toml", ["typo.toml", "Did you mean epochs"]),
        ("train train.xyz --config none.toml", ["none.toml"]),
        ("train train.xyz --memory 1KiB", ["--memory to at least"]),
        ("train train.xyz --epochs 0", ["--epochs"]),
        ("train train.xyz --axis 4", ["--axis", "--model dp"]),
        ("train train.xyz --out done", ["earlier run", "--overwrite"]),
        ("train train.xyz --out train.xyz/run", ["cannot be written"]),
        ("eval done/model.h5 silver.xyz", ["silver.xyz, frame 1", "no Ag"]),
        ("train train.xyz --learning-rate 0.1", ["--learning-rate", "not ekf"]),
        ("train train.xyz --valid nan.xyz --valid-fraction 0.2", ["without --valid"]),
        ("train train.xyz --init done/model.h5 --model dp", ["--model is dp"]),
        ("inspect done/model.h5 --units eV,bohr", ["--units does not apply"]),
        ("inspect done/checkpoint.h5", ["not an nnff model, but an nnff checkpoint"]),
        ("demo --out done", ["done/model.h5: exists"]),
        ("eval done train.xyz", ["is a directory", "done/model.h5"]),
        ("eval done/model.h5 train.xyz --plot done/parity.png", ["--overwrite"]),
        ("export done/model.h5 --to lammps -o train.xyz", ["--overwrite"]),
        ("export done/model.h5 --to torch -o done/model.covariance.h5", ["exists"]),
        ("convert unlabelled.xyz -o train.xyz", ["--overwrite"]),
        ("convert train.xyz -o done/checkpoint.h5", ["--overwrite"]),
        ("convert train.xyz -o ./train.xyz --overwrite", ["also an input"]),
        ("select done/model.h5 unlabelled.xyz -n 1 -o train.xyz", ["--overwrite"]),
        ("eval train.xyz train.xyz", ["train.xyz", "not an nnff model"]),
        ("eval done/model.h5 train.xyz --plot plot.xyz", [".png"]),
        ("export done/model.h5 --to torch -o done/model.h5", ["also an input"]),
        ("convert train.xyz -o done/model.h5", ["exists", "--overwrite"]),
        ("select done/model.h5 unlabelled.xyz -n 2 -o few.xyz", ["-n is 2", "are 1"]),
        (
            "select done/model.h5 unlabelled.xyz -n 1 -o unlabelled.xyz",
            ["also an input"],
        ),
    ],
)
def test_invalid_input_gets_one_message_and_changes_no_file(capsys, command, fragments):
    before = read_files()

    assert main(command.split()) == 1

    output = capsys.readouterr()
    message = output.err.splitlines()[-1]
    assert message.startswith("nnff: ") and all(
        fragment in message for fragment in fragments
    )
    assert not output.out and not Path("run").exists()
    assert read_files() == before


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU is present")
def test_cuda_without_a_gpu_is_refused(capsys):
    assert main(["train", "train.xyz", "--device", "cuda"]) == 1
    assert "CUDA" in capsys.readouterr().err


@pytest.mark.usefixtures("empty_plots")
@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL])
def test_killed_overwrite_keeps_the_old_run_and_resumes_exactly(stop_signal):
    argv = ["train", "train.xyz", "--epochs", "12", *SMALL_FLAGS, "--out"]
    out = Path(shutil.copytree("done", stop_signal.name))
    command = [sys.executable, "-m", "nnff", *argv, out, "--overwrite"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("epoch   2"))
        process.send_signal(stop_signal)
        assert ("--resume" in process.stderr.read()) == (stop_signal == signal.SIGTERM)
    assert process.returncode
    for path in Path("done").iterdir():
        assert (out / path.name).read_bytes() == path.read_bytes()

    assert not main([*argv, str(out), "--resume"])

    assert not main([*argv, "uninterrupted", "--resume"])
    assert_array_equal(
        nnff.load(out / "model.h5").parameters,
        nnff.load("uninterrupted/model.h5").parameters,
    )


def test_help_does_not_import_torch_or_numpy():
    script = "import sys, nnff.cli.main as m; m.build_parser().format_help()"
    script += "; print(*sys.modules)"

    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()

    assert "nnff.config" in modules and not {"torch", "numpy"} & set(modules)
