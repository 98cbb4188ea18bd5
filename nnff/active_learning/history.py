"""The learning curve, and the decision that more labels would gain little."""

import csv
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnff.evaluation.plots import create_figure
from nnff.storage.files import write_atomically
from nnff.training.run_directory import HISTORY_NAME, LEARNING_CURVE_NAME

# Fresh labels are predicted well if their force RMSE is below this fraction of their
# RMS force, or below this multiple of the training RMSE, which no label can lower.
MAX_RELATIVE_RMSE = 0.008
MAX_TRAINING_RMSE_RATIO = 1.3
# Errors fall as a power of the label count, so one more label gains in proportion to
# RMSE / count. That gain is negligible below MAX_RELATIVE_RMSE / this count.
REFERENCE_LABEL_COUNT = 50  # for each structure
# They are also predicted as well as they will be, if this many times the labels have
# lowered their relative RMSE by less than this fraction.
PLATEAU_GROWTH, PLATEAU_IMPROVEMENT = 2.0, 0.1
# Above this multiple of the training RMSE, exploration is still finding new regions.
MAX_PLATEAU_TRAINING_RMSE_RATIO = 2.0
MIN_PLATEAU_LABEL_COUNT = 30  # until then, exploration still finds harder structures
# Above this relative RMSE, a model is not trusted to break or form covalent bonds.
MAX_RELIABLE_RMSE = 0.1


class Round(NamedTuple):
    """A row of `history.csv`, in eV and Å. Its fresh labels were not yet learned."""

    labels: int
    fresh_energy_rmse: float | None
    fresh_force_rmse: float | None
    fresh_force_rms: float | None  # of the labels themselves
    train_force_rmse: float
    stopped_walkers: int  # that left the model's range while the batch was selected
    weights: int


def has_converged(history: Sequence[Round], structure_count: int = 1) -> bool:
    """Fresh labels are the hardest structures found, so they overstate the error."""
    rounds = [row for row in history if row.fresh_force_rmse is not None]
    if len(rounds) < 2 or rounds[-1].stopped_walkers:
        return False
    counts = np.array([row.labels for row in rounds])
    rmse, force_rms, training_rmse = np.array(
        [(r.fresh_force_rmse, r.fresh_force_rms, r.train_force_rmse) for r in rounds]
    ).T
    count_factors = (counts / (REFERENCE_LABEL_COUNT * structure_count)).clip(min=1)
    limits = np.maximum(
        MAX_RELATIVE_RMSE * count_factors * force_rms,
        MAX_TRAINING_RMSE_RATIO * training_rmse,
    )
    if np.mean((rmse / limits)[-2:]) <= 1:
        return True
    if rmse[-2:].mean() > MAX_PLATEAU_TRAINING_RMSE_RATIO * training_rmse[-2:].mean():
        return False
    relative_rmse = rmse / force_rms.clip(min=1e-9)
    is_early = (counts >= MIN_PLATEAU_LABEL_COUNT) & (
        PLATEAU_GROWTH * counts <= counts[-1]
    )
    if is_early.sum() < 2:
        return False
    earlier = relative_rmse[is_early][-2:].mean()
    return bool(relative_rmse[-2:].mean() > (1 - PLATEAU_IMPROVEMENT) * earlier)


def is_reliable(history: Sequence[Round]) -> bool:
    return any(
        row.fresh_force_rmse < MAX_RELIABLE_RMSE * row.fresh_force_rms
        for row in history
        if row.fresh_force_rmse is not None and row.fresh_force_rms
    ) or has_converged([row._replace(stopped_walkers=0) for row in history])


def write_history(history: Sequence[Round], directory: Path) -> None:
    with (
        write_atomically(directory / HISTORY_NAME) as temporary_path,
        temporary_path.open("w", newline="") as file,
    ):
        csv.writer(file).writerows([Round._fields, *history])


def draw_history(history: Sequence[Round], directory: Path) -> None:
    """A failure here, as from a user's matplotlibrc, must not cost the model."""
    try:
        with create_figure(directory / LEARNING_CURVE_NAME, 1) as (axes, *_):
            for field, label in (
                ("fresh_force_rmse", "fresh labels, before learning them"),
                ("train_force_rmse", "training"),
            ):
                values = np.array([getattr(row, field) for row in history], float)
                counts = [row.labels for row in history]
                axes.semilogy(counts, 1000 * values, marker="o", label=label)
            axes.set(xlabel="labels", ylabel="force RMSE, meV/Å")
            axes.legend()
    except Exception as error:
        warnings.warn(f"The learning curve could not be drawn: {error}", stacklevel=1)
