"""One structure with its labels, as training and evaluation see it."""

from dataclasses import dataclass, field

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from numpy.typing import ArrayLike

from nnff.data.metadata import Metadata

LABELS = ("energy", "forces", "stress")


@dataclass(frozen=True, eq=False)
class Frame:
    """A structure with its labels. A label that the source lacks is None."""

    numbers: np.ndarray  # (atom_count,) atomic numbers
    positions: np.ndarray  # (atom_count, 3) Å
    cell: np.ndarray  # (3, 3) Å, one lattice vector per row
    pbc: np.ndarray  # (3,) bool
    energy: float | None = None  # eV; the free energy where the source has one
    forces: np.ndarray | None = None  # (atom_count, 3) eV/Å
    stress: np.ndarray | None = None  # (6,) eV/Å³, ASE's sign and Voigt order
    weight: float = 1.0  # multiplies the frame's squared errors
    config_type: str = ""
    source_location: str = ""  # for messages: "train.xyz, frame 12", counted from 0
    metadata: Metadata = field(default_factory=Metadata)  # unused by training

    @property
    def volume(self) -> float:
        return abs(float(np.linalg.det(self.cell)))

    def get_labels(self) -> dict[str, float | np.ndarray]:
        """Return the labels that are present, by name."""
        labels = {name: getattr(self, name) for name in LABELS}
        return {name: value for name, value in labels.items() if value is not None}

    def to_atoms(self) -> Atoms:
        """Return a copy with its metadata, and labels in a `SinglePointCalculator`."""
        atoms = Atoms(self.numbers, self.positions, cell=self.cell, pbc=self.pbc)
        self.metadata.apply_to(atoms)
        if self.weight != 1:
            atoms.info["weight"] = self.weight
        if self.config_type:
            atoms.info["config_type"] = self.config_type
        if labels := self.get_labels():
            atoms.calc = SinglePointCalculator(atoms, **labels)
        return atoms

    def pack_structure(self) -> bytes:
        """Return bytes that are equal exactly when the structures are."""
        atom_count = len(self.numbers)
        return _pack_values(
            atom_count, self.numbers, self.positions, self.cell, self.pbc
        )

    def pack_labels(self) -> bytes:
        """Return the same for the labels, the weight and the `config_type`."""
        labels = self.get_labels()
        values = (labels.get(name, np.nan) for name in LABELS)
        text = self.config_type.encode(errors="replace")
        return _pack_values(*values, self.weight, len(text)) + text


def _pack_values(*values: ArrayLike) -> bytes:
    # Adding zero turns -0.0 into 0.0.
    return (np.concatenate(values, axis=None, dtype="<f8") + 0.0).tobytes()
