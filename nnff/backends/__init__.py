"""The hot kernels: `protocol` defines them, and `torch_backend` is the reference."""

import torch

from nnff.backends.protocol import Backend


def create_backend(
    device: torch.device, dtype: torch.dtype, name: str | None = None
) -> Backend:
    """Return the backend `name`, or the default one for `device`."""
    name = name or ("numba" if device.type == "cpu" else "torch")
    # Each compiler is slow to import, so only the chosen one is imported.
    if name == "numba":
        from nnff.backends.numba_backend.backend import NumbaBackend

        return NumbaBackend(dtype)
    if name == "triton":
        from nnff.backends.triton_backend.backend import TritonBackend

        return TritonBackend(device, dtype)
    from nnff.backends.torch_backend import TorchBackend

    return TorchBackend(device, dtype)
