"""Regrouping of parameter layers into the diagonal blocks of the covariance.

With a threshold N_b, consecutive layers are merged into one block while their total
size is at most N_b. A larger layer is split into blocks of N_b and a remainder, which
is not merged. Blocks of N_i parameters need 2 · itemsize · Σ N_i² bytes, half for the
covariance and half for its temporaries. With several ranks the blocks are distributed,
and the sum is the maximum over the ranks.
"""

import heapq
import math
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral, Real

from nnff.errors import InputError


@dataclass(frozen=True)
class BlockPlan:
    """A partition of the flat parameter vector into blocks."""

    threshold: int  # N_b, the maximum block size
    sizes: list[int]  # N_i, in parameter order
    itemsize: int = 8  # bytes per element of the covariance
    ranks: int = 1  # the number of processes

    @property
    def memory(self) -> int:
        """Bytes for the covariance and its temporaries, the maximum over the ranks."""
        _, max_element_count = assign_blocks(self.sizes, self.ranks)
        return 2 * self.itemsize * max_element_count


def assign_blocks(sizes: list[int], rank_count: int) -> tuple[list[int], int]:
    """Return the rank that owns each block, and the maximum Σ N_i² of any rank.

    In order of decreasing size, each block is assigned to the least loaded rank.
    """
    load_heap = [(0, rank) for rank in range(rank_count)]
    owner_ranks = [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, rank = load_heap[0]
        owner_ranks[index] = rank
        heapq.heapreplace(load_heap, (load + sizes[index] ** 2, rank))
    return owner_ranks, max(load for load, _ in load_heap)


def plan_blocks(
    layer_sizes: Iterable[int], memory: float, itemsize: int = 8, ranks: int = 1
) -> BlockPlan:
    """Return the plan of the largest threshold that fits in `memory` bytes per rank."""
    layers = _validate_arguments(layer_sizes, itemsize, ranks)
    min_memory = 2 * itemsize * -(-sum(layers) // ranks)  # for blocks of size 1
    remedy = f"Set --memory to at least {min_memory} bytes."
    if not isinstance(memory, Real) or not math.isfinite(memory):
        raise InputError(f"memory is {memory!r}; expected a byte count. {remedy}")
    if memory < min_memory:
        raise InputError(
            f"memory is {memory} bytes, which is insufficient for {sum(layers)} "
            f"parameters. {remedy}"
        )
    # The threshold for the combined memory of all ranks is an upper bound.
    element_budget = int(memory) // (2 * int(itemsize)) * ranks
    thresholds = range(_find_max_threshold(layers, element_budget), 0, -1)
    plans = (regroup_layers(layers, n, itemsize, ranks) for n in thresholds)
    return next(plan for plan in plans if plan.memory <= memory)


def regroup_layers(
    layer_sizes: Iterable[int], threshold: int, itemsize: int = 8, ranks: int = 1
) -> BlockPlan:
    """Return the plan of a given `threshold`, regardless of its memory."""
    layers = _validate_arguments(layer_sizes, itemsize, ranks)
    if not _is_positive_integer(threshold):
        raise InputError(
            f"The block size is {threshold!r}; expected a positive integer. Set "
            "--block-size to 1 or more, or omit it to derive it from --memory."
        )
    threshold = int(threshold)
    sizes = []
    for group_size in _merge_layers(layers, threshold):
        full_block_count, remainder = divmod(group_size, threshold)
        sizes += [threshold] * full_block_count
        if remainder:
            sizes.append(remainder)
    return BlockPlan(threshold, sizes, int(itemsize), ranks)


def _merge_layers(layers: list[int], threshold: int) -> list[int]:
    """Sum consecutive layer sizes up to `threshold`. Larger layers are unchanged."""
    group_sizes = layers[:1]
    for layer in layers[1:]:
        if group_sizes[-1] + layer <= threshold:
            group_sizes[-1] += layer
        else:
            group_sizes.append(layer)
    return group_sizes


def _count_elements(group_sizes: list[int], threshold: int) -> int:
    """Return Σ N_i² after splitting the groups, without listing the blocks."""
    return sum(
        size // threshold * threshold**2 + (size % threshold) ** 2
        for size in group_sizes
    )


def _find_max_threshold(layers: list[int], element_budget: int) -> int:
    """Return the largest threshold with Σ N_i² ≤ `element_budget`, given that 1 fits.

    Merging makes Σ N_i² non-monotonic in the threshold; splitting does not. The groups
    are constant from a threshold down to the largest group that does not exceed it, so
    bisection is exact on that interval. Intervals are searched in decreasing order.
    """
    # Some block exceeds half the threshold; otherwise two would have been merged.
    upper_bound = min(sum(layers), 2 * math.isqrt(element_budget))
    while True:
        group_sizes = _merge_layers(layers, upper_bound)
        lower_bound = max((n for n in group_sizes if n <= upper_bound), default=1)
        if _count_elements(group_sizes, lower_bound) <= element_budget:
            break
        upper_bound = lower_bound - 1
    thresholds = range(lower_bound, upper_bound + 1)
    feasible_count = bisect_right(
        thresholds, element_budget, key=lambda n: _count_elements(group_sizes, n)
    )
    return thresholds[feasible_count - 1]


def _validate_arguments(
    layer_sizes: Iterable[int], itemsize: int, ranks: int
) -> list[int]:
    """Return the layer sizes as Python integers, whose squares cannot overflow."""
    layers = list(layer_sizes) if isinstance(layer_sizes, Iterable) else []
    if not layers or not all(map(_is_positive_integer, layers)):
        raise InputError(
            f"layer_sizes is {layer_sizes!r}; expected the parameter count of each "
            "layer, as a list of positive integers."
        )
    if itemsize not in (4, 8):
        raise InputError(
            f"itemsize is {itemsize!r}; expected 4 for float32 or 8 for float64."
        )
    if not _is_positive_integer(ranks):
        raise InputError(f"ranks is {ranks!r}; expected a positive integer.")
    return [int(layer) for layer in layers]


def _is_positive_integer(value: object) -> bool:
    return isinstance(value, Integral) and int(value) > 0
