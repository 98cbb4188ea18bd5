"""Choosing frames to label."""

from dataclasses import replace

import pytest

import nnff
from nnff.uncertainty import acquisition
from tests.samples import (
    SMALL_SETTINGS,
    label_with_emt,
    make_alloy,
    make_labelled_alloys,
)

pytestmark = pytest.mark.filterwarnings("ignore:The model's covariance file is missing")

COLD = [make_alloy(seed, rattle=0.03) for seed in range(100, 130)]
HOT = [make_alloy(seed, rattle=0.25) for seed in range(3)]


@pytest.fixture(params=["covariance", "samples"])
def model(trained, request):
    return (
        trained if request.param == "covariance" else replace(trained, covariance=None)
    )


def test_select_prefers_novel_frames_over_their_copies(model):
    selected = nnff.select(model, COLD + HOT * 5, 3)

    assert min(selected) >= len(COLD)
    assert {index % 3 for index in selected} == {0, 1, 2}


def test_select_finds_same_frames_with_truncated_shortlist(trained, monkeypatch):
    monkeypatch.setattr(acquisition, "MAX_SKETCH_BYTES", 1)

    assert sorted(nnff.select(trained, COLD + HOT, 3)) == [30, 31, 32]


def test_select_ranks_all_candidates_without_changing_model(model):
    first = nnff.select(model, COLD[:5], 5)

    assert sorted(first) == [0, 1, 2, 3, 4]
    assert nnff.select(model, COLD[:5], 5) == first


def test_selected_frames_beat_twice_as_many_unselected():
    def make_mostly_cold_frames(seeds):
        rattles = (0.14 if seed % 8 == 7 else 0.02 for seed in seeds)
        return [
            label_with_emt(make_alloy(s, rattle=r))
            for s, r in zip(seeds, rattles, strict=True)
        ]

    def compute_tuned_error(frames):
        tuned = nnff.train(frames, init=initial_model)
        return nnff.evaluate(tuned, make_mostly_cold_frames(range(800, 880))).force_rmse

    initial_model = nnff.train(
        make_mostly_cold_frames(range(16)), epochs=8, **SMALL_SETTINGS["mtp"]
    )
    pool = make_mostly_cold_frames(range(16, 112))

    selected = [pool[index] for index in nnff.select(initial_model, pool, 6)]

    assert compute_tuned_error(selected) < compute_tuned_error(pool[:12])


@pytest.mark.parametrize("n", [0, 4, 1.5])
def test_select_refuses_invalid_count(trained, n):
    with pytest.raises(nnff.InputError, match="there are 3 candidates"):
        nnff.select(trained, HOT, n)


def test_select_refuses_model_without_uncertainty():
    model = nnff.train(
        make_labelled_alloys(4), optimizer="adam", epochs=1, **SMALL_SETTINGS["mtp"]
    )

    with pytest.raises(nnff.InputError, match="has no uncertainty"):
        nnff.select(model, HOT, 1)


@pytest.mark.parametrize("max_sketch_bytes", [1, 1 << 30])
def test_select_returns_equivalent_structures_last(
    trained, monkeypatch, max_sketch_bytes
):
    monkeypatch.setattr(acquisition, "MAX_SKETCH_BYTES", max_sketch_bytes)
    distinct = COLD[:3] + HOT[:1]
    moved = [atoms[::-1] for atoms in distinct]
    for atoms in moved:
        atoms.rotate(40, "x", rotate_cell=True)
        atoms.translate([1, 2, 3])
    candidates = distinct + moved + distinct

    assert {index % 4 for index in nnff.select(trained, candidates, 4)} == {0, 1, 2, 3}
    assert sorted(nnff.select(trained, candidates, 12)) == list(range(12))
