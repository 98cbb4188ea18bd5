"""A reference calculator that records its calls, and fails on request."""

import numpy as np
from ase.calculators.emt import EMT

TINY_MODEL = {"cutoff": 4.0, "channels": (3, 2, 1), "level": 8, "hidden": (2,)}


class RecordingEMT(EMT):
    def __init__(self, faults=None):
        """`faults` maps the index of a call to an exception, "nan" or "unconverged"."""
        super().__init__()
        self.faults, self.structures = faults or {}, []

    def calculate(self, atoms, properties, system_changes):
        fault = self.faults.get(len(self.structures))
        self.structures.append(atoms.copy())
        if isinstance(fault, BaseException):
            raise fault
        super().calculate(atoms, properties, system_changes)
        self.converged = fault != "unconverged"
        if fault == "nan":
            self.results["forces"] = np.full((len(atoms), 3), np.nan)
