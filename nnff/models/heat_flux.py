"""The virial term of the heat flux, for one layer or two."""

import numpy as np

from nnff.graph.structures import StructureBatch
from nnff.models.messages.potential import MessagePotential
from nnff.models.messages.sweeps import compute_flux_gradients
from nnff.models.potential import Potential
from nnff.models.prediction import compute_site_terms, create_chunks


def compute_virial_heat_flux(
    potential: Potential, structures: StructureBatch, velocities: np.ndarray
) -> np.ndarray:
    """Return (3,) -Σ_ij r_ij (∂E/∂r_ij · v_j + ∂U_i/∂h_j · dh_j/dt).

    U_i is the site energy, r_ij = r_j - r_i, and only a second layer has states h.
    """
    neighbor_velocities = velocities[structures.neighbor_indices]
    flux = np.zeros(3)
    if isinstance(potential, MessagePotential):
        chunks = create_chunks(potential, structures)
        sweeps = potential.run_sweeps(chunks, needs_flux=True)
        terms = sweeps.terms
        pair_velocities = neighbor_velocities - velocities[structures.center_indices]
        for axis in range(3):
            gradients = compute_flux_gradients(potential, chunks, sweeps, axis)
            flux[axis] = -np.vdot(gradients.cpu().numpy(), pair_velocities)
    else:
        terms = compute_site_terms(potential, structures)
    pair_powers = np.vecdot(terms.pair_gradients.cpu().numpy(), neighbor_velocities)
    return flux - pair_powers @ structures.pair_vectors
