"""Writing frames as extended XYZ or as a store."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from nnff.data.extxyz_writer import format_frame
from nnff.data.frames import Frame
from nnff.data.readers.text import get_uncompressed_name, open_binary
from nnff.data.store import write_store
from nnff.errors import InputError
from nnff.storage.files import PathLike, write_atomically


def write_frames(frames: Iterable[Frame], path: PathLike) -> None:
    """Write atomically, in the format that the suffix names."""
    path = Path(path)
    if path.suffix.lower() in (".h5", ".hdf5"):
        write_store(_require_frames(frames, path), path)
    elif get_uncompressed_name(path).lower().endswith((".xyz", ".extxyz")):
        with (
            write_atomically(path) as temporary_path,
            open_binary(temporary_path, "wb") as file,
        ):
            for frame in _require_frames(frames, path):
                file.write(format_frame(frame).encode())
    else:
        raise InputError(
            f"{path}: the suffix names no format that nnff writes. Use .h5, .xyz or "
            ".extxyz; the last two may be followed by .gz, .bz2 or .xz."
        )


def _require_frames(frames: Iterable[Frame], path: Path) -> Iterator[Frame]:
    frame = None
    for frame in frames:
        yield frame
    if frame is None:
        raise InputError(f"{path}: there are no frames to write. Give some data.")
