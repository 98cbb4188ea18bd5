"""Structures from ASE: any other file that it reads, or the user's own `Atoms`."""

import importlib.util
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import ase.db
import ase.io
import numpy as np
from ase import Atoms
from ase.calculators.calculator import compare_atoms
from ase.io.formats import UnknownFileTypeError, filetype, ioformats

from nnff.data.labels.finder import Record, label_records
from nnff.data.metadata import describe_constraints
from nnff.data.readers.interface import FormatReader, Header
from nnff.data.readers.text import (
    decompress_file,
    iterate_library_items,
    open_text,
    translate_library_errors,
)
from nnff.data.source import ReadResult, Source
from nnff.errors import InputError

_GEOMETRY = {"positions", "numbers", "cell", "pbc"}
_DATABASE_FORMATS = ("db", "json", "aselmdb")
_SERVER_FORMATS = ("mysql", "postgresql")  # their "file name" is an address
# How other codes report an SCF failure. ASE does not say which frame it belongs to.
_SCF_FAILURES = {
    "abinit-out": "was not enough SCF cycles to converge",
    "aims-output": "SCF cycle not converged|SELF-CONSISTENCY CYCLE DID NOT CONVERGE",
    "gamess-us-out": "SCF IS UNCONVERGED",
    "gpaw-out": "Did not converge",
    "nwchem-out": "Calculation failed to converge",
    "orca-output": "SCF NOT CONVERGED",
}


def is_readable(format_name: str) -> bool:
    if format_name in _DATABASE_FORMATS:
        return True
    is_known = format_name in ioformats and format_name not in _SERVER_FORMATS
    return is_known and ioformats[format_name].can_read


def detect_format(header: Header) -> str | None:
    if header.path.suffix == ".aselmdb":
        return "aselmdb"
    if header.magic.startswith(b"SQLite format 3"):
        return "db"
    try:
        # The path is absolute, or ASE would take one that begins "mysql" for a server.
        format_name = filetype(str(header.path.absolute()))
    except UnknownFileTypeError:
        return None
    # ASE assumes these for any .out or .log file.
    is_guess = format_name in ("espresso-out", "gaussian-out")
    return format_name if is_readable(format_name) and not is_guess else None


def create_reader(format_name: str) -> FormatReader:
    return FormatReader(
        format_name,
        lambda header: detect_format(header) == format_name,
        partial(_read_file, format_name),
        has_default_units=format_name in ("traj", *_DATABASE_FORMATS),
    )


def read_atoms(structures: Iterable[Atoms], source: Source) -> Iterator[ReadResult]:
    records = (
        _create_record(atoms, _get_current_results(atoms, source, frame_index))
        for frame_index, atoms in enumerate(structures)
    )
    return label_records(records, source)


def _read_file(format_name: str, source: Source) -> Iterator[ReadResult]:
    _check_scf_failures(format_name, source)
    with decompress_file(source.path) as path:
        if format_name in _DATABASE_FORMATS:
            records = _read_database(path, format_name, source)
        else:
            records = _read_structures(path, format_name, source)
        yield from label_records(records, source)


def _read_structures(path: Path, format_name: str, source: Source) -> Iterator[Record]:
    structures = ase.io.iread(
        path, ":", format_name, parallel=False, do_not_split_by_at_sign=True
    )
    for atoms in iterate_library_items(structures, source.name, format_name):
        record = _create_record(atoms, _get_results(atoms))
        # ASE gives NaN where ORCA says "Wavefunction not fully converged".
        if format_name == "orca-output" and np.isnan(record.results.get("energy", 0)):
            record.info["scf_converged"] = False
        if format_name == "qbox":  # ASE converts no unit of this format
            record.info["units"] = "atomic"
            if record.results.get("stress") is not None:
                record.results = {**record.results, "stress": None}
                source.add_note("Qbox's stress is left out.")
        yield record


def _read_database(path: Path, format_name: str, source: Source) -> Iterator[Record]:
    """Labels may be among a row's keys and data, which `ase.io.read` leaves out."""
    options: dict[str, Any] = {"serial": True, "use_lock_file": False}
    if format_name == "aselmdb":
        options["readonly"] = True
        if importlib.util.find_spec("ase_db_backends") is None:
            raise InputError(
                f"{source.name}: ASE reads .aselmdb files through a further package. "
                "Install it with: pip install ase-db-backends"
            )
    with translate_library_errors(source.name, "an ASE database"):
        database = ase.db.connect(path, format_name, **options)
        metadata = dict(database.metadata)
    # SchNetPack states the units once for all rows.
    property_units = metadata.get("_property_unit_dict", metadata.get("units"))
    units = {"units": property_units, "length_unit": metadata.get("_distance_unit")}
    rows = (
        (row.toatoms(), row.key_value_pairs | dict(row.data))
        for row in database.select()
    )
    for atoms, values in iterate_library_items(rows, source.name, "an ASE database"):
        atoms.info.update({name: unit for name, unit in units.items() if unit} | values)
        yield _create_record(atoms, _get_results(atoms))


def _check_scf_failures(format_name: str, source: Source) -> None:
    if format_name not in _SCF_FAILURES:
        return
    pattern = re.compile(_SCF_FAILURES[format_name], re.I)
    with open_text(source.path) as file:
        for line_number, line in enumerate(file, start=1):
            if pattern.search(line):
                raise InputError(
                    f"{source.name}: the SCF did not converge (line {line_number}: "
                    f"{line.strip()[:80]!r}). Repeat the calculation, or leave the "
                    "file out."
                )


def _create_record(atoms: Atoms, results: Mapping[str, Any]) -> Record:
    arrays = {
        name: array for name, array in atoms.arrays.items() if name not in _GEOMETRY
    }
    return Record(
        atoms.numbers,
        atoms.positions,
        atoms.cell.array,
        atoms.pbc,
        info={str(name): value for name, value in atoms.info.items()},
        arrays=arrays,
        results=results,
        constraints=describe_constraints(atoms),
    )


def _get_results(atoms: Atoms) -> dict[str, Any]:
    """Return what the calculator holds. `get_forces` would apply constraints."""
    return getattr(atoms.calc, "results", None) or {}


def _get_current_results(
    atoms: Atoms, source: Source, frame_index: int
) -> dict[str, Any]:
    """Return the calculator's results only if they are for this very structure.

    A calculator that several `Atoms` share holds the results of the last one only.
    """
    results = _get_results(atoms)
    if not results:
        return {}
    computed = getattr(atoms.calc, "atoms", None)
    if computed is not None and _GEOMETRY.isdisjoint(
        compare_atoms(computed, atoms, tol=1e-10)
    ):
        return results
    if not source.labels.strict:
        return {}
    raise InputError(
        f"{source.locate_frame(frame_index)}: its calculator holds the results of "
        "another structure; it is shared, or the atoms have changed since. Store each "
        "frame's labels as they are computed, with atoms.calc = "
        "SinglePointCalculator(atoms, **calc.results), or set atoms.calc = None where "
        "the labels are in atoms.info."
    )
