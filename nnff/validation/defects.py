"""Formation energies of a vacancy and of low-index surfaces."""

from dataclasses import dataclass

import numpy as np
from ase import Atoms, units
from ase.build import surface
from ase.calculators.calculator import BaseCalculator

from nnff.validation.cells import get_repeats
from nnff.validation.ensemble import Ensemble, compute_std
from nnff.validation.relaxation import compute_energy, relax_structure

MIN_SUPERCELL_HEIGHT = 10.0  # Å
MIN_SLAB_THICKNESS = 16.0  # Å
VACUUM = 10.0  # Å on each side of a slab
MAX_FORCE = 5e-3  # eV/Å
JOULE_PER_SQUARE_METER = units.J / units.m**2

MillerIndices = tuple[int, int, int]


@dataclass(frozen=True)
class FormationEnergy:
    energy: float  # eV for a vacancy, J/m² for a surface
    energy_std: float | None
    atom_count: int
    is_converged: bool


def compute_vacancy_energy(
    calculator: BaseCalculator, crystal: Atoms, ensemble: Ensemble | None = None
) -> FormationEnergy:
    """Remove the first atom from a supercell of an element, at constant volume."""
    supercell = crystal * tuple(get_repeats(crystal, MIN_SUPERCELL_HEIGHT))
    del supercell[0]
    return _compute_formation_energy(calculator, supercell, crystal, 1.0, ensemble)


def compute_surface_energy(
    calculator: BaseCalculator,
    crystal: Atoms,
    miller_indices: MillerIndices,
    ensemble: Ensemble | None = None,
) -> FormationEnergy:
    """Relax, with no reconstruction, the stoichiometric slab that cleaves most easily.

    `miller_indices` refer to the cell of `crystal`.
    """
    slabs = _create_slabs(crystal, miller_indices)
    slab = min(slabs, key=lambda slab: compute_energy(calculator, slab))
    unit = 2 * slab.cell.area(2) * JOULE_PER_SQUARE_METER
    return _compute_formation_energy(calculator, slab, crystal, unit, ensemble)


def get_low_miller_indices(conventional: Atoms) -> list[MillerIndices]:
    lengths, angles = np.split(conventional.cell.cellpar(), 2)
    if np.allclose(lengths, lengths[0]) and np.allclose(angles, 90):
        return [(1, 0, 0), (1, 1, 0), (1, 1, 1)]
    return [(0, 0, 1), (1, 0, 0), (1, 1, 0)]


def _create_slabs(crystal: Atoms, miller_indices: MillerIndices) -> list[Atoms]:
    """Return one slab for each gap between the atomic layers of one period."""
    normal = np.array(miller_indices) @ crystal.cell.reciprocal()
    spacing = 1 / np.linalg.norm(normal)
    heights = np.unique(np.round(crystal.positions @ normal, 3) % 1)  # in periods
    gaps = np.diff(heights, append=heights[0] + 1)
    layer_count = int(np.ceil(MIN_SLAB_THICKNESS / spacing))
    slabs = []
    for cut_height in (heights + gaps / 2)[gaps > 0.01]:
        shifted = crystal.copy()
        shifted.positions -= cut_height * spacing**2 * normal
        slab = surface(shifted, miller_indices, layer_count, vacuum=VACUUM)
        slab.pbc = True  # for plane-wave reference calculators
        slabs.append(slab)
    return slabs


def _compute_formation_energy(
    calculator: BaseCalculator,
    defective: Atoms,
    crystal: Atoms,
    unit: float,
    ensemble: Ensemble | None,
) -> FormationEnergy:
    relaxed, is_converged = relax_structure(calculator, defective, max_force=MAX_FORCE)

    def compute_excess(calculator: BaseCalculator) -> float:
        bulk_energy = compute_energy(calculator, crystal) * len(relaxed) / len(crystal)
        return (compute_energy(calculator, relaxed) - bulk_energy) / unit

    return FormationEnergy(
        energy=compute_excess(calculator),
        energy_std=compute_std(ensemble, compute_excess),
        atom_count=len(relaxed),
        is_converged=is_converged,
    )
