"""Local minimization of the energy or the enthalpy."""

from typing import NamedTuple

from ase import Atoms, units
from ase.calculators.calculator import BaseCalculator
from ase.filters import UnitCellFilter
from ase.optimize import BFGS, LBFGS

MAX_BFGS_ATOM_COUNT = 32  # BFGS needs fewer steps than L-BFGS, but each is cubic


class Relaxation(NamedTuple):
    atoms: Atoms  # a copy, with the calculator attached
    is_converged: bool


def attach_calculator(atoms: Atoms, calculator: BaseCalculator) -> Atoms:
    """Return a copy of `atoms` that uses `calculator`."""
    atoms = atoms.copy()
    atoms.calc = calculator
    return atoms


def compute_energy(calculator: BaseCalculator, atoms: Atoms) -> float:
    return float(attach_calculator(atoms, calculator).get_potential_energy())


def relax_structure(
    calculator: BaseCalculator,
    atoms: Atoms,
    *,
    pressure: float | None = None,
    max_force: float = 1e-3,
    max_step_count: int = 400,
) -> Relaxation:
    """Relax the positions and, if a `pressure` (GPa) is given, the cell too."""
    atoms = attach_calculator(atoms, calculator)
    target: Atoms | UnitCellFilter = atoms
    if pressure is not None:
        # The default factor allows strains of 20% a step in a one-atom cell.
        cell_factor = 2 * atoms.get_volume() ** (1 / 3) * len(atoms) ** (1 / 6)
        target = UnitCellFilter(
            atoms, cell_factor=cell_factor, scalar_pressure=pressure * units.GPa
        )
    optimizer_class = BFGS if len(atoms) <= MAX_BFGS_ATOM_COUNT else LBFGS
    optimizer = optimizer_class(target, logfile=None)  # type: ignore[arg-type]
    is_converged = optimizer.run(fmax=max_force, steps=max_step_count)
    return Relaxation(atoms, bool(is_converged))
