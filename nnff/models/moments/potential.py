"""Site energies and their gradients through the backend's kernels, with no autograd."""

from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from nnff.basis.splines import Splines, compute_knots
from nnff.distributed import ProcessGroup
from nnff.graph.atom_graph import AtomGraph, merge_elements, select_by_element
from nnff.models.guard.interface import (
    PAIR_SUM_COUNT,
    ExtrapolationGuard,
    GuardInputs,
    LearnedTerms,
)
from nnff.models.guard.ranges import compute_feature_distances
from nnff.models.moments.descriptor import FIXED_CHANNEL_COUNT
from nnff.models.moments.network import NetworkPass, split_layers
from nnff.models.potential import Potential, SiteTerms

if TYPE_CHECKING:
    from nnff.models.moments.architecture import MomentArchitecture

REPULSION_COMPONENT = -FIXED_CHANNEL_COUNT


class ForwardPass(NamedTuple):
    """Site energies, and their gradients at each stage from the moments on."""

    energies: Tensor  # (center_count,) eV, float64
    extrapolation_scores: Tensor  # (center_count,)
    moments: Tensor  # (center_count, component_count) A
    moment_gradients: Tensor  # (center_count, component_count) ∂E/∂A
    feature_gradients: Tensor  # (center_count, feature_count) ∂E/∂D
    network_passes: list[NetworkPass]  # for each element


class MomentPotential(Potential):
    architecture: "MomentArchitecture"

    @torch.inference_mode(False)  # the Jacobian applies autograd to these constants
    def __init__(
        self,
        architecture: "MomentArchitecture",
        parameters: Tensor,
        guard: ExtrapolationGuard | None,
        process_group: ProcessGroup,
        backend_name: str | None,
    ) -> None:
        super().__init__(architecture, parameters, guard, process_group, backend_name)
        self.descriptor_size = architecture.network.feature_count
        self.descriptor = descriptor = architecture.descriptor
        upload, term_multiple = parameters.new_tensor, self.backend.limits.term_multiple
        basis = pad_to_multiple(upload(descriptor.basis), term_multiple)
        self.basis = Splines(basis, architecture.cutoff)
        self.basis_means = pad_to_multiple(
            upload(descriptor.basis_means), term_multiple
        )
        self.feature_scales = upload(1 / architecture.feature_stds)
        self.feature_shifts = -upload(architecture.feature_means) * self.feature_scales
        self._device_guard = guard.upload_constants(upload) if guard else None
        self._fixed_points = upload(_compute_fixed_splines(architecture, guard))
        self._reference_energies = upload(
            architecture.reference_energies, dtype=torch.float64
        )
        # (trained channel, component): 1 at the component of each scalar channel
        is_scalar = np.diag(descriptor.layout.angular_momenta == 0)
        self._scalar_masks = upload(
            is_scalar[:-FIXED_CHANNEL_COUNT, descriptor.layout.channel_indices]
        )
        self._set_parameters(parameters)

    def with_parameters(self, parameters: Tensor) -> Self:
        potential = super().with_parameters(parameters)
        potential._set_parameters(parameters)
        return potential

    def _set_parameters(self, parameters: Tensor) -> None:
        radial, element_count = self.descriptor.radial, self.architecture.element_count
        radial_parameter_count = sum(radial.get_layer_sizes().values())
        self.radial_parameters = parameters[:radial_parameter_count]
        self.layers = [
            split_layers(network_parameters, self.architecture.network.layer_shapes)
            for network_parameters in self.architecture.get_network_parameters(
                parameters
            )
        ]

        c = radial.compute_coefficients(self.radial_parameters, self.backend.tables).mT
        _, term_count, channel_count = c.shape
        trained_points = self.basis.control_points[..., :term_count] @ c
        control_points = pad_to_multiple(
            torch.cat([trained_points, self._fixed_points], dim=2),
            self.backend.limits.channel_multiple,
        )
        self.splines = Splines(control_points, self.architecture.cutoff)
        basis_means = self.basis_means[..., :term_count].reshape(element_count, 1, -1)
        channel_means = basis_means @ c.reshape(element_count, -1, channel_count)
        self._moment_means = channel_means[:, 0] @ self._scalar_masks

    def compute_moments(self, graph: AtomGraph) -> Tensor:
        layout = self.descriptor.layout
        moments = self.backend.compute_moments(graph, self.splines, layout)
        return moments.sub_(select_by_element(self._moment_means, graph))

    def compute_features(self, moments: Tensor) -> Tensor:
        polynomials = self.descriptor.invariants.feature_polynomials
        return self.backend.evaluate_polynomials(polynomials, moments)

    def compute_descriptors(self, graph: AtomGraph) -> Tensor:
        features = self.compute_features(self.compute_moments(graph))
        return self._standardize_features(features, graph)

    def compute_learned_energies(self, descriptors: Tensor, graph: AtomGraph) -> Tensor:
        element_features = [descriptors[centers] for centers in graph.element_indices]
        return self._run_networks(element_features, graph)[1].energies

    def run_forward_pass(self, graph: AtomGraph, use_guard: bool = True) -> ForwardPass:
        moments = self.compute_moments(graph)
        return self._read_out(graph, moments, self.compute_features(moments), use_guard)

    def _read_out(
        self, graph: AtomGraph, moments: Tensor, features: Tensor, use_guard: bool
    ) -> ForwardPass:
        """The first `features` are those of `moments`, and any others are constant."""
        features = self._standardize_features(features, graph)
        element_features = [features[centers] for centers in graph.element_indices]
        network_passes, terms = self._run_networks(element_features, graph)
        if use_guard and self._device_guard is not None:
            pair_sums = moments[:, -PAIR_SUM_COUNT:]
            terms, scores = self._device_guard.apply_guard(
                GuardInputs(graph, features, element_features, pair_sums),
                terms,
                may_branch=self.backend.allows_value_branches,
            )
        else:
            scores = compute_feature_distances(features)

        gradients, invariants = terms.feature_gradients, self.descriptor.invariants
        gradients *= select_by_element(self.feature_scales, graph)
        moment_gradients = self.backend.evaluate_polynomials(
            invariants.gradient_polynomials,
            moments,
            gradients[:, : invariants.feature_count],
        )
        moment_gradients[:, REPULSION_COMPONENT].fill_(1)  # it is an energy already
        if terms.pair_sum_gradients is not None:
            moment_gradients[:, -PAIR_SUM_COUNT:] = terms.pair_sum_gradients
        references = self._reference_energies.index_select(0, graph.center_species)
        return ForwardPass(
            energies=references + terms.energies + moments[:, REPULSION_COMPONENT],
            extrapolation_scores=scores,
            moments=moments,
            moment_gradients=moment_gradients,
            feature_gradients=gradients,
            network_passes=network_passes,
        )

    def compute_site_terms(self, graph: AtomGraph) -> SiteTerms:
        forward_pass = self.run_forward_pass(graph)
        pair_gradients = self.backend.compute_pair_gradients(
            graph, self.splines, self.descriptor.layout, forward_pass.moment_gradients
        )
        return SiteTerms(
            forward_pass.energies, pair_gradients, forward_pass.extrapolation_scores
        )

    def _standardize_features(self, features: Tensor, graph: AtomGraph) -> Tensor:
        return torch.addcmul(
            select_by_element(self.feature_shifts, graph),
            features,
            select_by_element(self.feature_scales, graph),
        )

    def _run_networks(
        self, element_features: list[Tensor], graph: AtomGraph
    ) -> tuple[list[NetworkPass], LearnedTerms]:
        network, scale = self.architecture.network, self.architecture.energy_scale
        passes = list(map(network.compute_energies, self.layers, element_features))
        energies = merge_elements([each.energies for each in passes], graph)
        gradients = merge_elements([each.input_gradients for each in passes], graph)
        return passes, LearnedTerms(scale * energies, scale * gradients)


def _compute_fixed_splines(
    architecture: "MomentArchitecture", guard: ExtrapolationGuard | None
) -> np.ndarray:
    """Return the (pair_type_count, knot_count, FIXED_CHANNEL_COUNT) control points."""
    points = np.zeros((*architecture.repulsion.shape, FIXED_CHANNEL_COUNT))
    points[..., 0] = architecture.repulsion
    if guard is not None:
        short_range, cutoff = architecture.short_range, architecture.cutoff
        inner_distances = short_range.compute_inner_distances(
            architecture.atomic_numbers, architecture.min_pair_distances, cutoff
        )
        # Like the learned part, they level off where the ZBL repulsion takes over.
        distances = short_range.clamp_distances(compute_knots(cutoff), inner_distances)
        points[:, :-3, 1:] = guard.compute_pair_functions(
            architecture.atomic_numbers, distances[:, :-3], cutoff
        )
    return points


def pad_to_multiple(values: Tensor, multiple: int) -> Tensor:
    return pad(values, (0, -values.shape[-1] % multiple))
