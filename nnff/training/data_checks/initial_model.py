"""Compares new forces with those of `--init`, which works on a single small frame."""

import numpy as np

from nnff.data.dataset import Dataset
from nnff.evaluation.metrics import predict_batch
from nnff.graph.batches import BatchLoader
from nnff.model import Model
from nnff.models.guard import WARNING_SCORE
from nnff.training.data_checks.messages import create_refusal
from nnff.training.statistics import take_atoms

SAMPLE_ATOM_COUNT = 500
MIN_FORCE_RATIO = 3.0  # of a predicted RMS force to the training RMSE, to be trusted
MIN_COSINE = 0.9  # between labels and predictions that differ only by a factor
SLOPE_BOUNDS = 0.25, 4.0  # another method or functional stays within these


def check_forces_against_model(model: Model, dataset: Dataset) -> None:
    """Refuse frames whose forces are a wrong multiple of a trusted prediction."""
    atomic_numbers = model.architecture.atomic_numbers
    loader = BatchLoader(dataset, atomic_numbers, model.cutoff, cache_bytes=0)
    training_rmse = model.record.get("training", {}).get("force_rmse")
    if training_rmse is None:
        return
    potential, slopes = model.create_potential(), {}
    order = np.random.default_rng(0).permutation(len(dataset))
    trusted_count = 0
    for index in take_atoms(dataset, order, SAMPLE_ATOM_COUNT).tolist():
        frame = dataset[index]
        is_known = np.isin(frame.numbers, atomic_numbers).all()
        if frame.forces is None or not frame.weight or not is_known:
            continue
        per_atom = predict_batch(potential, loader.load_frame(index)).per_atom
        predicted, labels = per_atom.forces.ravel(), frame.forces.ravel()
        is_large = np.sqrt(np.mean(predicted**2)) > MIN_FORCE_RATIO * training_rmse
        if not is_large or per_atom.extrapolation_scores.max() > WARNING_SCORE:
            continue
        trusted_count += 1
        product, square = predicted @ labels, predicted @ predicted
        is_parallel = product**2 > MIN_COSINE**2 * square * (labels @ labels)
        if is_parallel and not SLOPE_BOUNDS[0] < product / square < SLOPE_BOUNDS[1]:
            slopes[frame.source_location] = product / square
    # A minority of wrong frames is given little weight instead.
    if 2 * len(slopes) > trusted_count:
        location, slope = next(iter(slopes.items()))
        raise create_refusal(
            f"{location}: its forces are {slope:.3g} times those that the model of "
            "--init predicts. Check their sign (gradients are not forces) and their "
            "unit."
        )
