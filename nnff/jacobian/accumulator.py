"""The derivatives of seeds with respect to the parameters of a `MomentPotential`.

docs/development.md derives them.
"""

import torch
from torch import Tensor

from nnff.backends.protocol import LayerTangents
from nnff.graph.atom_graph import AtomGraph
from nnff.graph.seeds import ElementSeeds, JacobianSeeds, Segments
from nnff.models.moments.architecture import get_network_layer_name
from nnff.models.moments.potential import ForwardPass, MomentPotential


class JacobianAccumulator:
    """Sums the derivatives of seeds into `rows` (row_count, parameter_count).

    Each seed takes one forward pass to its site energy and one reverse pass to the
    moments, so the cost is linear in the atom count.
    """

    def __init__(self, potential: MomentPotential, rows: Tensor) -> None:
        self._potential, self._rows = potential, rows.zero_()
        self._coefficient_rows = rows.new_zeros(
            len(rows), *get_coefficient_row_shape(potential)
        )

    def add_seeds(self, graph: AtomGraph, seeds: JacobianSeeds) -> None:
        """The centers of `graph` are sorted by element."""
        potential, backend = self._potential, self._potential.backend
        layout = potential.descriptor.layout
        linearization = potential.architecture.linearization
        forward_pass = potential.run_forward_pass(graph, use_guard=False)
        entries = self._compute_entries(graph, forward_pass)
        pair_terms = backend.compute_pair_terms(graph, potential.splines, layout.max_l)

        moment_tangents = backend.compute_moment_tangents(
            graph, pair_terms, layout, seeds
        )
        input_tangents = backend.multiply_sparse(
            linearization.forward_pattern, entries, seeds.by_center, moment_tangents
        )
        first_layer_tangents = [
            self._add_network_rows(
                element_seeds,
                forward_pass,
                input_tangents[element_seeds.seed_slice],
                seeds.energy_coefficients[element_seeds.seed_slice],
            )
            for element_seeds in seeds.by_element
        ]
        moment_gradient_tangents = backend.multiply_sparse(
            linearization.reverse_pattern,
            entries,
            seeds.by_center,
            moment_tangents,
            torch.cat(first_layer_tangents),
        )
        backend.add_radial_rows(
            self._coefficient_rows,
            graph,
            potential.basis,
            potential.basis_means,
            pair_terms.angular,
            potential.descriptor.trained_layout,
            seeds,
            forward_pass.moment_gradients,
            moment_gradient_tangents,
        )

    def finalize_rows(self) -> None:
        """Apply the chain rule from the radial coefficients to their parameters."""
        potential, radial = self._potential, self._potential.descriptor.radial
        parameters = potential.radial_parameters
        self._rows[:, : len(parameters)] = radial.backpropagate_rows(
            parameters,
            self._coefficient_rows[..., : radial.coefficient_shape[2]],
            potential.backend.tables,
        )

    def _compute_entries(self, graph: AtomGraph, forward_pass: ForwardPass) -> Tensor:
        """Return each center's entries, as `Linearization` describes them."""
        potential, backend = self._potential, self._potential.backend
        linearization, species = (
            potential.architecture.linearization,
            graph.center_species,
        )
        scales = potential.feature_scales.index_select(0, species)
        entries = backend.evaluate_polynomials(
            linearization.entry_polynomials,
            forward_pass.moments,
            torch.cat([forward_pass.feature_gradients, scales], dim=1),
        )
        W = torch.stack([layers[0][0] for layers in potential.layers])
        Z = backend.multiply_sparse(
            linearization.projection_pattern,
            entries,
            Segments.create_uniform(graph.center_count, W.shape[1], W.device),
            W.index_select(0, species).flatten(0, 1),
        )
        return torch.cat([entries, Z.reshape(graph.center_count, -1)], dim=1)

    def _add_network_rows(
        self,
        seeds: ElementSeeds,
        forward_pass: ForwardPass,
        input_tangents: Tensor,
        energy_coefficients: Tensor,
    ) -> Tensor:
        """Add the derivatives for one element's network, and return its d(∂E/∂z).

        `input_tangents` is (dx, dz) of the first layer.
        """
        potential, architecture = self._potential, self._potential.architecture
        network, energy_scale = architecture.network, architecture.energy_scale
        network_pass = forward_pass.network_passes[seeds.element]
        dx, dg = network.compute_tangents(
            potential.layers[seeds.element],
            network_pass,
            seeds.center_indices,
            dx=input_tangents,
            dz=input_tangents[:, network.feature_count :],
            energy_coefficients=energy_coefficients,
        )
        dg = [energy_scale * tangents for tangents in dg]
        for layer, x in enumerate(network_pass.layer_inputs):
            name = get_network_layer_name(seeds.element, layer)
            g = energy_scale * network_pass.preactivation_gradients[layer]
            potential.backend.add_layer_rows(
                self._rows,
                architecture.parameter_slices[name].start,
                seeds,
                LayerTangents(x, g, dx[layer], dg[layer]),
            )
        return dg[0]


def get_coefficient_row_shape(potential: MomentPotential) -> tuple[int, int, int]:
    """Return the shape of one row of derivatives by the padded radial coefficients."""
    pair_type_count, _, term_count = potential.basis.control_points.shape
    return pair_type_count, len(potential.descriptor.angular_momenta), term_count
