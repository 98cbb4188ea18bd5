"""What the sweeps over chunks exchange with other domains, and give the heat flux.

With U_i the site energy, r_ij = r_j - r_i and h_j the states, the virial heat flux is

    J = -Σ_ij r_ij (∂E/∂r_ij · v_j) - Σ_ij r_ij (∂U_i/∂h_j · dh_j/dt)

Component a of the second sum is Σ_k F^a_k · v_k, where F^a are the forces of a reverse
pass through the first layer that starts from Σ_i r_ij^a ∂U_i/∂h_j.
"""

from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

from nnff.graph.graph_chunks import GraphChunks
from nnff.hardware import map_in_parallel
from nnff.models.potential import SiteTerms

if TYPE_CHECKING:
    from nnff.models.messages.potential import MessagePotential


class GhostExchange(Protocol):
    """Links the ghosts of a batch to the centers that they are copies of."""

    def append_ghost_rows(self, center_rows: Tensor, /) -> Tensor:
        """Return a row for each atom: a ghost's is that of its owner."""

    def sum_ghost_rows(self, atom_rows: Tensor, /) -> Tensor:
        """Return a row for each center: its own plus those of its ghosts."""


class Sweeps(NamedTuple):
    terms: SiteTerms
    moments: Tensor  # (center_count, component_count)
    # (center_count, 3 or 0, state_size) Σ_i r_ij ⊗ ∂U_i/∂h_j, if the flux is requested
    flux_state_gradients: Tensor


def weight_state_gradients(pair_vectors: Tensor, state_gradients: Tensor) -> Tensor:
    """Return (message_count, 4, state_size) (1, r_ij) ⊗ ∂U_i/∂h_j."""
    weights = torch.nn.functional.pad(pair_vectors, (1, 0), value=1)
    return weights[:, :, None] * state_gradients[:, None]


def compute_flux_gradients(
    potential: "MessagePotential", chunks: GraphChunks, sweeps: Sweeps, axis: int
) -> Tensor:
    """Return the (pair_count, 3) pair gradients whose forces are F^`axis`."""
    pair_gradients = torch.zeros_like(sweeps.terms.pair_gradients)

    def store_chunk(centers: slice) -> None:
        moments = sweeps.moments[centers]
        pairs = chunks.structures.get_pair_slice(centers)
        pair_gradients[pairs] = potential.reverse_first_layer(
            chunks.get_chunk(centers),
            moments,
            torch.zeros_like(moments),
            sweeps.flux_state_gradients[centers, axis].contiguous(),
        )

    map_in_parallel(store_chunk, chunks.center_slices, potential.device)
    return pair_gradients
