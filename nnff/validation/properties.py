"""All the properties that apply to one structure."""

from dataclasses import dataclass, field, replace

import numpy as np
from ase import Atoms
from ase.calculators.calculator import BaseCalculator

from nnff.validation.cells import standardize_cell
from nnff.validation.defects import (
    FormationEnergy,
    compute_surface_energy,
    compute_vacancy_energy,
    get_low_miller_indices,
)
from nnff.validation.elasticity import (
    EquationOfState,
    compute_elasticity,
    compute_equation_of_state,
)
from nnff.validation.ensemble import Ensemble
from nnff.validation.molecules import MolecularProperties, compute_molecular_properties
from nnff.validation.phonons import Phonons, compute_phonons
from nnff.validation.relaxation import relax_structure

# Above these sizes the finite differences take minutes, and are skipped with a note.
MAX_PRIMITIVE_ATOM_COUNT = 24
MAX_MOLECULE_ATOM_COUNT = 100


@dataclass(frozen=True, repr=False)
class StructureProperties:
    """The properties of a relaxed structure. One that does not apply is None."""

    formula: str
    atoms: Atoms  # relaxed
    is_converged: bool
    energy_per_atom: float  # eV
    volume_per_atom: float | None = None  # Å³
    volume_per_atom_std: float | None = None
    lattice_parameters: np.ndarray | None = None  # a, b, c (Å), α, β, γ; conventional
    bulk_modulus: float | None = None  # GPa
    bulk_modulus_std: float | None = None
    elastic_constants: np.ndarray | None = None  # (6, 6) GPa
    elastic_constants_std: np.ndarray | None = None
    equation_of_state: EquationOfState | None = None
    phonons: Phonons | None = None
    vacancy: FormationEnergy | None = None  # eV; of an element only
    surfaces: dict[str, FormationEnergy] = field(default_factory=dict)  # J/m², by "110"
    molecule: MolecularProperties | None = None
    notes: tuple[str, ...] = ()
    reference: "StructureProperties | None" = None  # from the reference calculator

    def __repr__(self) -> str:
        return f"<StructureProperties of {self.formula}>"


def compute_properties(
    calculator: BaseCalculator, atoms: Atoms, ensemble: Ensemble | None = None
) -> StructureProperties:
    """Relax `atoms`, which is a crystal if all of `pbc` is set, a molecule if none."""
    is_crystal = atoms.pbc.all()
    relaxed, is_converged = relax_structure(
        calculator, atoms, pressure=0 if is_crystal else None, max_force=2e-4
    )
    properties = StructureProperties(
        formula=relaxed.get_chemical_formula(),
        atoms=relaxed.copy(),
        is_converged=is_converged,
        energy_per_atom=relaxed.get_potential_energy() / len(relaxed),
    )
    if is_crystal:
        return _add_crystal_properties(properties, calculator, ensemble)
    if atoms.pbc.any():
        note = "It is a slab or a wire, so it was only relaxed."
    elif len(atoms) > MAX_MOLECULE_ATOM_COUNT:
        note = f"It has over {MAX_MOLECULE_ATOM_COUNT} atoms, so it was only relaxed."
    else:
        molecule = compute_molecular_properties(calculator, properties.atoms, ensemble)
        return replace(properties, molecule=molecule)
    return replace(properties, notes=(note,))


def _add_crystal_properties(
    properties: StructureProperties,
    calculator: BaseCalculator,
    ensemble: Ensemble | None,
) -> StructureProperties:
    crystal = properties.atoms
    primitive = standardize_cell(crystal, primitive=True)
    conventional = standardize_cell(crystal, primitive=False)
    properties = replace(
        properties,
        volume_per_atom=crystal.get_volume() / len(crystal),
        lattice_parameters=conventional.cell.cellpar(),
        equation_of_state=compute_equation_of_state(calculator, crystal, ensemble),
        **vars(compute_elasticity(calculator, crystal, ensemble)),
    )
    if len(primitive) > MAX_PRIMITIVE_ATOM_COUNT:
        note = (
            f"Its primitive cell has {len(primitive)} atoms. Phonons and defects are "
            f"computed for at most {MAX_PRIMITIVE_ATOM_COUNT}."
        )
        return replace(properties, notes=(note,))

    vacancy = None
    if len(set(crystal.numbers)) == 1:  # a compound would need chemical potentials
        vacancy = compute_vacancy_energy(calculator, conventional, ensemble)
    surfaces = {
        "".join(map(str, indices)): compute_surface_energy(
            calculator, conventional, indices, ensemble
        )
        for indices in get_low_miller_indices(conventional)
    }
    phonons = compute_phonons(calculator, primitive, ensemble)
    return replace(properties, phonons=phonons, vacancy=vacancy, surfaces=surfaces)
