"""Turning structures with freely named keys into frames."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nnff.data.checks import build_frame, validate_array
from nnff.data.frames import Frame
from nnff.data.labels.key_usage import KeyUsage
from nnff.data.labels.keys import parse_label_key
from nnff.data.labels.layout import KeyLayout, classify_keys
from nnff.data.labels.selection import select_keys
from nnff.data.labels.stated_units import find_stated_factors, resolve_units
from nnff.data.labels.stress_check import StressCheck
from nnff.data.metadata import Metadata, copy_plain_values
from nnff.data.source import Omission, OmittedFrame, ReadResult, Source
from nnff.errors import InputError

_PER_ATOM_RESULTS = ("magmoms", "charges")  # of a calculator, kept as metadata
_PER_FRAME_RESULTS = ("magmom", "dipole")


@dataclass
class Record:
    """One structure as its source holds it, before any validation."""

    numbers: np.ndarray
    positions: np.ndarray
    cell: Any
    pbc: np.ndarray
    info: dict[str, Any]  # one value per frame
    arrays: dict[str, np.ndarray]  # one row per atom
    results: Mapping[str, Any] = field(default_factory=dict)  # of an ASE calculator
    constraints: tuple[dict[str, Any], ...] = ()


def label_records(records: Iterable[Record], source: Source) -> Iterator[ReadResult]:
    """Yield a frame for each record of `source`, and log the keys that were used."""
    finder = _LabelFinder(source)
    has_frames = False
    for frame_index, record in enumerate(records):
        result = finder.label_record(record, frame_index)
        has_frames |= isinstance(result, Frame)
        yield result
    if has_frames:
        finder.stress_check.raise_if_implausible()
        finder.usage.finish_source()


class _LabelFinder:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.usage = KeyUsage(source)
        self.stress_check = StressCheck()
        self._last_signature: tuple | None = None
        self._last_keys: dict[str, str] = {}
        self._converted_frame_location = ""  # of the last one that stated other units
        self._converted_quantities: set[str] = set()

    def label_record(self, record: Record, frame_index: int) -> ReadResult:
        source_location = self.source.locate_frame(frame_index)
        values = _collect_values(record)
        self.usage.add_seen_keys(values, record.arrays)
        layout = classify_keys(tuple(values))
        for name in layout.convergence_keys:
            if _is_zero(values[name]) or str(values[name]).lower() in ("no", "false"):
                return OmittedFrame(frame_index, Omission.UNCONVERGED)
        for name in layout.tensor_keys:
            if _is_placeholder(values[name]):
                del values[name]

        keys = self._select_keys(record, values, layout, source_location)
        labels = {quantity: values[name] for quantity, name in keys.items()}
        force_key = parse_label_key(keys.get("forces", ""))
        if force_key and force_key.is_gradient:
            shape = (len(record.numbers), 3)
            labels["forces"] = -validate_array(
                labels["forces"], shape, "gradient", source_location
            )
        frame = build_frame(
            source_location,
            record.numbers,
            record.positions,
            record.cell,
            record.pbc,
            **labels,
            weight=values[layout.weight_key] if layout.weight_key else 1.0,
            config_type=str(values[layout.config_type_key])
            if layout.config_type_key
            else "",
            metadata=self._extract_metadata(record, keys),
        )
        if frame.stress is None or "stress" in keys:
            keys.pop("virial", None)
        if frame.stress is None:
            keys.pop("stress", None)
        self.usage.add_used_keys(keys)
        return self._convert_units(frame, record, layout, keys)

    def _select_keys(
        self,
        record: Record,
        values: Mapping[str, Any],
        layout: KeyLayout,
        source_location: str,
    ) -> dict[str, str]:
        is_periodic = True in record.pbc.tolist()
        # With one key for each label, the selection does not depend on their values.
        signature = (is_periodic, *values, *map(type, values.values()))
        if signature != self._last_signature or layout.has_alternatives:
            cell = record.cell if is_periodic else None
            selection = select_keys(
                values, self.source.labels, len(record.numbers), cell, source_location
            )
            if selection.ambiguous_keys:
                self.source.reject_labels(
                    source_location, selection.describe_ambiguity()
                )
            self._last_signature, self._last_keys = signature, selection.keys
        keys = dict(self._last_keys)
        # MACE marks the zeros that stand in for a missing label with a weight of 0.
        for quantity, name in layout.label_weight_keys.items():
            if _is_zero(values[name]):
                keys.pop(quantity, None)
        return keys

    def _convert_units(
        self, frame: Frame, record: Record, layout: KeyLayout, keys: dict[str, str]
    ) -> Frame:
        source = self.source
        stated = {}
        if layout.states_units:
            stated = find_stated_factors(record.info, keys, frame.source_location)
        self._check_units_are_repeated(stated, keys, frame.source_location)
        if stated or source.units:
            units = resolve_units(stated, source.units, keys, frame.source_location)
            if not units.is_identity:
                origin = "its stated units" if stated else source.options.units
                source.add_note(f"converted from {origin} to eV and Å.")
                frame = units.convert_frame(frame)
        if (
            source.options.units is None
            and "stress" not in stated
            and "virial" not in stated
        ):
            is_result = keys.get("stress") in record.results
            self.stress_check.add_frame(frame, is_calculator_result=is_result)
        return frame

    def _check_units_are_repeated(
        self, stated: Mapping[str, float], keys: Mapping[str, str], source_location: str
    ) -> None:
        """Units that only the first frame states may or may not hold for the others."""
        if any(factor != 1 for factor in stated.values()):
            self._converted_frame_location = source_location
            self._converted_quantities = {q for q in stated if stated[q] != 1}
        elif (
            not (stated or self.source.units)
            and keys
            and self._converted_quantities & {"length", *keys}
        ):
            raise InputError(
                f"{source_location}: the frame states no units, but "
                f"{self._converted_frame_location} states others than eV and Å. State "
                "them in every frame, or give those of the other frames with --units."
            )

    def _extract_metadata(self, record: Record, keys: Mapping[str, str]) -> Metadata:
        def select_metadata(values: Mapping[str, Any]) -> dict[str, Any]:
            selected = {
                name: values[name]
                for name in classify_keys(tuple(values)).metadata_keys
                if name not in keys.values()
                and self.usage.possible_labels.get(name)
                not in self.source.labels.disabled
            }
            return copy_plain_values(selected)

        info, arrays = select_metadata(record.info), select_metadata(record.arrays)
        for name, value in record.results.items():
            if (
                name in _PER_ATOM_RESULTS
                and np.shape(value)[:1] == record.numbers.shape
            ):
                arrays.update(copy_plain_values({name: np.asarray(value)}))
            elif name in _PER_FRAME_RESULTS:
                info.update(copy_plain_values({name: value}))
        return Metadata(info, arrays, record.constraints)


def _collect_values(record: Record) -> dict[str, Any]:
    """Return all that could be a label or describe one, by key."""
    values = {name: value for name, value in record.info.items() if value is not None}
    for name, array in record.arrays.items():
        # Plain `forces` of another shape are kept, to be refused for that shape.
        if array.shape[1:] == (3,) or name.lower() in ("force", "forces"):
            values[name] = array
    for name, value in record.results.items():
        if name != "stresses" and value is not None:  # ASE's `stresses` are per atom
            values[f"calc.{name}" if name in values else name] = value
    return values


def _is_zero(value: Any) -> bool:
    return isinstance(value, int | float | np.number | np.bool_) and value == 0


def _is_placeholder(tensor: Any) -> bool:
    """Writers that need every key in every frame fill a missing stress with NaN."""
    if isinstance(tensor, str):
        return tensor.lower() in ("none", "null")
    if isinstance(tensor, np.ndarray) and tensor.dtype.kind == "f":
        return all(map(math.isnan, tensor.flat))
    return isinstance(tensor, float) and math.isnan(tensor)
