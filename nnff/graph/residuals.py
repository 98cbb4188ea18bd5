"""The differences between the labels of a batch and a prediction."""

import numpy as np

from nnff.graph.batches import LabelledBatch
from nnff.graph.observables import Observables


def compute_residuals(batch: LabelledBatch, predicted: Observables) -> Observables:
    """Return label - prediction, with energies per atom and NaN for a missing label.

    A NaN prediction gives an infinite residual, to distinguish it from a missing label.
    """
    energies, forces, stresses = (
        label - np.where(np.isnan(value), np.inf, value)
        for label, value in zip(batch.labels, predicted, strict=True)
    )
    return Observables(energies / batch.structures.atom_counts, forces, stresses)
