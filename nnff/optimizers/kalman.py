"""The layer-regrouped extended Kalman filter.

Jacobian rows H and residuals e are divided by their noise std. With forgetting factor
λ, all blocks b share one innovation covariance:

    S = λ I + Σ_b H_b P_b H_bᵀ
    Δw_b = P_b H_bᵀ S⁻¹ e            P_b ← (P_b - P_b H_bᵀ S⁻¹ H_b P_b) / λ

The filter stores the information Λ_b = P_b⁻¹, for which the same update is a sum, and
so stays positive definite in float32. The other blocks enter as measurement noise:

    Λ_b ← λ Λ_b + H_bᵀ (I + Σ_c≠b H_c P_c H_cᵀ / λ)⁻¹ H_b

This is the *innovation form*. A single block needs no S, and has the *information
form*: Λ ← λ Λ + HᵀH and Δw = Λ⁻¹ Hᵀ e, one symmetric product and one solve.

With several ranks, each supplies some rows and owns some blocks. In the innovation form
they exchange rows for columns and sum S. In the information form they sum HᵀH.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import cholesky_ex, solve_triangular

from nnff.distributed import SINGLE_PROCESS, ProcessGroup
from nnff.errors import DivergenceError
from nnff.hardware import map_in_parallel
from nnff.optimizers.information import InformationBlock
from nnff.optimizers.sharding import BlockSharding

MAX_INNOVATION_ROWS = 768  # the cost of factorizing S grows as their cube
MAX_BUFFERED_ROWS = 384  # before the blocks are factorized again
MIN_BUFFERED_DECAY = 0.01  # below it, I - UᵀU loses precision to cancellation
MIN_THREADED_PARAMETER_COUNT = 4_000

Measurement = tuple[Tensor, Tensor]  # H (row_count, parameter_count), e (row_count,)


class _BlockProjection(NamedTuple):
    """The products of one block's columns H_b with its covariance P_b."""

    whitened_gain: Tensor  # H_b P_b L_b
    predictive_covariance: Tensor  # H_b P_b H_bᵀ, float64
    cross_covariance: Tensor | None  # H_b P_b, only for a single row


class KalmanFilter:
    """A filter whose Λ is initially diag(`prior_precision`), in blocks of N_i.

    `memory_budget` is GMem, in bytes per rank. The packed blocks take itemsize · Σ N_i²
    of it. Rows are processed in chunks whose temporaries fit in the remainder.
    """

    def __init__(
        self,
        prior_precision: Tensor,
        block_sizes: Sequence[int],
        memory_budget: int,
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self.prior_precision = prior_precision
        self.block_sizes = list(block_sizes)
        self._process_group = process_group
        self._sharding = BlockSharding(
            self.block_sizes, process_group, prior_precision.device
        )
        element_budget = memory_budget // prior_precision.itemsize
        free_element_count = element_budget - self._sharding.max_element_count
        self.workspace_size = free_element_count // 4  # elements of one temporary
        self._chunk_size = self._choose_chunk_size(free_element_count // 2)
        self._max_buffered_rows = min(MAX_BUFFERED_ROWS, self._chunk_size)
        self.blocks = [
            InformationBlock(block_prior, self.workspace_size)
            for block_prior in self._sharding.select_local_blocks(prior_precision)
        ]
        self.pending_decay = 1.0  # the product of the λ not yet applied to the blocks
        self._buffered_row_count = 0

    def update(
        self,
        measurements: Iterable[Measurement],
        forgetting_factor: float = 1.0,
        prior_measurement: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Return Δw for `measurements`, which are all linearized at the same w.

        Each rank passes its local rows of every measurement. `prior_measurement` is
        (precisions, residuals) of a direct measurement of each parameter.

        Nothing is uploaded to the device. A single block synchronizes with it at most
        twice, unless a factorization must be repeated with more damping.
        """
        self.pending_decay *= forgetting_factor
        if self._needs_innovation_form(measurements, prior_measurement is not None):
            local_step = self._update_innovation_form(measurements, prior_measurement)
        else:
            gradient = self._accumulate_information(measurements)
            local_step = self._solve_information_form(gradient, prior_measurement)
        step = self._sharding.gather_columns(local_step)
        if not step.isfinite().all():
            raise DivergenceError("the filter's information matrix is not finite")
        return step

    def flush_updates(self) -> None:
        """Add the buffered rows to each block, then apply `pending_decay`."""
        for block in self.blocks:
            block.flush_updates(self.pending_decay)
        self.pending_decay = 1.0
        self._buffered_row_count = 0

    def draw_samples(self, count: int) -> Tensor:
        """Return (count, parameter_count) samples of N(0, P), from a fixed seed."""
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(count, len(self.prior_precision), generator=generator)
        return self._solve_factors(noise.to(self.prior_precision), transposed=False)

    def compute_variances(self, rows: Tensor) -> Tensor:
        """Return the diagonal of H P Hᵀ, with H = `rows`."""
        return self._solve_factors(rows, transposed=True).square_().sum(dim=1)

    def state_dict(self) -> dict[str, Any]:
        """Return the state, complete on the root rank. Its keys are a file format.

        On a CPU the arrays of local blocks are views, valid until the next update.
        """
        local_blocks = dict(zip(self._sharding.local_indices, self.blocks, strict=True))
        block_states = {}
        for index, owner in enumerate(self._sharding.owner_ranks):
            state = local_blocks[index].state_dict() if index in local_blocks else {}
            block_states[str(index)] = self._process_group.send_to_root(state, owner)
        return {
            "block_sizes": self.block_sizes,
            "blocks": block_states,
            "pending_decay": self.pending_decay,
            "buffered_row_count": self._buffered_row_count,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load the local blocks of a state saved by any number of ranks."""
        self.pending_decay = state["pending_decay"]
        self._buffered_row_count = state["buffered_row_count"]
        for index, block in zip(self._sharding.local_indices, self.blocks, strict=True):
            block.load_state_dict(state["blocks"][str(index)])

    def _needs_innovation_form(
        self, measurements: Iterable[Measurement], has_prior_measurement: bool
    ) -> bool:
        """A single block uses it only to buffer one small measurement unfactorized."""
        if len(self.block_sizes) > 1:
            return True
        if has_prior_measurement:
            return False
        match measurements:
            case [(rows, _)]:
                row_count = sum(self._process_group.all_gather(len(rows)))
                return row_count <= self._max_buffered_rows
        return False

    def _accumulate_information(self, measurements: Iterable[Measurement]) -> Tensor:
        """Add HᵀH to the single block, which the root rank owns, and return Hᵀ e."""
        if self._buffered_row_count:
            self.flush_updates()
        gradient = torch.zeros_like(self.prior_precision)
        if self.blocks:
            (block,) = self.blocks
        else:
            block = InformationBlock(torch.zeros_like(gradient), self.workspace_size)
        for rows, residuals in measurements:
            gradient += residuals @ rows
            block.add_rows(rows, self.pending_decay)
            self.pending_decay = 1.0
        for tensor in block.packed_information, block.information_diagonal, gradient:
            self._process_group.reduce_to_root(tensor)
        return gradient

    def _solve_information_form(
        self, gradient: Tensor, prior_measurement: tuple[Tensor, Tensor] | None
    ) -> Tensor:
        """Apply `prior_measurement`, and return the local columns of Λ⁻¹ gradient."""
        self.flush_updates()
        if prior_measurement is not None:
            precisions, residuals = prior_measurement
            gradient = precisions * residuals + gradient
            block_precisions = self._sharding.select_local_blocks(precisions)
            for block, diagonal in zip(self.blocks, block_precisions, strict=True):
                block.add_diagonal(diagonal)
        local_step = self._sharding.select_local_columns(gradient)
        block_steps = self._sharding.split_blocks(local_step)
        for block, block_step in zip(self.blocks, block_steps, strict=True):
            block_step.copy_(block.multiply_by_covariance(block_step))
        return local_step

    def _update_innovation_form(
        self,
        measurements: Iterable[Measurement],
        prior_measurement: tuple[Tensor, Tensor] | None,
    ) -> Tensor:
        """Apply the measurements sequentially, and return the local columns of Δw."""
        group = self._process_group
        zeros = torch.zeros_like(self.prior_precision)
        if prior_measurement is None:
            local_step = self._sharding.select_local_columns(zeros)
        else:
            local_step = self._solve_information_form(zeros, prior_measurement)
        for local_rows, local_residuals in measurements:
            rows = group.exchange_columns(local_rows, self._sharding.column_indices)
            residuals = group.all_gather_vector(local_residuals)
            chunks = rows.split(self._chunk_size), residuals.split(self._chunk_size)
            for H, e in zip(*chunks, strict=True):
                innovations = e - group.all_reduce_sum(H @ local_step)
                self._apply_innovations(H, innovations, local_step)
        return local_step

    def _apply_innovations(
        self, rows: Tensor, innovations: Tensor, local_step: Tensor
    ) -> None:
        """Update the blocks with one chunk of rows, and add its Δw to `local_step`."""
        # Decaying Λ by λ is equivalent to scaling the new rows by λ^(-1/2).
        row_scale = self.pending_decay**-0.5
        row_count = len(rows)
        self._buffered_row_count += row_count
        keeps_factors = (
            self._buffered_row_count <= self._max_buffered_rows
            and self.pending_decay > MIN_BUFFERED_DECAY
        )
        block_rows = self._sharding.split_blocks(rows)
        projections = self._project_blocks(block_rows, row_scale, row_count)
        S = rows.new_zeros(row_count, row_count, dtype=torch.float64)
        for projection in projections:
            S += projection.predictive_covariance
        self._process_group.all_reduce_sum(S).diagonal().add_(1)

        S_factor = _compute_cholesky_factor(S)
        scaled_innovations = row_scale * innovations.double()[:, None]
        coefficients = torch.cholesky_solve(scaled_innovations, S_factor).to(rows).T
        block_steps = self._sharding.split_blocks(local_step)
        for block, H, block_step, projection in zip(
            self.blocks, block_rows, block_steps, projections, strict=True
        ):
            if projection.cross_covariance is None:
                whitened_step = coefficients @ projection.whitened_gain
                block_step += block.solve_factor(whitened_step, transposed=False)[0]
            else:
                block_step += (coefficients @ projection.cross_covariance)[0]
            noise_factor = _compute_cholesky_factor(
                S - projection.predictive_covariance
            )
            block.V.append_rows(_whiten_rows(noise_factor, H).mul_(row_scale))
            if keeps_factors:
                block.U.append_rows(_whiten_rows(S_factor, projection.whitened_gain))
        if not keeps_factors:
            self.flush_updates()

    def _project_blocks(
        self, block_rows: Sequence[Tensor], row_scale: float, row_count: int
    ) -> list[_BlockProjection]:
        def project_block(index: int) -> _BlockProjection:
            return _project_rows(self.blocks[index], block_rows[index], row_scale)

        indices = range(len(self.blocks))
        # A solve for a single row is single-threaded, so large blocks run concurrently.
        if (
            row_count == 1
            and len(self.prior_precision) > MIN_THREADED_PARAMETER_COUNT
            and all(block.is_factorized for block in self.blocks)
        ):
            return map_in_parallel(project_block, indices, self.prior_precision.device)
        return [project_block(index) for index in indices]

    def _solve_factors(self, rows: Tensor, *, transposed: bool) -> Tensor:
        """Return rows · L⁻ᵀ if `transposed`, else rows · L⁻¹, over all blocks."""
        self.flush_updates()
        local_columns = self._sharding.select_local_columns(rows)
        block_rows = self._sharding.split_blocks(local_columns)
        for block, H in zip(self.blocks, block_rows, strict=True):
            H.copy_(block.solve_factor(H, transposed=transposed))
        return self._sharding.gather_columns(local_columns)

    def _choose_chunk_size(self, element_budget: int) -> int:
        """Return a row count whose temporaries have at most `element_budget` elements.

        They are six arrays of the shape of H, and float64 matrices of the shape of S:
        one for each block and four more.
        """
        row_count = MAX_INNOVATION_ROWS
        while row_count > 1:
            row_elements = 6 * row_count * len(self.prior_precision)
            covariance_elements = 2 * row_count**2 * (len(self.block_sizes) + 4)
            if row_elements + covariance_elements <= element_budget:
                break
            row_count = row_count * 3 // 4
        return row_count


def _project_rows(
    block: InformationBlock, rows: Tensor, row_scale: float
) -> _BlockProjection:
    whitened_rows = block.solve_factor(rows, transposed=True).mul_(row_scale)
    U = block.U.rows
    whitened_gain = whitened_rows - whitened_rows @ U.T @ U if len(U) else whitened_rows
    covariance = (whitened_gain @ whitened_rows.T).double()
    # Rounding errors must not make a variance negative.
    covariance.diagonal().abs_().mul_(1 + len(rows) ** 0.5 * block.damping)
    if len(rows) != 1:
        return _BlockProjection(whitened_gain, covariance, None)
    # The second solve is faster now, while part of L is in the CPU cache.
    cross_covariance = block.solve_factor(whitened_gain, transposed=False)
    return _BlockProjection(whitened_gain, covariance, cross_covariance)


def _compute_cholesky_factor(covariance: Tensor) -> Tensor:
    """Return the lower factor, or NaN on failure, which propagates to all ranks."""
    factor, error_code = cholesky_ex(covariance)
    return factor.masked_fill_(error_code > 0, torch.nan)


def _whiten_rows(cholesky_factor: Tensor, rows: Tensor) -> Tensor:
    return solve_triangular(cholesky_factor.to(rows), rows, upper=False)
