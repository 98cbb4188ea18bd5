"""The maps from parameters to the coefficients c[pair type, n, q] of radial functions.

Over a fixed basis, f_n(r) = Σ_q c[pair type, n, q] B_q(r). This map and the table of
products are all that distinguishes `mtp` from `dp`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isqrt
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from nnff.backends.tables import DeviceTables
from nnff.models.moments.network import (
    LayerShape,
    count_layer_parameters,
    get_layer_shapes,
    split_layers,
)


class RadialModel(Protocol):
    @property
    def coefficient_shape(self) -> tuple[int, int, int]:
        """(pair_type_count, channel_count, term_count)."""

    def get_layer_sizes(self) -> dict[str, int]:
        """Return the parameter count of each named layer."""

    def compute_coefficients(self, parameters: Tensor, tables: DeviceTables) -> Tensor:
        """Return c, differentiably."""

    def backpropagate_rows(
        self, parameters: Tensor, rows: Tensor, tables: DeviceTables
    ) -> Tensor:
        """Turn `rows` of derivatives by c into derivatives by `parameters`."""


@dataclass(frozen=True, eq=False)
class RadialMixture:
    """Each pair type is a linear combination of a few trained sets of coefficients.

    With fewer sets than pair types the combination is trained too, so that the
    parameter count need not grow as the square of the element count.
    """

    mixing: np.ndarray  # (pair_type_count, set_count); if trained, its initial value
    channel_count: int
    term_count: int
    # Whether the trained change of `mixing` is a term of the center's element plus one
    # of the neighbor's, instead of a term of each pair type.
    is_additive: bool = False

    @property
    def coefficient_shape(self) -> tuple[int, int, int]:
        return len(self.mixing), self.channel_count, self.term_count

    def get_layer_sizes(self) -> dict[str, int]:
        pair_type_count, set_count = self.mixing.shape
        sizes = {"radial.sets": set_count * self.channel_count * self.term_count}
        if self.is_additive:
            sizes["radial.mixing"] = 2 * isqrt(pair_type_count) * set_count
        elif set_count < pair_type_count:
            sizes["radial.mixing"] = self.mixing.size
        return sizes

    def compute_coefficients(self, parameters: Tensor, tables: DeviceTables) -> Tensor:
        mixing, sets = self._compute_factors(parameters, tables)
        return (mixing @ sets).view(self.coefficient_shape)

    def backpropagate_rows(
        self, parameters: Tensor, rows: Tensor, tables: DeviceTables
    ) -> Tensor:
        mixing, sets = self._compute_factors(parameters, tables)
        rows = rows.flatten(2)
        layer_rows = [mixing.T @ rows]
        if self.is_additive:
            by_pair = (rows @ sets.T).unflatten(1, (isqrt(len(mixing)), -1))
            layer_rows += [by_pair.sum(dim=2), by_pair.sum(dim=1)]
        elif len(parameters) > sets.numel():
            layer_rows.append(rows @ sets.T)
        return torch.cat([values.flatten(1) for values in layer_rows], dim=1)

    def _compute_factors(
        self, parameters: Tensor, tables: DeviceTables
    ) -> tuple[Tensor, Tensor]:
        """Return the mixing, and the (set_count, channel_count · term_count) sets."""
        sets, *mixing_change = parameters.split(list(self.get_layer_sizes().values()))
        (mixing,) = tables.get(RadialMixture._get_tables, self)
        if self.is_additive:
            by_center, by_neighbor = mixing_change[0].view(2, -1, mixing.shape[1])
            mixing = mixing + (by_center[:, None] + by_neighbor).view_as(mixing)
        elif mixing_change:
            mixing = mixing + mixing_change[0].view_as(mixing)
        return mixing, sets.view(mixing.shape[1], -1)

    def _get_tables(self) -> list[np.ndarray]:
        return [self.mixing]


@dataclass(frozen=True, eq=False)
class RadialEmbedding:
    """A tanh network of s(r) for each element of the neighbor.

    It is a function of one variable, so it is evaluated at a few nodes and
    interpolated. Each output serves two channels, with l = 0 and l = 1.
    """

    widths: Sequence[int]
    scaling: np.ndarray  # (center's element, neighbor's element, 3) mean, std and N_c
    nodes: np.ndarray  # (center's element, neighbor's element, node) standardized s
    interpolation: np.ndarray  # (term_count, node_count) from values to coefficients

    @property
    def coefficient_shape(self) -> tuple[int, int, int]:
        pair_type_count = self.nodes.shape[0] * self.nodes.shape[1]
        return pair_type_count, 2 * self.widths[-1], len(self.interpolation)

    @property
    def layer_shapes(self) -> list[LayerShape]:
        return get_layer_shapes((1, *self.widths))

    def get_layer_sizes(self) -> dict[str, int]:
        return {
            f"embedding.{element}.{layer}": size
            for element in range(len(self.nodes))
            for layer, size in enumerate(count_layer_parameters(self.layer_shapes))
        }

    def compute_embeddings(self, parameters: Tensor, inputs: Tensor) -> Tensor:
        """Map `inputs` (…, neighbor's element, point) to (…, element, point, width)."""
        x = inputs[..., None]
        parameters = parameters.view(len(self.nodes), -1)
        for W, b in split_layers(parameters, self.layer_shapes):
            y = torch.tanh(x @ W.mT + b[:, None])
            width_ratio = W.shape[1] / W.shape[2]
            x = y + x.tile(int(width_ratio)) if width_ratio in (1, 2) else y
        return x

    def compute_coefficients(self, parameters: Tensor, tables: DeviceTables) -> Tensor:
        nodes, interpolation = tables.get(RadialEmbedding._get_tables, self)
        values = self.compute_embeddings(parameters, nodes).flatten(0, 1)
        return (interpolation @ values).mT.tile(2, 1)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def backpropagate_rows(
        self, parameters: Tensor, rows: Tensor, tables: DeviceTables
    ) -> Tensor:
        parameters = parameters.clone().requires_grad_()
        c = self.compute_coefficients(parameters, tables)
        return torch.autograd.grad(c, parameters, rows, is_grads_batched=True)[0]

    def _get_tables(self) -> list[np.ndarray]:
        return [self.nodes, self.interpolation]
