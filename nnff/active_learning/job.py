"""One `learn` command: rounds of exploration, selection, labelling and learning."""

import math
import warnings
from collections.abc import Generator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms

from nnff.active_learning import exploration
from nnff.active_learning.bonds import is_molecule
from nnff.active_learning.directory import LearningDirectory
from nnff.active_learning.history import (
    Round,
    draw_history,
    has_converged,
    is_reliable,
    write_history,
)
from nnff.active_learning.labelling import Labeller, convert_to_frame
from nnff.active_learning.learner import Learner
from nnff.active_learning.refitting import RefitSchedule
from nnff.active_learning.settings import LearningOptions
from nnff.active_learning.state import RunState
from nnff.active_learning.structures import (
    adapt_failure,
    find_safety_failures,
    read_structures,
)
from nnff.calculator import Calculator
from nnff.config import Settings
from nnff.data.dataset import Dataset
from nnff.data.frames import Frame
from nnff.data.options import ReadOptions
from nnff.data.reading import Sources, read_frames
from nnff.errors import InputError
from nnff.hardware import choose_device
from nnff.model import Model
from nnff.storage.files import PathLike
from nnff.validation.reference import Reference, resolve_reference

# A model of two frames of a molecule gives dynamics that is worse than random seeds.
SEEDS_PER_STRUCTURE, SEEDS_PER_MOLECULE = 2, 8
# A refit is more accurate than updates, and cheaper than labels.
REFIT_SCHEDULE = RefitSchedule(growth=1.35, atom_budget=60_000, epoch_bounds=(2, 10))
# A batch has this many frames, or this fraction of the labels so far. Without a
# calculator each round costs the user a submission, so its batches are larger.
MIN_BATCH_SIZE, BATCH_FRACTION = 3, 0.2
MIN_EXTERNAL_BATCH_SIZE, EXTERNAL_BATCH_FRACTION = 6, 0.5
REPAIR_BATCH_SIZE = 5
MAX_LISTED_FAILURES = 5
MAX_VALIDATION_COUNT = 3  # of attempts to repair a model that fails the safety checks


class Labelled(NamedTuple):
    label_count: int


class Learned(NamedTuple):
    row: Round


class Validating(NamedTuple):
    label_count: int


class AwaitingLabels(NamedTuple):
    """The last event of a command that has no calculator and needs more labels."""

    batch_path: Path
    frame_count: int


class Finished(NamedTuple):
    model: Model
    model_path: Path
    label_count: int
    is_converged: bool  # or else it stopped at `max_labels`
    failures: list[str]  # of the safety checks


Event = Labelled | Learned | Validating | AwaitingLabels | Finished


@dataclass
class LearningJob:
    structures: Sources
    out: PathLike
    options: LearningOptions
    settings: Settings
    calculator: Reference | None = None
    data: Sources | None = None
    resume: bool = False

    def iterate_events(self) -> Generator[Event, None, None]:
        """Run the job. `out` stays locked until the generator ends or is closed."""
        choose_device(self.settings.device)
        structures = read_structures(
            self.structures, ReadOptions(elements=self.settings.elements)
        )
        data = None if self.data is None else read_frames(self.data, self.settings)
        directory = LearningDirectory(self.out, "nnff learn")
        labeller = None
        if self.calculator is not None:
            labeller = Labeller(resolve_reference(self.calculator), directory)
        with directory.open_for_writing() as saved_state:
            state = self._restore_state(saved_state, structures)
            if labeller is not None:
                previous, state.reference = state.reference, labeller.description
                if directory.labels and previous not in ("", state.reference):
                    warnings.warn(
                        f"{self.out}: its labels are from {previous}, and the next "
                        f"will be from {state.reference}. They must be consistent.",
                        stacklevel=1,
                    )
            directory.write_state(asdict(state))
            if data is not None:
                is_initial = not directory.frame_count and state.batch_offset is None
                directory.add_data(data, is_initial)
            run = _Run(structures, directory, state, labeller, self.settings.device)
            last_event = yield from run.iterate_rounds()
        yield last_event

    def _restore_state(
        self, saved_state: dict[str, Any] | None, structures: list[Atoms]
    ) -> RunState:
        digest = Dataset(list(map(convert_to_frame, structures))).compute_digest()
        state = RunState(digest) if saved_state is None else RunState(**saved_state)
        returns_labels = self.data is not None and self.calculator is None
        if saved_state is not None and not (self.resume or returns_labels):
            raise InputError(
                f"{self.out}: holds an earlier run. Use --resume to continue it, or "
                "choose another --out."
            )
        if state.structure_digest != digest:
            raise InputError(
                f"{self.out}: its run started from other structures. Give the same "
                "ones, or choose another --out and reuse labels.xyz with --data."
            )
        state.merge_options(self.options, self.settings)
        return state


class _Run:
    def __init__(
        self,
        structures: list[Atoms],
        directory: LearningDirectory,
        state: RunState,
        labeller: Labeller | None,
        device: str,
    ) -> None:
        self._structures, self._directory = structures, directory
        self._state, self._labeller = state, labeller
        self._options = LearningOptions(**state.options)
        self._settings = Settings(**state.settings, device=device)
        if labeller is not None and not directory.has_initial_data:
            # The checks look for mistakes in files and between sources.
            self._settings = self._settings.with_values(check_data=False)
        self._learner = Learner(self._settings, REFIT_SCHEDULE, directory.read_model())

    def iterate_rounds(self) -> Generator[Event, None, AwaitingLabels | Finished]:
        state, directory = self._state, self._directory
        if finished := self._restore_outcome():
            return finished
        while True:
            if state.batch_offset is not None:
                if awaiting := (yield from self._label_batch()):
                    return awaiting
                state.round_index, state.batch_offset = state.round_index + 1, None
            if row := self._learn_new_labels():
                yield Learned(row)
            self._save_state()

            label_count = len(directory.labels)
            repairs: list[Frame] = []
            # The errors on repairs say nothing about the explored conditions.
            state.is_converged = state.is_converged or has_converged(
                state.get_history()[state.history_start :], len(self._structures)
            )
            if state.is_converged or not self._count_remaining_labels():
                yield Validating(label_count)
                model, reasons, repairs = self._train_and_validate()
                if not repairs:
                    state.outcome = [label_count, state.is_converged, reasons]
                    self._save_state()
                    return Finished(model, directory.model_path, *state.outcome)
            self._write_batch(repairs or self._select_batch())

    def _count_remaining_labels(self) -> int:
        return max(0, self._options.max_labels - len(self._directory.labels))

    def _save_state(self) -> None:
        self._directory.write_state(asdict(self._state))

    def _restore_outcome(self) -> Finished | None:
        """Return the result of a finished run that this command does not extend."""
        outcome, self._state.outcome = self._state.outcome, None
        model, directory = self._directory.read_model(), self._directory
        if outcome is None or model is None:
            return None
        finished = Finished(model, directory.model_path, *outcome)
        is_complete = finished.is_converged or not self._count_remaining_labels()
        if is_complete and finished.label_count == len(directory.labels):
            return finished
        return None

    def _label_batch(self) -> Generator[Labelled, None, AwaitingLabels | None]:
        """Structures of an external batch that come back without labels are skipped."""
        directory, state = self._directory, self._state
        path = directory.get_batch_path(state.round_index)
        if not path.exists():
            return None
        batch = read_frames(path, labelled=False)
        directory.add_data(batch, is_initial=False)  # the user may label it in place
        if self._labeller is None:
            if len(directory.labels) == state.batch_offset:
                return AwaitingLabels(path, len(batch))
            return None
        for frame in batch:
            if self._count_remaining_labels() and not directory.has_failed(frame):
                self._labeller.label_structure(frame.to_atoms())
                yield Labelled(len(directory.labels))
        return None

    def _learn_new_labels(self) -> Round | None:
        directory, learner = self._directory, self._learner
        if directory.frame_count == learner.state.frame_count:
            return None
        frames = directory.get_training_frames()
        if not self._state.validation_count:  # repairs are atypical frames
            learner.grow_model(frames)
        fresh = learner.learn_frames(frames)
        directory.write_model(learner.export_model(frames))
        row = Round(
            labels=len(directory.labels),
            fresh_energy_rmse=None if fresh is None else fresh.errors.energy_rmse,
            fresh_force_rmse=None if fresh is None else fresh.errors.force_rmse,
            fresh_force_rms=None if fresh is None else fresh.force_rms,
            train_force_rmse=learner.training_force_rmse,
            stopped_walkers=self._state.stopped_walker_count,
            weights=len(learner.model.parameters),
        )
        if row.labels not in (each.labels for each in self._state.get_history()):
            self._state.history.append(list(row))
        write_history(self._state.get_history(), directory.path)
        draw_history(self._state.get_history(), directory.path)
        return row

    def _train_and_validate(self) -> tuple[Model, list[str], list[Frame]]:
        """Return the final model, its failures, and the frames that may repair them."""
        directory, settings = self._directory, self._settings
        model = self._learner.train_final_model(directory.get_training_frames())
        directory.write_model(model)
        known = [s for s in self._structures if self._learner.knows_elements(s.numbers)]
        failures = find_safety_failures(model, known, settings.seed, settings.device)
        self._state.validation_count += 1
        reasons = [f"{failure.check}: {failure.reason}" for failure in failures]
        adapted = [adapt_failure(each, self._structures, model) for each in failures]
        if self._count_remaining_labels():
            calculator = Calculator(model, settings.device, precision="float32")
            adapted += exploration.find_dissociation_paths(
                known, calculator, self._options.temperature[1], self._create_rng()
            )
        frames = self._remove_known(
            [convert_to_frame(atoms) for atoms in adapted if atoms is not None]
        )
        count = min(len(frames), REPAIR_BATCH_SIZE, self._count_remaining_labels())
        if not count or self._state.validation_count >= MAX_VALIDATION_COUNT:
            return model, reasons, []
        indices = self._learner.select_frames(frames, count)
        return model, reasons, [frames[index] for index in indices]

    def _remove_known(self, frames: list[Frame]) -> list[Frame]:
        directory = self._directory
        return [
            frame
            for frame in frames
            if directory.find_label(frame) is None and not directory.has_failed(frame)
        ]

    def _choose_batch_size(self) -> int:
        min_size, fraction = MIN_BATCH_SIZE, BATCH_FRACTION
        if self._labeller is None:
            min_size, fraction = MIN_EXTERNAL_BATCH_SIZE, EXTERNAL_BATCH_FRACTION
        size = max(min_size, math.ceil(fraction * len(self._directory.labels)))
        return min(size, self._count_remaining_labels())

    def _create_rng(self) -> np.random.Generator:
        return np.random.default_rng([self._settings.seed, self._state.round_index])

    def _select_batch(self) -> list[Frame]:
        rng, batch_size = self._create_rng(), self._choose_batch_size()
        unknown = [
            structure
            for structure in self._structures
            if not self._learner.knows_elements(structure.numbers)
        ]
        if unknown:
            temperature = self._options.temperature[1]
            seeds = [
                convert_to_frame(exploration.create_seed(structure, temperature, rng))
                for index in range(SEEDS_PER_MOLECULE)
                for structure in unknown
                if index < SEEDS_PER_STRUCTURE or is_molecule(structure)
            ]
            return seeds[: self._count_remaining_labels()]
        sample = exploration.explore_structures(
            self._structures,
            exploration.create_exploring_calculator(
                self._learner.model, self._settings.device
            ),
            self._options,
            self._state.geometries,
            keeps_bonds=not is_reliable(self._state.get_history()),
            batch_size=batch_size,
            rng=rng,
        )
        self._state.stopped_walker_count = sample.stopped_walker_count
        candidates = list(map(convert_to_frame, sample.candidates))
        indices = self._learner.select_frames(candidates, batch_size)
        frames = self._remove_known([candidates[index] for index in indices])
        if not frames:
            raise InputError(
                "Dynamics found no new structure. Check that the constraints leave "
                "atoms free to move."
            )
        return frames

    def _write_batch(self, frames: list[Frame]) -> None:
        self._directory.write_batch(frames, self._state.round_index)
        self._state.batch_offset = len(self._directory.labels)
        self._save_state()


def warn_about_outcome(finished: Finished) -> None:
    if not finished.is_converged:
        warnings.warn(
            f"Learning stopped at its limit of {finished.label_count} labels, while "
            "more would still improve the model. Resume with a larger --max-labels.",
            stacklevel=3,
        )
    if finished.failures:
        warnings.warn(
            f"The model fails safety checks of nnff validate "
            f"({len(finished.failures)} failures in all):\n  "
            + "\n  ".join(finished.failures[:MAX_LISTED_FAILURES]),
            stacklevel=3,
        )
