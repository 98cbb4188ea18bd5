"""MLIP's .cfg, which neither ASE nor dpdata reads. Types are numbers from 0."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nnff.data.checks import (
    build_frame,
    check_atom_count,
    make_frame_error,
    validate_array,
)
from nnff.data.elements import map_types_to_elements
from nnff.data.frames import Frame
from nnff.data.readers.interface import FormatReader
from nnff.data.readers.text import iterate_blocks, parse_rows
from nnff.data.source import Source

_TENSOR_COLUMNS = ["xx", "yy", "zz", "yz", "xz", "xy"]


class _Section(NamedTuple):
    words: list[str]  # after the heading, on its line
    rows: list[list[str]]  # below it


def read_cfg(source: Source) -> Iterator[Frame]:
    for source_location, rows in iterate_blocks(source, "BEGIN_CFG", "END_CFG"):
        sections = _split_sections(rows[1:], source_location)
        yield source.convert_units(_parse_frame(sections, source, source_location))


def _split_sections(rows: list[list[str]], source_location: str) -> dict[str, _Section]:
    sections: dict[str, _Section] = {}
    section_rows: list[list[str]] = []
    for row in rows:
        heading = row[0].lower().rstrip(":").replace("atomic_data", "atomdata")
        if not heading[:1].isalpha() or heading in ("nan", "inf"):
            section_rows.append(row)
            continue
        if heading == "feature" and len(row) > 1:
            heading, row = f"feature {row[1].lower()}", row[1:]
        elif heading in sections:
            raise make_frame_error(source_location, f"{row[0]} appears twice")
        section_rows = []
        sections[heading] = _Section(row[1:], section_rows)
    return sections


def _parse_frame(
    sections: dict[str, _Section], source: Source, source_location: str
) -> Frame:
    def parse_scalar(name: str) -> float | None:
        if name.lower() not in sections:
            return None
        words, rows = sections[name.lower()]
        words = [word for row in (words, *rows) for word in row]
        return float(parse_rows([words], 1, name, source_location)[0, 0])

    declared_count = parse_scalar("Size")
    if declared_count is None or "atomdata" not in sections:
        raise make_frame_error(
            source_location, "the section Size or AtomData is missing"
        )
    columns = _parse_columns(sections["atomdata"], "AtomData", source_location)
    atom_count = len(sections["atomdata"].rows)
    check_atom_count(atom_count, source_location)
    if declared_count != atom_count:
        problem = f"Size is {declared_count:g}, but {atom_count} atoms follow"
        raise make_frame_error(source_location, problem)

    # A wire has one cell vector, and a slab two.
    cell_rows = sections["supercell"].rows if "supercell" in sections else []
    vectors = parse_rows(cell_rows, 3, "Supercell", source_location)
    cell = np.vstack([vectors, np.zeros((max(3 - len(vectors), 0), 3))])
    cell = validate_array(cell, (3, 3), "Supercell", source_location)
    positions = _get_vectors(columns, "cartes_", source_location)
    fractions = _get_vectors(columns, "direct_", source_location)
    if positions is None and fractions is not None:
        positions = fractions @ cell
    if positions is None or "type" not in columns:
        raise make_frame_error(source_location, "AtomData lacks type or cartes_x, y, z")
    weight = parse_scalar("Feature weight")
    config_type = sections.get("feature config_type")
    return build_frame(
        source_location,
        map_types_to_elements(
            columns["type"], source.options.elements, source_location
        ),
        positions,
        cell,
        np.arange(3) < len(vectors),
        energy=parse_scalar("Energy"),
        forces=_get_vectors(columns, "f", source_location),
        virial=_parse_virial(sections, source, source_location),
        weight=1.0 if weight is None else weight,
        config_type=" ".join(config_type.words) if config_type else "",
    )


def _parse_virial(
    sections: dict[str, _Section], source: Source, source_location: str
) -> list[float] | None:
    if "stress" in source.labels.disabled:
        return None
    if "plusstress" in sections:
        tensor = _parse_columns(sections["plusstress"], "PlusStress", source_location)
        if sorted(tensor) != sorted(_TENSOR_COLUMNS) or len(tensor["xx"]) != 1:
            raise make_frame_error(
                source_location, "PlusStress needs xx yy zz yz xz xy"
            )
        return [tensor[component][0] for component in _TENSOR_COLUMNS]
    if "stress" in sections or "virial" in sections:
        source.reject_labels(
            source_location,
            "the old headings Stress and Virial do not state their sign. If it is the "
            "virial in eV, positive under compression, write PlusStress; or leave it "
            "out with --stress-key none.",
        )
    return None


def _parse_columns(
    section: _Section, name: str, source_location: str
) -> dict[str, np.ndarray]:
    table = parse_rows(section.rows, len(section.words), name, source_location)
    return dict(zip(map(str.lower, section.words), table.T, strict=True))


def _get_vectors(
    columns: dict[str, np.ndarray], prefix: str, source_location: str
) -> np.ndarray | None:
    components = [columns[prefix + axis] for axis in "xyz" if prefix + axis in columns]
    if not components:
        return None
    name = "forces" if prefix == "f" else "positions"
    return validate_array(
        np.transpose(components), (len(components[0]), 3), name, source_location
    )


READER = FormatReader(
    "mlip",
    lambda header: re.match(r"(?:\s|#.*\n)*+BEGIN_CFG", header.text, re.I),
    read_cfg,
    accepts_units=True,
)
