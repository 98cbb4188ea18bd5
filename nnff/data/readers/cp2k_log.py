"""The force evaluations in a CP2K log, with the settings of their run."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ase.units import Bohr, Hartree

from nnff.data.readers.cp2k_cell import refine_cell
from nnff.data.readers.log_parser import Handlers, LogParser, Step
from nnff.data.source import Source
from nnff.data.units import parse_unit

_BRACKETED_UNIT = r"\[(.*?)\]"
_MD = r"(?:MD\| |MD_INI\| |INITIAL )?"  # up to version 7, these lines have no tag


@dataclass
class Run:
    """The settings of one run. CP2K appends to the log of an earlier one."""

    run_type: str = "ENERGY_FORCE"
    project: str = ""
    ensemble: str = ""
    numbers: np.ndarray | None = None
    positions: np.ndarray | None = None  # of the input
    pbc: np.ndarray = field(default_factory=lambda: np.ones(3, dtype=bool))
    info: dict[str, Any] = field(default_factory=dict)


@dataclass
class Evaluation:
    step: Step  # without positions
    run: Run
    md_step: int | None = None
    cell_parameters: np.ndarray | None = None  # of dynamics: lengths (Å), angles (°)
    is_complete: bool = True


class Cp2kLogParser(LogParser):
    """Collects `evaluations`. Only a trajectory file has the positions of most."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.evaluations: list[Evaluation] = []
        self._current = Evaluation(self.step, Run())
        self._start_run("")

    def get_handlers(self) -> Handlers:
        return {
            r"CP2K\| version": self._start_run,
            r"GLOBAL\| Run type": self._parse_run_type,
            r"GLOBAL\| Project name": self._parse_project,
            r"DFT\| (?:Charge|Multiplicity) +-?\d": self._parse_electronic_state,
            r"CELL\| Vector [abc]": self._parse_cell_vector,
            r"CELL\| Angle": self._parse_cell_angle,
            r"(?:CELL|CELL_TOP|POISSON)\| Periodicity": self._parse_periodicity,
            "MODULE QUICKSTEP: +ATOMIC COORDINATES IN": self._parse_atoms,
            "SCF WAVEFUNCTION OPTIMIZATION": self._start_scf,
            r"(?:\*\*\* SCF run|outer SCF loop) converged": self._mark_converged,
            r"[*\\].*SCF run NOT converged": self.mark_unconverged,
            "Leaving inner SCF loop|outer SCF loop FAILED": self.mark_unconverged,
            r"ENERGY\| Total FORCE_EVAL": self._parse_energy,
            r"ATOMIC FORCES in": self._parse_forces,
            r"FORCES\| Atomic forces": self._parse_forces,
            r"STRESS\| (?:Analytical|Numerical) stress tensor \[": self._parse_stress,
            r"(?:NUMERICAL )?STRESS TENSOR \[": self._parse_stress,
            r"(?:MD(?:_PAR)?\| Ensemble [Tt]ype|ENSEMBLE TYPE)": self._parse_ensemble,
            r"(?:MD\| Step number|STEP NUMBER)": self._parse_md_step,
            _MD + "(?:Potential energy|POTENTIAL ENERGY)": self._parse_md_energy,
            _MD + r"(?:Cell lengths |CELL LNTHS)\[bohr": self._parse_md_lengths,
            _MD + "(?:Cell angles|CELL ANGLS)": self._parse_md_angles,
            r"[* ]*PROGRAM ENDED": self.mark_run_finished,
        }

    def finish_step(self) -> None:
        step = self.step
        if step.has_started or step.energy is not None or not step.is_converged:
            self.evaluations.append(self._current)
            self.step_count += 1
        self.step = Step()
        self._current = Evaluation(self.step, self._current.run)

    def finish_run(self) -> None:
        # In dynamics the forces may be in a file of their own.
        has_results = self.step.forces is not None or self._current.run.run_type == "MD"
        self._current.is_complete = self.step.energy is not None and (
            self.is_run_finished or has_results
        )
        self.finish_step()

    def _start_run(self, line: str) -> None:
        self.finish_run()
        self._current.run = self._run = Run()
        self._vectors = np.full((3, 3), np.nan)
        self._lengths = np.full(3, np.nan)  # where they have more digits than vectors
        self._angles = np.full(3, np.nan)

    def _parse_run_type(self, line: str) -> None:
        self._run.run_type = line.split()[-1]

    def _parse_project(self, line: str) -> None:
        self._run.project = line.partition("name")[2].strip()

    def _parse_ensemble(self, line: str) -> None:
        self._run.ensemble = line.split()[-1]

    def _parse_electronic_state(self, line: str) -> None:
        self._run.info[line.split()[1].lower()] = self.parse_integers(line)[0]

    def _parse_cell_vector(self, line: str) -> None:
        axis = "abc".index(line.split()[2][0])
        unit = self.parse_field(r"\[(\w+)", line)
        factor = parse_unit(unit, "length", self.source_location)
        self._vectors[axis] = self.parse_reals([line], 3)[0] * factor
        length_text = line.partition("=")[2]
        if len(length_text.partition(".")[2].strip()) > 3:
            self._lengths[axis] = self.parse_real(length_text) * factor

    def _parse_cell_angle(self, line: str) -> None:
        name = self.parse_field("(alpha|beta|gamma)", line)
        self._angles[("alpha", "beta", "gamma").index(name)] = self.parse_real(line)

    def _parse_periodicity(self, line: str) -> None:
        self._run.pbc &= [axis in line.split()[-1] for axis in "XYZ"]

    def _parse_atoms(self, line: str) -> None:
        unit = self.parse_field(r" IN +(\S+)", line)
        factor = parse_unit(unit, "length", self.source_location)
        rows = self.read_rows(r" *\d+ +\d+ +\S+ +\d{1,3}[ -]")
        numbers = [self.parse_field(r"^ *\d+ +\d+ +\S+ +(\d+)", row) for row in rows]
        self._run.numbers = np.array(numbers, dtype=np.int64)
        self._run.positions = self.parse_reals(rows, 3) * factor

    def _finish_previous_evaluation(self) -> None:
        if self.step.energy is not None:
            self.finish_step()

    def _start_scf(self, line: str) -> None:
        self._finish_previous_evaluation()
        self.start_scf(line)

    def _mark_converged(self, line: str) -> None:
        self._start_scf(line)
        self.step.is_converged = True  # an outer loop repeats the inner one

    def mark_unconverged(self, line: str) -> None:
        self._start_scf(line)
        self.step.is_converged = False

    def _parse_energy(self, line: str) -> None:
        self._finish_previous_evaluation()
        unit = self.parse_field(r"(?i)energy *[\[(](.*?)[\])]", line)
        self._set_energy(
            self.parse_real(line) * parse_unit(unit, "energy", self.source_location)
        )

    def _set_energy(self, energy: float) -> None:
        self.step.energy = energy
        self.step.cell = refine_cell(self._vectors, self._lengths, self._angles)

    def _parse_forces(self, line: str) -> None:
        if self.step.forces is not None:
            self.finish_step()
        unit = self.parse_field(_BRACKETED_UNIT, line)
        factor = parse_unit(unit, "forces", self.source_location)
        rows = self.read_rows(r" *(?:FORCES\| +)?\d+ ")
        self.step.forces = self.parse_reals(rows, 3) * factor

    def _parse_stress(self, line: str) -> None:
        unit = self.parse_field(_BRACKETED_UNIT, line)
        factor = parse_unit(unit, "stress", self.source_location)
        rows = self.read_rows(r"(?i) *(?:STRESS\| +)?[xyz] +[-\d*]")
        self.step.stress = -self.parse_reals(rows, 3) * factor  # CP2K prints a pressure

    def _parse_md_step(self, line: str) -> None:
        self._current.md_step = self.parse_integers(line)[0]

    def _parse_md_energy(self, line: str) -> None:
        if self.step.energy is None:
            self._set_energy(self.parse_real(line) * Hartree)

    def _parse_md_lengths(self, line: str) -> None:
        lengths = self.parse_reals([line], 3)[0] * Bohr
        self._current.cell_parameters = np.append(lengths, np.full(3, np.nan))

    def _parse_md_angles(self, line: str) -> None:
        if self._current.cell_parameters is not None:
            self._current.cell_parameters[3:] = self.parse_reals([line], 3)[0]
