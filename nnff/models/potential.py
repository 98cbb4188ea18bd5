"""A potential: an architecture and its parameters, on one device."""

import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, Self

import torch
from torch import Tensor

from nnff.backends import create_backend
from nnff.distributed import ProcessGroup
from nnff.graph.atom_graph import AtomGraph
from nnff.graph.graph_chunks import GraphChunks
from nnff.hardware import map_in_parallel
from nnff.models.guard import ExtrapolationGuard

if TYPE_CHECKING:
    from nnff.models.architecture import Architecture


class SiteTerms(NamedTuple):
    energies: Tensor  # (center_count,) eV, float64
    pair_gradients: Tensor  # (pair_count, 3) ∂E/∂pair_vector, eV/Å
    extrapolation_scores: Tensor  # (center_count,)


class Potential:
    """Evaluates any architecture by autograd. A subclass may use kernels instead.

    The device and precision are those of `parameters`. Training uses no `guard`, and
    `process_group` divides the atoms among its processes.
    """

    descriptor_size = 0  # if positive, it implements the two methods on descriptors

    def __init__(
        self,
        architecture: "Architecture",
        parameters: Tensor,
        guard: ExtrapolationGuard | None,
        process_group: ProcessGroup,
        backend_name: str | None,
    ) -> None:
        self.architecture, self.parameters = architecture, parameters
        self.guard, self.process_group = guard, process_group
        self.device, self.dtype = parameters.device, parameters.dtype
        self.backend = create_backend(self.device, self.dtype, backend_name)

    @property
    def supports_chunks(self) -> bool:
        """A chunk lacks its neighbors' pairs, which a longer range depends on."""
        return self.architecture.interaction_range <= self.architecture.cutoff

    def with_parameters(self, parameters: Tensor) -> Self:
        """Return a potential that shares this one's backend and constants."""
        potential = copy.copy(self)
        potential.parameters = parameters
        return potential

    def compute_descriptors(self, graph: AtomGraph) -> Tensor:
        """Return (center_count, feature_count) standardized invariants."""
        raise NotImplementedError

    def iterate_descriptors(
        self, chunks: GraphChunks
    ) -> Iterator[tuple[slice, AtomGraph, Tensor]]:
        for centers in chunks.center_slices:
            chunk = chunks.get_chunk(centers)
            yield centers, chunk, self.compute_descriptors(chunk)

    def compute_learned_energies(self, descriptors: Tensor, graph: AtomGraph) -> Tensor:
        """Return site energies in eV, without references, repulsion or guard."""
        raise NotImplementedError

    def compute_site_terms(self, graph: AtomGraph) -> SiteTerms:
        with torch.inference_mode(False), torch.enable_grad():
            graph = graph.with_differentiable_vectors()
            energies = self.architecture.compute_site_energies(self.parameters, graph)
            (gradients,) = torch.autograd.grad(energies.sum(), graph.pair_vectors)
        return SiteTerms(
            energies.detach(), gradients, gradients.new_zeros(len(energies))
        )

    def compute_chunked_terms(self, chunks: GraphChunks) -> SiteTerms:
        """The terms of other processes' centers are zero."""
        terms = self._create_zero_terms(chunks.graph)

        def store_chunk(centers: slice) -> None:
            chunk_terms = self.compute_site_terms(chunks.get_chunk(centers))
            terms.energies[centers] = chunk_terms.energies
            pairs = chunks.structures.get_pair_slice(centers)
            terms.pair_gradients[pairs] = chunk_terms.pair_gradients
            terms.extrapolation_scores[centers] = chunk_terms.extrapolation_scores

        map_in_parallel(store_chunk, chunks.center_slices, self.device)
        return terms

    def _create_zero_terms(self, graph: AtomGraph) -> SiteTerms:
        zeros = self.parameters.new_zeros
        return SiteTerms(
            energies=zeros(graph.center_count, dtype=torch.float64),
            pair_gradients=zeros(graph.pair_count, 3),
            extrapolation_scores=zeros(graph.center_count),
        )
