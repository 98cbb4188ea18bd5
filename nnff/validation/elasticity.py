"""The equation of state and the elastic constants of a relaxed crystal."""

from dataclasses import dataclass

import numpy as np
from ase import Atoms, units
from ase.calculators.calculator import BaseCalculator
from ase.stress import voigt_6_to_full_3x3_strain

from nnff.validation.cells import scale_structure
from nnff.validation.ensemble import Ensemble, compute_std
from nnff.validation.relaxation import (
    attach_calculator,
    compute_energy,
    relax_structure,
)

STRAIN = 0.005
RELATIVE_VOLUMES = np.linspace(0.88, 1.12, 13)


@dataclass(frozen=True)
class EquationOfState:
    """Uniform scaling of the relaxed crystal."""

    volumes: np.ndarray  # (point_count,) Å³/atom
    energies: np.ndarray  # (point_count,) eV/atom above the relaxed crystal
    energies_std: np.ndarray | None


@dataclass(frozen=True)
class Elasticity:
    """Relaxed-ion values in GPa, along the Cartesian axes, in Voigt order."""

    elastic_constants: np.ndarray  # (6, 6)
    elastic_constants_std: np.ndarray | None
    bulk_modulus: float  # -V dP/dV, which is the Reuss average
    bulk_modulus_std: float | None
    volume_per_atom_std: float | None  # Å³


def compute_equation_of_state(
    calculator: BaseCalculator, crystal: Atoms, ensemble: Ensemble | None = None
) -> EquationOfState:
    cells = [scale_structure(crystal, ratio ** (1 / 3)) for ratio in RELATIVE_VOLUMES]

    def compute_energies(calculator: BaseCalculator) -> np.ndarray:
        energies = np.array([compute_energy(calculator, atoms) for atoms in cells])
        return (energies - compute_energy(calculator, crystal)) / len(crystal)

    return EquationOfState(
        volumes=RELATIVE_VOLUMES * crystal.get_volume() / len(crystal),
        energies=compute_energies(calculator),
        energies_std=compute_std(ensemble, compute_energies),
    )


def compute_elasticity(
    calculator: BaseCalculator, crystal: Atoms, ensemble: Ensemble | None = None
) -> Elasticity:
    """Differentiate the stress by each strain, with the atoms relaxed in the cell."""

    def relax_under_strain(strain: np.ndarray) -> Atoms:
        atoms = crystal.copy()
        deformation = voigt_6_to_full_3x3_strain(strain)
        atoms.set_cell(atoms.cell @ deformation, scale_atoms=True)
        return relax_structure(calculator, atoms, max_force=2e-4).atoms

    strains = STRAIN * np.eye(6)
    stretched = [relax_under_strain(strain) for strain in strains]
    compressed = [relax_under_strain(-strain) for strain in strains]

    def compute_stresses(calculator: BaseCalculator, cells: list[Atoms]) -> np.ndarray:
        stresses = [attach_calculator(cell, calculator).get_stress() for cell in cells]
        return np.array(stresses) / units.GPa

    def compute_constants(calculator: BaseCalculator) -> np.ndarray:
        differences = compute_stresses(calculator, stretched)
        differences -= compute_stresses(calculator, compressed)
        return (differences + differences.T) / (4 * STRAIN)

    def compute_bulk_modulus(calculator: BaseCalculator) -> float:
        compliances = np.linalg.pinv(compute_constants(calculator))
        return float(1 / compliances[:3, :3].sum())

    bulk_modulus = compute_bulk_modulus(calculator)

    def compute_volume_change(calculator: BaseCalculator) -> float:
        pressure = -compute_stresses(calculator, [crystal])[0, :3].mean()
        return crystal.get_volume() / len(crystal) * pressure / bulk_modulus

    return Elasticity(
        elastic_constants=compute_constants(calculator),
        elastic_constants_std=compute_std(ensemble, compute_constants),
        bulk_modulus=bulk_modulus,
        bulk_modulus_std=compute_std(ensemble, compute_bulk_modulus),
        volume_per_atom_std=compute_std(ensemble, compute_volume_change),
    )
