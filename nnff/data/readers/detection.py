"""Choosing the reader of a file, by its content where that identifies the format."""

from pathlib import Path

from nnff.data.readers import (
    aenet,
    ase_formats,
    castep,
    cp2k,
    deepmd,
    espresso,
    extxyz,
    fitsnap,
    gaussian,
    lammps_dump,
    mlip,
    n2p2,
    nnff_store,
    npz,
    outcar,
    pwmat,
    vasprun,
)
from nnff.data.readers.interface import FormatReader, Header
from nnff.data.readers.text import open_binary, open_text, translate_io_errors
from nnff.errors import InputError

HEADER_LENGTH = 2**16
# The first match counts. Logs come last, as their signature may be on any line.
READERS = (
    nnff_store.READER,
    deepmd.READER,
    npz.READER,
    mlip.READER,
    n2p2.READER,
    pwmat.READER,
    lammps_dump.READER,
    vasprun.READER,
    fitsnap.READER,
    aenet.READER,
    extxyz.READER,
    outcar.READER,
    espresso.READER,
    cp2k.READER,
    castep.READER,
    gaussian.READER,
)


def get_reader(format_name: str) -> FormatReader:
    """Return nnff's reader of this name, or else ASE's."""
    name = format_name.lower()
    for reader in READERS:
        if name == reader.name or name in reader.aliases:
            return reader
    if ase_formats.is_readable(name):
        return ase_formats.create_reader(name)
    raise InputError(
        f"--format {format_name}: not a known format. Give one of "
        f"{', '.join(sorted(reader.name for reader in READERS))}, or one of ASE's."
    )


def detect_reader(path: Path) -> FormatReader:
    with translate_io_errors(path):
        header = _read_header(path)
        for reader in READERS:
            if reader.matches_header(header):
                return reader
        format_name = ase_formats.detect_format(header)
    if format_name is None:
        raise InputError(
            f"{path}: not in a format that nnff or ASE recognizes. Name the format "
            "with --format, or convert the file to extended XYZ. For DeePMD data, "
            "give the directory that holds type.raw."
        )
    return get_reader(format_name)


def _read_header(path: Path) -> Header:
    if path.is_dir():
        return Header(path, b"", "")
    if not path.exists():
        raise InputError(f"{path}: no such file. Check the path.")
    if not path.is_file():
        raise InputError(f"{path}: not a regular file. Save the data to one first.")
    with open_binary(path) as binary_file, open_text(path) as text_file:
        header = Header(path, binary_file.read(16), text_file.read(HEADER_LENGTH))
    if not header.text.strip():
        raise InputError(f"{path}: the file is empty. Give one that holds frames.")
    return header
