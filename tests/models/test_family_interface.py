"""A family that defines only its site energies runs and trains through autograd."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import nnff
from nnff.backends.numba_backend.backend import NumbaBackend
from nnff.config import Settings
from nnff.data.reading import read_frames
from nnff.models.architecture import Architecture
from nnff.models.family import GaussianPrior, ModelCounts, ModelFamily
from nnff.models.prediction import predict_observables
from nnff.training.hyperparameters import Hyperparameters
from nnff.training.planning import make_plan
from nnff.training.progress import TrainingProgress
from nnff.training.trainers import create_trainer
from tests.samples import make_labelled_alloys, make_structures

BASIS_SIZE = 6


class TwoHopArchitecture(Architecture):
    """A pair potential, plus a sum over the neighbors' coordination numbers."""

    @property
    def interaction_range(self):
        return 2 * self.cutoff

    def get_layer_sizes(self):
        return {"pair": BASIS_SIZE, "message": BASIS_SIZE, "bias": 1}

    def compute_site_energies(self, parameters, graph):
        def sum_pairs(values):
            zeros = values.new_zeros(graph.center_count)
            return zeros.index_add(0, graph.center_indices, values)

        pair, message, bias = (parameters[s] for s in self.parameter_slices.values())
        x = 1 - graph.pair_vectors.norm(dim=1, keepdim=True) / self.cutoff
        basis = (2 * x.clamp(min=0)) ** torch.arange(2, 2 + BASIS_SIZE)
        coordinations = sum_pairs(basis[:, 0])[graph.neighbor_indices] / 10
        energies = sum_pairs(basis @ pair + basis @ message * coordinations) + bias
        references = torch.tensor(self.reference_energies)[graph.center_species]
        return references + energies


@dataclass(frozen=True, kw_only=True)
class TwoHopFamily(ModelFamily):
    name = "two-hop"
    sizes = ({"hidden": (1,)},)

    def count_parameters(self, element_count, size):
        return ModelCounts(2 * BASIS_SIZE + 1, BASIS_SIZE)

    def initialize_model(self, statistics, size, rng):
        architecture = TwoHopArchitecture(
            family=self,
            atomic_numbers=statistics.atomic_numbers,
            cutoff=statistics.cutoff,
            min_pair_distances=statistics.min_pair_distances,
            reference_energies=statistics.reference_energies,
            energy_scale=statistics.energy_scale,
        )
        return architecture, GaussianPrior.create(np.zeros(2 * BASIS_SIZE + 1), 3.0)


@pytest.fixture
def plan(monkeypatch):
    family = TwoHopFamily(
        parameter_count_factor=1,
        atoms_per_parameter=1,
        adam_learning_rate=0.1,
        bpm_learning_rate=0.1,
    )
    monkeypatch.setattr(Hyperparameters, "get_family", lambda *_: family)
    settings = Settings.from_mapping({"cutoff": 4.0, "device": "cpu"})
    return make_plan(
        read_frames(make_labelled_alloys(8, elements=("Cu",))), None, settings
    )


def test_filter_trains_family_without_kernels(plan):
    trainer, test_batch = create_trainer(plan), plan.loader.load_batch([6, 7])

    for index in range(6):
        trainer.step(plan.loader.load_batch([index]), TrainingProgress())

    predicted = predict_observables(trainer.potential, test_batch.structures)
    force_rmse = np.std(predicted.forces - test_batch.labels.forces)
    assert force_rmse < 0.2 * test_batch.labels.forces.std()


def test_two_hop_forces_match_finite_differences(plan, monkeypatch):
    # Chunks this small would cut the second hop, if the batch were split.
    limits = NumbaBackend.limits._replace(max_prediction_pairs=30)
    monkeypatch.setattr(NumbaBackend, "limits", limits)
    architecture = plan.initial_model.architecture
    parameters = np.random.default_rng(0).normal(size=sum(architecture.layer_sizes))
    model = nnff.Model(architecture, parameters, plan.initial_model.prior_std)
    step_size = 1e-5  # Å; truncation error ~ step_size², roundoff ~ 1e-14 / step_size
    frames = [make_labelled_alloys(1, elements=("Cu",))[0].copy() for _ in range(3)]
    frames[1].positions[2, 1] += step_size
    frames[2].positions[2, 1] -= step_size

    energies, forces, _ = predict_observables(
        model.create_potential(precision="float64"), make_structures(model, frames)
    )

    assert abs(forces[2, 1]) > 0.01
    assert_allclose(
        forces[2, 1], (energies[2] - energies[1]) / (2 * step_size), rtol=1e-6
    )
