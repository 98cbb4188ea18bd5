"""Messages that say how structures lie outside a model's training data."""

import numpy as np
from ase.data import chemical_symbols

from nnff.graph.structures import StructureBatch
from nnff.models.guard import WARNING_SCORE
from nnff.models.potential import Potential


def count_undetermined_atoms(
    potential: Potential, structures: StructureBatch
) -> np.ndarray:
    """Return each frame's distance, in atoms, from the compositions in training."""
    if potential.guard is None:
        return np.zeros(len(structures.atom_counts))
    is_element = structures.species[:, None] == range(
        potential.architecture.element_count
    )
    compositions = np.add.reduceat(is_element, structures.frame_offsets, dtype=np.int64)
    return potential.guard.count_undetermined_atoms(compositions)


def describe_unseen_composition(
    potential: Potential, structures: StructureBatch
) -> str:
    if not count_undetermined_atoms(potential, structures).any():
        return ""
    return (
        "The training data does not determine the energy of this ratio of elements, so "
        "it has an unknown offset. Forces, and energy differences at one composition, "
        "do not depend on it. Train on several compositions, or give "
        "--reference-energies."
    )


def describe_high_score(
    potential: Potential, structures: StructureBatch, scores: np.ndarray
) -> str:
    """Name the atom of a single structure with the highest score, if it is too high."""
    index = int(scores.argmax())
    if potential.guard is None or scores[index] <= WARNING_SCORE:
        return ""
    number = potential.architecture.atomic_numbers[structures.species[index]]
    return (
        f"The structure is outside the training data: atom {index} "
        f"({chemical_symbols[number]}) has an extrapolation_score of "
        f"{scores[index]:.3g}, where training atoms have at most 1. Results there are "
        "approximate at best. Label such structures (nnff select), and train on them."
    )
