"""Training from the prior on all labels, with a schedule that suits few of them."""

import warnings
from typing import NamedTuple

from nnff.active_learning.capacity import Capacity
from nnff.config import Settings
from nnff.data.dataset import Dataset
from nnff.errors import DivergenceError
from nnff.model import Model
from nnff.training.hyperparameters import DEFAULT_HYPERPARAMETERS, Hyperparameters
from nnff.training.job import Job

# The noise estimate must fall by a factor of up to 10⁶ within a refit, so a refit lasts
# at least this many of its averaging times.
MIN_AVERAGING_TIME_COUNT = 25
# On so few atoms, the default of up to 60 epochs gains little in its second half.
SMALL_ATOM_COUNT, SMALL_FINAL_EPOCH_COUNT = 3_000, 30


class RefitSchedule(NamedTuple):
    growth: float  # of the labelled atoms, at which a refit is due
    atom_budget: int  # that a refit processes, within `epoch_bounds`
    epoch_bounds: tuple[int, int]

    def choose_epoch_count(self, frames: Dataset) -> int:
        min_count, max_count = self.epoch_bounds
        epoch_count = self.atom_budget // int(frames.sizes.sum())
        return min(max(epoch_count, min_count), max_count)


def refit_model(
    frames: Dataset, settings: Settings, capacity: Capacity | None
) -> Model:
    """Train for `settings.epochs`. A model that has not improved is returned too."""
    hyperparameters = choose_hyperparameters(frames, settings, capacity)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # few frames lack many pairs
        job = Job(frames, settings, hyperparameters=hyperparameters)
        finished = job.run_to_completion()
    if finished.evaluation.model.covariance is None:
        raise DivergenceError(finished.failure)
    return finished.evaluation.model


def train_final_model(
    frames: Dataset, settings: Settings, capacity: Capacity | None
) -> Model:
    """Train as `nnff train` does, which calibrates on held-out frames."""
    settings = settings.with_values(valid_fraction=Settings().valid_fraction)
    if frames.sizes.sum() < SMALL_ATOM_COUNT:
        settings = settings.with_values(epochs=SMALL_FINAL_EPOCH_COUNT)
    hyperparameters = choose_hyperparameters(frames, settings, capacity)
    job = Job(frames, settings, hyperparameters=hyperparameters)
    finished = job.run_to_completion()
    if finished.failure:
        raise DivergenceError(finished.failure)
    return finished.evaluation.model


def choose_hyperparameters(
    frames: Dataset, settings: Settings, capacity: Capacity | None
) -> Hyperparameters:
    """Shorten the averaging of the noise estimate to fit `settings.epochs`."""
    hyperparameters = DEFAULT_HYPERPARAMETERS
    if capacity is not None:
        hyperparameters = capacity.create_hyperparameters(frames)
    if settings.epochs is None:
        return hyperparameters
    noise = hyperparameters.noise
    sizes = frames.sizes.clip(min=noise.min_atoms_per_frame)
    max_count = settings.epochs * int(sizes.sum()) / MIN_AVERAGING_TIME_COUNT
    factor = min(1.0, max_count / min(noise.averaging_atom_counts))
    counts = [factor * count for count in noise.averaging_atom_counts]
    return hyperparameters.override_values({"noise.averaging_atom_counts": counts})
