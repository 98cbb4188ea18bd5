"""How Numba compiles and caches the kernels."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from importlib.resources import files
from typing import Any

import numba

njit: Any = numba.njit  # its type hints lack some of the options

# Numba invalidates a cached kernel only when the kernel's own file changes.
_SOURCE_CHECKSUM = zlib.crc32(
    b"".join(
        source.read_bytes()
        for source in sorted(files(__package__).iterdir(), key=str)
        if source.name.endswith(".py")
    )
)

# A part of a kernel. It allocates nothing, so it need not count references to arrays.
compile_subroutine = njit(error_model="numpy", _nrt=False, no_cpython_wrapper=True)
compile_inline = njit(
    error_model="numpy", _nrt=False, no_cpython_wrapper=True, forceinline=True
)


def compile_kernel(function: Callable[..., Any]) -> Any:
    """Compile on first call. The code is cached on disk if any location is writable."""
    function.__qualname__ += f"_{_SOURCE_CHECKSUM:08x}"  # names the cache file
    kernel = njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):
        kernel.enable_caching()
    return kernel
