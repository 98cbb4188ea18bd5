"""Which keys a source has and which gave labels, and the errors that follow from it."""

from collections import Counter
from collections.abc import Container, Mapping
from typing import Any

from nnff.data.labels.keys import could_name_energy, could_name_forces, parse_label_key
from nnff.data.source import Source
from nnff.errors import InputError

MAX_LISTED_KEYS = 100


class KeyUsage:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.possible_labels: dict[
            str, str
        ] = {}  # unrecognized key -> label it may hold
        self._seen_keys: set[str] = set()
        self._frame_counts: Counter[tuple[str, str]] = Counter()  # by (quantity, key)

    def add_seen_keys(
        self, values: Mapping[str, Any], per_atom_keys: Container[str]
    ) -> None:
        for name in values.keys() - self._seen_keys:
            is_label = parse_label_key(name) is not None
            if is_label or len(self._seen_keys) < MAX_LISTED_KEYS:
                self._seen_keys.add(name)
            value = values[name]
            if is_label:
                continue
            if (
                name in per_atom_keys
                and value.dtype.kind == "f"
                and could_name_forces(name)
            ):
                self.possible_labels[name] = "forces"
            elif isinstance(value, float) and value < 0 and could_name_energy(name):
                self.possible_labels[name] = "energy"

    def add_used_keys(self, keys: Mapping[str, str]) -> None:
        for quantity_and_key in keys.items():
            self._frame_counts[quantity_and_key] += 1

    def finish_source(self) -> None:
        if self.source.labels.strict:
            self._check_named_keys()
            self._check_missed_labels()
        self.source.log.key_counts.update(self._frame_counts)
        self.source.log.seen_keys.update(map(str.lower, self._seen_keys))
        for _, name in self._frame_counts:
            key = parse_label_key(name)
            if key and key.is_free_energy:
                self.source.note_free_energy()
            if key and key.is_gradient:
                self.source.add_note(f"the forces are the negative of {name!r}.")

    def _describe_keys(self) -> str:
        return f"Found: {', '.join(sorted(self._seen_keys)) or 'only positions'}."

    def _check_named_keys(self) -> None:
        """A key that the user names may be absent from a frame, but not from all."""
        seen_keys = {name.lower() for name in self._seen_keys}
        seen_labels = filter(None, map(parse_label_key, self._seen_keys))
        has_tensor = any(key.quantity in ("stress", "virial") for key in seen_labels)
        used = {quantity for quantity, _ in self._frame_counts}
        for quantity, name in self.source.labels.keys.items():
            if name.lower() in seen_keys:
                continue
            # Of several files, some may have no stress, or have it under the other key.
            is_tensor = quantity in ("stress", "virial")
            if is_tensor and (not has_tensor or used & {"stress", "virial"}):
                continue
            raise InputError(
                f"{self.source.name}: no frame has the key {name}. "
                f"{self._describe_keys()} Correct --{quantity}-key."
            )

    def _check_missed_labels(self) -> None:
        """Refuse a source whose labels seem to be there, under an unknown name."""
        request = self.source.labels
        used = {quantity for quantity, _ in self._frame_counts}
        suggestions = {
            label: name for name, label in sorted(self.possible_labels.items())
        }
        if not used and request.required:
            raise InputError(
                f"{self.source.name}: no labels (energy, forces or stress). "
                f"{self._describe_keys()} Use --energy-key "
                f"{suggestions.get('energy', 'NAME')} and --forces-key "
                f"{suggestions.get('forces', 'NAME')}, or give labelled data."
            )
        for label, name in suggestions.items():
            is_settled = label in request.disabled or label in request.keys
            if used and not (label in used or is_settled):
                raise InputError(
                    f"{self.source.name}: no {label}. {self._describe_keys()} Use "
                    f"--{label}-key {name}, or --{label}-key none to do without."
                )
