"""`mtp` with two layers: its sizes, its initialization and its prior."""

from dataclasses import dataclass, fields
from functools import cache
from typing import ClassVar

import numpy as np
import torch

from nnff.basis.splines import compute_knots
from nnff.models.architecture import Architecture
from nnff.models.family import GaussianPrior, ModelCounts, ModelSize
from nnff.models.messages.architecture import MessageArchitecture, MessageLayer
from nnff.models.messages.design import LayerDesign, design_layer
from nnff.models.messages.radial import evaluate_message_basis
from nnff.models.moments.architecture import MomentArchitecture
from nnff.models.moments.network import count_layer_parameters
from nnff.models.mtp import MomentTensorFamily, count_factors, create_network
from nnff.models.prediction import get_batch_graph
from nnff.models.statistics import DatasetStatistics


@dataclass(frozen=True, kw_only=True)
class TwoLayerFamily(MomentTensorFamily):
    """In a size, `channels[0]` is also the width of the second layer."""

    layer_count = 2
    reduced_sizes = (
        {"channels": (2, 2, 1), "level": 0, "hidden": (1,)},
        {"channels": (3, 2, 2), "level": 0, "hidden": (1,)},
    )
    sizes: ClassVar[tuple[ModelSize, ...]] = tuple(
        {"channels": channels, "level": 0, "hidden": (1,)}
        for channels in (
            (4, 3, 3, 2),
            (5, 4, 3, 2),
            (6, 5, 4, 3),
            (7, 6, 5, 3),
            (8, 7, 5, 4),
            (9, 8, 6, 4),
            (10, 9, 7, 5),
            (12, 10, 8, 6),
        )
    )

    parameter_count_factor: float = 5.0
    atoms_per_parameter: float = 25
    run_length_factor: float = 0.25
    term_count: int = 8
    radial_std: float = 0.4
    linear_weight_std: float = 1.2

    # Messages come from the nearest neighbors, within this fraction of the cutoff.
    message_neighbor_count: int = 12
    max_message_cutoff_fraction: float = 0.7
    message_term_count: int = 6
    # Prior stds, relative to the norm of the initial values.
    message_radial_std: float = 1.5
    mixing_std: float = 1.5
    min_moment_rms: float = (
        0.03  # a moment with no variance here may have some elsewhere
    )

    def count_parameters(self, element_count: int, size: ModelSize) -> ModelCounts:
        design = _design_nominal_layer(tuple(size["channels"]))
        feature_count = len(self.select_products(size)) + len(design.factor_counts)
        element_size = len(design.state_prior.means) + len(design.feature_prior.means)
        element_size += sum(
            count_layer_parameters(create_network(feature_count, size).layer_shapes)
        )
        radial = self._create_radial_model(element_count, size)
        shared_size = sum(radial.get_layer_sizes().values())
        shared_size += design.message.argument_sizes[1] * self.message_term_count
        return ModelCounts(shared_size + element_count * element_size, feature_count)

    def count_tangent_products(
        self, statistics: DatasetStatistics, size: ModelSize
    ) -> float:
        design = _design_nominal_layer(tuple(size["channels"]))
        distances = np.linalg.norm(statistics.sample.pair_vectors, axis=1)
        pair_count = np.count_nonzero(
            distances < self.choose_message_cutoff(statistics)
        )
        product_count = len(design.states.products) + len(design.features.products)
        message_count = pair_count / statistics.sample.center_count
        return product_count + message_count * len(design.message.products)

    def choose_message_cutoff(self, statistics: DatasetStatistics) -> float:
        sample = statistics.sample
        distances = np.sort(np.linalg.norm(sample.pair_vectors, axis=1))
        farther = distances[self.message_neighbor_count * sample.center_count :]
        max_cutoff = self.max_message_cutoff_fraction * statistics.cutoff
        return round(float(farther.min(initial=max_cutoff)), 2)

    def initialize_model(
        self, statistics: DatasetStatistics, size: ModelSize, rng: np.random.Generator
    ) -> tuple[Architecture, GaussianPrior]:
        first_layer, first_prior = super().initialize_model(statistics, size, rng)
        assert isinstance(first_layer, MomentArchitecture)
        descriptor, element_count = first_layer.descriptor, statistics.element_count
        design = design_layer(
            descriptor.angular_momenta,
            self._measure_moments(first_layer, first_prior, statistics),
            self.mixing_std,
            rng,
        )
        factor_counts = np.append(
            count_factors(descriptor.products), design.factor_counts
        )
        network = create_network(len(factor_counts), size)
        radial_size = sum(descriptor.radial.get_layer_sizes().values())
        prior = GaussianPrior.concatenate(
            GaussianPrior(*(values[:radial_size] for values in first_prior)),
            self._build_message_prior(design.message.argument_sizes[1], rng),
            *[design.state_prior] * element_count,
            *[design.feature_prior] * element_count,
            *(
                self._build_network_prior(network, factor_counts, rng)
                for _ in range(element_count)
            ),
        )
        shape = element_count, network.feature_count
        values = {
            field.name: getattr(first_layer, field.name)
            for field in fields(first_layer)
        }
        values |= {
            "network": network,
            "feature_means": np.zeros(shape),
            "feature_stds": np.ones(shape),
        }
        architecture = MessageArchitecture(
            **values, messages=self._create_layer(design, statistics)
        )
        return self.standardize_features(architecture, statistics, prior), prior

    def _create_layer(
        self, design: LayerDesign, statistics: DatasetStatistics
    ) -> MessageLayer:
        """Scale the basis so that a sum of independent messages has a variance of 1."""
        cutoff = self.choose_message_cutoff(statistics)
        inner_distances = self.compute_inner_distances(statistics)
        knots = np.maximum(compute_knots(statistics.cutoff), inner_distances)
        basis = evaluate_message_basis(knots, cutoff, self.message_term_count)
        variances = statistics.compute_pair_densities()[..., None] * basis**2
        variance = variances.mean(axis=2).sum() / statistics.element_count
        return MessageLayer(
            cutoff=cutoff,
            term_count=self.message_term_count,
            basis_scale=float(max(variance, 1e-4) ** -0.5),
            states=design.states,
            message=design.message,
            features=design.features,
        )

    def _measure_moments(
        self,
        architecture: MomentArchitecture,
        prior: GaussianPrior,
        statistics: DatasetStatistics,
    ) -> np.ndarray:
        """Return the RMS component of each channel of the initial moments."""
        potential = architecture.create_potential(torch.tensor(prior.means).float())
        graph = get_batch_graph(potential, statistics.sample).with_dtype(torch.float32)
        squares = potential.compute_moments(graph).square().mean(dim=0).numpy()
        layout = architecture.descriptor.trained_layout
        sums = np.bincount(layout.channel_indices, squares[: layout.component_count])
        return np.sqrt(sums / (2 * layout.angular_momenta + 1) + self.min_moment_rms**2)

    def _build_message_prior(
        self, function_count: int, rng: np.random.Generator
    ) -> GaussianPrior:
        """The radial functions start smooth and random, and have a smooth prior."""
        orders = np.arange(1, self.message_term_count + 1)
        means = rng.normal(size=(function_count, len(orders))) / orders
        means /= np.linalg.norm(means, axis=1, keepdims=True)
        stds = self.message_radial_std / np.sqrt(orders * (1 / orders).sum())
        return GaussianPrior.create(means, stds)


@cache
def _design_nominal_layer(channel_counts: tuple[int, ...]) -> LayerDesign:
    """Return a design with the right sizes, whatever the data is."""
    angular_momenta = np.arange(len(channel_counts)).repeat(channel_counts)
    rng = np.random.default_rng(0)
    return design_layer(angular_momenta, np.ones(len(angular_momenta)), 1.0, rng)
