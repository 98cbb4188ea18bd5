"""The MTP-style family: contractions of moment tensors and a nearly linear network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.polynomial.chebyshev import chebvander

from nnff.basis.contractions import enumerate_contractions
from nnff.basis.invariants import CHANNEL_COLUMNS, NO_CHANNEL, Product
from nnff.basis.splines import compute_knots
from nnff.models.architecture import Architecture
from nnff.models.family import GaussianPrior, ModelCounts, ModelSize
from nnff.models.moments.descriptor import Descriptor
from nnff.models.moments.family import SHORT_RANGE_MODEL, MomentFamily
from nnff.models.moments.network import Network, count_layer_parameters
from nnff.models.moments.radial import RadialMixture
from nnff.models.statistics import DatasetStatistics


@dataclass(frozen=True, kw_only=True)
class MomentTensorFamily(MomentFamily):
    """In a size, `channels[l]` is the number of radial functions of that l."""

    name = "mtp"
    reduced_sizes = (
        {"channels": (3, 2, 1), "level": 8, "hidden": (1,)},
        {"channels": (4, 3, 2, 1), "level": 11, "hidden": (1,)},
    )
    sizes: ClassVar[tuple[ModelSize, ...]] = (
        {"channels": (5, 3, 2, 1), "level": 13, "hidden": (2,)},
        {"channels": (5, 3, 3, 2, 1), "level": 15, "hidden": (2,)},
        {"channels": (6, 4, 4, 3, 2, 1), "level": 16, "hidden": (2,)},
        {"channels": (6, 4, 4, 3, 2, 1), "level": 18, "hidden": (2,)},
        {"channels": (6, 4, 4, 3, 2, 1, 1), "level": 19, "hidden": (2,)},
        {"channels": (7, 5, 4, 3, 3, 2, 1), "level": 20, "hidden": (2,)},
        {"channels": (7, 5, 4, 3, 3, 2, 1), "level": 20, "hidden": (3,)},
        {"channels": (8, 6, 5, 4, 3, 2, 2), "level": 21, "hidden": (3,)},
        {"channels": (8, 6, 5, 4, 3, 2, 2), "level": 22, "hidden": (3,)},
        {"channels": (9, 7, 6, 5, 3, 2, 2), "level": 22, "hidden": (4,)},
        {"channels": (9, 7, 6, 5, 3, 2, 2), "level": 22, "hidden": (8,)},
    )

    parameter_count_factor: float = 4.4
    atoms_per_parameter: float = 30
    adam_learning_rate: float = 0.15
    bpm_learning_rate: float = 0.04

    term_count: int = 12  # polynomials in the radial basis
    max_set_count: int = 9  # of radial coefficients; enough for three elements' pairs
    # With more elements, a reduced size mixes the sets by element, not by pair.
    max_pairwise_elements: int = 8
    radial_level_cost: float = 3  # of each further radial function; Shapeev's is 4
    # The basis is orthonormal under the observed distances, plus this share of a
    # uniform distribution that starts at the given fraction of the inner distance.
    uniform_density_weight: float = 0.3
    uniform_density_start: float = 0.9

    # The prior std of radial coefficient q of the μ-th channel of an l is
    # radial_std · growth^min(μ, max_steps) / (1 + q / soft) / (1 + (q / hard)⁴).
    radial_std: float = 0.2
    radial_std_growth: float = 1.3
    radial_std_max_growth_steps: int = 4
    radial_soft_term_limit: float = 3
    radial_hard_term_limit: float = 8
    # Data with few unlike neighbors cannot tell a neighbor's element from the center's.
    # All pair types then start equal, and their differences get this share of the std.
    unmixed_contrast: float = 0.2

    feature_relevance_decay: float = 0.7  # of a feature's prior std, for each factor
    hidden_weight_scale: float = 0.18  # of the first layer's initial values
    hidden_weight_std: float = 0.5
    linear_weight_std: float = 0.42
    hidden_bias_scale: float = 0.5
    hidden_bias_std: float = 0.7
    output_weight_scale: float = 0.1
    output_weight_std: float = 0.17
    energy_bias_std: float = 3

    def count_parameters(self, element_count: int, size: ModelSize) -> ModelCounts:
        network = create_network(len(self.select_products(size)), size)
        radial = self._create_radial_model(element_count, size)
        network_size = sum(count_layer_parameters(network.layer_shapes))
        radial_size = sum(radial.get_layer_sizes().values())
        return ModelCounts(
            radial_size + element_count * network_size, network.feature_count
        )

    def initialize_model(
        self, statistics: DatasetStatistics, size: ModelSize, rng: np.random.Generator
    ) -> tuple[Architecture, GaussianPrior]:
        channel_counts, products = size["channels"], self.select_products(size)
        radial = self._create_radial_model(statistics.element_count, size)
        if radial.is_additive:  # each pair type has too little data to start on its own
            statistics = statistics._replace(is_mixed=False)
        basis, basis_means = self._build_radial_basis(statistics)
        descriptor = Descriptor(
            basis=basis,
            basis_means=basis_means,
            radial=radial,
            angular_momenta=np.arange(len(channel_counts)).repeat(channel_counts),
            products=products,
        )
        network = create_network(len(products), size)
        prior = GaussianPrior.concatenate(
            self._build_radial_prior(radial, statistics, channel_counts),
            *(
                self._build_network_prior(network, count_factors(products), rng)
                for _ in range(statistics.element_count)
            ),
        )
        return self.build_architecture(statistics, descriptor, network, prior), prior

    def select_products(self, size: ModelSize) -> np.ndarray:
        """Return all contractions of one or two moments, and of more up to the level.

        The moments are traceless, and so is each intermediate product of two. Graphs
        that then have the same value count once.
        """
        channel_counts = size["channels"]
        moments = [
            (mu, l) for l, count in enumerate(channel_counts) for mu in range(count)
        ]
        products = [Product(0, 0, a) for a in range(channel_counts[0])]
        products += [
            Product(0, l, a, c=c)
            for a, (_, l) in enumerate(moments)
            for c in range(a, len(moments))
            if moments[c][1] == l
        ]
        for factors, edge_counts in enumerate_contractions(
            size["level"], moments, self.radial_level_cost
        ):
            channels = [moments.index(factor) for factor in factors]
            (_, first_l), *_ = factors
            if len(factors) == 3:
                a, c, d = channels
                products.append(Product(0, first_l, a, c=c, d=d))
            elif len(factors) == 4:
                coupled_l = first_l + factors[1][1] - 2 * edge_counts[0]
                products.append(Product(0, coupled_l, *channels))
        return np.array(
            [
                product._replace(feature_index=index)
                for index, product in enumerate(dict.fromkeys(products))
            ]
        )

    def _create_radial_model(
        self, element_count: int, size: ModelSize
    ) -> RadialMixture:
        """Mix by orthogonal patterns over the pair types.

        The first pattern is constant, and the next depend on the neighbor's element.
        """
        elements = np.arange(element_count)
        cosines = np.cos(np.outer(elements + 0.5, elements) * np.pi / element_count)
        patterns = cosines / np.sqrt((cosines**2).mean(axis=0))
        mixing = np.kron(patterns, patterns)[:, : self.max_set_count]
        is_reduced = size["channels"][0] < self.sizes[0]["channels"][0]
        is_additive = is_reduced and element_count > self.max_pairwise_elements
        return RadialMixture(
            mixing, sum(size["channels"]), self.term_count, is_additive
        )

    def _build_radial_basis(
        self, statistics: DatasetStatistics
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the radial basis, and its mean sums around an atom.

        It is Chebyshev polynomials times (r_c / r - 1)², made orthonormal over the
        distances of each pair type. Their argument is quadratic in log r, and so is
        stationary at the inner end. Data is scarce there, and unconstrained polynomials
        give forces of many eV/Å on a bond only a little shorter than any in training.
        """
        cutoff, element_count = statistics.cutoff, statistics.element_count
        knots, inner = compute_knots(cutoff), self.compute_inner_distances(statistics)
        r = SHORT_RANGE_MODEL.clamp_distances(knots, inner)
        x = 2 * (np.log(r / r[:, :1]) / np.log(cutoff / r[:, :1])) ** 2 - 1
        basis = chebvander(x, self.term_count - 1) * ((cutoff / r - 1) ** 2)[..., None]
        basis[:, -3:] = 0

        densities = statistics.compute_pair_densities()
        neighbor_counts = densities.sum(axis=1, keepdims=True)
        is_in_range = knots > self.uniform_density_start * inner
        uniform = is_in_range * (neighbor_counts.clip(min=neighbor_counts.mean()) + 1)
        uniform = uniform / is_in_range.sum(axis=1)[:, None]
        measure = element_count * (densities + self.uniform_density_weight * uniform)
        if not statistics.is_mixed:  # so that equal coefficients give similar functions
            like_pairs = measure[:: element_count + 1]
            like_sums = (like_pairs[:, None] + like_pairs).reshape(len(measure), -1)
            measure = (measure + like_sums) / 3
        _, R = np.linalg.qr(np.sqrt(measure)[..., None] * basis)
        R *= np.sign(R.diagonal(axis1=1, axis2=2))[..., None]
        basis = basis @ np.linalg.inv(R)
        basis_means = densities[:, None] @ basis
        return basis, basis_means.reshape(element_count, element_count, -1)

    def _build_radial_prior(
        self,
        radial: RadialMixture,
        statistics: DatasetStatistics,
        channel_counts: Sequence[int],
    ) -> GaussianPrior:
        """Start each channel as one smooth basis function times one pattern.

        The first channels of an l enter most products, and get the narrowest priors.
        """
        set_count = radial.mixing.shape[1]
        if statistics.is_mixed:
            pattern_count, contrast = min(statistics.element_count, set_count), 1.0
        else:
            pattern_count, contrast = 1, self.unmixed_contrast
        # By q + pattern, and among equals the later pattern first.
        initial_functions = sorted(
            np.ndindex(self.term_count, pattern_count),
            key=lambda function: function[0] + 0.9 * function[1],
        )
        radial_indices = np.concatenate([np.arange(count) for count in channel_counts])
        means = np.zeros((set_count, radial.channel_count, self.term_count))
        for channel, mu in enumerate(radial_indices):
            q, pattern = initial_functions[mu % len(initial_functions)]
            means[pattern, channel, q] = 1

        growth = self.radial_std_growth ** radial_indices.clip(
            max=self.radial_std_max_growth_steps
        )
        stds = self.radial_std * growth[:, None] / set_count**0.25
        stds = stds * np.where(np.arange(set_count), contrast, 1)[:, None, None]
        terms = np.arange(self.term_count)
        stds = stds / (1 + terms / self.radial_soft_term_limit)
        stds = stds / (1 + (terms / self.radial_hard_term_limit) ** 4)
        mixing_size = radial.get_layer_sizes().get("radial.mixing", 0)
        return GaussianPrior.concatenate(
            GaussianPrior.create(means, stds),
            GaussianPrior.create(np.zeros(mixing_size), contrast),
        )

    def _build_network_prior(
        self, network: Network, factor_counts: np.ndarray, rng: np.random.Generator
    ) -> GaussianPrior:
        """Start with small hidden weights. More factors give a narrower prior."""
        _, *middle_shapes, (_, last_width) = network.layer_shapes
        unit_count = network.hidden_widths[0]
        prior_scales = self.feature_relevance_decay**factor_counts
        prior_scales /= np.linalg.norm(prior_scales)
        noise = rng.normal(size=(unit_count, network.feature_count))
        means_and_stds: list[tuple[np.ndarray | float, np.ndarray | float]] = [
            (
                self.hidden_weight_scale * prior_scales * noise,
                self.hidden_weight_std * prior_scales,
            ),
            (0.0, self.linear_weight_std * prior_scales),
            (
                self.hidden_bias_scale * rng.normal(size=unit_count),
                self.hidden_bias_std,
            ),
            (0.0, self.energy_bias_std),  # of the linear unit
        ]
        for shape in middle_shapes:
            means_and_stds.append((rng.normal(size=shape) / shape[1] ** 0.5, 1.0))
            means_and_stds.append((np.zeros(shape[0]), 1.0))
        signs = (-1.0) ** np.arange(last_width)
        means_and_stds.append(
            (self.output_weight_scale * signs, self.output_weight_std)
        )
        means_and_stds.append((0.0, self.energy_bias_std))
        return GaussianPrior.concatenate(
            *(GaussianPrior.create(means, stds) for means, stds in means_and_stds)
        )


def count_factors(products: np.ndarray) -> np.ndarray:
    return (products[:, CHANNEL_COLUMNS] != NO_CHANNEL).sum(axis=1)


def create_network(feature_count: int, size: ModelSize) -> Network:
    return Network(feature_count, tuple(size["hidden"]), "silu", has_linear_unit=True)
