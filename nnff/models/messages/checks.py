"""Checks on a second layer read from a file, because the kernels trust its indices."""

import numpy as np

from nnff.basis.tensor_graph import COMPUTED, TensorGraph, can_couple
from nnff.models.messages.architecture import MessageArchitecture
from nnff.models.moments.checks import (
    MAX_ANGULAR_MOMENTUM,
    check_architecture,
    check_range,
    check_shape,
)

MAX_TERM_COUNT = 1_000


def check_message_architecture(architecture: MessageArchitecture) -> None:
    """Raise ValueError, naming the array and its values, unless all are consistent."""
    layer = architecture.messages
    _check_graph("states", layer.states, argument_count=2)
    _check_graph("message", layer.message, argument_count=3)
    _check_graph("features", layer.features, argument_count=3)
    check_architecture(architecture, added_feature_count=layer.features.output_size)
    check_range("message cutoff", np.array(layer.cutoff), 1e-3, architecture.cutoff)
    check_range("message term_count", np.array(layer.term_count), 1, MAX_TERM_COUNT)
    moment_count = architecture.descriptor.trained_layout.component_count
    check_shape(
        "the second layer's arguments",
        (
            layer.states.argument_sizes[0],
            *layer.message.argument_sizes[::2],
            *layer.features.argument_sizes[:2],
        ),
        (
            moment_count,
            layer.states.output_size,
            (layer.max_l + 1) ** 2,
            moment_count,
            layer.message.output_size,
        ),
    )


def _check_graph(name: str, graph: TensorGraph, argument_count: int) -> None:
    channel_count, products = len(graph.angular_momenta), graph.products
    check_range(
        f"{name} angular_momenta", graph.angular_momenta, 0, MAX_ANGULAR_MOMENTUM
    )
    check_shape(
        f"{name} argument_indices", graph.argument_indices.shape, (channel_count,)
    )
    check_range(
        f"{name} argument_indices", graph.argument_indices, COMPUTED, argument_count - 1
    )
    check_shape(f"{name} arguments", (len(graph.argument_sizes),), (argument_count,))
    check_shape(f"{name} products", products.shape, (len(products), 3))
    check_range(f"{name} products", products, 0, channel_count - 1)
    check_range(f"{name} output_channels", graph.output_channels, 0, channel_count - 1)
    for index, (channel, a, b) in enumerate(products.tolist()):
        if max(a, b) >= channel or not can_couple(
            *graph.angular_momenta[[a, b, channel]]
        ):
            raise ValueError(
                f"{name} product {index} cannot make channel {channel} of {a} and {b}"
            )
