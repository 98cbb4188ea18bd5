"""A fake CUDA device, so that the GPU code path runs on any machine.

Tensors stay in host memory, but those on the fake device are marked and obey its rules:
they do not mix with host tensors, and NumPy cannot read them. It counts the copies to
the device and the operations that would make the host wait.
"""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
SYNCHRONIZING_FUNCTIONS = {
    *("cpu", "item", "tolist", "nonzero", "unique", "bincount", "masked_select"),
    *("__bool__", "__int__", "__float__", "__index__"),
}
UPLOADING_FUNCTIONS = {"tensor", "new_tensor", "as_tensor"}


def is_on_device(value):
    return isinstance(value, Tensor) and vars(value).get("is_on_device", False)


def mark_device(result, on_device):
    for tensor in tree_leaves(result):
        if isinstance(tensor, Tensor):
            vars(tensor)["is_on_device"] = on_device
    return result


class FakeCudaMode(TorchFunctionMode):
    sync_count = 0
    upload_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name == "__get__":
            name = function.__self__.__name__
        kwargs.pop("pin_memory", None)
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        on_device = any(map(is_on_device, tensors))
        if on_device and name in SYNCHRONIZING_FUNCTIONS:
            self.sync_count += 1
        if on_device and name == "repeat_interleave" and "output_size" not in kwargs:
            self.sync_count += is_on_device(args[-1])
        if on_device and name in ("device", "is_cpu"):
            return CUDA if name == "device" else False
        if on_device and name in ("numpy", "__array__"):
            raise TypeError("NumPy cannot read a tensor on the device")
        if name in ("to", "cpu"):
            return self._move_tensor(*args, CPU if name == "cpu" else None, **kwargs)
        if kwargs.get("device") is not None:
            on_device = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = CPU
        elif name == "copy_":
            on_device = is_on_device(args[0])
            self.upload_count += on_device and not is_on_device(args[1])
        elif on_device:
            if name in ("__getitem__", "__setitem__"):
                self._count_index_transfers(args[1])
                tensors = [t for t in (args[0], *args[2:]) if isinstance(t, Tensor)]
            if any(t.ndim and not is_on_device(t) for t in tensors):
                raise RuntimeError(
                    f"{name} has tensors on both the device and the host"
                )
        if on_device and name in UPLOADING_FUNCTIONS:
            self.upload_count += 1
        return mark_device(function(*args, **kwargs), on_device)

    def _count_index_transfers(self, index):
        for part in index if isinstance(index, tuple) else [index]:
            if is_on_device(part):
                self.sync_count += part.dtype == torch.bool
            elif isinstance(part, list | np.ndarray | Tensor):
                self.upload_count += 1

    def _move_tensor(self, tensor, *targets, **named_targets):
        on_device, dtype = is_on_device(tensor), tensor.dtype
        for target in *targets, *named_targets.values():
            if isinstance(target, Tensor):
                on_device, dtype = is_on_device(target), target.dtype
            elif isinstance(target, torch.dtype):
                dtype = target
            elif isinstance(target, str | torch.device):
                on_device = torch.device(target).type == "cuda"
        self.upload_count += on_device and not is_on_device(tensor)
        moved = tensor.to(dtype, copy=on_device != is_on_device(tensor))
        return mark_device(moved, on_device)


@contextmanager
def fake_cuda_device(free_bytes=1 << 40, working_set_bytes=0):
    return_values = {
        "is_available": True,
        "is_current_stream_capturing": False,
        "mem_get_info": (free_bytes, 1 << 40),
        "memory_allocated": 0,
        "max_memory_allocated": working_set_bytes,
        "reset_peak_memory_stats": None,
    }
    functions = {k: lambda *_, value=v: value for k, v in return_values.items()}
    with patch.multiple(torch.cuda, **functions), FakeCudaMode() as mode:
        yield mode
