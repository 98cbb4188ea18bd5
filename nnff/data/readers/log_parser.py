"""The common part of the parsers of DFT logs: one pass over the lines, step by step."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from nnff.data.checks import build_frame, check_atom_count, make_frame_error
from nnff.data.metadata import Metadata
from nnff.data.readers.text import open_text, replace_fortran_exponents
from nnff.data.source import Omission, OmittedFrame, ReadResult, Source

# Fortran's fixed-width fields may touch, as in -10.5-11.2, or overflow into asterisks.
_REAL = re.compile(
    r"[-+]?(?<![\d.])(?:\d+\.\d*|\.\d+)(?:[eEdD][-+]?\d+)?(?![\d.])"
    r"|[-+](?:\d+\.\d*|\.\d+)(?:[eEdD][-+]?\d+)?(?![\d.])|\*{4,}|\bNaN\b",
    re.ASCII,
)
Handlers = dict[str, Callable[[str], None]]


class _EndOfLog(Exception):
    """The file ends within a block."""


@dataclass
class Step:
    """One electronic-structure calculation, in eV and Å with ASE's signs."""

    numbers: np.ndarray | None = None
    positions: np.ndarray | None = None
    cell: np.ndarray | None = None
    pbc: Any = True
    energy: float | None = None
    forces: np.ndarray | None = None
    stress: np.ndarray | None = None
    info: dict[str, Any] = field(default_factory=dict)
    has_started: bool = False  # the SCF has begun
    is_converged: bool = True  # unless the log says otherwise

    def to_result(self, source: Source, frame_index: int) -> ReadResult:
        if not self.is_converged:
            return OmittedFrame(frame_index, Omission.UNCONVERGED)
        if self.positions is None or self.numbers is None or self.energy is None:
            return OmittedFrame(frame_index, Omission.INCOMPLETE)
        return build_frame(
            source.locate_frame(frame_index),
            self.numbers,
            self.positions,
            self.cell,
            self.pbc,
            energy=self.energy,
            forces=self.forces,
            stress=self.stress,
            metadata=Metadata(self.info),
        )


class LogParser(ABC):
    """Calls a handler for each line of interest. Handlers fill and finish `step`."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.step = Step()
        self.step_count = 0
        self.is_run_finished = False  # the log has the program's closing message
        self._lines: Iterator[str] = iter(())
        self._unread_line = ""  # the line that ended a table may have a handler too
        self._results: list[ReadResult] = []

    @abstractmethod
    def get_handlers(self) -> Handlers:
        """Map patterns to handlers. Each matches after a line's indentation.

        A pattern has no capturing group.
        """

    def read_frames(self) -> Iterator[ReadResult]:
        handlers = self.get_handlers()
        pattern = re.compile(rf"[ \t]*+(?:{'|'.join(f'(?:{p})()' for p in handlers)})")
        callbacks = list(handlers.values())
        with open_text(self.source.path) as self._lines:
            try:
                for match in filter(None, map(pattern.match, self._lines)):
                    self._unread_line = match.string
                    while line_match := pattern.match(self._unread_line):
                        line, self._unread_line = self._unread_line, ""
                        callbacks[(line_match.lastindex or 0) - 1](line)
                    yield from self._results
                    self._results.clear()
            except _EndOfLog:
                self.is_run_finished = False
        self.finish_run()
        yield from self._results

    @property
    def source_location(self) -> str:
        return self.source.locate_frame(self.step_count)

    def start_scf(self, line: str) -> None:
        self.step.has_started = True
        self.is_run_finished = False

    def mark_unconverged(self, line: str) -> None:
        self.step.is_converged = False

    def mark_run_finished(self, line: str) -> None:
        self.is_run_finished = True

    def finish_step(self) -> None:
        """Emit the current step, if the log has any of it, and begin the next."""
        step, self.step = self.step, Step()
        if step.has_started or step.energy is not None or not step.is_converged:
            self.add_result(step.to_result(self.source, self.step_count))

    def finish_run(self) -> None:
        """Call at the end of the file, and where the log of another run is appended."""
        step = self.step
        is_complete = step.energy is not None and (
            self.is_run_finished or step.forces is not None
        )
        if is_complete or not step.is_converged:
            self.finish_step()
        elif step.has_started or step.energy is not None:
            self.add_result(OmittedFrame(self.step_count, Omission.TRUNCATED))
        elif self.step_count and not self.is_run_finished:
            self.source.add_warning(
                "the run is unfinished; its complete steps are read."
            )
        self.step = Step()

    def add_result(self, result: ReadResult) -> None:
        self._results.append(result)
        self.step_count += 1

    def read_lines(self, line_count: int) -> list[str]:
        if line_count:
            check_atom_count(line_count, self.source_location)
        lines = list(islice(self._lines, line_count))
        if len(lines) < line_count or (lines and not lines[-1].endswith("\n")):
            raise _EndOfLog
        return lines

    def read_rows(self, row_pattern: str, max_skipped_lines: int = 8) -> list[str]:
        """Skip a table's heading, then return its rows."""
        match_row = re.compile(row_pattern).match
        rows: list[str] = []
        for line in self._lines:
            if not line.endswith("\n"):
                break
            if match_row(line):
                rows.append(line)
            elif rows:
                self._unread_line = line
                return rows
            elif (max_skipped_lines := max_skipped_lines - 1) < 0:
                problem = f"expected a table by the line {line.strip()[:60]!r}"
                raise make_frame_error(self.source_location, problem)
        raise _EndOfLog

    def parse_reals(self, lines: list[str], column_count: int) -> np.ndarray:
        """Return each line's first numbers with a decimal point. Overflow is NaN."""
        words = []
        for line in lines:
            if not line.endswith("\n"):
                raise _EndOfLog
            row = _REAL.findall(line)[:column_count]
            if len(row) < column_count:
                raise make_frame_error(
                    self.source_location,
                    f"expected {column_count} numbers in the line "
                    f"{line.strip()[:80]!r}",
                )
            words += row
        text = re.sub(r"\*+", "nan", replace_fortran_exponents(" ".join(words)))
        return np.array(text.split(), dtype=float).reshape(len(lines), column_count)

    def parse_real(self, line: str) -> float:
        return float(self.parse_reals([line], 1)[0, 0])

    def parse_integers(self, line: str) -> list[int]:
        """Return at least one integer."""
        if not line.endswith("\n"):
            raise _EndOfLog
        integers = [int(word) for word in re.findall(r"-?[0-9]{1,18}", line)]
        if not integers:
            problem = f"expected an integer in the line {line.strip()[:80]!r}"
            raise make_frame_error(self.source_location, problem)
        return integers

    def parse_field(self, pattern: str, line: str) -> str:
        """Return the first group of `pattern`, which `line` must contain."""
        if not line.endswith("\n"):
            raise _EndOfLog
        match = re.search(pattern, line)
        if match is None:
            problem = f"the line {line.strip()[:80]!r} has an unknown layout"
            raise make_frame_error(self.source_location, problem)
        return match[1]
