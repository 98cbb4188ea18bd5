"""The XSF files of ænet: the energy in a comment, and forces in eV/Å.

Plain XSF has forces in hartree/Å, which is how ASE reads both.
"""

import io
import re
from collections.abc import Iterator

from ase.io.xsf import read_xsf
from ase.units import Hartree

from nnff.data.checks import build_frame
from nnff.data.frames import Frame
from nnff.data.readers.interface import FormatReader
from nnff.data.readers.text import (
    check_last_number,
    open_text,
    parse_rows,
    translate_library_errors,
)
from nnff.data.source import Source
from nnff.data.units import parse_unit
from nnff.errors import InputError

_ENERGY = re.compile(r"#\s*total\senergy\s*=\s*(\S+)[^\S\n]*(\S*)", re.I)
_STRUCTURE = re.compile(r"^[ \t]*(CRYSTAL|SLAB|POLYMER|ATOMS)[ \t]*$", re.M)


def read_aenet(source: Source) -> Iterator[Frame]:
    with open_text(source.path) as file:
        text = file.read()
    # Each file holds one frame, but files may have been concatenated.
    matches = list(_ENERGY.finditer(text))
    if not matches:
        raise InputError(
            f"{source.name}: no line '# total energy = X eV'. Use --format xsf."
        )
    stops = [match.start() for match in matches[1:]] + [len(text)]
    for frame_index, (match, stop) in enumerate(zip(matches, stops, strict=True)):
        source_location = source.locate_frame(frame_index)
        frame_text = text[match.start() if frame_index else 0 : stop]
        check_last_number(frame_text.splitlines(keepends=True), source_location)
        with translate_library_errors(source_location, "XSF"):
            atoms = read_xsf(io.StringIO(frame_text))
        energy = parse_rows([[match[1]]], 1, "the energy", source_location)
        yield build_frame(
            source_location,
            atoms.numbers,
            atoms.positions,
            atoms.cell.array,
            atoms.pbc,
            energy=energy * parse_unit(match[2] or "eV", "energy", source_location),
            forces=atoms.calc.results["forces"] / Hartree if atoms.calc else None,
        )


READER = FormatReader(
    "aenet",
    lambda header: _ENERGY.search(header.text) and _STRUCTURE.search(header.text),
    read_aenet,
)
