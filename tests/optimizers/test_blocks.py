"""The merge, split and threshold rules of block planning."""

from itertools import accumulate
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnff.errors import InputError
from nnff.optimizers import blocks
from nnff.optimizers.blocks import plan_blocks, regroup_layers

GIB = 2**30
PAPER_LAYER_SIZES = (50, 650, 650, 20050, 2550, 2550, 51)

layer_lists = st.lists(st.integers(1, 12) | st.integers(1, 60), min_size=1, max_size=8)
deterministic_settings = settings(
    derandomize=True, database=None, deadline=None, max_examples=150
)


def compute_reference_sizes(layers, threshold):
    """A literal implementation of the rules, independent of the package."""
    sizes, can_merge = [], False
    for layer in layers:
        if layer > threshold:
            while layer > 0:
                sizes.append(min(layer, threshold))
                layer -= threshold
            can_merge = False
        elif can_merge and sizes[-1] + layer <= threshold:
            sizes[-1] += layer
        else:
            sizes.append(layer)
            can_merge = True
    return sizes


@pytest.mark.parametrize(
    ("memory", "itemsize", "threshold", "sizes"),
    [
        (1 * GIB, 8, 2683, [1350, *[2683] * 7, 1269, 2550, 2601]),
        (2 * GIB, 8, 5680, [1350, *[5680] * 3, 3010, 5151]),
        (2 * GIB, 4, 14445, [1350, 14445, 5605, 5151]),
        (8 * GIB, 8, 23949, [21400, 5151]),
        (16 * GIB, 8, 26551, [26551]),
    ],
)
def test_plan_blocks_matches_reference_values(memory, itemsize, threshold, sizes):
    plan = plan_blocks(PAPER_LAYER_SIZES, memory, itemsize)

    assert (plan.threshold, plan.sizes, plan.itemsize) == (threshold, sizes, itemsize)
    assert plan.memory <= memory


def test_regroup_layers_matches_reference_values():
    assert regroup_layers(PAPER_LAYER_SIZES, 10240).sizes == [1350, 10240, 9810, 5151]


def test_plan_blocks_handles_non_monotonic_memory():
    layers = (3, 5, 2, 2, 5)

    assert regroup_layers(layers, 7).memory == 16 * 107
    assert regroup_layers(layers, 8).memory == 16 * 105
    assert plan_blocks(layers, 16 * 105).threshold == 8


@deterministic_settings
@given(layer_lists, st.sampled_from([4, 8]))
def test_plan_blocks_matches_brute_force_at_boundary_budgets(layers, itemsize):
    byte_counts = {
        threshold: 2
        * itemsize
        * sum(n * n for n in compute_reference_sizes(layers, threshold))
        for threshold in range(1, sum(layers) + 1)
    }
    budgets = {
        byte_count - deficit
        for byte_count in byte_counts.values()
        for deficit in (0, 1)
    }

    for memory in budgets - {byte_counts[1] - 1}:
        expected = max(
            t for t, byte_count in byte_counts.items() if byte_count <= memory
        )
        plan = plan_blocks(layers, memory, itemsize)
        assert (plan.threshold, plan.memory) == (expected, byte_counts[expected])
        assert plan.sizes == compute_reference_sizes(layers, expected)


@deterministic_settings
@given(layer_lists, st.integers(1, 100))
def test_regroup_layers_splits_only_layers_above_threshold(layers, threshold):
    sizes = regroup_layers(layers, threshold).sizes

    assert sum(sizes) == sum(layers)
    assert all(0 < size <= threshold for size in sizes)
    for layer, end in zip(layers, accumulate(layers), strict=True):
        is_split = any(end - layer < boundary < end for boundary in accumulate(sizes))
        assert is_split == (layer > threshold)


def test_regroup_layers_creates_no_empty_block():
    assert regroup_layers([21, 7, 14, 3], 7).sizes == [7, 7, 7, 7, 7, 7, 3]


def test_regroup_layers_does_not_merge_remainder():
    assert regroup_layers([1, 8, 1, 1], 7).sizes == [1, 7, 1, 2]


def test_plan_blocks_scales_to_millions_of_parameters():
    layers = np.random.default_rng(0).integers(1, 60_000, 100, dtype=np.int32)

    with patch.object(blocks, "_merge_layers", wraps=blocks._merge_layers) as merge:
        plan = plan_blocks(layers, 80 * GIB)

    assert merge.call_count < 1000  # a linear search would take over 10⁵ calls
    assert plan.memory <= 80 * GIB < regroup_layers(layers, plan.threshold + 1).memory
    assert {type(size) for size in plan.sizes} == {int}


@pytest.mark.parametrize("memory", [159, 0, -1, float("nan"), float("inf"), "2GiB"])
def test_invalid_memory_error_states_minimum(memory):
    with pytest.raises(InputError, match="--memory to at least 160 bytes"):
        plan_blocks([4, 6], memory)

    assert plan_blocks([4, 6], 160).sizes == [1] * 10


@pytest.mark.parametrize("layers", [[], [3, 0], [-1], [2.5], 7, None])
def test_plan_blocks_rejects_invalid_layer_sizes(layers):
    with pytest.raises(InputError, match="positive integers"):
        plan_blocks(layers, GIB)


@pytest.mark.parametrize("threshold", [0, -3, 2.5, None])
def test_regroup_layers_rejects_invalid_threshold(threshold):
    with pytest.raises(InputError, match="--block-size"):
        regroup_layers([3], threshold)


@pytest.mark.parametrize("ranks", [0, -1, 1.5])
def test_plan_blocks_rejects_invalid_rank_count(ranks):
    with pytest.raises(InputError, match=f"ranks is {ranks}"):
        plan_blocks([3], GIB, ranks=ranks)


def test_plan_blocks_rejects_unknown_itemsize():
    with pytest.raises(InputError, match="4 for float32 or 8 for float64"):
        plan_blocks([3], GIB, itemsize=64)
