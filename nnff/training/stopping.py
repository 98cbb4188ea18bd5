"""Stopping criteria.

`scores` has the score before training and after each epoch. `atoms_per_parameter` is
the number of atoms in one epoch divided by the number of parameters.
"""

from collections.abc import Sequence

import numpy as np

from nnff.errors import DivergenceError
from nnff.training.hyperparameters import StoppingHyperparameters


def has_plateaued(
    scores: Sequence[float],
    atoms_per_parameter: float,
    hyperparameters: StoppingHyperparameters,
) -> bool:
    """For a run without limits: whether its last third barely improved the score."""
    epoch_count = len(scores) - 1
    min_epochs, max_epochs = np.clip(
        np.divide(hyperparameters.atoms_per_parameter_bounds, atoms_per_parameter),
        *hyperparameters.epoch_bounds,
    )
    earlier_best = min(scores[: 2 * epoch_count // 3 + 1])
    is_flat = min(scores) > (1 - hyperparameters.min_improvement) * earlier_best
    return bool(epoch_count >= max_epochs or (epoch_count >= min_epochs and is_flat))


def should_stop_early(
    scores: Sequence[float],
    atoms_per_parameter: float,
    hyperparameters: StoppingHyperparameters,
) -> bool:
    """For a timed run: whether its last half did not improve the score at all."""
    min_epochs = max(
        hyperparameters.atoms_per_parameter_bounds[0] / atoms_per_parameter,
        hyperparameters.min_timed_epochs,
        hyperparameters.best_epoch_ratio * int(np.argmin(scores)),
    )
    return len(scores) - 1 >= min_epochs


def check_divergence(
    score: float, initial_score: float, hyperparameters: StoppingHyperparameters
) -> None:
    max_score = hyperparameters.divergence_ratio * initial_score
    if not score < max_score + hyperparameters.divergence_offset:
        raise DivergenceError(f"its errors grew to {score:.3g} eV/Å")
