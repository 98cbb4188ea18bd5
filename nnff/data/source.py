"""What a reader is given, and how it reports what it did."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from nnff.data.frames import Frame
from nnff.data.options import ReadOptions
from nnff.data.units import Units
from nnff.errors import InputError

# What a key option can name. A virial is stored as a stress.
QUANTITIES = ("energy", "forces", "stress", "virial")
MAX_LISTED_SOURCES = 3


class Omission(Enum):
    """Why a frame of a file cannot be used."""

    UNCONVERGED = "the SCF did not converge"
    TRUNCATED = "the output is cut off before the step is complete"
    INCOMPLETE = "the output lacks the positions or the labels"


class OmittedFrame(NamedTuple):
    frame_index: int
    reason: Omission


ReadResult = Frame | OmittedFrame


class LabelRequest:
    """Which labels the user asks for, and how much the caller depends on them."""

    def __init__(self, options: ReadOptions, *, required: bool, strict: bool) -> None:
        self.required = required  # a source without any label is an error
        self.strict = strict  # an ambiguous label is an error, not omitted
        self.keys: dict[str, str] = {}  # quantity -> the key that the user named
        disabled = set()
        for quantity in QUANTITIES:
            key = getattr(options, f"{quantity}_key")
            if key and key.lower() == "none":
                disabled.add("stress" if quantity == "virial" else quantity)
            elif key:
                self.keys[quantity] = key
        if self.keys.keys() & {"stress", "virial"}:
            disabled.discard("stress")
        self.disabled = frozenset(disabled)  # labels to leave out


@dataclass
class ReadLog:
    """The messages on one data set, each with the sources that it concerns."""

    notes: dict[str, dict[str, None]] = field(default_factory=dict)
    warnings: dict[str, dict[str, None]] = field(default_factory=dict)
    key_counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    seen_keys: set[str] = field(default_factory=set)  # in lower case

    def list_notes(self) -> list[str]:
        uses = [
            f"{quantity} from {key!r} in {frame_count:,}"
            for quantity in QUANTITIES
            for (used_quantity, key), frame_count in self.key_counts.items()
            if used_quantity == quantity
        ]
        key_notes = [f"Frames by label key: {', '.join(uses)}."] if uses else []
        return key_notes + _prefix_sources(self.notes)

    def list_warnings(self, labels: LabelRequest) -> list[str]:
        unused_keys = [
            f"No frame has the key of --{quantity}-key {key}."
            for quantity, key in labels.keys.items()
            if key.lower() not in self.seen_keys
            and (self.key_counts or key.lower() != quantity)
        ]
        return unused_keys + _prefix_sources(self.warnings)


@dataclass(frozen=True)
class Source:
    """One file, directory or list of structures."""

    name: str  # the path as the user gave it
    options: ReadOptions
    labels: LabelRequest
    log: ReadLog
    units: Units | None = None  # `options.units`, if they apply to this source

    @property
    def path(self) -> Path:
        return Path(self.name)

    def locate_frame(self, frame_index: int) -> str:
        return f"{self.name}, frame {frame_index}"

    def add_note(self, message: str) -> None:
        self.log.notes.setdefault(message, {})[self.name] = None

    def add_warning(self, message: str) -> None:
        self.log.warnings.setdefault(message, {})[self.name] = None

    def note_free_energy(self) -> None:
        self.add_note("the free energy is used, since the forces are its derivative.")

    def reject_labels(self, source_location: str, problem: str) -> None:
        """Raise for ambiguous labels, or warn where the caller can do without them."""
        if self.labels.strict:
            raise InputError(f"{source_location}: {problem}")
        self.add_warning(f"labels are left out: {problem}")

    def convert_units(self, frame: Frame) -> Frame:
        """Apply the user's units, if any, to a frame of a format that states none."""
        if self.units is None or self.units.is_identity:
            return frame
        self.add_note(f"converted from {self.options.units} to eV and Å.")
        return self.units.convert_frame(frame)


def _prefix_sources(messages: dict[str, dict[str, None]]) -> list[str]:
    lines = []
    for message, source_names in messages.items():
        listed = ", ".join(list(source_names)[:MAX_LISTED_SOURCES])
        if len(source_names) > MAX_LISTED_SOURCES:
            listed += f" and {len(source_names) - MAX_LISTED_SOURCES:,} more"
        lines.append(f"{listed}: {message}")
    return lines
