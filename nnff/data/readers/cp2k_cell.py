"""CP2K's cell. A log rounds or omits its vectors, but gives its lengths and angles."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np
from ase.geometry import cell_to_cellpar, cellpar_to_cell

from nnff.data.readers.text import open_text, parse_rows

CELL_ROUNDING = 6e-4  # Å; cell vectors are printed with three decimals


def is_valid_cell(parameters: np.ndarray) -> bool:
    """Whether three lengths and three angles describe a cell of positive volume."""
    return bool(
        np.all((parameters > 0) & (parameters < 1e8))
        and np.linalg.eigvalsh(_compute_metric(parameters))[0] > 1e-6
    )


def deform_cell(cell: np.ndarray, parameters: np.ndarray) -> np.ndarray:
    """Apply to `cell` the pure strain that gives it these lengths and angles."""
    inverse = np.linalg.pinv(cell)
    squares, axes = np.linalg.eigh(inverse @ _compute_metric(parameters) @ inverse.T)
    deformed = cell @ (axes * np.sqrt(squares.clip(0))) @ axes.T
    return np.where(np.abs(deformed) < 1e-10, 0.0, deformed)


def fit_cell(printed_cell: np.ndarray, parameters: np.ndarray) -> np.ndarray:
    """Restore the digits of a printed cell from its more precise lengths and angles."""
    standard_cell = cellpar_to_cell(parameters)
    if np.abs(standard_cell - printed_cell).max() < CELL_ROUNDING:
        return standard_cell
    return deform_cell(printed_cell, parameters)


def _compute_metric(parameters: np.ndarray) -> np.ndarray:
    bc, ac, ab = np.cos(np.radians(parameters[3:]))
    cosines = np.array([[1, ab, ac], [ab, 1, bc], [ac, bc, 1]])
    return cosines * np.outer(parameters[:3], parameters[:3])


def refine_cell(
    vectors: np.ndarray, lengths: np.ndarray, angles: np.ndarray
) -> np.ndarray | None:
    if not np.isfinite(vectors).all():
        return None
    if not np.isfinite(lengths).all():
        return vectors.copy()
    if np.isnan(angles).any():
        angles = cell_to_cellpar(vectors)[3:]
    parameters = np.append(lengths, angles)
    return (
        fit_cell(vectors, parameters) if is_valid_cell(parameters) else vectors.copy()
    )


def find_initial_cell(
    printed_cell: np.ndarray | None,
    parameters: np.ndarray | None,
    restart_cell: np.ndarray | None,
) -> np.ndarray | None:
    """Return the first cell of a run of dynamics. PRINT_LEVEL LOW omits its vectors."""
    if parameters is None:
        return printed_cell
    if printed_cell is not None:
        return fit_cell(printed_cell, parameters)
    if restart_cell is not None and np.allclose(
        cell_to_cellpar(restart_cell), parameters
    ):
        return restart_cell
    return np.diag(parameters[:3]) if np.allclose(parameters[3:], 90) else None


def read_restart_cell(path: Path) -> np.ndarray | None:
    """Return the cell in PROJECT-1.restart, if there is one."""
    if not path.exists():
        return None
    with open_text(path) as file:
        match = re.search(r"&CELL\n *A +(.*)\n *B +(.*)\n *C +(.*)\n", file.read())
    if match is None:
        return None
    return parse_rows([row.split() for row in match.groups()], 3, "the cell", str(path))


def read_cell_file(path: Path) -> dict[int, list[np.ndarray]]:
    """Return the cells of each step. The columns are step, time, vectors and volume."""
    cells = defaultdict(list)
    with open_text(path) as file:
        for line in file:
            words = line.split()
            if len(words) == 12 and re.fullmatch("[0-9]{1,18}", words[0]):
                row = parse_rows(
                    [words[2:11]], 9, "the cell", f"{path}, step {words[0]}"
                )
                cells[int(words[0])].append(row.reshape(3, 3))
    return cells
