"""PWmat's MOVEMENT. dpdata returns its virial in other units than eV.

The energy is Ep, the force block holds the negative of the forces, and "stress (eV)" is
the stress times the volume, with ASE's sign.
"""

import re
from collections.abc import Iterator

import numpy as np

from nnff.data.checks import (
    MAX_ATOMS,
    build_frame,
    check_atom_count,
    make_frame_error,
    validate_array,
)
from nnff.data.frames import Frame
from nnff.data.readers.interface import FormatReader
from nnff.data.readers.text import (
    TruncationError,
    check_last_number,
    make_truncation_error,
    open_text,
    parse_rows,
)
from nnff.data.source import Omission, OmittedFrame, ReadResult, Source
from nnff.errors import InputError

_HEADER = re.compile(r"\s*([0-9]{1,18})\s+atoms\s*,\s*iteration", re.I)
# Dynamics prints three energies, and a relaxation only the potential energy.
_ENERGY = re.compile(
    r"Etot,\s*Ep,\s*Ek[^=]*=\s*\S+\s+([^\s,]+)|Etot\s*(?:\(eV\))?\s*=\s*([^\s,]+)", re.I
)
_HEADING = re.compile(r"\s*(?!nan|inf)([a-z_]+|--)", re.I)
_UNIQUE_BLOCKS = (
    "lattice",
    "position",
    "nonperiodic_position",
    "force",
    "velocity",
    "atomic",
)
Blocks = dict[str, list[list[str]]]  # the rows of words under each heading


def read_movement(source: Source) -> Iterator[ReadResult]:
    frame_index = 0
    lines: list[str] = []
    with open_text(source.path) as file:
        for line in file:
            if lines and _HEADER.match(line):
                yield _parse_frame(
                    lines, source.locate_frame(frame_index), is_last=False
                )
                frame_index, lines = frame_index + 1, []
            if line.strip():
                lines.append(line)
            if len(lines) > 10 * MAX_ATOMS:
                check_atom_count(len(lines), source.locate_frame(frame_index))
    try:
        if lines:
            yield _parse_frame(lines, source.locate_frame(frame_index), is_last=True)
    except TruncationError:
        yield OmittedFrame(frame_index, Omission.TRUNCATED)


def _parse_frame(lines: list[str], source_location: str, is_last: bool) -> Frame:
    header = _HEADER.match(lines[0])
    if not header:
        raise make_frame_error(source_location, "it does not begin 'N atoms,Iteration'")
    atom_count = int(header[1])
    check_atom_count(atom_count, source_location)
    blocks = _split_blocks(lines[1:], source_location)
    # A line of dashes closes a frame. Without one, only a complete block may end it.
    if is_last and "--" not in blocks:
        if "force" not in blocks or len(list(blocks.values())[-1]) != atom_count:
            raise make_truncation_error(source_location, "the frame ends early")
        check_last_number(lines[-atom_count:], source_location)

    def parse_block(name: str, shape: tuple[int, int]) -> np.ndarray:
        rows = [row[: shape[1]] for row in blocks.get(name, [])]
        table = parse_rows(rows, shape[1], name, source_location)
        return validate_array(table, shape, f"the {name} block", source_location)

    cell = parse_block("lattice", (3, 3))
    atoms = parse_block("position", (atom_count, 4))
    gradients = parse_block("force", (atom_count, 4))
    if not np.array_equal(atoms[:, 0], gradients[:, 0]):
        raise make_frame_error(
            source_location, "forces and positions list different atoms"
        )
    energy = _ENERGY.search(lines[0])
    if not energy:
        raise make_frame_error(source_location, "its first line has no Etot,Ep,Ek")
    return build_frame(
        source_location,
        atoms[:, 0],
        atoms[:, 1:] @ cell,
        cell,
        True,
        energy=parse_rows([[energy[1] or energy[2]]], 1, "the energy", source_location),
        forces=-gradients[:, 1:],
        virial=_parse_virial(blocks["lattice"], atom_count, source_location),
    )


def _split_blocks(lines: list[str], source_location: str) -> Blocks:
    blocks: Blocks = {}
    rows: list[list[str]] = []
    for line in lines:
        if heading := _HEADING.match(line):
            name = heading[1].lower()
            if name in blocks and name in _UNIQUE_BLOCKS:
                raise make_frame_error(source_location, f"it has two {name} blocks")
            rows = blocks[name] = []
        else:
            rows.append(line.split())
    return blocks


def _parse_virial(
    lattice_rows: list[list[str]], atom_count: int, source_location: str
) -> np.ndarray | None:
    heading = "".join(lattice_rows[0][3:-3]).lower()
    if not heading:
        return None
    factors = {"stress(ev):": 1, "stress(ev/natom):": atom_count}
    if heading not in factors:
        raise InputError(
            f"{source_location}: {heading[:40]!r} is neither stress (eV) nor stress "
            "(eV/natom). Remove those columns."
        )
    tensor = parse_rows(
        [row[3:][-3:] for row in lattice_rows], 3, "stress", source_location
    )
    return -factors[heading] * validate_array(tensor, (3, 3), "stress", source_location)


READER = FormatReader("pwmat", lambda header: _HEADER.match(header.text), read_movement)
