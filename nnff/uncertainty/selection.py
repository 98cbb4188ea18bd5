"""`nnff.select`: the candidates to label next, for a trained model."""

import warnings
from numbers import Integral

import numpy as np
import torch

from nnff.data.options import ReadOptions
from nnff.data.reading import Sources, read_frames
from nnff.errors import InputError
from nnff.graph.batches import BatchLoader
from nnff.hardware import choose_device
from nnff.model import Model, resolve_model
from nnff.storage.files import PathLike
from nnff.uncertainty.acquisition import FrameSelector
from nnff.uncertainty.hyperparameters import PosteriorHyperparameters
from nnff.uncertainty.noise import NoiseModel
from nnff.uncertainty.posterior import Posterior, create_filter


def select(
    model: Model | PathLike,
    candidates: Sources,
    n: int,
    *,
    device: str = "auto",
    **read_options: str | None,
) -> list[int]:
    """Return the indices of the `n` most informative candidates, best first.

    `read_options` have the names of the flags that control how data is read.
    """
    model = resolve_model(model)
    model.require_uncertainty()
    frames = read_frames(candidates, ReadOptions(**read_options), labelled=False)
    if not isinstance(n, Integral) or not 1 <= int(n) <= len(frames):
        raise InputError(
            f"-n is {n!r}, but there are {len(frames):,} candidates. Give an integer "
            f"from 1 to {len(frames):,}."
        )
    loader = BatchLoader(
        frames, model.architecture.atomic_numbers, model.cutoff, cache_bytes=0
    )
    covariance = model.read_covariance()
    if covariance is None:
        if model.record["settings"]["optimizer"] == "ekf":
            warnings.warn(
                "The model's covariance file is missing or belongs to other "
                "parameters, so frames are selected from an approximation of low rank.",
                stacklevel=2,
            )
        selector = _create_subspace_selector(model, choose_device(device))
        return selector.select_frames(loader, n)
    posterior = Posterior.from_model(model, covariance, choose_device(device))
    del covariance
    return posterior.select_frames(loader, n, copy=False)


def _create_subspace_selector(model: Model, device: torch.device) -> FrameSelector:
    """Approximate the covariance by that of the samples stored in the model file."""
    parameters = model.create_potential(device).parameters
    samples = parameters.new_tensor(model.require_uncertainty().posterior_samples)
    prior_precision = parameters.new_full([len(samples)], len(samples))
    return FrameSelector(
        model.architecture.create_potential(parameters),
        create_filter(prior_precision, [len(samples)]),
        _estimate_noise(model),
        PosteriorHyperparameters.from_record(model.record).selection,
        projection=samples.T,
    )


def _estimate_noise(model: Model) -> NoiseModel:
    """Give all labels the noise level of the model's training force RMSE."""
    hyperparameters = PosteriorHyperparameters.from_record(model.record)
    force_scale = model.architecture.energy_scale
    relative_noise = hyperparameters.selection.default_relative_noise
    if force_rmse := model.record["training"]["force_rmse"]:
        relative_noise = force_rmse / force_scale
    relative_noise = max(relative_noise, hyperparameters.noise.min_relative_noise)
    return NoiseModel(
        force_scale,
        variances=np.full(3, relative_noise**2),
        hyperparameters=hyperparameters.noise,
    )
