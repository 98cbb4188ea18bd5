"""Opening files, compressed or not, and parsing the numbers in text."""

import bz2
import gzip
import io
import lzma
import math
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from nnff.data.checks import MAX_ATOMS, check_atom_count, make_frame_error
from nnff.data.source import Source
from nnff.errors import InputError

T = TypeVar("T")

_OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_FORTRAN_EXPONENT = re.compile(r"(?<=[0-9.])[dD](?=[-+]?[0-9])")


def get_uncompressed_name(path: Path) -> str:
    return path.stem if path.suffix.lower() in _OPENERS else path.name


def open_binary(path: Path, mode: str = "rb") -> IO[bytes]:
    return _OPENERS.get(path.suffix.lower(), open)(path, mode)


def open_text(path: Path) -> IO[str]:
    return io.TextIOWrapper(open_binary(path), encoding="utf-8-sig", errors="replace")


@contextmanager
def decompress_file(path: Path) -> Iterator[Path]:
    """Yield the absolute path of a plain file, for a library that opens it itself."""
    if get_uncompressed_name(path) == path.name:
        path.stat()  # the library might report a missing file as a damaged one
        yield path.absolute()
        return
    with tempfile.TemporaryDirectory(prefix="nnff-") as directory:
        copy_path = Path(directory, get_uncompressed_name(path))
        with open_binary(path) as original, copy_path.open("wb") as copy:
            shutil.copyfileobj(original, copy)
        yield copy_path


@contextmanager
def translate_io_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(
                f"{error.filename or path}: cannot be read ({error.strerror}). Check "
                "the path and its permissions."
            ) from error
        raise InputError(
            f"{path}: the compressed file is truncated or damaged ({error}). Copy it "
            "again, and check that its suffix is right."
        ) from error


@contextmanager
def translate_library_errors(source_location: str, format_name: str) -> Iterator[None]:
    """Report a parser's failure as bad input. Enclose only the library's own calls."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        detail = " ".join(str(error).split())[:200] or type(error).__name__
        raise InputError(
            f"{source_location}: cannot be read as {format_name} ({detail}). If it is "
            "truncated or damaged, copy it again; if it has another format, name that "
            "with --format."
        ) from error


def iterate_library_items(
    items: Iterable[T], name: str, format_name: str
) -> Iterator[T]:
    """Yield the frames of a library's lazy parser, and translate its errors."""
    with translate_library_errors(name, format_name):
        iterator = iter(items)
    frame_index = 0
    while True:
        with translate_library_errors(f"{name}, frame {frame_index}", format_name):
            try:
                item = next(iterator)
            except StopIteration:
                return
        yield item
        frame_index += 1


class TruncationError(InputError):
    """The file ends within a frame."""


def make_truncation_error(source_location: str, evidence: str) -> TruncationError:
    return TruncationError(
        f"{source_location}: the file is cut off ({evidence}). Copy it again, or "
        "remove the incomplete frame."
    )


def check_last_number(lines: Sequence[str], source_location: str) -> None:
    if is_last_number_truncated(lines):
        raise make_truncation_error(source_location, "its last number lacks digits")


def is_last_number_truncated(lines: Sequence[str]) -> bool:
    """Whether an unterminated last line has fewer decimals than all before it."""
    if lines[-1].endswith("\n"):
        return False
    words = [word for line in lines[-20:-1] for word in line.split()[-1:]]
    words += lines[-1].split()[-2:]
    *others, last = [len(word.partition(".")[2]) for word in words] or [0]
    return len(set(others)) == 1 and others[0] >= 5 and last < others[0]


def replace_fortran_exponents(text: str) -> str:
    """Turn 1.0D-3 into 1.0e-3."""
    return _FORTRAN_EXPONENT.sub("e", text) if "D" in text or "d" in text else text


def parse_rows(
    rows: Sequence[Sequence[str]], column_count: int, name: str, source_location: str
) -> np.ndarray:
    """Return rows of words as a (row_count, column_count) array."""
    for row in rows:
        if len(row) != column_count:
            raise make_frame_error(
                source_location,
                f"{name} has {' '.join(row)[:60]!r}; expected {column_count} numbers",
            )
    words = replace_fortran_exponents(" ".join(map(" ".join, rows))).split()
    try:
        return np.array(words, dtype=float).reshape(len(rows), column_count)
    except ValueError as error:
        raise make_frame_error(source_location, f"in {name}, {error}"[:120]) from None


def parse_table(lines: list[str], dtype: np.dtype, source_location: str) -> np.ndarray:
    """Return a structured array with one row per line. Further columns are ignored."""
    column_count = _count_columns(dtype)
    if lines[0].strip():
        try:
            table = _load_columns(lines, dtype, column_count)
        except ValueError:
            table = _load_irregular_columns(lines, dtype, column_count, source_location)
        if len(table) == len(lines):  # NumPy skips blank lines
            return table
    return _load_irregular_columns(lines, dtype, column_count, source_location)


@lru_cache(maxsize=64)
def _count_columns(dtype: np.dtype) -> int:
    return sum(math.prod(dtype[name].shape) for name in dtype.names or ())


def _load_columns(lines: list[str], dtype: np.dtype, column_count: int) -> np.ndarray:
    return np.loadtxt(lines, dtype, comments=None, usecols=range(column_count), ndmin=1)


def _load_irregular_columns(
    lines: list[str], dtype: np.dtype, column_count: int, source_location: str
) -> np.ndarray:
    """Accept Fortran exponents, or say what is wrong."""
    if not lines[-1].endswith("\n") and len(lines[-1].split()) < column_count:
        raise make_truncation_error(source_location, "its last line is incomplete")
    for atom_index, line in enumerate(lines):
        if len(line.split()) < column_count:
            raise make_frame_error(
                source_location,
                f"the line of atom {atom_index}, {line.strip()[:60]!r}, has fewer "
                f"columns than the {column_count} that are declared",
            )
    try:
        lines = list(map(replace_fortran_exponents, lines))
        return _load_columns(lines, dtype, column_count)
    except ValueError as error:
        problem = f"in the lines of the atoms, {str(error)[:120].rstrip('.')}"
        raise make_frame_error(source_location, problem) from None


def iterate_blocks(
    source: Source, begin: str, end: str
) -> Iterator[tuple[str, list[list[str]]]]:
    """Yield each frame's location and rows of words, from `begin` up to `end`."""
    frame_index = 0
    rows: list[list[str]] = []
    with open_text(source.path) as file:
        for line_number, line in enumerate(file, start=1):
            words = line.split()
            if not words or words[0].startswith(("#", "!")):
                continue
            keyword = words[0].lower()
            if (keyword == begin.lower()) == bool(rows):
                raise make_frame_error(
                    source.locate_frame(frame_index),
                    f"expected {end if rows else begin} by line {line_number}, but "
                    f"found {line.strip()[:40]!r}",
                )
            if keyword == end.lower():
                yield source.locate_frame(frame_index), rows
                frame_index, rows = frame_index + 1, []
                continue
            rows.append(words)
            if len(rows) > MAX_ATOMS + 1000:
                check_atom_count(len(rows), source.locate_frame(frame_index))
    if rows:
        raise make_truncation_error(source.locate_frame(frame_index), f"no {end}")
