"""The JSON files of FitSNAP. They state their units, and their stress is a pressure."""

import json
import re
from collections.abc import Iterator
from typing import Any

from nnff.data.checks import (
    build_frame,
    make_frame_error,
    validate_array,
    validate_tensor,
)
from nnff.data.elements import parse_symbols
from nnff.data.frames import Frame
from nnff.data.readers.interface import FormatReader
from nnff.data.readers.text import open_text, translate_library_errors
from nnff.data.source import Source
from nnff.data.units import parse_unit
from nnff.errors import InputError

_COMMENTS = re.compile(r"(?:\s|#.*\n)*+")
# Each field's quantity, and its unit where the file has no key FIELDStyle.
_FIELDS = {
    "Positions": ("length", "angstrom"),
    "Lattice": ("length", "angstrom"),
    "Energy": ("energy", "eV"),
    "Forces": ("forces", "eV/angstrom"),
    "Stress": ("stress", "bar"),
}


def read_fitsnap(source: Source) -> Iterator[Frame]:
    with open_text(source.path) as file:
        text = _COMMENTS.sub("", file.read(), count=1)
    with translate_library_errors(source.name, "JSON"):
        document = json.loads(text)
    dataset = document.get("Dataset") if isinstance(document, dict) else None
    if not isinstance(dataset, dict) or not isinstance(dataset.get("Data"), list):
        raise InputError(
            f"{source.name}: no list Dataset.Data, as FitSNAP's files have."
        )
    for frame_index, entry in enumerate(dataset["Data"]):
        fields = dataset | entry if isinstance(entry, dict) else {}
        yield _parse_frame(fields, source.locate_frame(frame_index))


def _parse_frame(fields: dict[str, Any], source_location: str) -> Frame:
    symbols = fields.get("AtomTypes")
    if not isinstance(symbols, list) or fields.get("Positions") is None:
        raise make_frame_error(source_location, "AtomTypes or Positions is missing")
    vectors = (len(symbols), 3)
    shapes = {"Positions": vectors, "Lattice": (3, 3), "Energy": (), "Forces": vectors}
    values = {}
    for name, (quantity, default_unit) in _FIELDS.items():
        if fields.get(name) is None:
            continue
        if name == "Stress":
            value = -validate_tensor(fields[name], name, source_location)
        else:
            value = validate_array(fields[name], shapes[name], name, source_location)
        unit = str(fields.get(f"{name}Style", default_unit))
        values[name] = value * parse_unit(unit, quantity, source_location)
    return build_frame(
        source_location,
        parse_symbols(list(map(str, symbols)), source_location),
        values["Positions"],
        values.get("Lattice"),
        "Lattice" in values,
        energy=values.get("Energy"),
        forces=values.get("Forces"),
        stress=values.get("Stress"),
    )


READER = FormatReader(
    "fitsnap",
    lambda header: re.match(_COMMENTS.pattern + r'\{\s*"Dataset"', header.text),
    read_fitsnap,
)
