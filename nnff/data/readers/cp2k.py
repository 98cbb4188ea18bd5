"""CP2K's log, with the trajectory files beside it for dynamics and optimizations.

Each frame of PROJECT-pos-1.xyz states its step and energy, by which it is paired with
an evaluation in the log and with a frame of PROJECT-frc-1.xyz. Restarts and different
print intervals therefore cannot shift the pairing. PROJECT-1.stress is not read,
because it includes the kinetic pressure.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase.units import Bohr, Hartree

from nnff.data.checks import make_frame_error
from nnff.data.elements import parse_symbols
from nnff.data.readers.cp2k_cell import (
    deform_cell,
    find_initial_cell,
    is_valid_cell,
    read_cell_file,
    read_restart_cell,
)
from nnff.data.readers.cp2k_log import Cp2kLogParser, Evaluation
from nnff.data.readers.extxyz import CP2K_COMMENT, iterate_xyz_frames
from nnff.data.readers.interface import FormatReader
from nnff.data.readers.log_parser import Step
from nnff.data.readers.text import TruncationError, check_last_number, parse_table
from nnff.data.source import Omission, OmittedFrame, ReadResult, Source
from nnff.errors import InputError

SINGLE_POINT_RUN_TYPES = (
    "ENERGY",
    "ENERGY_FORCE",
    "WFN_OPT",
    "WAVEFUNCTION_OPTIMIZATION",
)
VARIABLE_CELL_ENSEMBLES = ("NP", "MSST", "HYDROSTATIC")  # prefixes
ENERGY_TOLERANCE = 1e-9 * Hartree  # a trajectory states the energy with ten decimals
SAME_STEP_TOLERANCE = 1e-5 * Hartree  # where the step numbers agree too
MAX_NET_FORCE = 0.01  # eV/Å, along an axis on which some force is exactly zero
_XYZ_COLUMNS = np.dtype([("symbol", object), ("vector", float, 3)])


class _TrajectoryFrame(NamedTuple):
    step_number: int
    energy: float  # eV
    symbols: list[str]
    vectors: np.ndarray  # positions or forces


def read_cp2k(source: Source) -> Iterator[ReadResult]:
    parser = Cp2kLogParser(source)
    for _ in parser.read_frames():
        pass
    evaluations = parser.evaluations
    if all(item.run.run_type in SINGLE_POINT_RUN_TYPES for item in evaluations):
        return _read_single_points(evaluations, source)
    return _read_trajectory(evaluations, source)


def _read_single_points(
    evaluations: list[Evaluation], source: Source
) -> Iterator[ReadResult]:
    for frame_index, evaluation in enumerate(evaluations):
        run = evaluation.run
        following = evaluations[frame_index + 1 : frame_index + 2]
        if following and _is_repeated(evaluation, following[0]):
            source.add_note(
                "of repeated calculations of a structure, the last is read."
            )
        elif evaluation.step.is_converged and not evaluation.is_complete:
            yield OmittedFrame(frame_index, Omission.TRUNCATED)
        elif evaluation.step.is_converged and run.positions is None:
            raise InputError(
                f"{source.locate_frame(frame_index)}: the log has no atomic "
                "coordinates. Run CP2K with PRINT_LEVEL MEDIUM."
            )
        else:
            step = replace(
                evaluation.step, numbers=run.numbers, positions=run.positions
            )
            yield _complete_step(step, evaluation, source).to_result(
                source, frame_index
            )


def _is_repeated(earlier: Evaluation, later: Evaluation) -> bool:
    pairs = (
        (earlier.run.numbers, later.run.numbers),
        (earlier.run.positions, later.run.positions),
        (earlier.step.cell, later.step.cell),
    )
    is_same = all(
        np.array_equal(np.asarray(first), np.asarray(second)) for first, second in pairs
    )
    return is_same and later.is_complete and later.step.is_converged


def _read_trajectory(
    evaluations: list[Evaluation], source: Source
) -> Iterator[ReadResult]:
    position_path = _find_position_file(source, evaluations[-1].run.project)
    prefix, _, suffix = position_path.name.rpartition("pos")
    force_path = position_path.with_name(f"{prefix}frc{suffix}")
    cell_path = position_path.with_name(
        f"{prefix}{suffix.lstrip('-').partition('.')[0]}.cell"
    )
    forces = {
        (frame.step_number, frame.energy): frame.vectors * (Hartree / Bohr)
        for frame in (_iterate_trajectory(force_path) if force_path.exists() else ())
    }
    cells = read_cell_file(cell_path) if cell_path.exists() else {}
    _assign_md_cells(evaluations, read_restart_cell(cell_path.with_suffix(".restart")))
    index = _EvaluationIndex(evaluations)

    frame_count = 0
    occurrences: Counter[int] = Counter()  # a restart may repeat steps
    for frame in _iterate_trajectory(position_path):
        source_location = source.locate_frame(frame_count)
        step_cells = cells.get(frame.step_number, [])[occurrences[frame.step_number] :]
        occurrences[frame.step_number] += 1
        evaluation = index.find_evaluation(frame)
        if evaluation is None:
            yield OmittedFrame(frame_count, Omission.INCOMPLETE)
        else:
            step = replace(evaluation.step, positions=frame.vectors)
            step.numbers = evaluation.run.numbers
            if step.numbers is None:
                step.numbers = parse_symbols(frame.symbols, source_location)
            if step.forces is None:
                step.forces = forces.get((frame.step_number, frame.energy))
            if step_cells:
                step.cell = step_cells[0]
            if step.cell is None and step.is_converged and evaluation.run.pbc.any():
                raise InputError(
                    f"{source_location}: the log does not determine the cell vectors, "
                    f"and {cell_path.name} does not give them. Run CP2K with "
                    "MOTION/PRINT/CELL."
                )
            yield _complete_step(step, evaluation, source).to_result(
                source, frame_count
            )
        frame_count += 1

    last = evaluations[-1]
    if not last.step.is_converged and not index.is_used(last):
        yield OmittedFrame(frame_count, Omission.UNCONVERGED)
    elif not last.is_complete:
        yield OmittedFrame(frame_count, Omission.TRUNCATED)
    elif last.md_step is not None and not index.is_used(last):
        source.add_warning(
            f"{position_path.name} ends before step {last.md_step} of the log."
        )


def _complete_step(step: Step, evaluation: Evaluation, source: Source) -> Step:
    step.pbc, step.info = evaluation.run.pbc, dict(evaluation.run.info)
    if step.forces is not None and len(step.forces) > 1:
        has_zero = (step.forces == 0).any(axis=0)
        if np.any(has_zero & (np.abs(step.forces.sum(axis=0)) > MAX_NET_FORCE)):
            source.add_warning(
                "forces are left out, because CP2K prints zero for those on fixed "
                "atoms. Recompute the frames without the constraints."
            )
            step.forces = None
    return step


class _EvaluationIndex:
    """Finds the evaluation in the log that a frame of the trajectory belongs to."""

    def __init__(self, evaluations: list[Evaluation]) -> None:
        known = [
            (item.step.energy, item)
            for item in evaluations
            if item.step.energy is not None
        ]
        known.sort(key=lambda pair: np.nan_to_num(pair[0], nan=np.inf))
        self._energies = np.array([energy for energy, _ in known])
        self._by_energy = [item for _, item in known]
        self._by_step = defaultdict(list)
        for item in self._by_energy:
            self._by_step[item.md_step].append(item)
        self._used: set[int] = set()

    def find_evaluation(self, frame: _TrajectoryFrame) -> Evaluation | None:
        def get_difference(item: Evaluation) -> float:
            return abs((item.step.energy or 0.0) - frame.energy)

        candidates = [
            item
            for item in self._by_step.get(frame.step_number, ())
            if get_difference(item) < SAME_STEP_TOLERANCE
        ]
        if not candidates:
            bounds = frame.energy - ENERGY_TOLERANCE, frame.energy + ENERGY_TOLERANCE
            start, stop = self._energies.searchsorted(bounds)
            candidates = [
                item for item in self._by_energy[start:stop] if item.md_step is None
            ]
        if not candidates:
            return None
        best = min(
            candidates, key=lambda item: (self.is_used(item), get_difference(item))
        )
        self._used.add(id(best))
        return best

    def is_used(self, evaluation: Evaluation) -> bool:
        return id(evaluation) in self._used


def _assign_md_cells(
    evaluations: list[Evaluation], restart_cell: np.ndarray | None
) -> None:
    """Give each step of dynamics its cell, or None where the log does not determine it.

    The barostat applies a pure strain at every step, so the orientation follows from
    the lengths and angles of consecutive steps.
    """
    run = cell = None
    for evaluation in evaluations:
        if evaluation.run.run_type != "MD":
            continue
        parameters = evaluation.cell_parameters
        if parameters is not None and not is_valid_cell(parameters):
            parameters = None
        if evaluation.run is not run:
            run = evaluation.run
            cell = find_initial_cell(evaluation.step.cell, parameters, restart_cell)
            evaluation.step.cell = cell
        elif parameters is not None and cell is not None:
            evaluation.step.cell = cell = deform_cell(cell, parameters)
        elif evaluation.run.ensemble.startswith(VARIABLE_CELL_ENSEMBLES):
            evaluation.step.cell = None
        else:
            evaluation.step.cell = cell


def _find_position_file(source: Source, project: str) -> Path:
    paths = sorted(source.path.parent.glob("*pos*.xyz*"))
    project_paths = [
        path for path in paths if path.name.startswith(f"{Path(project).name}-pos-")
    ]
    paths = project_paths or paths
    if len(paths) != 1:
        raise InputError(
            f"{source.name}: the positions of this run are in "
            f"{project or 'PROJECT'}-pos-1.xyz, and {len(paths)} such files lie beside "
            "the log. Put exactly one there, in the format XYZ."
        )
    return paths[0]


def _iterate_trajectory(path: Path) -> Iterator[_TrajectoryFrame]:
    try:
        for source_location, comment, lines, _ in iterate_xyz_frames(path):
            check_last_number(lines, source_location)
            match = CP2K_COMMENT.match(comment)
            if match is None:
                problem = f"expected 'i = N, E = X', but found {comment.strip()[:60]!r}"
                raise make_frame_error(source_location, problem)
            table = parse_table(lines, _XYZ_COLUMNS, source_location)
            energy = float(match[2]) * Hartree
            yield _TrajectoryFrame(
                int(match[1]), energy, table["symbol"].tolist(), table["vector"]
            )
    except TruncationError:
        return  # the run was stopped while it wrote this frame


READER = FormatReader("cp2k", lambda header: "CP2K| version" in header.text, read_cp2k)
