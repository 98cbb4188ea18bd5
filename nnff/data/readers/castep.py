"""CASTEP's .castep log.

The energy is the free energy with any dispersion correction. The finite-basis
correction is left out, since the forces lack it.
"""

import re

import numpy as np

from nnff.data.elements import parse_symbols
from nnff.data.readers.interface import FormatReader
from nnff.data.readers.log_parser import Handlers, LogParser
from nnff.data.source import Source
from nnff.data.units import parse_unit

_BANNER = r"\|.*(?:CCC +AA +SSS|(?:Welcome to|Materials Studio).*CASTEP)"
_SCF_FAILURE = r"\*?Warning.*(?:max\. SCF cycles|minimi[sz]ation did not converge)"
_ENERGY = r"(?:Dispersion corrected final|Final) (?:free )?energy.*="
_CARTESIAN_UNIT = r"Cartesian components \((.*)\)"


class _CastepParser(LogParser):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._start_run("")

    def get_handlers(self) -> Handlers:
        return {
            _BANNER: self._start_run,
            "Real Lattice": self._parse_cell,
            "x +Element +Atom +Fractional coordinates": self._parse_atoms,
            "SCF loop +Energy": self._start_scf,
            _SCF_FAILURE: self.mark_unconverged,
            _ENERGY: self._parse_energy,
            r"\*+ (?:\w+ )*Forces \*": self._parse_forces,
            r"\*+ (?:Symmetrised )?Stress Tensor \*": self._parse_stress,
            "(?:Finalisation time|Total time) *=": self.mark_run_finished,
        }

    def _start_run(self, line: str) -> None:
        self.finish_run()
        self._numbers = np.zeros(0, dtype=np.int64)
        self._fractions = np.zeros((0, 3))
        self._cell = np.zeros((3, 3))

    def _parse_cell(self, line: str) -> None:
        unit = self.parse_field(r"Real Lattice *\((.*?)\)", line)
        factor = parse_unit(unit, "length", self.source_location)
        self._update_geometry(
            self.parse_reals(self.read_lines(3), 3) * factor, self._fractions
        )

    def _parse_atoms(self, line: str) -> None:
        rows = self.read_rows(r" *x +\S+ +\d+ +-?\d")
        self._update_geometry(self._cell, self.parse_reals(rows, 3))
        self._numbers = parse_symbols(
            [row.split()[1] for row in rows], self.source_location
        )

    def _update_geometry(self, cell: np.ndarray, fractions: np.ndarray) -> None:
        """A relaxation prints its last geometry again, followed by its forces."""
        is_same = np.array_equal(cell, self._cell) and np.array_equal(
            fractions, self._fractions
        )
        if not is_same:
            self.finish_step()
        self._cell, self._fractions = cell, fractions

    def _start_scf(self, line: str) -> None:
        # For the finite-basis correction, the last of several cutoffs is the real one.
        self.start_scf(line)
        self.step.energy, self.step.is_converged = None, True

    def _parse_energy(self, line: str) -> None:
        # A calculation prints E, then E - TS, then both with the dispersion correction.
        unit = self.parse_field(r"= *\S+ +(\S+)", line)
        factor = parse_unit(unit, "energy", self.source_location)
        self.step.energy = self.parse_real(line.partition("=")[2]) * factor
        if "free" in line:
            self.source.note_free_energy()
        self.step.numbers, self.step.cell = self._numbers, self._cell
        self.step.positions = self._fractions @ self._cell

    def _read_cartesian_table(
        self, quantity: str, row_pattern: str
    ) -> tuple[list[str], float]:
        unit = self.parse_field(_CARTESIAN_UNIT, self.read_lines(2)[1])
        return self.read_rows(row_pattern), parse_unit(
            unit, quantity, self.source_location
        )

    def _parse_forces(self, line: str) -> None:
        if not re.search(r"\* ((Un)?[Cc]onstrained )?(Symmetrised )?Forces", line):
            return  # a single term, printed at high verbosity
        rows, factor = self._read_cartesian_table("forces", r" *\* +\S+ +\d+ +-?\d")
        if not any("cons'd" in row for row in rows):
            self.step.forces = self.parse_reals(rows, 3) * factor
        elif self.step.forces is None:
            self.source.add_warning(
                "forces are left out where constraints zeroed them."
            )

    def _parse_stress(self, line: str) -> None:
        rows, factor = self._read_cartesian_table("stress", r" *\* +[xyz] +-?\d")
        self.step.stress = self.parse_reals(rows, 3) * factor


READER = FormatReader(
    "castep",
    lambda header: re.search(rf"^ *{_BANNER}", header.text, re.M),
    lambda source: _CastepParser(source).read_frames(),
    aliases=("castep-castep",),
)
