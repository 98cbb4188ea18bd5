"""One diagonal block of the filter's information matrix Λ = P⁻¹."""

from typing import Any

import torch
from torch import Tensor

from nnff.optimizers import triangular
from nnff.storage.container import iterate_row_slices

# Lower bound on diag Λ, relative to the prior. It bounds P for unobserved parameters.
MIN_RELATIVE_INFORMATION = 1e-7
INITIAL_DAMPING_ULPS = 4  # the rounding error of Λ, relative to its diagonal
DAMPING_GROWTH = 3  # after each failed factorization


class RowBuffer:
    """A matrix to which rows are appended in amortized constant time."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = self._storage = rows

    def append_rows(self, rows: Tensor) -> None:
        row_count = len(self.rows) + len(rows)
        if row_count > len(self._storage):
            reserve = rows.new_empty(len(self.rows) // 4, rows.shape[1])
            self._storage = torch.cat([self.rows, rows, reserve])
        else:
            self._storage[len(self.rows) : row_count] = rows
        self.rows = self._storage[:row_count]

    def clear_rows(self) -> None:
        self.rows = self._storage = self.rows[:0].clone()


class InformationBlock:
    """A block of Λ and its Cholesky factor L, packed into one square matrix.

    `packed_information` has Λ above the diagonal and L on and below it. The diagonal
    of Λ is `information_diagonal`.

    An update of few rows does not justify a new factorization. Its rows are buffered
    as V, which `flush_updates` adds to Λ as VᵀV, and as U, which corrects the
    existing factor until then: P = L⁻ᵀ (I - UᵀU) L⁻¹.

    `workspace_size` is the maximum element count of a temporary copy of rows.
    """

    def __init__(self, prior_precision: Tensor, workspace_size: int) -> None:
        self.packed_information = torch.diag(prior_precision.sqrt())
        self.information_diagonal = prior_precision.clone()
        self.U = RowBuffer(prior_precision.new_empty(0, len(prior_precision)))
        self.V = RowBuffer(prior_precision.new_empty(0, len(prior_precision)))
        self.is_factorized = True  # whether L is the factor of the current Λ
        self.damping = INITIAL_DAMPING_ULPS * torch.finfo(prior_precision.dtype).eps
        self._min_diagonal = MIN_RELATIVE_INFORMATION * prior_precision
        self._workspace_size = workspace_size

    def add_rows(self, rows: Tensor, decay: float = 1.0) -> None:
        """Λ ← decay · Λ + rowsᵀ rows."""
        matrix = self.packed_information
        matrix.diagonal().copy_(self.information_diagonal)
        triangular.add_gram_matrix(matrix, rows, decay, self._workspace_size)
        self.information_diagonal = matrix.diagonal().maximum(self._min_diagonal)
        self.is_factorized = False

    def add_diagonal(self, precisions: Tensor) -> None:
        """Λ ← Λ + diag(precisions)."""
        self.information_diagonal += precisions
        self.is_factorized = False

    def flush_updates(self, decay: float) -> None:
        """Λ ← decay · (Λ + VᵀV), and empty both buffers."""
        buffered_rows = self.V.rows
        self.U.clear_rows()
        self.V.clear_rows()
        if len(buffered_rows) or decay != 1:
            self.add_rows(buffered_rows * decay**0.5, decay)

    def solve_factor(self, rows: Tensor, *, transposed: bool) -> Tensor:
        """Return rows · L⁻ᵀ if `transposed`, else rows · L⁻¹; NaN if Λ has no L."""
        if not self.is_factorized:
            self._factorize_information()
        if not self.is_factorized:
            return rows * torch.nan
        return triangular.solve_lower(
            self.packed_information, rows, transposed=transposed
        )

    def multiply_by_covariance(self, vector: Tensor) -> Tensor:
        """Return Λ⁻¹ · vector, which excludes buffered rows."""
        whitened = self.solve_factor(vector[None], transposed=True)
        return self.solve_factor(whitened, transposed=False)[0]

    def state_dict(self) -> dict[str, Any]:
        """Return the state. Its keys are part of the file format."""
        return {
            "packed_information": self.packed_information.cpu().numpy(),
            "information_diagonal": self.information_diagonal.cpu().numpy(),
            "U": self.U.rows.cpu().numpy(),
            "V": self.V.rows.cpu().numpy(),
            "is_factorized": self.is_factorized,
            "damping": self.damping,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Copy `state`, whose arrays may be HDF5 datasets, to this block's device."""
        matrix = self.packed_information
        for row_slice in iterate_row_slices(state["packed_information"]):
            matrix[row_slice].copy_(
                torch.from_numpy(state["packed_information"][row_slice])
            )
        self.information_diagonal = matrix.new_tensor(
            state["information_diagonal"][...]
        )
        self.U = RowBuffer(matrix.new_tensor(state["U"][...]))
        self.V = RowBuffer(matrix.new_tensor(state["V"][...]))
        self.is_factorized = state["is_factorized"]
        self.damping = state["damping"]

    def _factorize_information(self) -> None:
        """Factorize Λ + damping · diag Λ, increasing `damping` until that succeeds.

        A successful attempt synchronizes with the device once.
        """
        matrix = self.packed_information
        is_finite = self.information_diagonal.isfinite().all()
        while self.damping <= 1:
            triangular.copy_upper_to_lower(matrix)
            matrix.diagonal().copy_(self.information_diagonal * (1 + self.damping))
            self.is_factorized = bool(triangular.factorize_lower(matrix) & is_finite)
            if self.is_factorized or not is_finite:
                return
            self.damping *= DAMPING_GROWTH
