"""The descriptors against published counts and closed forms."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import eval_legendre

from nnff.basis.contractions import enumerate_contractions
from nnff.basis.harmonics import compute_monomial_expansion
from nnff.basis.invariants import Product
from nnff.config import Settings
from nnff.data.reading import read_frames
from nnff.models.prediction import get_batch_graph
from nnff.training.planning import make_plan
from tests.samples import (
    make_alloy,
    make_labelled_alloys,
    make_random_model,
    make_structures,
)

SHAPEEV_COUNTS = zip(
    range(2, 26, 2),
    [1, 2, 5, 9, 16, 29, 52, 92, 163, 288, 500, 864],
    [1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6],
    strict=True,
)


@pytest.mark.parametrize(
    ("level", "feature_count", "radial_count"), list(SHAPEEV_COUNTS)
)
def test_contraction_counts_match_shapeev(level, feature_count, radial_count):
    contractions = enumerate_contractions(level)

    assert len(contractions) == feature_count
    assert (
        len({mu for graph in contractions for mu, _ in graph.factors}) == radial_count
    )


def test_harmonics_contract_to_legendre_polynomials():
    u = np.random.default_rng(0).normal(size=(2, 3))
    u /= np.linalg.norm(u, axis=1, keepdims=True)
    exponents, coefficients = compute_monomial_expansion(8)

    first, second = (u[:, None] ** exponents).prod(axis=2) @ coefficients[:, 0]

    contracted = np.add.reduceat(first * second, np.arange(9) ** 2)
    assert_allclose(contracted, eval_legendre(np.arange(9), u[0] @ u[1]), atol=1e-12)


def compute_first_features(model, atoms):
    """Return the features of atom 0, its graph and the potential."""
    potential = model.create_potential(precision="float64")
    structures = make_structures(model, [atoms])
    graph = structures.slice_graph(get_batch_graph(potential, structures), slice(0, 1))
    features = potential.compute_features(potential.compute_moments(graph))
    return features[0].numpy(), graph, potential


def test_mtp_features_equal_contractions_of_cartesian_tensors():
    features, graph, potential = compute_first_features(
        make_random_model("mtp"), make_alloy(3)
    )
    descriptor = potential.descriptor
    pair_terms = potential.backend.compute_pair_terms(graph, potential.splines, 0)
    f = pair_terms.radial[:, 0].numpy()
    u = torch.nn.functional.normalize(graph.pair_vectors).numpy()
    n1, n2 = (np.flatnonzero(descriptor.angular_momenta == l)[0] for l in (1, 2))
    M1 = f[:, n1] @ u
    M2 = np.einsum("p,pa,pb->ab", f[:, n2], u, u) - f[:, n2].sum() * np.eye(3) / 3

    def get_feature(coupled_l, **channels):
        _, *columns = Product(0, coupled_l, **channels)
        return features[descriptor.products[:, 1:].tolist().index(columns)]

    # The factors are those that give each coupling unit variance.
    assert_allclose(get_feature(1, a=n1, c=n1), M1 @ M1)
    assert_allclose(get_feature(2, a=n2, c=n2), 1.5 * np.sum(M2 * M2))
    assert_allclose(get_feature(1, a=n1, c=n1, d=n2), 0.9**0.5 * M1 @ M2 @ M1)


def test_dp_features_match_closed_form():
    model = make_random_model("dp")
    features, graph, potential = compute_first_features(model, make_alloy(3))
    radial = potential.descriptor.radial
    r = graph.pair_vectors.norm(dim=1)
    t = ((r - 0.5) / (model.cutoff - 0.5)).clamp(0, 1)
    s = (1 - 10 * t**3 + 15 * t**4 - 6 * t**5) / r

    A = torch.zeros(8, 4).double()
    for pair, pair_type in enumerate(graph.pair_types.tolist()):
        center, neighbor = divmod(pair_type, 2)
        mean, std, N_c = radial.scaling[center, neighbor]
        inputs = ((s[pair] - mean) / std).expand(2, 1)
        embeddings = radial.compute_embeddings(potential.radial_parameters, inputs)
        direction = torch.cat([torch.ones(1), graph.pair_vectors[pair] / r[pair]])
        A += torch.outer(embeddings[neighbor, 0], s[pair] * direction) / N_c

    # The network is interpolated by a polynomial of degree 15 and a spline.
    expected = (A @ A[:2].T).flatten()
    assert_allclose(features, expected, atol=1e-2 * float(expected.abs().max()))


def test_dp_layer_sizes_match_paper():
    paper = {"model": "dp", "embedding": [25] * 3, "axis": 16, "hidden": [50] * 3}
    data = read_frames(make_labelled_alloys(3, elements=("Cu",)))

    plan = make_plan(
        data, None, Settings.from_mapping(paper | {"block_size": 10240}), None
    )

    assert plan.initial_model.architecture.layer_sizes == [
        50,
        650,
        650,
        20050,
        2550,
        2550,
        51,
    ]
    assert plan.blocks.sizes == [1350, 10240, 9810, 5151]


def test_parameter_count_is_nearly_linear_in_element_count():
    metals = "Al", "Ni", "Cu", "Pd", "Ag", "Pt", "Au", "C"
    count_of_4, count_of_8 = (
        len(make_random_model("mtp", metals[:count]).parameters) for count in (4, 8)
    )

    assert count_of_4 < count_of_8 < 2.2 * count_of_4
