"""Write the files that LAMMPS reads: a pickled model and an input script."""

import pickle
import zlib
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from nnff.errors import InputError
from nnff.export.lammps_start import restore
from nnff.model import Model, resolve_model
from nnff.storage.files import PathLike, write_atomically

CHECKSUM_HEADER = (
    b"# `nnff export` replaces this script only while it is unedited (%08x).\n"
)


@dataclass(frozen=True)
class _RestoreCall:
    """Pickles as `restore(model_bytes)`, so that the file names no class."""

    model_bytes: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (self.model_bytes,)


def export_lammps(model: Model | PathLike, path: PathLike) -> bool:
    """Write `path` for `pair_style mliap unified`, and the input script `path`.in.

    Return whether the script was written: an edited script is not replaced.
    """
    model, path = resolve_model(model), Path(path)
    _check_file_name(path)
    if not model.create_potential("cpu").supports_chunks:
        raise InputError(
            f"The model's interaction range, {model.architecture.interaction_range:g} "
            "Å, exceeds its cutoff, and its family exchanges no states between atoms. "
            "Such a model does not run in LAMMPS; use nnff.Calculator."
        )
    with TemporaryDirectory() as directory:
        model_path = Path(directory, "model.h5")
        replace(model, uncertainty=None, covariance=None).save(model_path)
        restore_call = _RestoreCall(model_path.read_bytes())
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(pickle.dumps(restore_call, protocol=4))

    script_path = get_script_path(path)
    if script_path.is_file() and _is_edited(script_path.read_bytes()):
        return False
    with write_atomically(script_path) as temporary_path:
        temporary_path.write_bytes(_prepend_checksum(_render_script(model, path.name)))
    return True


def get_script_path(path: PathLike) -> Path:
    return Path(f"{Path(path)}.in")


def _render_script(model: Model, file_name: str) -> bytes:
    script = files("nnff.export").joinpath("lammps.in").read_text("ascii")
    script = script.replace("@ELEMENTS@", " ".join(model.elements))
    return script.replace("@MODEL@", file_name).encode()


def _check_file_name(path: Path) -> None:
    """Between double quotes, LAMMPS reads all other printable ASCII literally."""
    name = path.name
    if '"' in name or not (name.isascii() and name.isprintable()):
        raise InputError(
            f"{path}: a LAMMPS script cannot name this file. Use a name in plain "
            "ASCII with no double quote."
        )
    if name.endswith((".pt", ".pth")) or name in ("", "EXISTS"):
        raise InputError(
            f"{path}: LAMMPS does not read a file of this name as a pickle. Use a "
            "name that ends in .pkl."
        )


def _prepend_checksum(body: bytes) -> bytes:
    return CHECKSUM_HEADER % zlib.crc32(body) + body


def _is_edited(script: bytes) -> bool:
    _, _, body = script.partition(b"\n")
    return script != _prepend_checksum(body)
