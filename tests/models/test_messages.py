"""What is particular to a second layer. The other suites also run on such a model."""

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import molecule
from numpy.testing import assert_allclose

import nnff
from nnff.config import Settings
from nnff.data.reading import read_frames
from nnff.graph.observables import Observables
from nnff.jacobian import autograd
from nnff.jacobian.rows import compute_parameter_gradient, iterate_jacobian_rows
from nnff.models.messages.family import TwoLayerFamily
from nnff.models.prediction import iterate_descriptors, predict_per_atom
from nnff.serialization.migrations import read_container
from nnff.storage.container import load_arrays, write_container
from nnff.training.hyperparameters import Hyperparameters
from nnff.training.planning import make_plan
from tests.samples import (
    SMALL_SETTINGS,
    label_with_emt,
    make_alloy,
    make_labelled_alloys,
    make_random_model,
    make_structures,
)


@pytest.fixture(scope="module")
def model():
    return make_random_model("two_layer")


def test_atom_affects_site_energies_up_to_interaction_range(model):
    message_cutoff = model.architecture.messages.cutoff
    potential = model.create_potential(precision="float64")

    def compute_first_energy(second_x, third_x):
        atoms = Atoms("CuAuCu", [(0, 0, 0), (second_x, 0, 0), (third_x, 0, 0)])
        return predict_per_atom(potential, make_structures(model, [atoms])).energies[0]

    near, far = message_cutoff - 0.5, message_cutoff + 0.01
    assert model.architecture.interaction_range == model.cutoff + message_cutoff
    assert near + 3 > model.cutoff
    assert (
        abs(compute_first_energy(near, near + 3) - compute_first_energy(near, 50))
        > 1e-7
    )
    assert compute_first_energy(far, far + 3) == compute_first_energy(far, 50)


def test_chunks_give_results_of_whole_batch(model):
    structures = make_structures(model, [make_alloy(0, repeat=(3, 3, 2)), Atoms("Au")])
    whole, chunked = (model.create_potential(precision="float64") for _ in range(2))
    chunked.backend.limits = chunked.backend.limits._replace(max_prediction_pairs=100)

    actual, expected = (
        [
            *predict_per_atom(potential, structures),
            torch.cat([x for *_, x in iterate_descriptors(potential, structures)]),
        ]
        for potential in (chunked, whole)
    )

    assert len(list(iterate_descriptors(chunked, structures))) > 3
    for actual_values, expected_values in zip(actual, expected, strict=True):
        assert_allclose(actual_values, expected_values, rtol=1e-11, atol=1e-12)


def test_rows_of_deep_network_and_trained_mixing_match_autograd():
    elements = "Ni", "Cu", "Pd", "Au"
    settings = Settings.from_mapping(
        SMALL_SETTINGS["two_layer"] | {"hidden": (2, 2), "device": "cpu"}
    )
    plan = make_plan(
        read_frames(make_labelled_alloys(6, elements=elements)), None, settings
    )
    potential = plan.initial_model.create_potential(precision="float64")
    structures = make_structures(
        plan.initial_model, [make_alloy(0, elements, (2, 2, 1))]
    )

    actual, expected = (
        torch.cat([part.values for part in iterate(potential, structures, True)])
        for iterate in (iterate_jacobian_rows, autograd.iterate_jacobian_rows)
    )

    assert_allclose(actual, expected, rtol=1e-8, atol=1e-9)


def test_gradient_of_pieces_is_that_of_whole_frames(model):
    frames = [make_alloy(0, repeat=(6, 2, 2)), Atoms("Au"), make_alloy(1)]
    structures, rng = make_structures(model, frames), np.random.default_rng(0)
    shapes = len(frames), (structures.center_count, 3), (len(frames), 6)
    coefficients = Observables(*(rng.normal(size=shape) for shape in shapes))
    potential = model.create_potential(precision="float64")
    potential.backend.limits = potential.backend.limits._replace(max_gradient_pairs=15)

    actual = compute_parameter_gradient(potential, structures, coefficients, True)

    expected = autograd.compute_parameter_gradient(
        potential, structures, coefficients, True
    )
    assert_allclose(actual, expected, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("elements", [("Cu",), ("Ni", "Cu", "Pd", "Au")])
def test_parameter_count_is_that_of_the_model(elements):
    model = make_random_model("two_layer", elements)

    counts = TwoLayerFamily().count_parameters(
        len(elements), SMALL_SETTINGS["two_layer"]
    )

    assert counts == (len(model.parameters), model.architecture.network.feature_count)


def make_labelled_molecules():
    frames = [molecule("CH3OH") for _ in range(6)]
    for seed, atoms in enumerate(frames):
        atoms.rattle(0.05, seed)
    return list(map(label_with_emt, frames))


@pytest.mark.parametrize(
    ("settings", "is_metal", "expected"),
    [
        ({}, False, 2),
        ({}, True, 1),
        ({"max_time": 1}, False, 1),
        ({"layers": 1}, False, 1),
        ({"layers": 2, "max_time": 1}, True, 2),
        ({"level": 12}, False, 1),
        ({"optimizer": "adam"}, False, 1),
    ],
    ids=str,
)
def test_layer_count_follows_data_time_and_settings(settings, is_metal, expected):
    data = read_frames(
        make_labelled_alloys(6) if is_metal else make_labelled_molecules()
    )
    # Six frames then count as enough data.
    ample = Hyperparameters().override_values(
        {
            "two_layer.parameter_count_factor": 500,
            "sizing.max_unconditional_parameters": 4000,
        }
    )
    settings = Settings.from_mapping(settings | {"device": "cpu", "check_data": False})

    plan = make_plan(data, None, settings, hyperparameters=ample)

    assert plan.settings.layers == expected
    assert plan.initial_model.architecture.get_shape_summary()["layers"] == expected


def test_few_frames_give_one_layer():
    data = read_frames(make_labelled_molecules())

    plan = make_plan(data, None, Settings(check_data=False))

    assert plan.settings.layers == 1


def test_other_depth_drops_sizes_of_a_recorded_run(tmp_path):
    settings = SMALL_SETTINGS["two_layer"] | {"epochs": 1}
    nnff.train(make_labelled_alloys(6), out=tmp_path, **settings)

    same, other = (
        Settings.from_mapping({"layers": count}, tmp_path / "settings.toml")
        for count in (2, 1)
    )

    assert same.channels == settings["channels"]
    assert (other.channels, other.level, other.cutoff) == (None, None, 4.5)


def test_second_layer_of_dp_is_refused():
    with pytest.raises(nnff.InputError, match="--layers 2 belongs to --model mtp"):
        nnff.train(make_labelled_alloys(6), model="dp", layers=2)


@pytest.mark.parametrize("graph", ["states", "message", "features"])
@pytest.mark.parametrize(
    "name", ["angular_momenta", "argument_indices", "products", "output_channels"]
)
def test_inconsistent_graph_is_refused(model, tmp_path, graph, name):
    model.save(tmp_path / "model.h5")
    tree = load_arrays(read_container(tmp_path / "model.h5", "model"))
    arrays = tree["architecture"]["messages"][graph]
    arrays[name] = np.flip(arrays[name][1:] + 1)
    write_container(tmp_path / "model.h5", "model", tree)

    with pytest.raises(nnff.InputError, match="damaged"):
        nnff.load(tmp_path / "model.h5")
