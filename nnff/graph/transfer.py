"""Copies from the host to a device. Each copy has a fixed cost, so arrays share one."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 16  # bytes; the widest load that a GPU kernel makes


def upload_arrays(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """Return `arrays` on `device`: views on the CPU, and one copy for all on a GPU."""
    tensors = [torch.from_numpy(np.ascontiguousarray(array)) for array in arrays]
    if device.type == "cpu":
        return tensors
    padded_sizes = [-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays]
    offsets = np.cumsum([0, *padded_sizes]).tolist()

    def get_views(buffer: Tensor) -> list[Tensor]:
        return [
            buffer[offset : offset + tensor.nbytes]
            .view(tensor.dtype)
            .view(tensor.shape)
            for tensor, offset in zip(tensors, offsets[:-1], strict=True)
        ]

    # From page-locked memory, the host does not wait for the copy.
    staging_buffer = torch.empty(offsets[-1], dtype=torch.uint8, pin_memory=True)
    for view, array in zip(get_views(staging_buffer), arrays, strict=True):
        view.numpy()[...] = array
    return get_views(staging_buffer.to(device, non_blocking=True))


def upload_array_groups(
    groups: Iterable[Sequence[np.ndarray]], device: torch.device
) -> Iterator[list[Tensor]]:
    """Yield each group on `device`, in one copy for all groups."""
    groups = list(groups)
    tensors = iter(
        upload_arrays([array for group in groups for array in group], device)
    )
    for group in groups:
        yield [next(tensors) for _ in group]
