import numpy as np
import pytest

from nnff.training.hyperparameters import StoppingHyperparameters
from nnff.training.stopping import has_plateaued, should_stop_early

DECREASING_SCORES = 0.9 ** np.arange(200)


def find_last_epoch(criterion, scores, atoms_per_parameter):
    for epoch in range(len(scores)):
        if criterion(
            scores[: epoch + 1], atoms_per_parameter, StoppingHyperparameters()
        ):
            return epoch
    return None


@pytest.mark.parametrize(
    ("atoms_per_parameter", "expected"), [(1e4, 2), (10, 12), (0.2, 60)]
)
def test_has_plateaued_bounds_improving_run(atoms_per_parameter, expected):
    assert (
        find_last_epoch(has_plateaued, DECREASING_SCORES, atoms_per_parameter)
        == expected
    )


def test_has_plateaued_detects_flat_last_third():
    scores = DECREASING_SCORES.clip(min=DECREASING_SCORES[10])

    assert find_last_epoch(has_plateaued, scores, 5) == 15


def test_should_stop_early_continues_while_score_decreases():
    assert find_last_epoch(should_stop_early, 1 + 1e-4 / np.arange(1, 200), 10) is None


@pytest.mark.parametrize(
    ("best_epoch", "atoms_per_parameter", "expected"),
    [(2, 10, 10), (8, 10, 16), (8, 1, 50)],
)
def test_should_stop_early_stops_long_after_best_epoch(
    best_epoch, atoms_per_parameter, expected
):
    scores = 1 + abs(np.arange(200) - best_epoch)

    assert find_last_epoch(should_stop_early, scores, atoms_per_parameter) == expected
