"""The output directory of `nnff.learn` and `nnff.OnTheFlyCalculator`.

Labels are only ever appended, and everything else can be rebuilt from them, so no
option replaces an earlier run.
"""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nnff.data.dataset import Dataset
from nnff.data.extxyz_writer import format_frame
from nnff.data.frames import Frame
from nnff.data.reading import read_frames
from nnff.data.writing import write_frames
from nnff.errors import InputError, translate_exceptions
from nnff.model import Model, load
from nnff.storage.files import TEMPORARY_PREFIX, PathLike, write_atomically
from nnff.storage.locking import DirectoryLock
from nnff.storage.outputs import is_vacant
from nnff.training.run_directory import (
    HISTORY_NAME,
    MODEL_NAME,
    RESULT_NAMES,
)

STATE_NAME = "learning.json"
STATE_VERSION = 2
LABELS_NAME = "labels.xyz"
FAILURES_NAME = "failed.xyz"
INITIAL_DATA_NAME = "initial-data.h5"
BATCH_PATTERN = "batch-*.xyz"
FILE_NAMES = (
    *(STATE_NAME, LABELS_NAME, FAILURES_NAME, INITIAL_DATA_NAME, BATCH_PATTERN),
    *(HISTORY_NAME, *RESULT_NAMES),
)


class LearningDirectory:
    def __init__(self, path: PathLike, command: str) -> None:
        """`command` names the writer, which alone may continue the run."""
        self.path = Path(path)
        self.model_path = self.path / MODEL_NAME
        self.labels_path = self.path / LABELS_NAME
        self.failures_path = self.path / FAILURES_NAME
        self.labels: list[Frame] = []
        self.failures: list[Frame] = []
        self._command = command
        self._lock = DirectoryLock(self.path)
        self._initial_data = Dataset()
        self._by_structure: dict[bytes, Frame] = {}

    @contextmanager
    def open_for_writing(self) -> Iterator[dict[str, Any] | None]:
        """Lock the directory, read its frames, and yield its state if it has a run."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path}: a file, but --out names a directory.")
        with self._lock.hold():
            state = self._read_state()
            for name in FILE_NAMES:
                for path in self.path.glob(f"{TEMPORARY_PREFIX}*-{name}"):
                    path.unlink()
            if not is_vacant(self.path / INITIAL_DATA_NAME):
                self._initial_data = read_frames(self.path / INITIAL_DATA_NAME)
            if not is_vacant(self.labels_path):
                self.labels = list(read_frames(self.labels_path))
            if not is_vacant(self.failures_path):
                self.failures = list(read_frames(self.failures_path, labelled=False))
            self._index_frames(self.get_training_frames())
            yield state

    @property
    def frame_count(self) -> int:
        return len(self._initial_data) + len(self.labels)

    @property
    def has_initial_data(self) -> bool:
        return len(self._initial_data) > 0

    def is_locked(self) -> bool:
        """Return False if the directory or its lock has been deleted since."""
        try:
            self._lock.check_held()
        except InputError:
            return False
        return True

    def get_training_frames(self) -> Dataset:
        return Dataset(self._initial_data, list(self.labels))

    def find_label(self, frame: Frame) -> Frame | None:
        return self._by_structure.get(frame.pack_structure())

    def has_failed(self, frame: Frame) -> bool:
        structure = frame.pack_structure()
        return any(each.pack_structure() == structure for each in self.failures)

    def get_batch_path(self, round_index: int) -> Path:
        return self.path / BATCH_PATTERN.replace("*", f"{round_index:03d}")

    def add_data(self, data: Dataset, is_initial: bool) -> None:
        """Store the labelled frames of `data` that the run does not have yet."""
        frames = {
            frame.pack_structure(): frame
            for frame in data
            if frame.get_labels() and self.find_label(frame) is None
        }
        if frames and is_initial:
            self._lock.check_held()
            write_frames(frames.values(), self.path / INITIAL_DATA_NAME)
            self._initial_data = read_frames(self.path / INITIAL_DATA_NAME)
            self._index_frames(self._initial_data)
        elif frames:
            self.append_labels(list(frames.values()))

    def append_labels(self, frames: list[Frame]) -> None:
        self._append_frames(frames, self.labels_path)
        self.labels += frames
        self._index_frames(frames)

    def append_failure(self, frame: Frame) -> None:
        self._append_frames([frame], self.failures_path)
        self.failures.append(frame)

    def write_batch(self, frames: list[Frame], round_index: int) -> None:
        self._lock.check_held()
        write_frames(frames, self.get_batch_path(round_index))

    def write_state(self, state: dict[str, Any]) -> None:
        self._lock.check_held()
        header = {"command": self._command, "version": STATE_VERSION}
        with write_atomically(self.path / STATE_NAME) as temporary_path:
            temporary_path.write_text(json.dumps(header | {"state": state}))

    def write_model(self, model: Model) -> None:
        self._lock.check_held()
        model.save(self.model_path)

    def read_model(self) -> Model | None:
        """Return None where the model must be trained again from the labels."""
        with suppress(InputError):
            model = load(self.model_path)
            frame_count = model.record.get("learning", {}).get("frame_count", 0)
            if frame_count <= self.frame_count:
                return model
        return None

    def _index_frames(self, frames: Iterable[Frame]) -> None:
        self._by_structure |= {frame.pack_structure(): frame for frame in frames}

    def _append_frames(self, frames: list[Frame], path: Path) -> None:
        """Extend a copy, so that a kill cannot leave half a frame in `path`."""
        self._lock.check_held()
        with write_atomically(path) as temporary_path:
            if path.exists():
                shutil.copyfile(path, temporary_path)
            with temporary_path.open("a", encoding="utf-8", newline="") as file:
                file.writelines(map(format_frame, frames))

    def _read_state(self) -> dict[str, Any] | None:
        """Refuse a directory with files that another program or command wrote."""
        state_path = self.path / STATE_NAME
        if is_vacant(state_path):
            paths = [path for name in FILE_NAMES for path in self.path.glob(name)]
            if names := sorted(path.name for path in paths if not is_vacant(path)):
                raise InputError(
                    f"{self.path}: holds {', '.join(names)}, which {self._command} "
                    "would replace. Choose another --out; --data reuses labels."
                )
            return None
        remedy = f"Choose another --out, and reuse {LABELS_NAME} with --data."
        with translate_exceptions(f"{state_path}: damaged", remedy):
            content = json.loads(state_path.read_text())
            if content["version"] > STATE_VERSION:
                raise InputError(
                    f"{state_path}: written by a newer nnff. Upgrade nnff."
                )
            if content["command"] != self._command:
                raise InputError(
                    f"{self.path}: holds a run of {content['command']}. {remedy}"
                )
            return content["state"]
