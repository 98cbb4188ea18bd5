"""In-place operations on one triangle of a square matrix that preserve the other.

They proceed by panels of columns, which bounds the size of temporaries. All use torch:
a second BLAS would add a thread pool that spins and competes with the Jacobian kernels.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.linalg import cholesky_ex, solve_triangular

from nnff.optimizers import onednn
from nnff.optimizers.onednn import DIMENSION_MULTIPLE

CPU_PANEL_WIDTH = 384  # maximum column count of a panel of the factorization
CPU_PRODUCT_PANEL_WIDTH = 192  # the same for a symmetric product
CPU_MAX_PRODUCT_ROWS = 3072  # maximum inner dimension of one product
GPU_PANEL_WIDTH = 2048
MIN_PANEL_COUNT = 5  # limits the temporaries of a small matrix to a fraction of it


def add_gram_matrix(
    matrix: Tensor, rows: Tensor, decay: float, workspace_size: int
) -> None:
    """Set the upper triangle to that of `decay · matrix + rowsᵀ rows`.

    A CPU transposes `rows` into a buffer of about `workspace_size` elements.
    """
    if not matrix.is_cpu:
        _add_symmetric_product(matrix, rows.T, beta=decay, alpha=1, upper=True)
        return
    multiple_count = max(1, workspace_size // (DIMENSION_MULTIPLE * len(matrix)))
    for chunk in rows.split(
        min(CPU_MAX_PRODUCT_ROWS, DIMENSION_MULTIPLE * multiple_count)
    ):
        columns = _transpose_with_padding(chunk)
        _add_symmetric_product(matrix, columns, beta=decay, alpha=1, upper=True)
        decay = 1


def copy_upper_to_lower(matrix: Tensor) -> None:
    """Make `matrix` symmetric by overwriting its lower triangle."""
    for panel in _iterate_panels(matrix, CPU_PANEL_WIDTH):
        diagonal_tile = matrix[panel, panel].triu_()
        diagonal_tile += diagonal_tile.triu(1).T
        matrix[panel.stop :, panel] = matrix[panel, panel.stop :].T


def factorize_lower(matrix: Tensor) -> Tensor:
    """Replace the lower triangle with its Cholesky factor.

    Return whether it was positive definite, as a scalar on the device of `matrix`.
    """
    error_codes = []
    for panel in _iterate_panels(matrix, CPU_PANEL_WIDTH):
        trailing = slice(panel.stop, None)
        diagonal_tile = matrix[panel, panel]
        factor, error_code = cholesky_ex(diagonal_tile)
        diagonal_tile.triu_(1).add_(factor)
        columns = solve_triangular(
            factor.T, matrix[trailing, panel], upper=True, left=False
        )
        matrix[trailing, panel] = columns
        _add_symmetric_product(
            matrix[trailing, trailing],
            columns.contiguous(),
            beta=1,
            alpha=-1,
            upper=False,
        )
        error_codes.append(error_code)
    return ~torch.stack(error_codes).any()


def solve_lower(matrix: Tensor, rows: Tensor, *, transposed: bool) -> Tensor:
    """Return rows · L⁻ᵀ if `transposed`, else rows · L⁻¹; L is the lower triangle."""
    factor = matrix.T if transposed else matrix
    return solve_triangular(factor, rows, upper=transposed, left=False)


def _transpose_with_padding(rows: Tensor) -> Tensor:
    """Return a contiguous rowsᵀ, with zero columns up to oneDNN's multiple."""
    row_count, column_count = rows.shape
    padding = -row_count % DIMENSION_MULTIPLE if row_count > DIMENSION_MULTIPLE else 0
    transposed = rows.new_empty(column_count, row_count + padding)
    transposed[:, row_count:] = 0
    for start in range(0, row_count, CPU_PANEL_WIDTH):  # cache blocking
        strip = slice(start, min(start + CPU_PANEL_WIDTH, row_count))
        transposed[:, strip] = rows[strip].T
    return transposed


def _add_symmetric_product(
    matrix: Tensor, columns: Tensor, *, beta: float, alpha: float, upper: bool
) -> None:
    """Set one triangle to that of `beta · matrix + alpha · columns columnsᵀ`."""
    for panel in _iterate_panels(matrix, CPU_PRODUCT_PANEL_WIDTH):
        row_range = slice(panel.stop) if upper else slice(panel.start, None)
        diagonal_tile, target = matrix[panel, panel], matrix[row_range, panel]
        preserved = diagonal_tile.tril(-1) if upper else diagonal_tile.triu(1)
        left, right = columns[row_range], columns[panel]
        if onednn.supports_operand(left):
            if beta != 1:
                target.mul_(beta)
            target.add_(onednn.multiply_transposed(left, right), alpha=alpha)
        else:
            target.addmm_(left, right.T, beta=beta, alpha=alpha)
        (diagonal_tile.triu_() if upper else diagonal_tile.tril_()).add_(preserved)


def _iterate_panels(matrix: Tensor, max_cpu_width: int) -> Iterator[slice]:
    max_width = max_cpu_width if matrix.is_cpu else GPU_PANEL_WIDTH
    multiple_count = max(1, len(matrix) // (MIN_PANEL_COUNT * DIMENSION_MULTIPLE))
    width = min(max_width, DIMENSION_MULTIPLE * multiple_count)
    for start in range(0, len(matrix), width):
        yield slice(start, start + width)
