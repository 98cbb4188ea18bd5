"""`nnff.OnTheFlyCalculator`."""

import warnings
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator as AseCalculator
from ase.calculators.calculator import all_changes

from nnff.active_learning.directory import LearningDirectory
from nnff.active_learning.labelling import Labeller, describe_reference
from nnff.active_learning.learner import Learner
from nnff.active_learning.refitting import RefitSchedule
from nnff.active_learning.settings import create_training_settings
from nnff.calculator import Calculator, constrain_forces
from nnff.config import Settings
from nnff.data.frames import LABELS, Frame
from nnff.data.neighbors import find_min_pair_distances
from nnff.data.reading import Sources, read_frames
from nnff.errors import ExtrapolationWarning, InputError
from nnff.model import Model
from nnff.storage.files import PathLike
from nnff.validation.reference import Reference, resolve_reference

# The tolerance for the force std of any atom is the largest of: a constant in eV/Å, a
# fraction of the structure's RMS force, and a multiple of the training RMSE.
MIN_TOLERANCE, RELATIVE_TOLERANCE, TRAINING_RMSE_TOLERANCE = 0.02, 0.05, 1.5
# The result of a relaxation or a NEB is read where no force exceeds the first value,
# and an optimizer moves towards a model's errors. There the constant is the second.
STATIONARY_FORCE, STATIONARY_TOLERANCE = 0.15, 0.005
# A refit blocks the user's simulation, so it is rare and short.
REFIT_SCHEDULE = RefitSchedule(growth=2.0, atom_budget=1_000, epoch_bounds=(3, 12))
ENERGY_TOLERANCE_LENGTH = 0.1  # Å; times √atom_count, converts it to an energy
# Below this fraction of the shortest labelled distance, the std no longer responds.
MIN_DISTANCE_RATIO = 0.93
# The std costs several force calls. After this many structures in a row have passed,
# it is computed only once an atom has moved this far, in Å.
TRUSTED_CHECK_COUNT, CHECK_DISPLACEMENT = 20, 0.15


class _Session:
    """The labels and the model of one directory, which stays locked while it lives."""

    def __init__(
        self, out: Path, settings: Settings, reference: str, resume: bool
    ) -> None:
        self.settings = settings
        self.directory = directory = LearningDirectory(out, "nnff.OnTheFlyCalculator")
        with ExitStack() as cleanup:
            state = cleanup.enter_context(directory.open_for_writing())
            previous = state["reference"] if state and directory.labels else reference
            if previous != reference and not resume:
                raise InputError(
                    f"{out}: its labels are from {previous}, but the reference is "
                    f"{reference}. Choose another out, or pass resume=True if their "
                    "results are the same."
                )
            directory.write_state({"reference": reference})
            self.learner = Learner(settings, REFIT_SCHEDULE, directory.read_model())
            weakref.finalize(self, cleanup.pop_all().close)
        self._calculator: Calculator | None = None

    def learn_new_labels(self) -> None:
        if self.directory.frame_count > self.learner.state.frame_count:
            frames = self.directory.get_training_frames()
            self._calculator = None
            self.learner.learn_frames(frames)
            self.directory.write_model(self.learner.export_model(frames))

    def get_calculator(self) -> Calculator:
        """The reference takes the place of the guard, so the model runs without it."""
        if self._calculator is None:
            model = replace(self.learner.model, guard=None)
            self._calculator = Calculator(model, self.settings.device)
        return self._calculator


_SESSIONS: weakref.WeakValueDictionary[Path, _Session] = weakref.WeakValueDictionary()


class OnTheFlyCalculator(AseCalculator):
    """An ASE calculator that learns from `reference` where its model is uncertain.

    `reference` is an ASE calculator, a function that returns one, or "MODULE:NAME".
    `out` receives `labels.xyz` and `model.h5`, and an earlier run there is continued;
    if its reference had another class or other parameters, only with `resume`.
    Calculators of one process with the same `out`, as for the images of a band, share
    their labels and their model. `data` are frames that are labelled already.

    `tolerance` replaces the automatic limit on the force std of any atom, in eV/Å.
    `settings` are those of `nnff.train` that describe the model or how data is read.
    """

    implemented_properties = ["energy", "free_energy", "forces", "stress"]  # noqa: RUF012

    def __init__(
        self,
        reference: Reference,
        out: PathLike,
        *,
        data: Sources | None = None,
        tolerance: float | None = None,
        resume: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__()
        if tolerance is not None and not tolerance > 0:
            raise InputError(f"tolerance is {tolerance!r}, but must be above 0 eV/Å.")
        self._tolerance = tolerance
        training_settings = create_training_settings(settings)
        calculator, path = resolve_reference(reference), Path(out).resolve()
        dataset = None if data is None else read_frames(data, training_settings)
        if dataset is None:  # the checks look for mistakes in files and between sources
            training_settings = training_settings.with_values(check_data=False)
        session = _SESSIONS.get(path)
        if session is None or not session.directory.is_locked():
            description = describe_reference(calculator)
            session = _Session(path, training_settings, description, resume)
            _SESSIONS[path] = session
        elif any(
            getattr(training_settings, name) != getattr(session.settings, name)
            for name in training_settings.model_fields_set
        ):
            raise InputError(
                f"{out}: in use by an OnTheFlyCalculator with other settings. Give the "
                "same ones, or close it first."
            )
        directory = session.directory
        if dataset is not None:
            directory.add_data(dataset, is_initial=not directory.frame_count)
        self._open_session: _Session | None = session
        self._labeller = Labeller(calculator, directory)
        self._checked_atoms: Atoms | None = None
        self._passed_check_count = 0

    @property
    def reference_calls(self) -> int:
        """The number of structures that this calculator has given to the reference."""
        return self._labeller.call_count

    @property
    def model(self) -> Model:
        """The current model, as saved in `out`."""
        self._session.learn_new_labels()
        if (model := self._session.directory.read_model()) is None:
            raise InputError("There is no model before the first calculation.")
        return model

    def close(self) -> None:
        """Release the directory, once no other calculator shares it."""
        self._open_session = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _session(self) -> _Session:
        if self._open_session is None:
            raise InputError("This OnTheFlyCalculator is closed. Create another one.")
        return self._open_session

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] | None = None,
        system_changes: Sequence[str] = all_changes,
    ) -> None:
        self.results = {}  # an exception must not leave those of another structure
        if atoms is not None:
            self.atoms = atoms.copy()
        if (atoms := self.atoms) is None:
            raise InputError("The calculator has no structure. Pass the atoms.")
        session = self._session
        frame = Frame(atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc)
        session.learn_new_labels()
        label = session.directory.find_label(frame)
        if label is None and self._is_uncertain(atoms, frame):
            self._checked_atoms, self._passed_check_count = None, 0
            label = self._labeller.label_structure(atoms)
            session.learn_new_labels()
        results = {} if label is None else label.get_labels()
        if not session.learner.knows_elements(atoms.numbers):
            raise InputError(
                f"The reference calculator failed with {self._labeller.last_failure}, "
                "and there is no model for these elements yet."
            )
        if missing := {"energy", "forces", *(properties or ())} - {
            "free_energy",
            *results,
        }:
            calculator = session.get_calculator()
            for name in missing:
                calculator.get_property(name, atoms)
            predicted = calculator.results
            results = {k: predicted[k] for k in LABELS if k in predicted} | results
        self.results = results | {"free_energy": results["energy"]}

    def _is_uncertain(self, atoms: Atoms, frame: Frame) -> bool:
        learner = self._session.learner
        if not learner.knows_elements(atoms.numbers):
            return True
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ExtrapolationWarning)  # it will be labelled
            forces = self._session.get_calculator().get_forces(atoms)
        max_force = np.linalg.norm(constrain_forces(atoms, forces), axis=1).max()
        is_stationary = max_force < STATIONARY_FORCE
        if not is_stationary and self._is_near_checked_structure(atoms):
            return False
        self._checked_atoms = atoms
        self._passed_check_count += 1
        architecture = learner.model.architecture
        distances = find_min_pair_distances(
            frame, architecture.atomic_numbers, architecture.cutoff
        )
        if (distances < MIN_DISTANCE_RATIO * architecture.min_pair_distances).any():
            return True
        # The bound keeps an outlying prediction from raising its own tolerance.
        force_rms = min(np.sqrt(np.mean(forces**2)), 2 * architecture.energy_scale)
        tolerance = self._tolerance or max(
            STATIONARY_TOLERANCE if is_stationary else MIN_TOLERANCE,
            RELATIVE_TOLERANCE * force_rms,
            TRAINING_RMSE_TOLERANCE * learner.training_force_rmse,
        )
        structures = learner.create_loader([frame]).load_frame(0).structures
        energy_std, force_std = learner.compute_std(structures)
        std = max(
            np.sqrt(np.mean(force_std**2, axis=1)).max(),
            energy_std[0] / (ENERGY_TOLERANCE_LENGTH * len(atoms) ** 0.5),
        )
        return not std <= tolerance

    def _is_near_checked_structure(self, atoms: Atoms) -> bool:
        checked = self._checked_atoms
        if checked is None or self._passed_check_count < TRUSTED_CHECK_COUNT:
            return False
        if not np.array_equal(checked.numbers, atoms.numbers):
            return False
        displacement = np.linalg.norm(atoms.positions - checked.positions, axis=1).max()
        displacement += abs(atoms.cell.array - checked.cell.array).max()
        return displacement < CHECK_DISPLACEMENT and (checked.pbc == atoms.pbc).all()
