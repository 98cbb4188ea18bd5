"""`nnff.learn`."""

import warnings
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from nnff.active_learning.job import (
    AwaitingLabels,
    Finished,
    Labelled,
    Learned,
    LearningJob,
    warn_about_outcome,
)
from nnff.active_learning.settings import LearningOptions, create_training_settings
from nnff.data.reading import Sources
from nnff.model import Model
from nnff.progress import create_bar
from nnff.storage.files import PathLike
from nnff.validation.reference import Reference

Bounds = float | str | Sequence[float]


def learn(
    structures: Sources,
    *,
    out: PathLike,
    calculator: Reference | None = None,
    temperature: Bounds | None = None,
    pressure: Bounds | None = None,
    max_labels: int | None = None,
    data: Sources | None = None,
    resume: bool = False,
    progress: bool | None = None,
    **settings: Any,
) -> Model | None:
    """Learn a potential for `structures` from `calculator`, and return it.

    `calculator` is an ASE calculator, a function that returns one, or "MODULE:NAME".
    Without it, the result is None while a batch in `out` waits for labels, which a
    later call passes as `data`. `temperature` (K) and `pressure` (GPa) are a value or
    (low, high). Other keywords have the names of the flags of `nnff learn`.
    """
    values: dict[str, Any] = {
        "temperature": temperature,
        "pressure": pressure,
        "max_labels": max_labels,
    }
    job = LearningJob(
        structures,
        out,
        LearningOptions(**values),
        create_training_settings(settings),
        calculator=calculator,
        data=data,
        resume=resume,
    )
    with (
        closing(job.iterate_events()) as events,
        create_bar(progress, unit=" labels") as bar,
    ):
        for event in events:
            if isinstance(event, Labelled):
                bar.update(event.label_count - bar.n)
            elif isinstance(event, Learned) and (rmse := event.row.fresh_force_rmse):
                bar.set_postfix_str(f"fresh force RMSE {1000 * rmse:.1f} meV/Å")
    if isinstance(event, AwaitingLabels):
        warnings.warn(
            f"Label the {event.frame_count} structures in {event.batch_path}, then "
            "call learn again with resume=True and the outputs as data.",
            stacklevel=2,
        )
        return None
    assert isinstance(event, Finished)
    warn_about_outcome(event)
    return event.model
