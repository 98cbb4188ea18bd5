"""The network from one element's features to a site energy, with its derivatives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

Layer = tuple[Tensor, Tensor]  # W (output_count, input_count) and b (output_count,)
LayerShape = tuple[int, int]  # of W


class Activation(NamedTuple):
    compute_with_derivative: Callable[[Tensor], tuple[Tensor, Tensor]]  # z → σ, σ'
    compute_curvature: Callable[[Tensor, Tensor, Tensor], Tensor]  # z, σ, σ' → σ''


def _compute_tanh(z: Tensor) -> tuple[Tensor, Tensor]:
    y = z.tanh()
    return y, 1 - y * y


def _compute_tanh_curvature(z: Tensor, y: Tensor, derivative: Tensor) -> Tensor:
    return -2 * y * derivative


def _compute_silu(z: Tensor) -> tuple[Tensor, Tensor]:
    s = z.sigmoid()
    y = z * s
    return y, (s + y).addcmul_(s, y, value=-1)


def _compute_silu_curvature(z: Tensor, y: Tensor, derivative: Tensor) -> Tensor:
    s = z.sigmoid()
    return s * (1 - s) * (2 + z - 2 * y)


ACTIVATIONS = {
    "tanh": Activation(_compute_tanh, _compute_tanh_curvature),
    "silu": Activation(_compute_silu, _compute_silu_curvature),
}


class NetworkPass(NamedTuple):
    """One forward and reverse pass, with a row for each atom."""

    energies: Tensor  # (atom_count,)
    input_gradients: Tensor  # (atom_count, feature_count) ∂E/∂x
    layer_inputs: list[Tensor]  # x of each layer
    preactivation_gradients: list[Tensor]  # ∂E/∂z of each layer, with z = W x + b
    activations: list[tuple[Tensor, Tensor, Tensor]]  # z, σ and σ' of each hidden layer
    activation_gradients: list[Tensor]  # ∂E/∂σ of each hidden layer


@dataclass(frozen=True)
class Network:
    """Hidden layers, with a skip connection where the width stays, then one output.

    With `has_linear_unit`, the first layer has one more unit, which is added to the
    output as it is. The model can then start nearly linear.
    """

    feature_count: int
    hidden_widths: Sequence[int]
    activation: str
    has_linear_unit: bool

    @property
    def layer_shapes(self) -> list[LayerShape]:
        shapes = get_layer_shapes((self.feature_count, *self.hidden_widths, 1))
        if self.has_linear_unit:
            shapes[0] = self.hidden_widths[0] + 1, self.feature_count
        return shapes

    def compute_energies(self, layers: list[Layer], x: Tensor) -> NetworkPass:
        activation = ACTIVATIONS[self.activation]
        layer_inputs, activations = [], []
        for k, (W, b) in enumerate(layers[:-1]):
            layer_inputs.append(x)
            z = torch.addmm(b, x, W.T)
            if k == 0:
                z, linear_unit = z[:, : self.hidden_widths[0]], z[:, -1:]
            y, derivative = activation.compute_with_derivative(z)
            activations.append((z, y, derivative))
            x = x + y if self.has_skip_connection(k) else y
        W, b = layers[-1]
        layer_inputs.append(x)
        energies = torch.addmm(b, x, W.T)
        if self.has_linear_unit:
            energies = energies + linear_unit

        ones = torch.ones_like(energies)
        preactivation_gradients = [ones]
        activation_gradients: list[Tensor] = []
        g = W
        for k in reversed(range(len(activations))):
            activation_gradients.insert(0, g)
            _, _, derivative = activations[k]
            g_z = self._append_linear_unit(k, g * derivative, ones)
            preactivation_gradients.insert(0, g_z)
            g = self._backpropagate_layer(k, layers, g, g_z)
        return NetworkPass(
            energies=energies[:, 0],
            input_gradients=g,
            layer_inputs=layer_inputs,
            preactivation_gradients=preactivation_gradients,
            activations=activations,
            activation_gradients=activation_gradients,
        )

    def compute_tangents(
        self,
        layers: list[Layer],
        network_pass: NetworkPass,
        center_indices: Tensor,
        dx: Tensor,
        dz: Tensor,
        energy_coefficients: Tensor,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Differentiate seeds, each `energy_coefficient · E + ∂E/∂x · dx` of a center.

        `dz` is the first layer's W dx. Return the tangents of each layer's inputs and
        of its preactivation gradients, with a row for each seed.
        """
        activation = ACTIVATIONS[self.activation]
        input_tangents, derivatives, curvature_terms = [], [], []
        for k, (z, y, derivative) in enumerate(network_pass.activations):
            input_tangents.append(dx)
            dz = dx @ layers[k][0].T if k else dz[:, : self.hidden_widths[0]]
            curvature = activation.compute_curvature(z, y, derivative)
            curvature = network_pass.activation_gradients[k] * curvature
            derivatives.append(derivative.index_select(0, center_indices))
            curvature_terms.append(dz * curvature.index_select(0, center_indices))
            dy = dz * derivatives[k]
            dx = dx + dy if self.has_skip_connection(k) else dy
        input_tangents.append(dx)

        coefficients = energy_coefficients[:, None]
        gradient_tangents, dg = [coefficients], coefficients * layers[-1][0]
        for k in reversed(range(len(derivatives))):
            dg_z = dg * derivatives[k] + curvature_terms[k]
            dg_z = self._append_linear_unit(k, dg_z, coefficients)
            gradient_tangents.insert(0, dg_z)
            if k:
                dg = self._backpropagate_layer(k, layers, dg, dg_z)
        return input_tangents, gradient_tangents

    def _backpropagate_layer(
        self, k: int, layers: list[Layer], output_gradients: Tensor, g_z: Tensor
    ) -> Tensor:
        """Return the gradient with respect to the input of layer `k`."""
        input_gradients = g_z @ layers[k][0]
        if self.has_skip_connection(k):
            return output_gradients + input_gradients
        return input_gradients

    def has_skip_connection(self, k: int) -> bool:
        return k > 0 and self.hidden_widths[k] == self.hidden_widths[k - 1]

    def _append_linear_unit(self, k: int, hidden: Tensor, linear: Tensor) -> Tensor:
        if self.has_linear_unit and k == 0:
            return torch.cat([hidden, linear], dim=1)
        return hidden


def get_layer_shapes(widths: Sequence[int]) -> list[LayerShape]:
    return [
        (output_count, input_count) for input_count, output_count in pairwise(widths)
    ]


def count_layer_parameters(shapes: list[LayerShape]) -> list[int]:
    return [output_count * (input_count + 1) for output_count, input_count in shapes]


def split_layers(parameters: Tensor, shapes: list[LayerShape]) -> list[Layer]:
    """View a flat vector, or a stack of them, as layers of W followed by b."""
    sizes = [size for rows, columns in shapes for size in (rows * columns, rows)]
    views = parameters.split(sizes, dim=-1)
    return [
        (W.unflatten(-1, shape), b)
        for shape, W, b in zip(shapes, views[::2], views[1::2], strict=True)
    ]
