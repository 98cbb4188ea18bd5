"""Greedy selection of the frames whose labels would be most informative.

The acquisition score of a frame is the summed posterior variance of its energy and
forces. The covariance does not depend on labels, so it is conditioned on each selected
frame immediately, which lowers the scores of similar frames.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnff.graph.batches import BatchLoader
from nnff.graph.observables import Observables
from nnff.graph.structures import StructureBatch
from nnff.jacobian.rows import flatten_observables, iterate_jacobian_rows
from nnff.models.potential import Potential
from nnff.optimizers.kalman import KalmanFilter
from nnff.uncertainty.hyperparameters import SelectionHyperparameters
from nnff.uncertainty.noise import NoiseModel

MAX_SKETCH_BYTES = 512 << 20  # beyond this, the lowest-scoring candidates are dropped
RESCORING_BATCH_SIZE = 64
FINGERPRINT_SIZE = 8
DUPLICATE_TOLERANCE = 1e-4  # of fingerprints; displacements of about 1e-4 Å


class Candidate(NamedTuple):
    frame_index: int
    sketch: Tensor  # (sketch_row_count, filter dimension)
    initial_score: float
    fingerprint: np.ndarray


@dataclass
class FrameSelector:
    """Selects frames, and conditions `filter` on each of them."""

    potential: Potential
    filter: KalmanFilter
    noise: NoiseModel
    hyperparameters: SelectionHyperparameters
    # (parameter_count, filter dimension), if the filter spans only a subspace
    projection: Tensor | None = None

    def select_frames(self, loader: BatchLoader, count: int) -> list[int]:
        """Return the indices of `count` frames of `loader`, best first.

        A duplicate of a selected frame comes after all other frames.
        """
        candidates = self._create_shortlist(loader, count)
        scores = np.array([candidate.initial_score for candidate in candidates])
        is_stale = np.zeros(len(candidates), bool)
        fingerprints = np.array([candidate.fingerprint for candidate in candidates])
        selected: list[int] = []
        duplicates: list[int] = []
        while len(selected) < count and scores.max() >= 0:
            # Scores only decrease, so only a stale maximum must be recomputed.
            while is_stale[best := scores.argmax()]:
                stale = np.flatnonzero(is_stale & (scores >= 0))
                leaders = stale[np.argsort(-scores[stale])[:RESCORING_BATCH_SIZE]]
                sketches = torch.stack([candidates[index].sketch for index in leaders])
                scores[leaders] = self._compute_scores(sketches)
                is_stale[leaders] = False
            selected.append(candidates[best].frame_index)
            scores[best] = -1
            differences = abs(fingerprints - fingerprints[best]).max(axis=1)
            copies = np.flatnonzero((differences < DUPLICATE_TOLERANCE) & (scores >= 0))
            duplicates += (candidates[index].frame_index for index in copies)
            scores[copies] = -1
            is_stale[:] = True
            self._condition_filter(loader.load_frame(selected[-1]).structures)
        return (selected + duplicates)[:count]

    def _create_shortlist(self, loader: BatchLoader, count: int) -> list[Candidate]:
        """Return the best candidates that fit in memory, and at least 2 · `count`."""
        rng = np.random.default_rng(0)
        shortlist: list[Candidate] = []
        for batch in loader.iterate_batches(range(len(loader.frames))):
            sketches = self._compute_sketches(batch.structures, rng)
            scores = self._compute_scores(sketches)
            fingerprints = compute_fingerprints(
                batch.structures, self.potential.architecture.cutoff
            )
            # A view would keep the sketches of its whole batch in memory.
            copies = map(torch.clone, sketches)
            shortlist += map(
                Candidate, batch.indices.tolist(), copies, scores, fingerprints
            )
            shortlist.sort(key=lambda candidate: -candidate.initial_score)
            max_length = max(MAX_SKETCH_BYTES // sketches[0].nbytes, 2 * count)
            if len(shortlist) > max_length:
                shortlist = _move_duplicates_last(shortlist)[:max_length]
        return shortlist

    def _compute_sketches(
        self, structures: StructureBatch, rng: np.random.Generator
    ) -> Tensor:
        """Return signed sums of each frame's rows, of about the same total variance."""
        row_count = self.hyperparameters.sketch_row_count
        frames = np.arange(len(structures.atom_counts))
        row_frames = flatten_observables(
            Observables(frames, structures.frame_indices.repeat(3), frames[:, None]),
            include_stress=False,
        )
        precision = self.filter.prior_precision
        targets = row_count * row_frames + np.arange(len(row_frames)) % row_count
        target_rows = torch.from_numpy(targets).to(precision.device)
        signs = precision.new_tensor(rng.choice([-1, 1], (len(row_frames), 1)))
        sketches = precision.new_zeros(len(frames) * row_count, len(precision))
        for row_slice, rows in self._iterate_weighted_rows(structures):
            sketches.index_add_(0, target_rows[row_slice], rows.mul_(signs[row_slice]))
        return sketches.view(len(frames), row_count, -1)

    def _compute_scores(self, sketches: Tensor) -> np.ndarray:
        variances = self.filter.compute_variances(sketches.flatten(0, 1))
        return np.nan_to_num(variances.view(len(sketches), -1).sum(dim=1).cpu().numpy())

    def _condition_filter(self, structures: StructureBatch) -> None:
        scale = self.hyperparameters.selected_frame_weight**0.5
        measurements = (
            (scale * rows, rows.new_zeros(len(rows)))
            for _, rows in self._iterate_weighted_rows(structures)
        )
        self.filter.update(measurements)

    def _iterate_weighted_rows(
        self, structures: StructureBatch
    ) -> Iterator[tuple[slice, Tensor]]:
        inverse_std = self.noise.compute_inverse_std(structures)
        scales = self.potential.parameters.new_tensor(
            flatten_observables(inverse_std, include_stress=False)
        )
        for row_slice, rows in iterate_jacobian_rows(
            self.potential, structures, include_stress=False
        ):
            if self.projection is not None:
                rows = rows @ self.projection
            yield row_slice, rows.mul_(scales[row_slice, None])


def compute_fingerprints(structures: StructureBatch, cutoff: float) -> np.ndarray:
    """Return (frame_count, FINGERPRINT_SIZE) quantiles of the atoms' log densities.

    They are invariant to rotation, translation, the order of atoms and supercells.
    """
    distances = np.linalg.norm(structures.pair_vectors, axis=1).astype(float)
    # Square roots of distinct integers give each element its own weight.
    weights = np.sqrt(structures.species + 2)
    contributions = weights[structures.neighbor_indices] * (cutoff / distances - 1) ** 2
    densities = np.bincount(structures.center_indices, contributions, len(weights))
    values = np.log(weights * (densities + 1))
    probabilities = np.linspace(0, 1, FINGERPRINT_SIZE)
    return np.array(
        [
            np.quantile(frame_values, probabilities, method="inverted_cdf")
            for frame_values in np.split(values, structures.frame_offsets[1:])
        ]
    )


def _move_duplicates_last(candidates: list[Candidate]) -> list[Candidate]:
    fingerprints = np.array([candidate.fingerprint for candidate in candidates])
    _, first_indices = np.unique(
        (fingerprints / DUPLICATE_TOLERANCE).round(), axis=0, return_index=True
    )
    is_duplicate = ~np.isin(np.arange(len(candidates)), first_indices)
    return [candidates[index] for index in is_duplicate.argsort(kind="stable")]
