"""Timed runs on a simulated clock."""

from itertools import count

import pytest

from nnff.config import Settings
from nnff.data.reading import read_frames
from nnff.training.loop import TrainingRun
from nnff.training.planning import make_plan
from nnff.training.time_budget import Clock
from tests.samples import SMALL_SETTINGS, make_labelled_alloys


def run_with_simulated_clock(max_time, valid=None):
    """The clock advances by 1 s per update, and by 10 µs each time it is read."""
    read_counter = count()

    class SimulatedClock(Clock):
        @property
        def elapsed_seconds(self):
            return run.progress.update_count + 1e-5 * next(read_counter)

    settings = SMALL_SETTINGS["mtp"] | {"max_time": max_time, "valid_fraction": 0.4}
    data = read_frames(make_labelled_alloys(60))
    run = TrainingRun(
        make_plan(data, valid, Settings.from_mapping(settings)), SimulatedClock()
    )
    list(run.iterate_updates())
    return run


def test_slow_first_updates_do_not_end_run_early():
    run = run_with_simulated_clock(10, read_frames(make_labelled_alloys(60, 100)))

    assert run.progress.update_count >= 9


@pytest.mark.parametrize(("max_time", "expected"), [(5.5, 0), (12, 3)])
def test_holdout_passes_depend_on_remaining_time(max_time, expected):
    run = run_with_simulated_clock(max_time)

    assert run.progress.epoch >= 1
    assert run.count_holdout_passes() == expected
