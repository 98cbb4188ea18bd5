"""Gaussian's log. ASE parses each geometry; this module checks and pairs them.

Forces refer to the input orientation, which Gaussian omits for over 50 atoms.
"""

import io
import re
from collections.abc import Iterator

import numpy as np
from ase import Atoms
from ase.io.gaussian import read_gaussian_out
from ase.units import Hartree
from scipy.spatial.distance import pdist

from nnff.data.readers.interface import FormatReader
from nnff.data.readers.log_parser import Step
from nnff.data.readers.text import open_text, translate_library_errors
from nnff.data.source import Omission, OmittedFrame, ReadResult, Source

_ENERGY = re.compile(r"^ *(SCF Done:|Energy=|Recovered energy=)", re.M)
_ORIENTATION = re.compile(r" *(Input|Z-Matrix|Standard) orientation:")
_CHARGE = re.compile(r"Charge = *(-?\d{1,9}) Multiplicity = *(\d{1,9})")
_FORCE_TABLE = re.compile(r"Forces \(Hartrees/Bohr\)")
_COMPLETE_FORCE_TABLE = re.compile(
    r"Forces \(Hartrees/Bohr\).*\n.*\n.*\n(?: +\d.*\n)+ *--"
)
_INPUT_ATOM = re.compile(r" *\w\S*(?: +-?[01])?" + r" +(-?\d+\.\d*)" * 3 + r" *")
# In these methods the forces belong to another energy than that of the SCF.
_DERIVED_ENERGY = re.compile(
    r"(?:Total Energy, E\((?:TD|CIS)\S*\)|ONIOM: extrapolated energy"
    r"|Counterpoise corrected energy) *= *(-?\d+\.\d+)"
)
_FAILURES = ("Convergence criterion not met", "Convergence failure")


def read_gaussian(source: Source) -> Iterator[ReadResult]:
    info: dict[str, int] = {}
    frame_index = 0
    for preamble, text in _iterate_geometries(source):
        if match := _CHARGE.search(preamble):
            info = {"charge": int(match[1]), "multiplicity": int(match[2])}
        if not _is_converged(text):
            yield OmittedFrame(frame_index, Omission.UNCONVERGED)
        elif _is_truncated(text):
            yield OmittedFrame(frame_index, Omission.TRUNCATED)
        elif _ENERGY.search(text):
            step = _parse_step(preamble, text, source, source.locate_frame(frame_index))
            step.info = dict(info)
            yield step.to_result(source, frame_index)
        else:
            continue  # an optimization prints its last geometry again
        frame_index += 1


def _iterate_geometries(source: Source) -> Iterator[tuple[str, str]]:
    """Yield the text before each geometry, and the text from it up to the next.

    The last text ends in a zero byte.
    """
    previous = ""
    lines: list[str] = []
    orientation = None
    has_results = False
    with open_text(source.path) as file:
        for line in file:
            match = _ORIENTATION.match(line)
            # A standard orientation that follows the input one is the same geometry.
            if match and (
                match[1] != "Standard"
                or orientation in (None, "Standard")
                or has_results
            ):
                text = "".join(lines)
                if orientation:
                    yield previous, text
                previous, lines, has_results = text, [], False
            if match:
                orientation = match[1]
            has_results = has_results or bool(_ENERGY.match(line))
            lines.append(line)
    if orientation:
        yield previous, "".join(lines) + "\0"


def _is_converged(text: str) -> bool:
    """With SCF=XQC a second algorithm may succeed, and print a second energy."""
    failure = max(text.rfind(message) for message in _FAILURES)
    return failure < 0 or text.count("SCF Done:", failure) > 1


def _is_truncated(text: str) -> bool:
    if _COMPLETE_FORCE_TABLE.search(text):
        return False
    is_unfinished = text.endswith("\0") and "Normal termination" not in text
    return is_unfinished or bool(_FORCE_TABLE.search(text))


def _parse_step(preamble: str, text: str, source: Source, source_location: str) -> Step:
    with translate_library_errors(source_location, "Gaussian output"):
        atoms = read_gaussian_out(io.StringIO(text), index=0)
    results = atoms.calc.results
    step = Step(atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc)
    step.energy, step.forces = results.get("energy"), results.get("forces")
    if step.forces is not None and (energies := _DERIVED_ENERGY.findall(text)):
        step.energy = float(energies[-1]) * Hartree
    if step.forces is not None and text.lstrip().startswith("Standard"):
        input_positions = _find_input_positions(preamble, atoms)
        if input_positions is not None:
            step.positions = input_positions
        else:
            step.forces = None
            if "forces" not in source.labels.disabled:
                source.reject_labels(
                    source_location,
                    "the forces refer to the input orientation, but the log has only "
                    "the standard orientation. Run with NoSymm or "
                    "Geom=PrintInputOrient, or give --forces-key none.",
                )
    return step


def _find_input_positions(preamble: str, atoms: Atoms) -> np.ndarray | None:
    """Return the Cartesian input that the log repeats, if it is this geometry."""
    _, heading, text = preamble.rpartition("Symbolic Z-matrix:")
    matches = filter(None, map(_INPUT_ATOM.fullmatch, text.splitlines()))
    rows = [match.groups() for match in matches][: len(atoms)] if heading else []
    if not rows or len(rows) != len(atoms):
        return None
    positions = np.array(rows, dtype=float)
    is_congruent = np.allclose(pdist(positions), pdist(atoms.positions), atol=1e-3)
    return positions if is_congruent else None


READER = FormatReader(
    "gaussian-out",
    lambda header: "Entering Gaussian System" in header.text,
    read_gaussian,
    aliases=("gaussian",),
)
