"""The output directory of a run: its model, settings, history, plots and checkpoint.

An earlier run in the directory stays whole until the new one has finished. Until then
the new one keeps its files in the subdirectory `unfinished`. A model, its covariance
and its plots always appear in one transaction.
"""

import csv
import shutil
import tomllib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import tomli_w

from nnff.config import RUN_RECORD_KEYS
from nnff.errors import InputError
from nnff.evaluation.plots import ParityPlot, draw_learning_curve
from nnff.model import Model
from nnff.serialization.migrations import read_container
from nnff.storage.container import Tree, write_container
from nnff.storage.files import TEMPORARY_PREFIX, PathLike, write_atomically
from nnff.storage.locking import DirectoryLock
from nnff.storage.outputs import is_among, is_vacant
from nnff.storage.transaction import complete_transaction, replace_files
from nnff.training.loop import TrainingRun

MODEL_NAME = "model.h5"
CHECKPOINT_NAME = "checkpoint.h5"
HISTORY_NAME = "history.csv"
SETTINGS_NAME = "settings.toml"
ALTERNATE_SETTINGS_NAME = "settings-used.toml"  # where `settings.toml` is the user's
LEARNING_CURVE_NAME = "learning-curve.png"
PARITY_NAME = "parity.png"
RESULT_NAMES = ("model.covariance.h5", MODEL_NAME, LEARNING_CURVE_NAME, PARITY_NAME)
UNFINISHED_NAME = "unfinished"
STAGING_NAME = ".nnff-staging"


class RunDirectory:
    def __init__(self, path: PathLike, *, resume: bool, overwrite: bool) -> None:
        self.path = Path(path)
        self._unfinished_path = self.path / UNFINISHED_NAME
        self._resume, self._overwrite = resume, overwrite
        self._lock = DirectoryLock(self.path)
        self._progress_path = self.path  # where this run writes until it has finished
        self._settings_name = SETTINGS_NAME
        self._has_stale_results = False

    @contextmanager
    def open_for_writing(self, data_inputs: Iterable[object]) -> Iterator[None]:
        """Lock the directory, and refuse a run that would destroy a file unasked."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path}: a file, but --out names a directory.")
        # Checked first as well, so that a refusal neither waits for nor takes a lease.
        self._check_replaceable(data_inputs)
        with self._lock.hold():
            complete_transaction(self.path)
            self._check_replaceable(data_inputs)
            self._delete_temporary_files()
            self._settings_name = self._choose_settings_name()
            checkpoint_path = self.find_checkpoint()
            continues_in_place = (
                checkpoint_path == self.path / CHECKPOINT_NAME
                and not _is_finished(self.path / MODEL_NAME)
            )
            if self._find_existing_files() and not continues_in_place:
                self._progress_path = self._unfinished_path
                self._has_stale_results = checkpoint_path != (
                    self._unfinished_path / CHECKPOINT_NAME
                )
            yield

    def find_checkpoint(self) -> Path | None:
        """Return the checkpoint that this command resumes, if any."""
        for directory in self._unfinished_path, self.path:
            if self._resume and (directory / CHECKPOINT_NAME).exists():
                return directory / CHECKPOINT_NAME
        return None

    def write_progress(self, run: TrainingRun, checkpoint: Tree) -> None:
        self._lock.check_held()
        write_container(self._progress_path / CHECKPOINT_NAME, "checkpoint", checkpoint)
        if self._has_stale_results:  # of an abandoned run, whose checkpoint this was
            for name in RESULT_NAMES:
                (self._progress_path / name).unlink(missing_ok=True)
            self._has_stale_results = False
        self._write_log(run, self._progress_path)

    def write_results(
        self, run: TrainingRun, model: Model, parity_plot: ParityPlot
    ) -> Path:
        """Write the model with its log and plots, and return the model's path.

        Only a finished model replaces an earlier run's, and a failed one replaces none.
        """
        status = model.record["status"]
        directory = self.path if status == "finished" else self._progress_path
        if status == "failed" and (self.path / MODEL_NAME).exists():
            directory = self._unfinished_path
        self._lock.check_held()
        staging = self.path / STAGING_NAME
        try:
            model.save(staging / MODEL_NAME)
            self._write_log(run, staging)
            _draw_plots(run, parity_plot, staging)
            sources: dict[Path, Path | None] = {
                directory / name: staging / name if (staging / name).exists() else None
                for name in (*RESULT_NAMES, *self._get_log_names())
            }
            sources |= self._plan_cleanup(status)
            self._lock.check_held()
            directory.mkdir(exist_ok=True)
            replace_files(self.path, sources)
        finally:
            self._delete_temporary_files()
        return directory / MODEL_NAME

    def _plan_cleanup(self, status: str) -> dict[Path, Path | None]:
        """Return the changes to `unfinished` that go with a model of this status."""
        checkpoint_path = self._unfinished_path / CHECKPOINT_NAME
        if status == "failed" and self._progress_path != self.path:
            return {checkpoint_path: None}  # so that --resume finds the earlier run's
        if status != "finished":
            return {}
        sources: dict[Path, Path | None] = {
            self._unfinished_path / name: None
            for name in (*RESULT_NAMES, *self._get_log_names())
            if self._unfinished_path.is_dir()
        }
        if self._progress_path != self.path:
            sources[self.path / CHECKPOINT_NAME] = checkpoint_path
        return sources

    def _check_replaceable(self, data_inputs: Iterable[object]) -> None:
        paths = self._find_existing_files()
        for path in paths:
            if is_among(path, data_inputs):
                raise InputError(f"{path}: is also an input. Choose another --out.")
            if path.is_dir():
                raise InputError(f"{path}: is a directory. Choose another --out.")
        if not paths or self._overwrite or self.find_checkpoint():
            return
        names = {path.name for path in paths}
        if CHECKPOINT_NAME in names:
            problem = "holds an earlier run. Use --resume to continue it"
        elif MODEL_NAME in names:
            problem = (
                "holds an earlier run, with no checkpoint to resume. Use --init to "
                "fine-tune its model"
            )
        else:
            problem = f"holds {', '.join(sorted(names))}, which a run writes. Move it"
        raise InputError(
            f"{self.path}: {problem}, or --overwrite to replace it, or choose another "
            "--out."
        )

    def _find_existing_files(self) -> list[Path]:
        """Return the files that a finished run would replace, its settings aside."""
        names = CHECKPOINT_NAME, HISTORY_NAME, *RESULT_NAMES
        paths = [self.path / name for name in names]
        paths += [self._unfinished_path / name for name in (*names, SETTINGS_NAME)]
        return [path for path in paths if not is_vacant(path)]

    def _choose_settings_name(self) -> str:
        """Only a `settings.toml` that an earlier run here wrote is replaced."""
        path = self.path / SETTINGS_NAME
        if is_vacant(path):
            return SETTINGS_NAME
        is_replaceable = (
            self._find_existing_files()
            and not (self.path / ALTERNATE_SETTINGS_NAME).exists()
            and _is_generated(path)
        )
        if is_replaceable:
            return SETTINGS_NAME
        path = self.path / ALTERNATE_SETTINGS_NAME
        if not (self._overwrite or is_vacant(path) or _is_generated(path)):
            raise InputError(
                f"{path}: exists, and a run would replace it. Move it, or choose "
                "another --out."
            )
        return ALTERNATE_SETTINGS_NAME

    def _get_log_names(self) -> tuple[str, str]:
        return self._settings_name, HISTORY_NAME

    def _write_log(self, run: TrainingRun, directory: Path) -> None:
        with write_atomically(directory / self._settings_name) as temporary_path:
            temporary_path.write_bytes(_encode_settings(run.plan.settings.to_dict()))
        with (
            write_atomically(directory / HISTORY_NAME) as temporary_path,
            temporary_path.open("w", newline="") as file,
        ):
            names = dict.fromkeys(name for row in run.history for name in row)
            writer = csv.DictWriter(file, names)
            writer.writeheader()
            writer.writerows(run.history)

    def _delete_temporary_files(self) -> None:
        """Delete what this command or a killed one wrote and did not commit."""
        complete_transaction(self.path)
        shutil.rmtree(self.path / STAGING_NAME, ignore_errors=True)
        for directory in self.path, self._unfinished_path:
            for name in CHECKPOINT_NAME, HISTORY_NAME, "settings*.toml":
                for path in directory.glob(f"{TEMPORARY_PREFIX}*-{name}"):
                    path.unlink(missing_ok=True)
        with suppress(OSError):
            self._unfinished_path.rmdir()


def _draw_plots(run: TrainingRun, parity_plot: ParityPlot, directory: Path) -> None:
    """A failure here, as from a user's matplotlibrc, must not cost the model."""
    try:
        rows = run.history[1:] or run.history  # epoch 0 would dominate the axes
        draw_learning_curve(rows, directory / LEARNING_CURVE_NAME)
        parity_plot.draw(directory / PARITY_NAME)
    except Exception as error:
        warnings.warn(f"The plots could not be drawn: {error}", stacklevel=1)


def _is_finished(model_path: Path) -> bool:
    """A model that does not say otherwise, or cannot be read, counts as finished."""
    try:
        record = read_container(model_path, "model")["record"]
    except InputError:
        return model_path.exists()
    return record.get("status", "finished") == "finished"


def _encode_settings(values: Tree) -> bytes:
    return tomli_w.dumps(values).encode()


def _is_generated(settings_path: Path) -> bool:
    """Whether the file is a complete record of settings, with no comment or layout."""
    try:
        content = settings_path.read_bytes()
        values = tomllib.loads(content.decode())
    except (OSError, ValueError):
        return False
    return values.keys() >= RUN_RECORD_KEYS and content == _encode_settings(values)
