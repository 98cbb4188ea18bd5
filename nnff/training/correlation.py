"""Finds the frames that are not independent of a given frame, in any file order."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np
from ase.geometry import complete_cell

from nnff.data.dataset import Dataset
from nnff.data.frames import Frame
from nnff.training.hyperparameters import SplitHyperparameters

COMPARED_ATOM_COUNT = 24  # of each frame; bounds the time and memory per frame
MIN_FORCE_RMS = 1e-3  # eV/Å; smaller forces may be numerical noise
MIN_DISPLACEMENT = 1e-5  # Å; strained copies of one crystal do not form a trajectory
MIN_TRAJECTORY_ATOMS = 4  # the few coordinates of a smaller frame are sampled densely
MIN_PLATEAU_RANK = 4


class CorrelationIndex:
    """Indexes duplicates, near-duplicates and neighbors on a trajectory."""

    def __init__(self, dataset: Dataset, hyperparameters: SplitHyperparameters) -> None:
        self._dataset, self._hyperparameters = dataset, hyperparameters
        # Each set of duplicates is represented by its first frame.
        self._representatives = np.empty(len(dataset), np.int64)
        self._duplicates: dict[int, list[int]] = defaultdict(list)
        first_indices: dict[Hashable, int] = {}
        members, samples = defaultdict(list), defaultdict(list)
        for index, frame in enumerate(dataset):
            first_index = first_indices.setdefault(_compute_duplicate_key(frame), index)
            self._representatives[index] = first_index
            self._duplicates[first_index].append(index)
            if first_index == index:
                members[_get_system_key(frame)].append(index)
                samples[_get_system_key(frame)].append(_sample_atoms(frame))
        # A system is a sequence of atomic numbers, which a trajectory preserves.
        self._systems = {
            key: (np.array(members[key]), np.array(samples[key])) for key in members
        }

    def get_duplicates(self, index: int) -> list[int]:
        """Return the frames that equal frame `index` up to symmetry, and itself."""
        return self._duplicates[self._representatives[index]]

    def find_correlated_frames(self, index: int) -> np.ndarray:
        """Return one of each set of duplicates correlated with `index`, nearest first.

        The duplicates of frame `index` itself are not included.
        """
        representative = self._representatives[index]
        frame = self._dataset[representative]
        members, samples = self._systems[_get_system_key(frame)]
        is_other = members != representative
        positions, forces = _sample_atoms(frame)
        displacements = samples[is_other, 0] - positions
        if frame.pbc.any():
            displacements -= np.round(displacements) * frame.pbc
            displacements = displacements @ complete_cell(frame.cell).astype(np.float32)
        displacements -= displacements.mean(axis=1, keepdims=True)
        distances = _compute_rms(displacements)

        is_correlated = np.zeros(len(distances), bool)
        if (force_rms := _compute_rms(forces)) > MIN_FORCE_RMS:
            max_difference = self._hyperparameters.max_force_difference * force_rms
            is_correlated |= (
                _compute_rms(samples[is_other, 1] - forces) < max_difference
            )
            is_correlated &= (
                distances < self._hyperparameters.max_duplicate_displacement
            )
        if len(frame.numbers) >= MIN_TRAJECTORY_ATOMS:
            is_correlated |= distances < self._find_trajectory_radius(
                displacements, distances
            )
        return members[is_other][is_correlated][
            distances[is_correlated].argsort(kind="stable")
        ]

    def _find_trajectory_radius(
        self, displacements: np.ndarray, distances: np.ndarray
    ) -> float:
        """Return the RMS displacement over which a trajectory decorrelates, or 0."""
        rule = self._hyperparameters
        order = distances.argsort()
        order = order[distances[order] > MIN_DISPLACEMENT]
        if len(order) < 2:
            return 0.0
        # Consecutive frames are nearly collinear. Independent frames, which differ in
        # many coordinates, form acute triangles.
        third_side = _compute_rms(displacements[order[0]] - displacements[order[1]])
        a, b, c = np.sort([*distances[order[:2]], third_side])
        if a * a + b * b - c * c >= 2 * a * b * rule.max_trajectory_cosine:
            return 0.0
        # The distance of the k-th nearest frame grows with k along the trajectory, and
        # reaches a plateau at the frames that are independent.
        ascending = distances[order]
        ranks = np.arange(MIN_PLATEAU_RANK, len(ascending) // 2 + 1)
        is_plateau = (
            ascending[2 * ranks - 1] < rule.plateau_ratio * ascending[ranks - 1]
        )
        plateau = (
            ascending[ranks[is_plateau.argmax()] - 1]
            if is_plateau.any()
            else np.median(ascending)
        )
        return min(rule.plateau_fraction * float(plateau), rule.max_displacement)


def _compute_duplicate_key(frame: Frame) -> Hashable:
    """Return a key that is invariant to rigid motion, atom order and supercells."""
    atom_count, element_counts = len(frame.numbers), np.bincount(frame.numbers)
    formula = (element_counts // np.gcd.reduce(element_counts)).tobytes()
    if frame.forces is not None and _compute_rms(frame.forces) > MIN_FORCE_RMS:
        norms = np.linalg.norm(frame.forces, axis=1)
        invariants = f"{norms.mean():.4e} {norms.max():.4e}"
    elif frame.energy is not None:
        invariants = f"{frame.energy / atom_count:.7f}"
    else:
        return frame.pack_structure()
    return formula, invariants, round(frame.volume / atom_count, 2)


def _get_system_key(frame: Frame) -> bytes:
    return frame.numbers.tobytes() + frame.pbc.tobytes()


def _sample_atoms(frame: Frame) -> np.ndarray:
    """Return (2, atom_count, 3): positions, fractional if periodic, and forces."""
    atom_count = len(frame.numbers)
    atoms = np.linspace(
        0, atom_count - 1, min(atom_count, COMPARED_ATOM_COUNT), dtype=int
    )
    positions = frame.positions[atoms]
    if frame.pbc.any():
        positions = positions @ np.linalg.inv(complete_cell(frame.cell))
    forces = np.zeros_like(positions) if frame.forces is None else frame.forces[atoms]
    return np.array([positions, forces], np.float32)


def _compute_rms(vectors: np.ndarray) -> np.ndarray:
    """Return the RMS length of `vectors` (…, atom_count, 3)."""
    return np.sqrt(np.einsum("...ax,...ax->...", vectors, vectors) / vectors.shape[-2])
