"""The common parts of the messages of the data checks."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from nnff.data.dataset import Dataset
from nnff.data.frames import Frame
from nnff.errors import InputError

MAX_LISTED_SOURCES, MAX_LISTED_RANGES = 3, 5


def create_refusal(description: str) -> InputError:
    return InputError(f"{description} If the data is correct, give --no-check-data.")


def get_source_name(frame: Frame) -> str:
    """Return the file name in a `source_location` such as "train.xyz, frame 12"."""
    return frame.source_location.rsplit(", frame ", 1)[0]


def describe_frames(dataset: Dataset, indices: Iterable[int]) -> str:
    """Return text such as "train.xyz, frames 3, 28-39 (config_type liquid)"."""
    frames = [dataset[index] for index in sorted(indices)]
    frame_numbers: dict[str, list[int]] = defaultdict(list)
    for frame in frames:
        number = frame.source_location.rpartition(", frame ")[2]
        frame_numbers[get_source_name(frame)] += (
            [int(number)] if number.isdigit() else []
        )
    parts = [
        f"{source}, frames {_format_ranges(numbers)}" if numbers else source
        for source, numbers in frame_numbers.items()
    ]
    config_types = sorted({frame.config_type for frame in frames} - {""})
    description = _join_first(parts, MAX_LISTED_SOURCES, " and ")
    if 0 < len(config_types) <= MAX_LISTED_SOURCES:
        description += f" (config_type {', '.join(config_types)})"
    return description


def _format_ranges(numbers: list[int]) -> str:
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
    ranges = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return _join_first(ranges, MAX_LISTED_RANGES, ", ")


def _join_first(parts: list[str], max_count: int, separator: str) -> str:
    return separator.join(
        parts if len(parts) <= max_count else [*parts[:max_count], "…"]
    )
