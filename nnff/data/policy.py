"""The rules that hold for sources of every format."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from nnff.data.frames import Frame
from nnff.data.source import Omission, OmittedFrame, ReadResult, Source
from nnff.errors import InputError

MAX_LISTED_RANGES = 20
_STATE_KEYS = {
    "charge": "total charge",
    "total_charge": "total charge",
    "tot_charge": "total charge",
    "spin": "spin",
    "multiplicity": "spin",
    "spin_multiplicity": "spin",
}


def filter_frames(results: Iterable[ReadResult], source: Source) -> Iterator[Frame]:
    """Yield the usable frames. Report the others, and refuse a source with none."""
    omitted: dict[Omission, list[int]] = {}
    disabled_labels: dict = dict.fromkeys(source.labels.disabled)
    frame_count = unlabelled_count = 0
    for result in results:
        if isinstance(result, OmittedFrame):
            omitted.setdefault(result.reason, []).append(result.frame_index)
            continue
        frame = replace(result, **disabled_labels) if disabled_labels else result
        frame_count += 1
        if frame.energy is None and frame.forces is None and frame.stress is None:
            unlabelled_count += 1
        yield frame

    if not frame_count:
        raise _make_no_frames_error(source.name, omitted)
    total_count = frame_count + sum(map(len, omitted.values()))
    for reason, indices in omitted.items():
        source.add_warning(
            f"{len(indices):,} of {total_count:,} frames left out, because "
            f"{reason.value}: {_format_indices(indices)}."
        )
    if source.labels.required and unlabelled_count == frame_count:
        raise make_no_labels_error(source.name)
    if source.labels.required and unlabelled_count:
        source.add_warning(f"{unlabelled_count} of {frame_count} frames have no label.")


def make_no_labels_error(source_name: str) -> InputError:
    return InputError(
        f"{source_name}: no labels (energy, forces or stress). Found: only positions. "
        "Give labelled data, and do not disable its labels with the key none."
    )


class ElectronicStateCheck:
    """Warns when labelled frames of one composition differ in total charge or spin."""

    def __init__(self) -> None:
        self._first_states: dict[tuple[str, bytes], float] = {}

    def check_frames(self, frames: Iterable[Frame], source: Source) -> Iterator[Frame]:
        reported = set()
        for frame in frames:
            for key, value in frame.metadata.info.items():
                state = _STATE_KEYS.get(key.lower())
                if not state or state in reported or not isinstance(value, int | float):
                    continue
                composition = np.sort(frame.numbers).tobytes()
                first = self._first_states.setdefault(
                    (state, composition), float(value)
                )
                if abs(value - first) > 0.5 and frame.get_labels():
                    reported.add(state)
                    source.add_warning(
                        f"frames of one composition differ in {state} ({first:g}, and "
                        f"{value:g} in {frame.source_location}). A model sees only "
                        "elements and positions, so train it on one state."
                    )
            yield frame


def _make_no_frames_error(
    source_name: str, omitted: dict[Omission, list[int]]
) -> InputError:
    if not omitted:
        return InputError(f"{source_name}: no frames. Give a file that holds some.")
    causes = "; ".join(
        f"{reason.value} in {_format_indices(indices)}"
        for reason, indices in omitted.items()
    )
    return InputError(
        f"{source_name}: no usable frame: {causes}. Repeat the calculation, or leave "
        "the file out."
    )


def _format_indices(indices: list[int]) -> str:
    """Format ascending indices as "frames 0, 4-7"."""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    ranges = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs]
    if len(ranges) > MAX_LISTED_RANGES:
        ranges[MAX_LISTED_RANGES:] = ["..."]
    return f"{'frames' if len(indices) > 1 else 'frame'} {', '.join(ranges)}"
