"""Which frames of a data set lie outside a model's training data."""

import warnings

import numpy as np

from nnff.data.dataset import Dataset
from nnff.errors import ExtrapolationWarning
from nnff.evaluation.metrics import BatchPrediction
from nnff.models.architecture import describe_unseen_pairs
from nnff.models.guard import WARNING_SCORE
from nnff.models.potential import Potential
from nnff.uncertainty.extrapolation.messages import describe_unseen_composition


class ExtrapolationReport:
    def __init__(self, potential: Potential) -> None:
        self._potential = potential
        self._messages: dict[str, None] = {}  # an ordered set
        self.high_scores: dict[int, float] = {}  # a frame's highest, by its index

    def add_prediction(self, prediction: BatchPrediction) -> None:
        potential, structures = self._potential, prediction.batch.structures
        self._messages[describe_unseen_pairs(potential.architecture, structures)] = None
        self._messages[describe_unseen_composition(potential, structures)] = None
        if potential.guard is not None:
            scores = np.maximum.reduceat(
                prediction.per_atom.extrapolation_scores, structures.frame_offsets
            )
            for row in np.flatnonzero(scores > WARNING_SCORE):
                self.high_scores[int(prediction.batch.indices[row])] = scores[row]

    def issue_warnings(self, dataset: Dataset) -> None:
        messages = list(filter(None, self._messages))
        if self.high_scores:
            worst = max(self.high_scores, key=self.high_scores.__getitem__)
            messages.append(
                f"{len(self.high_scores):,} of {len(dataset):,} frames are outside the "
                f"training data, with an extrapolation_score above {WARNING_SCORE:g}. "
                f"The highest is {self.high_scores[worst]:.3g}, in "
                f"{dataset[worst].source_location}."
            )
        for message in messages:
            warnings.warn(message, ExtrapolationWarning, stacklevel=3)
