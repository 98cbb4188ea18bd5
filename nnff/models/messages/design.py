"""The tensor graphs of a second layer, and the priors of their parameters.

With ⊗ a product channel by channel, and a learned linear map in each mix:

    h = mix(A, mix(A) ⊗ mix(A))
    message_l = R h_0 Y_l + R' h_l for l > 0, and R h_0 + Σ_k R_k h_k · Y_k for l = 0
    features = M_0, U · V and (U ⊗ V) · W, with U, V, W = mix(A, M) for each l
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnff.basis.tensor_graph import (
    CONSTANT_CHANNEL,
    TensorGraph,
    TensorGraphBuilder,
    can_couple,
)
from nnff.models.family import GaussianPrior

MAX_MESSAGE_L = 2
MAX_PRODUCT_L = 3
PRODUCT_WEIGHT = 0.5  # of a product in a state, relative to a moment

Tensors = list[int]  # one channel for each l, from 0 on


class LayerDesign(NamedTuple):
    states: TensorGraph
    message: TensorGraph
    features: TensorGraph
    factor_counts: list[int]  # of each feature
    state_prior: GaussianPrior
    feature_prior: GaussianPrior


class _MixingBuilder(TensorGraphBuilder):
    """Estimates the RMS of each channel, so that every mix starts at an RMS of 1."""

    def __init__(self, rng: np.random.Generator, relative_std: float) -> None:
        super().__init__()
        self._rng, self._relative_std = rng, relative_std
        self.rms = {CONSTANT_CHANNEL: 1.0}
        self._priors: list[GaussianPrior] = []
        self._parameter_argument = 0

    def add_argument(
        self, angular_momenta: Sequence[int], rms: Sequence[float]
    ) -> list[int]:
        """Add the next argument. The parameters are the last."""
        channels = [
            self.add_input(self._parameter_argument, l) for l in angular_momenta
        ]
        self._parameter_argument += 1
        self.rms.update(zip(channels, rms, strict=True))
        return channels

    def add_products(self, l: int, factors: Sequence[tuple[int, int]]) -> int:
        channel = super().add_products(l, factors)
        self.rms[channel] = np.hypot.reduce(
            [self.rms[a] * self.rms[b] for a, b in factors]
        )
        return channel

    def add_mixes(
        self, inputs: list[int], count: int, weights: np.ndarray | None = None
    ) -> list[int]:
        """Return `count` sums of `inputs`, which start nearly orthogonal."""
        weights = np.ones(len(inputs)) if weights is None else weights
        size = max(len(inputs), count)
        rotation, _ = np.linalg.qr(self._rng.normal(size=(size, size)))
        means = rotation[:count, : len(inputs)] * weights
        means /= np.linalg.norm(means, axis=1, keepdims=True)
        stds = self._relative_std * weights / np.linalg.norm(weights)
        input_rms = np.array([self.rms[channel] for channel in inputs])
        self._priors.append(GaussianPrior.create(means / input_rms, stds / input_rms))
        mixes = []
        for row in means / input_rms:
            parameters = [self.add_input(self._parameter_argument) for _ in inputs]
            self.rms.update(zip(parameters, row, strict=True))
            factors = list(zip(parameters, inputs, strict=True))
            mixes.append(self.add_products(self.angular_momenta[inputs[0]], factors))
        return mixes

    def add_mixed_tensors(self, channels: list[int], count: int) -> list[Tensors]:
        by_l = self.group_by_l(channels)[: MAX_PRODUCT_L + 1]
        mixes = [self.add_mixes(inputs, count) for inputs in by_l]
        return list(map(list, zip(*mixes, strict=True)))

    def add_tensor_product(self, left: Tensors, right: Tensors, max_l: int) -> Tensors:
        """Multiply the two as functions on the sphere, up to a weight of each path."""
        return [
            self.add_products(
                l,
                [
                    (a, b)
                    for first_l, a in enumerate(left)
                    for second_l, b in enumerate(right)
                    if can_couple(first_l, second_l, l)
                ],
            )
            for l in range(max_l + 1)
        ]

    def group_by_l(self, channels: list[int]) -> list[list[int]]:
        groups = defaultdict(list)
        for channel in channels:
            groups[self.angular_momenta[channel]].append(channel)
        return [groups[l] for l in range(len(groups))]

    def get_prior(self) -> GaussianPrior:
        return GaussianPrior.concatenate(*self._priors)


def design_layer(
    angular_momenta: np.ndarray,
    moment_rms: np.ndarray,
    relative_std: float,
    rng: np.random.Generator,
) -> LayerDesign:
    """The layer has as many channels of each l as the moments have scalar ones."""
    width = int(np.count_nonzero(angular_momenta == 0))
    max_l = min(MAX_MESSAGE_L, int(angular_momenta.max()))
    moment_argument = angular_momenta.tolist(), moment_rms.tolist()

    builder = _MixingBuilder(rng, relative_std)
    states = _add_states(builder, builder.add_argument(*moment_argument), width, max_l)
    state_graph, state_prior = builder.build_graph(states), builder.get_prior()

    message = _build_message(width, max_l)
    sum_momenta = message.angular_momenta[message.output_channels].tolist()
    path_counts = np.bincount(message.products[:, 0])[message.output_channels]

    builder = _MixingBuilder(rng, relative_std)
    moments = builder.add_argument(*moment_argument)
    sums = builder.add_argument(sum_momenta, np.sqrt(path_counts).tolist())
    features, factor_counts = zip(
        *_add_features(builder, moments, sums, width), strict=True
    )
    return LayerDesign(
        states=state_graph,
        message=message,
        features=builder.build_graph(features),
        factor_counts=list(factor_counts),
        state_prior=state_prior,
        feature_prior=builder.get_prior(),
    )


def _add_states(
    builder: _MixingBuilder, moments: list[int], width: int, max_l: int
) -> list[int]:
    """Return `width` channels of l = 0, then as many of l = 1, and so on."""
    left, right = (builder.add_mixed_tensors(moments, -(-width // 2)) for _ in range(2))
    products = [
        builder.add_tensor_product(a, b, max_l)
        for a, b in zip(left, right, strict=True)
    ]
    states = []
    for l, linear in enumerate(builder.group_by_l(moments)[: max_l + 1]):
        weights = np.repeat([1, PRODUCT_WEIGHT], [len(linear), len(products)])
        inputs = linear + [tensors[l] for tensors in products]
        states += builder.add_mixes(inputs, width, weights)
    return states


def _build_message(width: int, max_l: int) -> TensorGraph:
    builder = TensorGraphBuilder()
    states = [[builder.add_input(0, l) for _ in range(width)] for l in range(max_l + 1)]
    harmonics = [builder.add_input(2, l) for l in range(max_l + 1)]

    def add_radial_function() -> int:
        return builder.add_input(1)

    outputs = []
    for scalar, *tensors in zip(*states, strict=True):
        by_l = list(enumerate(zip(tensors, harmonics[1:], strict=True), 1))
        scalars = [scalar] + [builder.add_products(0, [pair]) for _, pair in by_l]
        paths = [(add_radial_function(), channel) for channel in scalars]
        outputs.append(builder.add_products(0, paths))
        for l, (tensor, harmonic) in by_l:
            weighted = builder.add_products(0, [(add_radial_function(), scalar)])
            paths = [(weighted, harmonic), (add_radial_function(), tensor)]
            outputs.append(builder.add_products(l, paths))
    return builder.build_graph(outputs)


def _add_features(
    builder: _MixingBuilder, moments: list[int], sums: list[int], width: int
) -> list[tuple[int, int]]:
    """Return each invariant with its number of factors."""
    features = [(channel, 1) for channel in builder.group_by_l(sums)[0]]
    factors = (builder.add_mixed_tensors(moments + sums, width) for _ in range(3))
    for u, v, w in zip(*factors, strict=True):
        product = builder.add_tensor_product(u, v, len(u) - 1)
        for left, right, factor_count in (u, v, 2), (product, w, 3):
            features += [
                (builder.add_products(0, [pair]), factor_count)
                for pair in zip(left, right, strict=True)
            ]
    return features
