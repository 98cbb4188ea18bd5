"""The stored keys of a model's parts.

Each table maps a stored key to the field that holds its value, so a field can be
renamed without changing the format.
"""

from typing import NamedTuple, Protocol, cast

from nnff.basis.tensor_graph import TensorGraph
from nnff.models.architecture import Architecture
from nnff.models.families import FAMILIES
from nnff.models.guard import ExtrapolationGuard
from nnff.models.guard.baseline import Baseline, BaselineCoefficients
from nnff.models.guard.blending import BlendingGuard
from nnff.models.guard.ranges import RangeGuard
from nnff.models.messages.architecture import MessageArchitecture, MessageLayer
from nnff.models.messages.checks import check_message_architecture
from nnff.models.messages.family import TwoLayerFamily
from nnff.models.moments.architecture import MomentArchitecture
from nnff.models.moments.checks import check_architecture
from nnff.models.moments.descriptor import Descriptor
from nnff.models.moments.network import Network
from nnff.models.moments.radial import RadialEmbedding, RadialMixture
from nnff.models.moments.repulsion import ShortRangeModel
from nnff.storage.container import Tree
from nnff.uncertainty.error_bars import Uncertainty

ARCHITECTURE_KEYS = {
    "atomic_numbers": "atomic_numbers",
    "cutoff": "cutoff",
    "min_pair_distances": "min_pair_distances",
    "reference_energies": "reference_energies",
    "energy_scale": "energy_scale",
}
MOMENT_ARCHITECTURE_KEYS = {
    "feature_means": "feature_means",
    "feature_stds": "feature_stds",
    "repulsion": "repulsion",
}
DESCRIPTOR_KEYS = {
    "basis": "basis",
    "basis_means": "basis_means",
    "angular_momenta": "angular_momenta",
    "products": "products",
}
RADIAL_MIXTURE_KEYS = {
    "mixing": "mixing",
    "channel_count": "channel_count",
    "term_count": "term_count",
    "is_additive": "is_additive",
}
RADIAL_EMBEDDING_KEYS = {
    "widths": "widths",
    "scaling": "scaling",
    "nodes": "nodes",
    "interpolation": "interpolation",
}
NETWORK_KEYS = {
    "feature_count": "feature_count",
    "hidden_widths": "hidden_widths",
    "activation": "activation",
    "has_linear_unit": "has_linear_unit",
}
MESSAGE_LAYER_KEYS = {
    "cutoff": "cutoff",
    "term_count": "term_count",
    "basis_scale": "basis_scale",
}
MESSAGE_GRAPH_NAMES = "states", "message", "features"
TENSOR_GRAPH_KEYS = {
    "angular_momenta": "angular_momenta",
    "argument_indices": "argument_indices",
    "products": "products",
    "output_channels": "output_channels",
}
SHORT_RANGE_KEYS = {
    "clamp_start": "clamp_start",
    "clamp_end": "clamp_end",
    "repulsion_start": "repulsion_start",
    "repulsion_end": "repulsion_end",
    "unseen_bond_fraction": "unseen_bond_fraction",
    "max_cutoff_fraction": "max_cutoff_fraction",
}
RANGE_GUARD_KEYS = {
    "max_scores": "max_feature_distances",
    "min_energies": "min_energies",
    "max_energies": "max_energies",
}
BLENDING_GUARD_KEYS = {
    "min_energies": "min_energies",
    "projections": "projections",
    "floor_depths": "floor_depths",
    "ceiling_heights": "ceiling_heights",
    "blend_onsets": "blend_onsets",
    "blend_ratios": "blend_ratios",
    "margins": "margins",
    "composition_products": "composition_products",
    "gram_factors": "gram_factors",
    "max_leverages": "max_leverages",
    "typical_leverages": "typical_leverages",
    "site_noise": "site_noise",
    "atom_counts": "atom_counts",
}
BASELINE_KEYS = {
    "stiffness": "stiffness",
    "energy_products": "energy_products",
    "strain_products": "strain_products",
}
BASELINE_COEFFICIENT_KEYS = {
    "repulsion": "repulsion",
    "density": "density",
    "attraction": "attraction",
    "constant": "constant",
    "residual": "residual",
}
UNCERTAINTY_KEYS = {
    "posterior_samples": "posterior_samples",
    "force_scale": "force_scale",
    "force_floor": "force_floor",
    "energy_scale": "energy_scale",
    "force_weights": "force_weights",
    "force_step": "force_step",
    "typical_force_std": "typical_force_std",
    "energy_std_threshold": "energy_std_threshold",
    "force_sample_indices": "force_sample_indices",
}


def encode_fields(instance: object, keys: dict[str, str]) -> Tree:
    return {key: getattr(instance, field) for key, field in keys.items()}


def decode_fields(tree: Tree, keys: dict[str, str]) -> Tree:
    return {field: tree[key] for key, field in keys.items()}


class ArchitectureSchema(Protocol):
    """The part of an architecture that is specific to its family."""

    def encode_architecture(self, architecture: Architecture) -> Tree: ...

    def decode_architecture(self, tree: Tree, common_fields: Tree) -> Architecture:
        """Raise ValueError if the arrays are inconsistent."""


class MomentSchema(NamedTuple):
    radial_type: type[RadialMixture | RadialEmbedding]
    radial_keys: dict[str, str]

    def encode_architecture(self, architecture: Architecture) -> Tree:
        architecture = cast(MomentArchitecture, architecture)
        tree = encode_fields(architecture, MOMENT_ARCHITECTURE_KEYS) | {
            "descriptor": encode_fields(architecture.descriptor, DESCRIPTOR_KEYS),
            "radial": encode_fields(architecture.descriptor.radial, self.radial_keys),
            "network": encode_fields(architecture.network, NETWORK_KEYS),
            "short_range": encode_fields(architecture.short_range, SHORT_RANGE_KEYS),
        }
        if isinstance(architecture, MessageArchitecture):
            tree["messages"] = _encode_message_layer(architecture.messages)
        return tree

    def decode_architecture(self, tree: Tree, common_fields: Tree) -> Architecture:
        values: Tree = dict(
            descriptor=Descriptor(
                radial=self.radial_type(
                    **decode_fields(tree["radial"], self.radial_keys)
                ),
                **decode_fields(tree["descriptor"], DESCRIPTOR_KEYS),
            ),
            network=Network(**decode_fields(tree["network"], NETWORK_KEYS)),
            short_range=ShortRangeModel(
                **decode_fields(tree["short_range"], SHORT_RANGE_KEYS)
            ),
            **decode_fields(tree, MOMENT_ARCHITECTURE_KEYS),
            **common_fields,
        )
        if "messages" not in tree:
            architecture = MomentArchitecture(**values)
            check_architecture(architecture)
            return architecture
        values["family"] = TwoLayerFamily()
        architecture = MessageArchitecture(
            **values,
            messages=_decode_message_layer(tree["messages"]),
        )
        check_message_architecture(architecture)
        return architecture


def _encode_message_layer(layer: MessageLayer) -> Tree:
    return encode_fields(layer, MESSAGE_LAYER_KEYS) | {
        name: encode_fields(getattr(layer, name), TENSOR_GRAPH_KEYS)
        for name in MESSAGE_GRAPH_NAMES
    }


def _decode_message_layer(tree: Tree) -> MessageLayer:
    graphs: Tree = {
        name: TensorGraph(**decode_fields(tree[name], TENSOR_GRAPH_KEYS))
        for name in MESSAGE_GRAPH_NAMES
    }
    return MessageLayer(**decode_fields(tree, MESSAGE_LAYER_KEYS) | graphs)


ARCHITECTURE_SCHEMAS: dict[str, ArchitectureSchema] = {
    "mtp": MomentSchema(RadialMixture, RADIAL_MIXTURE_KEYS),
    "dp": MomentSchema(RadialEmbedding, RADIAL_EMBEDDING_KEYS),
}


def encode_architecture(architecture: Architecture) -> Tree:
    family = architecture.family
    return {
        "family": family.name,
        **encode_fields(architecture, ARCHITECTURE_KEYS),
        **ARCHITECTURE_SCHEMAS[family.name].encode_architecture(architecture),
    }


def decode_architecture(tree: Tree) -> Architecture:
    family = FAMILIES[tree["family"]]
    common_fields = decode_fields(tree, ARCHITECTURE_KEYS) | {"family": family}
    return ARCHITECTURE_SCHEMAS[family.name].decode_architecture(tree, common_fields)


def encode_guard(guard: ExtrapolationGuard) -> Tree:
    if not isinstance(guard, BlendingGuard):
        return encode_fields(guard, RANGE_GUARD_KEYS)
    baseline = encode_fields(guard.baseline, BASELINE_KEYS)
    baseline |= encode_fields(guard.baseline.coefficients, BASELINE_COEFFICIENT_KEYS)
    return encode_fields(guard, BLENDING_GUARD_KEYS) | {"baseline": baseline}


def decode_guard(tree: Tree) -> ExtrapolationGuard:
    if "baseline" not in tree:
        return RangeGuard(**decode_fields(tree, RANGE_GUARD_KEYS))
    coefficients = decode_fields(tree["baseline"], BASELINE_COEFFICIENT_KEYS)
    baseline = Baseline(
        coefficients=BaselineCoefficients(**coefficients),
        **decode_fields(tree["baseline"], BASELINE_KEYS),
    )
    return BlendingGuard(baseline=baseline, **decode_fields(tree, BLENDING_GUARD_KEYS))


def encode_uncertainty(uncertainty: Uncertainty) -> Tree:
    return encode_fields(uncertainty, UNCERTAINTY_KEYS)


def decode_uncertainty(tree: Tree) -> Uncertainty:
    return Uncertainty(**decode_fields(tree, UNCERTAINTY_KEYS))
