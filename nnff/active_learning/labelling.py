"""Calls of the reference calculator, whose results are on disk before they are used."""

import warnings
from contextlib import suppress
from dataclasses import replace

from ase import Atoms
from ase.calculators.calculator import BaseCalculator, PropertyNotImplementedError
from ase.calculators.singlepoint import SinglePointCalculator

from nnff.active_learning.directory import LearningDirectory
from nnff.data.frames import Frame
from nnff.data.metadata import copy_plain_values
from nnff.data.reading import read_frames
from nnff.errors import InputError

MAX_CONSECUTIVE_FAILURES = 3
MAX_REASON_LENGTH = 500
# Parameters of ASE calculators that do not affect the results.
RUNTIME_PARAMETERS = {"command", "directory", "label", "txt", "verbosity"}


class Labeller:
    def __init__(self, reference: BaseCalculator, directory: LearningDirectory) -> None:
        self._reference = reference
        self.description = describe_reference(reference)
        self.call_count = 0
        self.last_failure = ""
        self._directory = directory
        self._consecutive_failure_count = 0

    def label_structure(self, atoms: Atoms) -> Frame | None:
        """Return the stored label, or compute and store it. None means a failure."""
        directory, frame = self._directory, convert_to_frame(atoms)
        if (label := directory.find_label(frame)) is not None:
            return label
        self.call_count += 1
        try:
            label = self._call_reference(atoms)
        except Exception as error:  # a calculator may raise any class
            self._record_failure(frame, error)
            return None
        location = f"{directory.labels_path}, frame {len(directory.labels)}"
        directory.append_labels([replace(label, source_location=location)])
        self._consecutive_failure_count = 0
        return directory.labels[-1]

    def _call_reference(self, atoms: Atoms) -> Frame:
        reference, argument, labelled = self._reference, atoms.copy(), atoms.copy()
        argument.calc = reference
        results = {}
        # A code that computes only what is requested gets the most costly label first.
        if atoms.pbc.all():
            with suppress(PropertyNotImplementedError):
                results["stress"] = argument.get_stress(apply_constraint=False)
        results["forces"] = argument.get_forces(apply_constraint=False)
        results["energy"] = argument.get_potential_energy(apply_constraint=False)
        reported = getattr(reference, "results", {})
        # With smearing, the forces are the derivatives of the free energy.
        results["energy"] = reported.get("free_energy", results["energy"])
        for flag in getattr(reference, "converged", None), reported.get("converged"):
            if flag is not None and not flag:
                raise RuntimeError("the calculation did not converge")
        labelled.calc = SinglePointCalculator(labelled, **results)
        label = read_frames(labelled)[0]  # refuses values that are not finite
        if label.energy is None or label.forces is None:
            raise RuntimeError("the energy or the forces are not finite")
        return label

    def _record_failure(self, frame: Frame, error: Exception) -> None:
        text = f"{type(error).__name__}: {error}"
        self.last_failure = " ".join(text.split())[:MAX_REASON_LENGTH]
        info = {**frame.metadata.info, "failure": self.last_failure}
        directory = self._directory
        directory.append_failure(
            replace(frame, metadata=replace(frame.metadata, info=info))
        )
        self._consecutive_failure_count += 1
        if self._consecutive_failure_count >= MAX_CONSECUTIVE_FAILURES:
            raise InputError(
                f"The reference calculator failed {self._consecutive_failure_count} "
                f"times in a row, last with {self.last_failure}. The structures are in "
                f"{directory.failures_path}, and all labels are kept. Correct the "
                "calculator, then resume."
            ) from error
        warnings.warn(
            f"The reference calculator failed with {self.last_failure}. The structure "
            f"is skipped, and kept in {directory.failures_path}.",
            stacklevel=2,
        )


def describe_reference(reference: BaseCalculator) -> str:
    parameters = copy_plain_values(getattr(reference, "parameters", None) or {})
    names = sorted(parameters.keys() - RUNTIME_PARAMETERS)
    arguments = ", ".join(f"{name}={parameters[name]!r}" for name in names)
    return f"{type(reference).__name__}({arguments})"


def convert_to_frame(atoms: Atoms) -> Frame:
    """Return the structure with its moments, charges and constraints, but no labels."""
    return remove_labels(read_frames(atoms.copy(), labelled=False)[0])


def remove_labels(frame: Frame) -> Frame:
    return replace(frame, energy=None, forces=None, stress=None, weight=1.0)
