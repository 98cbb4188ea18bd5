"""What every format provides."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nnff.data.source import ReadResult, Source


class Header(NamedTuple):
    """The start of a file, after decompression. Both are empty for a directory."""

    path: Path
    magic: bytes
    text: str


@dataclass(frozen=True, eq=False)
class FormatReader:
    name: str  # the value of --format
    matches_header: Callable[[Header], object]  # true for a file of this format
    # Yields validated frames in eV and Å, and an `OmittedFrame` for each unusable one.
    read_frames: Callable[[Source], Iterator[ReadResult]]
    aliases: tuple[str, ...] = ()  # other names, among them ASE's
    accepts_units: bool = False  # the format does not fix its units
    # It is meant to hold eV and Å, so --units applies only if no other file accepts it.
    has_default_units: bool = False
