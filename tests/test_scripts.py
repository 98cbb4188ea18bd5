"""The benchmark scripts that depend on nnff's internals."""

import importlib
import json
import math
from pathlib import Path

import ase.io
import pytest

from tests.samples import SMALL_SETTINGS, make_labelled_alloys


@pytest.fixture
def import_script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
    return importlib.import_module


@pytest.fixture
def ablation(import_script):
    return import_script("ablate_hyperparameters")


@pytest.fixture
def train_path(tmp_path):
    path = tmp_path / "alloy/train.xyz.gz"
    path.parent.mkdir()
    ase.io.write(path, make_labelled_alloys(10))
    return path


@pytest.mark.parametrize(
    ("value", "halved", "doubled"),
    [
        (0.25, 0.125, 0.5),
        (0.9, 0.95, 0.8),
        (1.2, 1.1, 1.4),
        (1, 1, 2),
        (True, False, False),
        ([8, 4.0], [4, 2.0], [16, 8.0]),
    ],
)
def test_scale_value_preserves_valid_range(ablation, value, halved, doubled):
    assert ablation.scale_value(value, 0.5) == halved
    assert ablation.scale_value(value, 2) == doubled


def test_compare_metric_pairs_seeds(ablation):
    baseline = {seed: {"rmse": math.exp(0.1 * seed)} for seed in range(3)}
    variant = {0: {"rmse": 2.0}, 1: {"rmse": 2 * math.exp(0.1)}, 2: {"error": "NaN"}}

    actual = ablation.compare_metric("rmse", variant, baseline)

    assert actual == pytest.approx((math.log(2), 0.1))


def test_run_trial_applies_overrides(ablation, train_path):
    def run_trial(overrides):
        trial = ablation.Trial(
            dataset="alloy",
            max_frames=None,
            settings=json.dumps(SMALL_SETTINGS["mtp"] | {"epochs": 1}),
            scenario="default",
            overrides=json.dumps(overrides),
            seed=0,
        )
        return ablation.run_trial(trial, train_path.parents[1], "cpu")

    baseline, variant = run_trial({}), run_trial({"ekf.window_fraction": 5.0})

    assert "error" not in baseline | variant
    assert variant["force_rmse"] != baseline["force_rmse"]


def test_profile_epoch_attributes_time_to_phases(import_script, train_path):
    settings = json.dumps(SMALL_SETTINGS["mtp"] | {"epochs": 1})

    result = import_script("time_nnff").profile_epoch(str(train_path), settings)

    for phase in "products", "factorization", "solves", "evaluation":
        assert result["phase_seconds"][phase] > 0
    assert min(import_script("scaling").estimate_costs(result, rank_count=2)) > 0
