"""The output of Quantum ESPRESSO's pw.x. Its total energy is the free energy."""

import re

import numpy as np
from ase.io.espresso import label_to_symbol
from ase.units import create_units

from nnff.data.checks import make_frame_error
from nnff.data.elements import parse_symbols
from nnff.data.readers.interface import FormatReader
from nnff.data.readers.log_parser import Handlers, LogParser
from nnff.data.source import Source

_UNITS = create_units("2006")  # as in ASE's reader, so that both give equal numbers
RYDBERG, BOHR = _UNITS["Ry"], _UNITS["Bohr"]


class _EspressoParser(LogParser):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._start_run("")

    def get_handlers(self) -> Handlers:
        return {
            "Program PWSCF": self._start_run,
            "number of atoms/cell": self._parse_atom_count,
            "(?:scf )?convergence threshold *=": self._parse_threshold,
            r"lattice parameter \(\w+\) *=": self._parse_lattice_parameter,
            r"celldm\(1\) *=": self._parse_lattice_parameter,  # with more digits
            "crystal axes": self._parse_initial_cell,
            r"site n\. .*\((?:alat|a_0) units\)": self._parse_initial_positions,
            "CELL_PARAMETERS": self._parse_cell,
            "ATOMIC_POSITIONS": self._parse_positions,
            "Assuming isolated system|Makov-Payne correction": self._set_isolated,
            "The code is running with the 2D cutoff": self._set_slab,
            "Boundary Conditions: (?:Vacuum|Metal)-Slab": self._set_slab,
            "Self-consistent Calculation": self._start_scf,
            "!+ +total energy": self._parse_energy,
            "estimated scf accuracy": self._parse_accuracy,
            "convergence NOT achieved": self.mark_unconverged,
            "Forces acting on atoms": self._parse_forces,
            "total +stress": self._parse_stress,
            "(?:Maximum CPU time exceeded|Program stopped by user)": self._interrupt,
            "JOB DONE": self._end_run,
        }

    def _start_run(self, line: str) -> None:
        self.finish_run()
        self._atom_count = 0
        self._lattice_parameter = np.nan  # Å
        self._cell = np.zeros((3, 3))
        self._threshold = np.inf  # Ry
        self._pbc = [True, True, True]
        self._is_interrupted = False
        # After vc-relax the header is printed again, with fewer digits than the cards.
        self._has_geometry = False

    def _parse_atom_count(self, line: str) -> None:
        self._atom_count = self.parse_integers(line)[0]

    def _parse_threshold(self, line: str) -> None:
        self._threshold = self.parse_real(line)

    def _parse_lattice_parameter(self, line: str) -> None:
        self._lattice_parameter = self.parse_real(line) * BOHR

    def _parse_initial_cell(self, line: str) -> None:
        if not self._has_geometry:
            axes = self.parse_reals(self.read_lines(3), 3)
            self._cell = self._lattice_parameter * axes

    def _parse_initial_positions(self, line: str) -> None:
        if (
            self._has_geometry
            and self.step.positions is not None
            and not self.step.has_started
        ):
            return
        rows = self.read_lines(self._atom_count)
        labels = [self.parse_field(r"^ *\d+ +(\S+) +tau", row) for row in rows]
        positions = self.parse_reals([row.partition("=")[2] or row for row in rows], 3)
        self._begin_step(labels, positions * self._lattice_parameter)

    def _parse_cell(self, line: str) -> None:
        if self._atom_count:  # or else this is a copy of the input
            self._cell = self._get_length_unit(line) * self.parse_reals(
                self.read_lines(3), 3
            )

    def _parse_positions(self, line: str) -> None:
        if not self._atom_count:
            return
        rows = self.read_lines(self._atom_count)
        labels = [self.parse_field(r"^ *(\S+) ", row) for row in rows]
        values = self.parse_reals(rows, 3)
        self._has_geometry = True
        if "crystal" in line:
            self._begin_step(labels, values @ self._cell)
        else:
            self._begin_step(labels, values * self._get_length_unit(line))

    def _get_length_unit(self, line: str) -> float:
        if "bohr" in line:
            return BOHR
        if "angstrom" in line:
            return 1.0
        return self.parse_real(line) * BOHR if "=" in line else self._lattice_parameter

    def _begin_step(self, labels: list[str], positions: np.ndarray) -> None:
        self.finish_step()
        try:
            symbols = [label_to_symbol(label) for label in labels]
        except KeyError as error:
            raise make_frame_error(
                self.source_location, error.args[0].rstrip(".")
            ) from None
        self.step.numbers = parse_symbols(symbols, self.source_location)
        self.step.positions, self.step.cell = positions, self._cell

    def _set_isolated(self, line: str) -> None:
        self._pbc = [False, False, False]

    def _set_slab(self, line: str) -> None:
        self._pbc = [True, True, False]

    def _start_scf(self, line: str) -> None:
        self.start_scf(line)
        self.step.energy = None  # a hybrid functional takes several SCF loops

    def _parse_energy(self, line: str) -> None:
        self.step.energy = self.parse_real(line) * RYDBERG

    def _parse_accuracy(self, line: str) -> None:
        # With scf_must_converge = .false., pw.x reports convergence after any last
        # iteration. The factor allows for the rounding of both printed numbers.
        if self.step.energy is not None:
            self.step.is_converged = self.parse_real(line) <= 2 * self._threshold

    def _parse_forces(self, line: str) -> None:
        # With high verbosity, tables of the separate terms follow the totals.
        rows = self.read_rows(r" *atom +\d+ +type")
        self.step.forces = self.parse_reals(rows, 3) * RYDBERG / BOHR

    def _parse_stress(self, line: str) -> None:
        self.step.stress = self.parse_reals(self.read_lines(3), 3) * (
            -RYDBERG / BOHR**3
        )

    def _interrupt(self, line: str) -> None:
        self._is_interrupted = True

    def _end_run(self, line: str) -> None:
        self.is_run_finished = not self._is_interrupted

    def finish_step(self) -> None:
        step = self.step
        if step.positions is not None and step.cell is not None and not all(self._pbc):
            step.pbc = self._pbc
            step.positions = _unwrap_positions(step.positions, step.cell, self._pbc)
        super().finish_step()


def _unwrap_positions(
    positions: np.ndarray, cell: np.ndarray, pbc: list[bool]
) -> np.ndarray:
    """Join a molecule or slab that crosses the boundary along a non-periodic axis."""
    is_finite = np.isfinite(cell).all() and np.isfinite(positions).all()
    if not (len(positions) and is_finite and np.linalg.det(cell)):
        return positions  # to be refused by validation
    fractions = np.linalg.solve(cell.T, positions.T)
    for axis in np.flatnonzero(np.logical_not(pbc)):
        wrapped = np.sort(fractions[axis] % 1)
        gaps = np.diff(wrapped, append=wrapped[0] + 1)
        vacuum_center = wrapped[gaps.argmax()] + gaps.max() / 2
        images = np.floor(fractions[axis] - vacuum_center)
        positions = positions - np.outer(images - images[0], cell[axis])
    return positions


READER = FormatReader(
    "espresso-out",
    lambda header: re.search(r"^[ \t]*Program PWSCF", header.text, re.M),
    lambda source: _EspressoParser(source).read_frames(),
    aliases=("espresso", "qe"),
)
