"""VASP's vasprun.xml, parsed one ionic step at a time."""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element, ParseError, TreeBuilder, XMLParser

import numpy as np
from ase.units import GPa

from nnff.data.checks import validate_array
from nnff.data.elements import parse_symbols
from nnff.data.readers.interface import FormatReader
from nnff.data.readers.log_parser import Step
from nnff.data.readers.outcar import (
    DEFAULT_EDIFF,
    TRACE_ONLY_ISIF,
    TRACE_ONLY_NOTE,
    is_scf_converged,
)
from nnff.data.readers.text import open_text, parse_rows
from nnff.data.source import Omission, OmittedFrame, ReadResult, Source
from nnff.errors import InputError

_CHUNK_LENGTH = 2**18
_FREE_ENERGY = "energy/i[@name='e_fr_energy']"
_MISPRINTED_SYMBOLS = {"X": "Xe", "r": "Zr"}  # by some versions of VASP


def read_vasprun(source: Source) -> Iterator[ReadResult]:
    source.note_free_energy()
    numbers = None
    parameters = {"NELM": np.inf, "EDIFF": DEFAULT_EDIFF, "PSTRESS": 0.0, "ISIF": 2}
    frame_index = 0
    # The steps of a machine-learned force field lie outside `calculation` elements.
    for element, is_closed in _iterate_top_elements(source):
        source_location = source.locate_frame(frame_index)
        if element.tag == "calculation" and (
            is_closed or element.findtext(_FREE_ENERGY)
        ):
            step = _parse_step(element, parameters, source_location)
            step.numbers = numbers
            if step.stress is not None and parameters["ISIF"] == TRACE_ONLY_ISIF:
                source.add_note(TRACE_ONLY_NOTE)
                step.stress = None
            yield step.to_result(source, frame_index)
            frame_index += 1
        elif not is_closed and (element.tag == "calculation" or not frame_index):
            yield OmittedFrame(frame_index, Omission.TRUNCATED)
            return
        elif element.tag in ("incar", "parameters"):
            for name in parameters:  # the first NELM is that of the ground state
                if text := element.findtext(f".//i[@name='{name}']"):
                    parameters[name] = _parse_number(text, name, source_location)
        elif element.tag == "atominfo":
            rows = element.findall("array[@name='atoms']/set/rc")
            symbols = [(row.findtext("c") or "").strip() for row in rows]
            symbols = [_MISPRINTED_SYMBOLS.get(symbol, symbol) for symbol in symbols]
            numbers = parse_symbols(symbols, source_location)
        if not is_closed:
            source.add_warning("the run is unfinished; its complete steps are read.")


def _iterate_top_elements(source: Source) -> Iterator[tuple[Element, bool]]:
    """Yield each child of the root, and whether the file holds the end of it."""
    builder = TreeBuilder()
    document = builder.start("document", {})  # gives access to the unfinished tree
    parser = XMLParser(target=builder)
    with open_text(source.path) as file:
        chunk = file.read(_CHUNK_LENGTH).lstrip()
        while chunk:
            try:
                parser.feed(chunk)
            except ParseError as error:
                raise InputError(
                    f"{source.name}: not valid XML ({error}). Correct that line, or "
                    "give the run's OUTCAR."
                ) from error
            for root in document:
                yield from ((child, True) for child in root[:-1])
                del root[:-1]
            chunk = file.read(_CHUNK_LENGTH)
    try:
        parser.close()
        is_closed = True
    except ParseError:
        is_closed = False
    for root in document:
        for position, child in enumerate(root, start=1):
            yield child, is_closed or position < len(root)


def _parse_step(
    calculation: Element, parameters: dict[str, float], source_location: str
) -> Step:
    step = Step(is_converged=_is_converged(calculation, parameters, source_location))
    energy_text = calculation.findtext(_FREE_ENERGY)
    if not step.is_converged or not energy_text:
        return step
    cell = _parse_vectors(calculation, "structure/crystal/", "basis", source_location)
    fractions = _parse_vectors(calculation, "structure/", "positions", source_location)
    if cell is None or fractions is None:
        return step
    cell = validate_array(cell, (3, 3), "the cell", source_location)
    fractions = validate_array(fractions, fractions.shape, "positions", source_location)
    step.cell, step.positions = cell, fractions @ cell
    # Unlike the OUTCAR's, this energy is an enthalpy: it includes PSTRESS · volume.
    step.energy = _parse_number(energy_text, "the energy", source_location)
    step.energy -= parameters["PSTRESS"] * 0.1 * GPa * abs(np.linalg.det(cell))
    step.forces = _parse_vectors(calculation, "", "forces", source_location)
    pressure = _parse_vectors(calculation, "", "stress", source_location)
    if pressure is not None:
        if pressure.shape == (3, 3):  # symmetric up to rounding
            pressure = np.triu(pressure) + np.triu(pressure, 1).T
        step.stress = pressure * (-0.1 * GPa)
    return step


def _is_converged(
    calculation: Element, parameters: dict[str, float], source_location: str
) -> bool:
    iterations = calculation.findall("scstep")
    # The first and last iterations list every term. Linear response may follow them.
    detailed = [
        index
        for index, iteration in enumerate(iterations)
        if iteration.find("energy/i[@name='alphaZ']") is not None
    ]
    if len(detailed) > 1:
        iterations = iterations[: detailed[1] + 1]
    energies = [
        _parse_number(
            iteration.findtext(_FREE_ENERGY) or "nan", "scstep", source_location
        )
        for iteration in iterations[-2:]
    ]
    change = energies[1] - energies[0] if len(energies) == 2 else np.inf
    return is_scf_converged(
        len(iterations), change, parameters["NELM"], parameters["EDIFF"]
    )


def _parse_vectors(
    parent: Element, prefix: str, name: str, source_location: str
) -> np.ndarray | None:
    array = parent.find(f"{prefix}varray[@name='{name}']")
    if array is None:
        return None
    rows = [(vector.text or "").split() for vector in array]
    return parse_rows(rows, 3, name, source_location)


def _parse_number(text: str, name: str, source_location: str) -> float:
    words = re.sub(r"\*+", "nan", text).split()  # Fortran's overflow
    return float(parse_rows([words], 1, name, source_location)[0, 0])


READER = FormatReader(
    "vasp-xml",
    lambda header: re.match(r"\s*(<\?xml[^>]*>\s*)?<modeling>", header.text),
    read_vasprun,
    aliases=("vasprun",),
)
