"""The CUDA code path: on a GPU if there is one, and on a fake device otherwise."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import nnff
from nnff.backends.protocol import BackendLimits
from nnff.backends.torch_backend import TorchBackend
from nnff.config import Settings
from nnff.data.reading import read_frames
from nnff.training.hyperparameters import Hyperparameters
from nnff.training.memory import FRAGMENTATION_FACTOR, GPU_RESERVE_BYTES
from nnff.training.planning import make_plan
from nnff.training.progress import TrainingProgress
from nnff.training.trainers import create_trainer
from tests.fake_cuda import fake_cuda_device
from tests.samples import SMALL_SETTINGS, make_alloy, make_labelled_alloys

cuda_device = nullcontext if torch.cuda.is_available() else fake_cuda_device
FLOAT64_SETTINGS = {"epochs": 2, "precision": "float64"}


def test_fake_device_rejects_mixed_devices():
    with fake_cuda_device():
        on_device, on_host = torch.ones(3, device="cuda") * 2, torch.ones(3)

        with pytest.raises(RuntimeError, match="both the device and the host"):
            on_device + on_host
        with pytest.raises(TypeError, match="NumPy cannot read"):
            on_device[1:].numpy()
        assert (on_device + on_host.to(on_device)).cpu().numpy().tolist() == [3, 3, 3]


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"block_size": 60},
        {"optimizer": "rlekf", "block_size": 60},
        {"optimizer": "bpm"},
        {"optimizer": "adam"},
    ],
    ids=str,
)
def test_cuda_training_matches_cpu(family_name, overrides):
    settings = SMALL_SETTINGS[family_name] | FLOAT64_SETTINGS | overrides

    with cuda_device():
        actual = nnff.train(make_labelled_alloys(7), **settings)

    expected = nnff.train(make_labelled_alloys(7), device="cpu", **settings)
    assert_allclose(actual.parameters, expected.parameters, rtol=0, atol=1e-6)


@pytest.mark.parametrize("optimizer", ["ekf", "bpm", "adam"])
def test_checkpoint_moves_between_cpu_and_cuda(tmp_path, optimizer):
    settings = SMALL_SETTINGS["mtp"] | FLOAT64_SETTINGS | {"optimizer": optimizer}

    def train_with_resumes(out, devices):
        for epochs, device in enumerate(devices, start=1):
            resumed_settings = settings | {"epochs": epochs, "device": device}
            model = nnff.train(
                make_labelled_alloys(7), out=out, resume=True, **resumed_settings
            )
        return model.parameters

    with cuda_device():
        actual = train_with_resumes(tmp_path / "moved", ["cpu", "cuda", "cpu"])

    assert_allclose(
        actual, train_with_resumes(tmp_path / "cpu", ["cpu"] * 3), atol=1e-6
    )


def test_cuda_inference_matches_cpu(trained):
    def compute_results(device):
        atoms, calculator = make_alloy(99), nnff.Calculator(trained, device)
        names = "energies", "forces", "stresses"
        values = [calculator.get_property(name, atoms).ravel() for name in names]
        # It is a finite difference, which amplifies float32 roundoff to about 1%.
        calculator.set(precision="float64")
        values.append(calculator.get_property("forces_std", atoms).ravel())
        error = nnff.evaluate(
            trained, make_labelled_alloys(3), device=device
        ).force_rmse
        selected = nnff.select(
            trained, make_labelled_alloys(6, first=50), 2, device=device
        )
        return np.concatenate([*values, [error], selected])

    with cuda_device():
        actual = compute_results("cuda")

    assert_allclose(actual, compute_results("cpu"), rtol=1e-3, atol=2e-5)


def test_gmem_is_free_memory_minus_working_set():
    free_bytes = GPU_RESERVE_BYTES + int(FRAGMENTATION_FACTOR * 10**9) + 100_000

    with fake_cuda_device(free_bytes, working_set_bytes=10**9):
        plan = make_plan(
            read_frames(make_labelled_alloys(4)),
            None,
            Settings.from_mapping(SMALL_SETTINGS["mtp"]),
            None,
        )

    assert plan.settings.memory == 100_000
    assert plan.blocks == nnff.plan_blocks(
        plan.initial_model.architecture.layer_sizes, 1e5, 4
    )


@pytest.mark.parametrize("family_name", ["mtp", "dp"])
@pytest.mark.parametrize("max_pair_count", [400, 100_000], ids=["chunked", "whole"])
def test_update_makes_few_uploads_and_syncs(family_name, max_pair_count, monkeypatch):
    limits = BackendLimits(*[max_pair_count] * 3, *[250 * max_pair_count] * 2)
    monkeypatch.setattr(TorchBackend, "limits", limits)
    data = read_frames(make_labelled_alloys(6))
    # Shortening or correcting the step would add a prediction for each trial.
    one_trial = Hyperparameters().override_values(
        {
            "update.max_nonlinearity": np.inf,
            "update.max_correction_count": 0,
            "update.max_loss_ratio": np.inf,
        }
    )
    with fake_cuda_device() as device:
        settings = Settings.from_mapping(SMALL_SETTINGS[family_name])
        plan = make_plan(data, None, settings, hyperparameters=one_trial)
        trainer = create_trainer(plan)
        trainer.step(plan.loader.load_batch([0]), TrainingProgress())  # uploads tables
        device.upload_count = device.sync_count = 0

        trainer.step(plan.loader.load_batch(range(6)), TrainingProgress())

    # Uploads: the batch, the chunks' indices and the residuals. Syncs: two predictions,
    # the factorization, the check of the step, and the change that it should make.
    assert (device.upload_count, device.sync_count) == (3, 5)
