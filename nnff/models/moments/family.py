"""The initialization that `mtp` and `dp` share."""

from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch

from nnff.models.family import GaussianPrior, ModelFamily
from nnff.models.moments.architecture import MomentArchitecture
from nnff.models.moments.descriptor import Descriptor
from nnff.models.moments.network import Network
from nnff.models.moments.repulsion import ShortRangeModel
from nnff.models.prediction import get_batch_graph
from nnff.models.statistics import DatasetStatistics

SHORT_RANGE_MODEL = ShortRangeModel()
AnyArchitecture = TypeVar("AnyArchitecture", bound=MomentArchitecture)


@dataclass(frozen=True, kw_only=True)
class MomentFamily(ModelFamily):
    # A feature with no variance in the sample may have plenty elsewhere.
    min_feature_std: float = 0.03

    def compute_inner_distances(self, statistics: DatasetStatistics) -> np.ndarray:
        return SHORT_RANGE_MODEL.compute_inner_distances(
            statistics.atomic_numbers, statistics.min_pair_distances, statistics.cutoff
        )

    def build_architecture(
        self,
        statistics: DatasetStatistics,
        descriptor: Descriptor,
        network: Network,
        prior: GaussianPrior,
    ) -> MomentArchitecture:
        """Add the repulsion, and standardize each element's features on the sample."""
        shape = statistics.element_count, network.feature_count
        architecture = MomentArchitecture(
            family=self,
            atomic_numbers=statistics.atomic_numbers,
            cutoff=statistics.cutoff,
            min_pair_distances=statistics.min_pair_distances,
            reference_energies=statistics.reference_energies,
            energy_scale=statistics.energy_scale,
            descriptor=descriptor,
            feature_means=np.zeros(shape),
            feature_stds=np.ones(shape),
            network=network,
            short_range=SHORT_RANGE_MODEL,
            repulsion=SHORT_RANGE_MODEL.compute_repulsion_splines(
                statistics.atomic_numbers,
                self.compute_inner_distances(statistics),
                statistics.cutoff,
            ),
        )
        return self.standardize_features(architecture, statistics, prior)

    def standardize_features(
        self,
        architecture: AnyArchitecture,
        statistics: DatasetStatistics,
        prior: GaussianPrior,
    ) -> AnyArchitecture:
        """Replace the means of 0 and stds of 1 by each element's on the sample."""
        shape = architecture.feature_means.shape
        parameters = torch.tensor(prior.means, dtype=torch.float32)
        potential = architecture.create_potential(parameters)
        graph = get_batch_graph(potential, statistics.sample).with_dtype(torch.float32)
        features = potential.compute_descriptors(graph)
        means, stds = np.zeros(shape), np.ones(shape)
        for element, centers in enumerate(graph.element_indices):
            element_features = features[centers].double().numpy()
            if len(element_features):
                means[element] = element_features.mean(axis=0)
                stds[element] = np.hypot(
                    element_features.std(axis=0), self.min_feature_std
                )
        return replace(architecture, feature_means=means, feature_stds=stds)
