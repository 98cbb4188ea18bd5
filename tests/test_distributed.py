"""Training on several gloo ranks, compared with a single process."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import ase.io
import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import nnff
from nnff.cli.main import main
from nnff.distributed import init_process_group
from nnff.errors import InputError
from nnff.optimizers.blocks import assign_blocks, regroup_layers
from tests.samples import SMALL_SETTINGS, make_labelled_alloys

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
TORCHRUN += ["--local-addr=127.0.0.1"]
ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(Path(__file__).parents[1]),
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}
CASES = {
    "mtp, one block": SMALL_SETTINGS["mtp"],
    "dp, one block": SMALL_SETTINGS["dp"],
    "two layers, one block": SMALL_SETTINGS["two_layer"],
    "mtp, several blocks": SMALL_SETTINGS["mtp"] | {"block_size": 60},
    "dp, several blocks": SMALL_SETTINGS["dp"] | {"block_size": 60},
    "rlekf, one block": SMALL_SETTINGS["mtp"] | {"optimizer": "rlekf"},
    "rlekf, several blocks": SMALL_SETTINGS["dp"]
    | {"optimizer": "rlekf", "block_size": 60},
    "adam": SMALL_SETTINGS["mtp"] | {"optimizer": "adam"},
}


def train_case(case):
    """One frame is an isolated atom, so that one rank gets an empty partition."""
    frames = [
        *make_labelled_alloys(14),
        *make_labelled_alloys(1, elements=("Cu",), repeat=(1, 1, 1)),
    ]
    options = {"epochs": 2, "batch_size": 1, "precision": "float64", "device": "cpu"}
    return nnff.train(frames, **options, **CASES[case])


@pytest.fixture(scope="module")
def two_rank_directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("ranks")
    command = [*TORCHRUN, "--nproc-per-node=2", __file__]
    subprocess.run(
        command, cwd=output_directory, env=ENVIRONMENT, check=True, timeout=300
    )
    return output_directory


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_match_single_process(two_rank_directory, case):
    expected, actual = train_case(case), nnff.load(two_rank_directory / f"{case}.h5")

    assert_allclose(actual.parameters, expected.parameters, rtol=0, atol=1e-6)
    assert_allclose(
        actual.guard.baseline.coefficients,
        expected.guard.baseline.coefficients,
        atol=1e-4,
    )
    second_rank_parameters = pickle.loads(
        (two_rank_directory / f"{case}.1").read_bytes()
    )
    assert (second_rank_parameters == actual.parameters).all()
    if expected.uncertainty:
        assert_allclose(
            actual.uncertainty.posterior_samples,
            expected.uncertainty.posterior_samples,
            atol=1e-6,
        )
    if expected.covariance:
        actual_blocks = actual.read_covariance()["filter"]["blocks"]
        for name, block in expected.covariance["filter"]["blocks"].items():
            expected_triangle = np.triu(block["packed_information"], 1)
            actual_triangle = np.triu(actual_blocks[name]["packed_information"], 1)
            assert_allclose(
                actual_triangle,
                expected_triangle,
                atol=1e-6 * abs(expected_triangle).max(),
            )


def test_killed_rank_stops_job_and_single_process_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ase.io.write("train.xyz", make_labelled_alloys(20))
    arguments = "train train.xyz --cutoff 4.5 --channels 4,3,2 --level 12 --epochs 30"
    arguments += " --block-size 80 --precision float64 --device cpu --out"
    command = [*TORCHRUN, "--nproc-per-node=2", "-m", "nnff", *arguments.split(), "run"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=ENVIRONMENT
    ) as job:
        next(line for line in job.stderr if line.startswith("epoch   2"))
        ranks = psutil.Process(job.pid).children()
        next(rank for rank in ranks if rank.environ()["RANK"] == "1").kill()
        stderr = job.stderr.read()
    assert job.returncode and "nnff: Another rank has stopped" in stderr

    assert not main([*arguments.split(), "run", "--resume"])

    assert not main([*arguments.split(), "uninterrupted"])
    resumed, uninterrupted = (
        nnff.load(f"{out}/model.h5") for out in ("run", "uninterrupted")
    )
    assert_allclose(resumed.parameters, uninterrupted.parameters, rtol=0, atol=1e-5)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    layers=st.lists(st.integers(1, 30), min_size=1, max_size=6),
    element_budget=st.integers(180, 4000),
    ranks=st.integers(2, 5),
)
def test_threshold_is_maximal_for_every_rank(layers, element_budget, ranks):
    def is_within_budget(threshold):
        sizes = np.array(regroup_layers(layers, threshold).sizes)
        owners, _ = assign_blocks(sizes.tolist(), ranks)
        return np.bincount(owners, sizes**2).max() <= element_budget

    plan = nnff.plan_blocks(layers, 16 * element_budget, ranks=ranks)

    assert plan.threshold == max(filter(is_within_budget, range(1, sum(layers) + 1)))
    assert plan.threshold >= nnff.plan_blocks(layers, 16 * element_budget).threshold


def test_two_ranks_halve_covariance_memory_per_rank():
    layers = [50, 650, 650] * 2 + [20050, 2550, 2550, 51] * 2

    one_rank, two_ranks = (
        nnff.plan_blocks(layers, 2 << 30, 4, ranks) for ranks in (1, 2)
    )

    assert two_ranks.threshold > 1.4 * one_rank.threshold
    assert (
        two_ranks.memory < 0.51 * regroup_layers(layers, two_ranks.threshold, 4).memory
    )


@pytest.mark.parametrize(
    ("device", "message"),
    [("cuda:1", "assigns one GPU to 3 ranks"), ("cuda", "LOCAL_RANK is 2")],
)
def test_ranks_cannot_share_gpu(monkeypatch, device, message):
    for name, value in {
        "WORLD_SIZE": 3,
        "LOCAL_WORLD_SIZE": 3,
        "LOCAL_RANK": 2,
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)

    with pytest.raises(InputError, match=message):
        init_process_group(torch.device(device))


if __name__ == "__main__":  # run by torchrun
    for name in CASES:
        model = train_case(name)
        if os.environ["RANK"] == "0":
            model.save(f"{name}.h5")
        else:
            Path(f"{name}.1").write_bytes(pickle.dumps(model.parameters))
