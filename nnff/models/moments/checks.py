"""Checks on a model read from a file, because the kernels trust shapes and indices."""

import numpy as np

from nnff.basis.invariants import CHANNEL_COLUMNS, NO_CHANNEL, Product
from nnff.models.moments.architecture import MomentArchitecture
from nnff.models.moments.network import ACTIVATIONS

MAX_ANGULAR_MOMENTUM = 10
MAX_ATOMIC_NUMBER = 118
MAX_CUTOFF = 100  # Å


def check_architecture(
    architecture: MomentArchitecture, added_feature_count: int = 0
) -> None:
    """Raise ValueError, naming the array and its values, unless all are consistent."""
    descriptor, network = architecture.descriptor, architecture.network
    atomic_numbers = architecture.atomic_numbers
    check_range("atomic_numbers", atomic_numbers, 1, MAX_ATOMIC_NUMBER)
    if (np.diff(atomic_numbers) <= 0).any():
        raise ValueError(f"atomic_numbers {atomic_numbers} are not ascending")
    if not 0 < architecture.cutoff < MAX_CUTOFF:
        raise ValueError(f"cutoff is {architecture.cutoff}; expected 0 to {MAX_CUTOFF}")
    if network.activation not in ACTIVATIONS:
        raise ValueError(f"activation {network.activation!r} is unknown")
    check_range("hidden_widths", np.array(network.hidden_widths), 1, np.inf)
    check_range("angular_momenta", descriptor.angular_momenta, 0, MAX_ANGULAR_MOMENTUM)

    element_count = architecture.element_count
    by_pair, by_feature = (element_count,) * 2, (element_count, network.feature_count)
    _, knot_count, term_count = descriptor.basis.shape
    check_range("knot_count", np.array(knot_count), 4, np.inf)
    splines = element_count**2, knot_count
    check_shape("basis", descriptor.basis.shape, (*splines, term_count))
    check_shape("basis_means", descriptor.basis_means.shape, (*by_pair, term_count))
    check_shape(
        "radial coefficients",
        descriptor.radial.coefficient_shape,
        (element_count**2, len(descriptor.angular_momenta), term_count),
    )
    check_shape("repulsion", architecture.repulsion.shape, splines)
    check_shape("feature_means", architecture.feature_means.shape, by_feature)
    check_shape("feature_stds", architecture.feature_stds.shape, by_feature)
    check_shape("min_pair_distances", architecture.min_pair_distances.shape, by_pair)
    check_shape(
        "reference_energies", architecture.reference_energies.shape, (element_count,)
    )
    _check_products(
        descriptor.products,
        descriptor.angular_momenta,
        network.feature_count - added_feature_count,
    )


def check_shape(name: str, actual: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if actual != expected:
        raise ValueError(f"{name} has shape {actual}; expected {expected}")


def check_range(name: str, values: np.ndarray, low: float, high: float) -> None:
    if not low <= values.min() <= values.max() <= high:
        raise ValueError(
            f"{name} ranges from {values.min()} to {values.max()}; expected values "
            f"from {low} to {high}"
        )


def _check_products(
    products: np.ndarray, angular_momenta: np.ndarray, feature_count: int
) -> None:
    check_shape("products", products.shape, (len(products), len(Product._fields)))
    feature_indices, coupled_l = products[:, : CHANNEL_COLUMNS.start].T
    channels = products[:, CHANNEL_COLUMNS]
    check_range("product channels", channels, NO_CHANNEL, len(angular_momenta) - 1)
    if not np.array_equal(np.unique(feature_indices), np.arange(feature_count)):
        raise ValueError(f"products do not define features 0 to {feature_count - 1}")
    # (product, side, factor); an absent factor has l = 0
    l = np.append(angular_momenta, 0)[channels].reshape(-1, 2, 2)
    is_too_low = coupled_l[:, None] < abs(l[..., 0] - l[..., 1])
    is_too_high = coupled_l[:, None] > l.sum(axis=2)
    invalid = np.flatnonzero((is_too_low | is_too_high).any(axis=1))
    if len(invalid):
        raise ValueError(f"product {invalid[0]} violates the triangle rule of l")
