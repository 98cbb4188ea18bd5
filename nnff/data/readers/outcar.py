"""VASP's OUTCAR. The energy is TOTEN, the free energy."""

import re
from collections.abc import Iterator

import numpy as np
from ase.units import GPa

from nnff.data.checks import check_atom_count
from nnff.data.elements import find_atomic_number
from nnff.data.readers.interface import FormatReader
from nnff.data.readers.log_parser import Handlers, LogParser
from nnff.data.readers.text import replace_fortran_exponents
from nnff.data.source import ReadResult, Source
from nnff.errors import InputError

DEFAULT_EDIFF = 1e-4  # eV
TRACE_ONLY_ISIF = 1
TRACE_ONLY_NOTE = "the stress is left out, since with ISIF = 1 only its trace is valid."
_VOIGT_ORDER = [0, 1, 2, 4, 5, 3]  # VASP prints xx yy zz xy yz zx


def is_scf_converged(
    iteration_count: int, energy_change: float, nelm: float, ediff: float
) -> bool:
    """VASP 5 reports success even where the loop ended because it reached NELM.

    EDIFF = 0 asks for exactly NELM iterations, so the default is the criterion then.
    """
    return iteration_count < nelm or abs(energy_change) <= (ediff or DEFAULT_EDIFF)


class _OutcarParser(LogParser):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._start_run("")

    def get_handlers(self) -> Handlers:
        return {
            r"vasp\.\d": self._start_run,
            "POTCAR:": self._parse_potential,
            "ions per type": self._parse_atom_counts,
            r"NELM *= *\d": self._parse_nelm,
            r"EDIFF *= *[\d.]": self._parse_ediff,
            r"ISIF *= *\d": self._parse_isif,
            "direct lattice vectors": self._parse_cell,
            "-+ *Iteration": self._parse_iteration,
            "total energy-change": self._parse_energy_change,
            "-+ aborting loop EDIFF was not reached": self.mark_unconverged,
            "-+ aborting loop because hard stop": self.mark_unconverged,
            "(?:ML )?FORCE on cell": self._parse_stress_heading,
            "in kB": self._parse_stress,
            r"POSITION +TOTAL-FORCE(?!.*\(ML\))": self._parse_atoms,
            "free  energy   TOTEN": self._parse_energy,
            "free  energy ML TOTEN": self._skip_machine_learned_step,
            "General timing": self.mark_run_finished,
        }

    def _start_run(self, line: str) -> None:
        self.finish_run()
        self._species: list[int] = []  # atomic numbers, in the order of the POTCAR
        self._numbers: np.ndarray | None = None
        self._cell: np.ndarray | None = None
        self._nelm, self._ediff = np.inf, DEFAULT_EDIFF
        self._iteration_count, self._energy_change = 0, np.inf
        self._is_machine_learned_stress = False
        self._isif = 2

    def _parse_potential(self, line: str) -> None:
        # As in "POTCAR: PAW_PBE Sn_d 06Sep2000".
        numbers = filter(None, map(find_atomic_number, line.split()[1:]))
        self._species.append(next(numbers, 0))

    def _parse_atom_counts(self, line: str) -> None:
        atom_counts = self.parse_integers(line)
        for atom_count in (*atom_counts, sum(atom_counts)):
            check_atom_count(atom_count, self.source_location)
        # The potentials are listed once, then named again above their details.
        species = self._species[: len(atom_counts)]
        if self._species not in (species, 2 * species) or len(species) < len(
            atom_counts
        ):
            raise InputError(
                f"{self.source.name}: 'ions per type' has {len(atom_counts)} entries, "
                f"which does not match the {len(self._species)} POTCAR lines. Give the "
                "run's vasprun.xml instead."
            )
        self._numbers = np.repeat(species, atom_counts)

    def _parse_nelm(self, line: str) -> None:
        self._nelm = self.parse_integers(line)[0]

    def _parse_isif(self, line: str) -> None:
        self._isif = self.parse_integers(line)[0]

    def _parse_ediff(self, line: str) -> None:
        number = self.parse_field(r"= *((?:\d+\.?\d*|\.\d+)(?:[eEdD][-+]?\d+)?)", line)
        self._ediff = float(replace_fortran_exponents(number))

    def _parse_cell(self, line: str) -> None:
        # Each field has nine decimals, and touches the next from 100 Å on.
        lines = [
            re.sub(r"(\.\d{9})(?=\d+\.)", r"\1 ", row) for row in self.read_lines(3)
        ]
        self._cell = self.parse_reals(lines, 3)

    def _parse_iteration(self, line: str) -> None:
        self.start_scf(line)
        # As in "Iteration 3( 12)". Beyond 9,999 ionic steps the first field overflows.
        self._iteration_count = int(self.parse_field(r"\( *(\d{1,9}) *\)", line))
        self._energy_change = np.inf

    def _parse_energy_change(self, line: str) -> None:
        # Both the total energy and the band energy must change by less than EDIFF.
        changes = self.parse_reals([line.partition(":")[2]], 2)
        self._energy_change = float(np.abs(changes).max())

    def _parse_stress_heading(self, line: str) -> None:
        self._is_machine_learned_stress = "ML" in line

    def _parse_stress(self, line: str) -> None:
        if self._is_machine_learned_stress:
            return
        if self._isif == TRACE_ONLY_ISIF:
            self.source.add_note(TRACE_ONLY_NOTE)
            return
        if "*" in line:
            self.source.add_warning("a stress overflows its field, and is left out.")
            return
        pressure = self.parse_reals([re.sub(r"(\.\d{5})(?=\d+\.)", r"\1 ", line)], 6)[0]
        self.step.stress = -pressure[_VOIGT_ORDER] * 1e-1 * GPa

    def _parse_atoms(self, line: str) -> None:
        if self._numbers is None:
            raise InputError(
                f"{self.source_location}: no 'ions per type' line precedes the forces. "
                "Give the complete OUTCAR."
            )
        table = self.parse_reals(self.read_rows(r" *-?[\d*]"), 6)
        self.step.numbers, self.step.cell = self._numbers, self._cell
        self.step.positions, self.step.forces = table[:, :3], table[:, 3:]

    def _parse_energy(self, line: str) -> None:
        self.step.energy = self.parse_real(line)
        self.step.is_converged &= is_scf_converged(
            self._iteration_count, self._energy_change, self._nelm, self._ediff
        )
        self._iteration_count = 0
        self.finish_step()

    def _skip_machine_learned_step(self, line: str) -> None:
        self.source.add_note("steps of VASP's machine-learned force field are skipped.")


def read_outcar(source: Source) -> Iterator[ReadResult]:
    source.note_free_energy()
    return _OutcarParser(source).read_frames()


READER = FormatReader(
    "vasp-out",
    lambda header: re.search(r"^[ \t]*vasp\.\d", header.text, re.M),
    read_outcar,
    aliases=("outcar",),
)
