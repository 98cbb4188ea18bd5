"""The model families, by their name in --model and in stored files."""

from nnff.models.dp import DeepPotentialFamily
from nnff.models.family import ModelFamily
from nnff.models.mtp import MomentTensorFamily

FAMILIES: dict[str, ModelFamily] = {
    family.name: family for family in (MomentTensorFamily(), DeepPotentialFamily())
}

# The settings that fix the shape of a model of any family.
SIZE_SETTING_NAMES = tuple(
    dict.fromkeys(name for family in FAMILIES.values() for name in family.sizes[0])
)
