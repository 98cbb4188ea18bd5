"""Reject the LAMMPS setups that would give wrong results without an error."""

import numpy as np

from nnff.errors import InputError
from nnff.export.lammps_pair.c_library import LammpsLibrary
from nnff.export.lammps_pair.cpp_binding import PairBinding
from nnff.export.lammps_types import identify_elements_by_mass

SCORE_FIX_ID = "nnff_score"
FLUX_FIX_ID = "nnff_virial"
FIX_FIELDS = {SCORE_FIX_ID: "x", FLUX_FIX_ID: "x y z x y z x y z"}


def check_element_order(
    library: LammpsLibrary, species: np.ndarray, model_elements: list[str]
) -> None:
    """Reject `pair_coeff` names that are a permutation of those that the masses give.

    Any other mismatch can be deliberate: an isotope, or an alchemical change.
    """
    masses = library.instance.extract_atom("mass")
    if masses is None:  # the atom style has per-atom masses
        return
    type_count = library.instance.extract_global("ntypes")
    by_mass = identify_elements_by_mass(masses[1 : type_count + 1], model_elements)
    types = library.get_atom_array("type", len(species))
    present_types, atom_indices = np.unique(types, return_index=True)
    local_assignments = [
        (int(atom_type), model_elements[species[index]])
        for atom_type, index in zip(present_types, atom_indices, strict=True)
        if species[index] >= 0  # -1 is NULL, a type of another hybrid sub-style
    ]
    mismatches = {
        atom_type: element
        for atom_type, element in sorted(library.all_gather(local_assignments))
        if by_mass[atom_type - 1] != element
    }
    mass_elements = {by_mass[atom_type - 1] for atom_type in mismatches}
    if mismatches and mass_elements == set(mismatches.values()):
        atom_type, element = next(iter(mismatches.items()))
        raise InputError(
            f"pair_coeff names atom type {atom_type} {element}, but its mass is that "
            f"of {by_mass[atom_type - 1]}. List the elements in the order of the types."
        )


def check_special_bonds(library: LammpsLibrary, center_indices: np.ndarray) -> None:
    """LAMMPS omits bonded pairs from the neighbor list if both their weights are 0."""
    instance = library.instance
    if instance.extract_atom("nspecial") is None:  # the atom style has no bonds
        return
    if instance.extract_global("kspace_style") not in (None, "none"):
        return  # long-range solvers keep all pairs
    weights = [instance.extract_global(name) for name in ("special_lj", "special_coul")]
    is_omitted = ~np.any(weights, axis=0)[1:]  # 1-2, 1-3 and 1-4 neighbors
    cumulative_counts = library.get_atom_array("nspecial", center_indices.max() + 1, 3)
    counts = np.diff(cumulative_counts[center_indices], prepend=0)
    if counts[:, is_omitted].any():
        raise InputError(
            "special_bonds removes bonded atoms from the neighbor list, but the model "
            "needs every neighbor. Use special_bonds lj/coul 1 1 1."
        )


def check_output_fixes(library: LammpsLibrary) -> None:
    for fix_id, fields in FIX_FIELDS.items():
        if not library.instance.has_id("fix", fix_id):
            continue
        if library.get_fix_column_count(fix_id) != len(fields.split()):
            raise InputError(
                f"nnff writes to fix {fix_id}, which has the wrong number of columns. "
                f"Define it as: fix {fix_id} all store/state 0 {fields}"
            )
    pair_style = library.instance.extract_global("pair_style")
    if pair_style != "mliap" and library.instance.has_id("fix", FLUX_FIX_ID):
        raise InputError(
            f"fix {FLUX_FIX_ID} would omit the heat flux of the other sub-styles of "
            f"pair_style {pair_style}. Use pair_style mliap alone."
        )


def check_heat_flux_compute(binding: PairBinding) -> None:
    if binding.has_heat_flux_compute:
        raise InputError(
            "compute heat/flux with stress/atom is wrong for a many-body potential. "
            f"Use fix {FLUX_FIX_ID} instead: see Heat flux in nnff's docs/lammps.md."
        )
