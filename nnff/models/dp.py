"""The deep-potential-style family (se_e2_a), with no limit on the neighbor count.

A = Σ_j embed(s_j) ⊗ s_j (1, u_j) / N_c        D = A A[:axis]ᵀ
"""

from dataclasses import dataclass

import numpy as np
from numpy.polynomial.chebyshev import chebpts1, chebvander

from nnff.basis.invariants import Product
from nnff.basis.splines import compute_knots, compute_smoothstep
from nnff.errors import InputError
from nnff.models.architecture import Architecture
from nnff.models.family import GaussianPrior, ModelCounts, ModelSize
from nnff.models.moments.descriptor import Descriptor
from nnff.models.moments.family import SHORT_RANGE_MODEL, MomentFamily
from nnff.models.moments.network import (
    LayerShape,
    Network,
    count_layer_parameters,
    get_layer_shapes,
)
from nnff.models.moments.radial import RadialEmbedding
from nnff.models.statistics import DatasetStatistics


@dataclass(frozen=True, kw_only=True)
class DeepPotentialFamily(MomentFamily):
    name = "dp"
    reduced_sizes = (
        {"embedding": (2, 4), "axis": 2, "hidden": (4,)},
        {"embedding": (4, 8), "axis": 2, "hidden": (6, 6)},
    )
    sizes = (
        {"embedding": (6, 12), "axis": 4, "hidden": (16, 16)},
        {"embedding": (8, 16), "axis": 4, "hidden": (24, 24)},
        {"embedding": (12, 24), "axis": 5, "hidden": (32, 32)},
    )

    parameter_count_factor: float = 2.4
    atoms_per_parameter: float = 70
    adam_learning_rate: float = 0.02
    bpm_learning_rate: float = 1.5e-3

    switch_start: float = 0.5  # r_s, Å
    term_count: int = 16  # of the polynomial in s that interpolates the embedding
    min_pair_density: float = 1e-3  # at each knot, so that unseen pairs have statistics
    min_relative_input_std: float = 0.1  # of s, relative to its maximum

    # Initial weights have a std of scale / √input_count, and priors std / √input_count.
    embedding_weight_scale: float = 1
    embedding_bias_scale: float = 1
    embedding_std: float = 1.6
    network_weight_scale: float = 0.5
    hidden_bias_scale: float = 0.3
    hidden_std: float = 3
    output_std: float = 6

    def count_parameters(self, element_count: int, size: ModelSize) -> ModelCounts:
        network = _create_network(size)
        shapes = get_layer_shapes((1, *size["embedding"])) + network.layer_shapes
        return ModelCounts(
            element_count * sum(count_layer_parameters(shapes)), network.feature_count
        )

    def initialize_model(
        self, statistics: DatasetStatistics, size: ModelSize, rng: np.random.Generator
    ) -> tuple[Architecture, GaussianPrior]:
        element_count = statistics.element_count
        width, axis = size["embedding"][-1], size["axis"]
        if axis > width:
            raise InputError(
                f"--axis is {axis}, but can be at most the embedding's last width, "
                f"{width}."
            )
        radial, basis = self._build_embedding(statistics, tuple(size["embedding"]))
        products = [
            Product(i * axis + j, l, a=l * width + i, c=l * width + j)
            for i, j, l in np.ndindex(width, axis, 2)
        ]
        descriptor = Descriptor(
            basis=basis,
            basis_means=np.zeros((element_count, element_count, self.term_count)),
            radial=radial,
            angular_momenta=np.arange(2).repeat(width),
            products=np.array(products),
        )
        network = _create_network(size)
        prior = self._build_prior(element_count, radial, network, rng)
        return self.build_architecture(statistics, descriptor, network, prior), prior

    def _build_embedding(
        self, statistics: DatasetStatistics, widths: tuple[int, ...]
    ) -> tuple[RadialEmbedding, np.ndarray]:
        """Return the embedding, and the polynomial basis in s that represents it."""
        cutoff, element_count = statistics.cutoff, statistics.element_count
        r = SHORT_RANGE_MODEL.clamp_distances(
            compute_knots(cutoff), self.compute_inner_distances(statistics)
        )
        t = (r - self.switch_start) / (cutoff - self.switch_start)
        s = (1 - compute_smoothstep(t)) / r
        s[:, -3:] = 0
        max_s = s[:, :1]
        densities = statistics.compute_pair_densities() + self.min_pair_density
        # The statistics weight each pair by s, as the descriptor does.
        mean = np.average(s, axis=1, weights=densities * s, keepdims=True)
        variance = np.average((s - mean) ** 2, 1, densities * s, keepdims=True)
        std = np.hypot(np.sqrt(variance), self.min_relative_input_std * max_s)
        # N_c brings the moments to a magnitude near 1.
        N_c = np.sqrt((densities * s**2).sum(axis=1, keepdims=True) * element_count)
        chebyshev_nodes = chebpts1(self.term_count)
        nodes = (max_s * (chebyshev_nodes + 1) / 2 - mean) / std
        by_pair = element_count, element_count, -1
        radial = RadialEmbedding(
            widths=widths,
            scaling=np.hstack([mean, std, N_c]).reshape(by_pair),
            nodes=nodes.reshape(by_pair),
            interpolation=np.linalg.inv(
                chebvander(chebyshev_nodes, self.term_count - 1)
            ),
        )
        polynomials = chebvander(2 * s / max_s - 1, self.term_count - 1)
        return radial, polynomials * (s / N_c)[..., None]

    def _build_prior(
        self,
        element_count: int,
        radial: RadialEmbedding,
        network: Network,
        rng: np.random.Generator,
    ) -> GaussianPrior:
        def draw_layer(
            shape: LayerShape, weight_scale: float, bias_scale: float, std: float
        ) -> GaussianPrior:
            output_count, input_count = shape
            unit = input_count**-0.5
            weights = rng.normal(size=shape) * weight_scale * unit
            biases = rng.normal(size=output_count) * bias_scale
            return GaussianPrior.concatenate(
                GaussianPrior.create(weights, std * unit),
                GaussianPrior.create(biases, std),
            )

        embedding = self.embedding_weight_scale, self.embedding_bias_scale
        hidden = self.network_weight_scale, self.hidden_bias_scale
        *hidden_shapes, output_shape = network.layer_shapes
        layers = [
            draw_layer(shape, *embedding, self.embedding_std)
            for shape in radial.layer_shapes * element_count
        ]
        for _ in range(element_count):
            layers += [draw_layer(s, *hidden, self.hidden_std) for s in hidden_shapes]
            layers.append(
                draw_layer(output_shape, self.network_weight_scale, 0, self.output_std)
            )
        return GaussianPrior.concatenate(*layers)


def _create_network(size: ModelSize) -> Network:
    feature_count = size["embedding"][-1] * size["axis"]
    return Network(feature_count, tuple(size["hidden"]), "tanh", has_linear_unit=False)
