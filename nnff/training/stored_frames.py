"""The training frames that a covariance file holds, so that `--init` can refit on them.

A model file never holds frames. Their paths and metadata are not stored at all.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnff.config import Settings
from nnff.data.dataset import Dataset
from nnff.data.frames import Frame
from nnff.data.store import decode_rows, encode_rows
from nnff.storage.container import Tree, load_arrays

# That is 60 atoms for each weight of a large model, so such a subset loses little.
MAX_STORED_ATOMS = 300_000
MAX_STORED_FRAMES = 10_000
EXAMINED_FRAME_COUNT = 20_000  # of a larger set, from which that subset is chosen


def store_frames(frames: Dataset, settings: Settings) -> Tree:
    """Pack a bounded subset of `frames`, without the labels that training ignored."""
    subset = _choose_subset(frames)
    if not settings.energy_weight:
        subset = [replace(frame, energy=None) for frame in subset]
    if not settings.stress_weight:
        subset = [replace(frame, stress=None) for frame in subset]
    return pack_frames(subset)


def pack_frames(frames: Sequence[Frame]) -> Tree:
    encoded = list(map(encode_rows, frames))
    return {
        "index": np.array([(len(rows.atoms), rows.label_bits) for rows in encoded]),
        "frames": np.array([rows.frame for rows in encoded]),
        "atoms": np.concatenate([rows.atoms for rows in encoded]),
        "config_types": [frame.config_type for frame in frames],
    }


def unpack_frames(tree: Tree) -> list[Frame]:
    tree = load_arrays(tree)
    atom_counts, label_bits = tree["index"].T
    atom_tables = np.split(tree["atoms"], atom_counts.cumsum()[:-1])
    return [
        replace(
            decode_rows(tree["frames"][index], atoms, int(label_bits[index])),
            config_type=tree["config_types"][index],
            source_location=f"the earlier frames of --init, frame {index}",
        )
        for index, atoms in enumerate(atom_tables)
    ]


def _choose_subset(frames: Dataset) -> list[Frame]:
    """Take from each kind of frame in turn, so that rare kinds are kept whole."""
    if len(frames) <= MAX_STORED_FRAMES and frames.sizes.sum() <= MAX_STORED_ATOMS:
        return list(frames)
    order = np.random.default_rng(0).permutation(len(frames))
    order = order[_interleave_groups(frames.sizes[order].tolist())]
    atom_offsets = frames.sizes[order].cumsum()
    order = order[: atom_offsets.searchsorted(2 * MAX_STORED_ATOMS) + 1]
    examined = [frames[index] for index in order[:EXAMINED_FRAME_COUNT].tolist()]
    kinds = [
        (frame.config_type, frozenset(frame.numbers.tolist()), len(frame.numbers))
        for frame in examined
    ]
    positions = _interleave_groups(kinds)[:MAX_STORED_FRAMES]
    atom_offsets = frames.sizes[order[positions]].cumsum()
    frame_count = max(1, atom_offsets.searchsorted(MAX_STORED_ATOMS, side="right"))
    return [examined[position] for position in positions[:frame_count]]


def _interleave_groups(keys: Sequence[object]) -> np.ndarray:
    """Return the order with the first of all equal keys first, then the second, …"""
    counts: dict[object, int] = defaultdict(int)
    ranks = []
    for key in keys:
        ranks.append(counts[key])
        counts[key] += 1
    return np.argsort(ranks, kind="stable")
