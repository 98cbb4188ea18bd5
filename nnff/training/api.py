"""`nnff.train`."""

import warnings
from contextlib import closing
from typing import Any

from nnff.config import Settings
from nnff.data.reading import Sources
from nnff.errors import DivergenceError
from nnff.model import Model
from nnff.storage.files import PathLike
from nnff.training.job import Finished, Job, Planned, Stepped
from nnff.training.progress_bar import create_progress_bar, update_progress_bar
from nnff.training.time_budget import Clock


def train(
    data: Sources,
    *,
    out: PathLike | None = None,
    valid: Sources | None = None,
    config: PathLike | None = None,
    init: Model | PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool | None = None,
    **settings: Any,
) -> Model:
    """Train a model on a path, several paths or a list of `ase.Atoms`, and return it.

    Keywords have the names of the flags of `nnff train`. Files are written only if
    `out` names a directory. `progress` shows a progress bar on standard error; by
    default there is one in a terminal or a notebook.
    """
    job = Job(
        data,
        Settings.from_mapping(settings, config, has_validation_set=valid is not None),
        valid=valid,
        init=init,
        out=out,
        resume=resume,
        overwrite=overwrite,
    )
    with closing(job.iterate_events(Clock())) as events:
        event = next(events)
        assert isinstance(event, Planned)
        is_root = event.plan.process_group.is_root
        with create_progress_bar(progress if is_root else False) as bar:
            for event in events:
                if isinstance(event, Stepped):
                    update_progress_bar(bar, event)
    assert isinstance(event, Finished)
    if event.evaluation.failure:
        raise DivergenceError(event.failure)
    if event.failure:
        warnings.warn(event.failure, RuntimeWarning, stacklevel=2)
    return event.evaluation.model
