"""Short, hot dynamics at constant energy."""

import numpy as np
from ase import Atoms, units
from ase.calculators.calculator import BaseCalculator
from ase.md.verlet import VelocityVerlet

from nnff.validation.criteria import Check, Failure, PhysicalBounds
from nnff.validation.relaxation import attach_calculator

MIN_ATOM_COUNT = 32  # a periodic cell is repeated to this size
STEP_COUNT = 1_000
STEPS_PER_INSPECTION = 20
MAX_ENERGY_DRIFT = 0.1  # as a fraction of the initial kinetic energy


def check_dynamics(
    calculator: BaseCalculator,
    structures: list[Atoms],
    bounds: PhysicalBounds,
    temperature: float,
    rng: np.random.Generator,
) -> Check:
    """Fail on a collapse, an energy below the bound, or a drift of the total energy.

    `structures` should be near a minimum, so that they settle at `temperature` (K).
    """
    failures, name = [], "hot dynamics"
    for structure in structures:
        atoms = attach_calculator(repeat_small_cell(structure), calculator)
        # Half of the kinetic energy will go into the potential energy.
        variances = atoms.get_masses() * units.kB * 2 * temperature
        atoms.set_momenta(rng.normal(size=(len(atoms), 3)) * variances[:, None] ** 0.5)
        if reason := _run_until_failure(atoms, bounds):
            description = f"{atoms.get_chemical_formula()} at {temperature:.0f} K"
            failures.append(Failure(name, f"{description}: {reason}", atoms.copy()))
    return Check(name, len(structures), tuple(failures))


def repeat_small_cell(atoms: Atoms, min_atom_count: int = MIN_ATOM_COUNT) -> Atoms:
    repeats = np.ones(3, dtype=int)
    while atoms.pbc.any() and len(atoms) * repeats.prod() < min_atom_count:
        lengths = np.where(atoms.pbc, repeats * atoms.cell.lengths(), np.inf)
        repeats[lengths.argmin()] += 1
    return atoms * tuple(repeats)


def _run_until_failure(atoms: Atoms, bounds: PhysicalBounds) -> str:
    """Advance `atoms`, and return the reason for stopping early, if any."""
    timestep = 0.5 if 1 in atoms.numbers else 1.0  # fs
    dynamics = VelocityVerlet(atoms, timestep * units.fs)
    initial_energy = atoms.get_total_energy()
    max_drift = MAX_ENERGY_DRIFT * atoms.get_kinetic_energy()
    for step_index in range(1, STEP_COUNT + 1):
        dynamics.step()
        drift = atoms.get_total_energy() - initial_energy
        reason = ""
        if abs(drift) > max_drift:  # before the atoms fly apart
            reason = f"the total energy changed by {drift / len(atoms):.3f} eV/atom"
        elif step_index % STEPS_PER_INSPECTION == 0:
            reason = bounds.diagnose_structure(atoms)
        if reason:
            return f"after {step_index * timestep:g} fs {reason}"
    return ""
