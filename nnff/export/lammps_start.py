"""Load a model inside the LAMMPS process. Importing this must not import torch."""

import os
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from nnff.errors import InputError

if TYPE_CHECKING:
    from nnff.export.lammps_pair import PairStyle


def restore(model_bytes: bytes) -> "PairStyle":
    """Return the pair style of a model file. Exported pickles name this function."""
    hide_input_error_tracebacks()
    # LAMMPS has loaded a BLAS and an HDF5, whose symbols would override those bundled
    # with torch and h5py. A batched matrix product then crashes the process.
    dlopen_flags = sys.getdlopenflags()
    sys.setdlopenflags(dlopen_flags | getattr(os, "RTLD_DEEPBIND", 0))
    try:
        import h5py  # noqa: F401
        import torch
    finally:
        sys.setdlopenflags(dlopen_flags)
    from nnff.export.lammps_pair import PairStyle
    from nnff.model import load

    if "OMP_NUM_THREADS" not in os.environ:  # other MPI ranks use the other cores
        torch.set_num_threads(1)
    with TemporaryDirectory() as directory:
        model_path = Path(directory, "exported-model.h5")
        model_path.write_bytes(model_bytes)
        return PairStyle(load(model_path))


@cache
def hide_input_error_tracebacks() -> None:
    """Print an `InputError` as one line. LAMMPS reports through `sys.excepthook`."""
    previous_hook = sys.excepthook

    def print_exception(error_type: Any, error: BaseException, traceback: Any) -> None:
        if isinstance(error, InputError):
            sys.stderr.write(f"ERROR: nnff: {error}\n")
            sys.stderr.flush()
        else:
            previous_hook(error_type, error, traceback)

    sys.excepthook = print_exception
