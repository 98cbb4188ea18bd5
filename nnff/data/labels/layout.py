"""The roles of a frame's keys. Most frames of a file share them, so they are cached."""

import re
from functools import lru_cache
from typing import NamedTuple

from nnff.data.labels.keys import parse_label_key
from nnff.data.labels.stated_units import get_unit_subject

_CONVERGENCE_KEY = re.compile(
    r"(is_)?((scf|electronic)_?converge(d|nce)|converged_(scf|electronic))", re.I
)
_LABEL_WEIGHT = re.compile(r"config_(energy|forces|stress|virial)s?_weight")
_NON_METADATA_KEYS = ("weight", "config_weight", "config_type", "energies")


class KeyLayout(NamedTuple):
    tensor_keys: tuple[str, ...]  # named like a stress or a virial
    has_alternatives: bool  # several keys are named like one label
    states_units: bool
    convergence_keys: tuple[str, ...]
    label_weight_keys: dict[str, str]  # by quantity
    weight_key: str | None
    config_type_key: str | None
    # All others. Labels and their units, written out again, would compete.
    metadata_keys: tuple[str, ...]


@lru_cache(maxsize=64)
def classify_keys(names: tuple[str, ...]) -> KeyLayout:
    names_by_lower_case = {name.lower(): name for name in names}
    labels = {name: key for name in names if (key := parse_label_key(name))}
    tensor_keys = [
        n for n, key in labels.items() if key.quantity in ("stress", "virial")
    ]
    distinct_labels = {
        key.quantity.replace("virial", "stress") for key in labels.values()
    }
    unit_keys = [name for name in names if get_unit_subject(name) is not None]
    label_weight_keys = {
        match[1]: name
        for name in names
        if (match := _LABEL_WEIGHT.fullmatch(name.lower()))
    }
    used_keys = {*labels, *unit_keys, *label_weight_keys.values()}
    return KeyLayout(
        tensor_keys=tuple(tensor_keys),
        has_alternatives=len(distinct_labels) < len(labels),
        states_units=bool(unit_keys) or any(key.unit for key in labels.values()),
        convergence_keys=tuple(filter(_CONVERGENCE_KEY.fullmatch, names)),
        label_weight_keys=label_weight_keys,
        weight_key=names_by_lower_case.get(
            "weight", names_by_lower_case.get("config_weight")
        ),
        config_type_key=names_by_lower_case.get("config_type"),
        metadata_keys=tuple(
            name
            for name in names
            if name not in used_keys and name.lower() not in _NON_METADATA_KEYS
        ),
    )
