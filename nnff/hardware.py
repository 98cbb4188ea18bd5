"""Device selection, the host's memory limit, and the pool of worker threads."""

import os
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from nnff.errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")


def choose_device(name: str) -> torch.device:
    """Resolve `auto`, `cpu`, `cuda` or `cuda:N` to a device that exists."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::([0-9]+))?", str(name))
    if match is None:
        raise InputError(
            f"device is {name!r}; expected auto, cpu, cuda or cuda:N, such as cuda:1."
        )
    if not torch.cuda.is_available():
        raise InputError(
            f"--device {name}: torch finds no CUDA device. Use --device cpu, or "
            "install a CUDA build of torch on a machine with a GPU."
        )
    if match[1] is None:
        return torch.device("cuda")
    index, device_count = int(match[1]), torch.cuda.device_count()
    if index >= device_count:
        valid_names = ", ".join(f"cuda:{index}" for index in range(device_count))
        raise InputError(
            f"--device {name}: this GPU does not exist; torch finds {valid_names}. "
            "Indices count only the GPUs in CUDA_VISIBLE_DEVICES, if that is set."
        )
    return torch.device("cuda", index)


def get_host_memory(root: Path = Path("/")) -> int:
    """Return the bytes of physical memory, or the cgroup limit if that is lower.

    Containers and batch schedulers set that limit, and psutil does not report it.
    """
    limits = [psutil.virtual_memory().total]
    cgroup_list = root / "proc/self/cgroup"
    for line in cgroup_list.read_text().splitlines() if cgroup_list.exists() else []:
        cgroup = Path(line.split(":", 2)[2].lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            paths = (
                root / "sys/fs/cgroup" / ancestor / "memory.max",  # cgroup v2
                root / "sys/fs/cgroup/memory" / ancestor / "memory.limit_in_bytes",
            )
            values = (path.read_text().strip() for path in paths if path.exists())
            limits += [int(value) for value in values if value.isdigit()]
    return min(limits)


def get_worker_count(device: torch.device) -> int:
    """Return the number of concurrent workers: torch's thread count, or 1 on a GPU."""
    return torch.get_num_threads() if device.type == "cpu" else 1


def map_in_parallel(
    function: Callable[[Item], Result], items: Sequence[Item], device: torch.device
) -> list[Result]:
    """Apply `function` to each item, on workers that each use one torch thread."""
    worker_count = get_worker_count(device)
    if len(items) < 2 or worker_count < 2:
        return [function(item) for item in items]
    # torch's modes are thread-local, and the workers fill the caller's tensors.
    is_inference_mode = torch.is_inference_mode_enabled()

    def call_in_caller_mode(item: Item) -> Result:
        with torch.inference_mode(is_inference_mode):
            return function(item)

    pool = _get_thread_pool(worker_count, os.getpid())
    return list(pool.map(call_in_caller_mode, items))


@cache
def _get_thread_pool(worker_count: int, process_id: int) -> ThreadPoolExecutor:
    """Threads do not survive a fork, so `process_id` is part of the cache key.

    `torch.set_num_threads` also sets the default of the whole process. The barrier
    starts all workers now, so that the default can be restored afterwards.
    """
    pool = ThreadPoolExecutor(worker_count)
    barrier = threading.Barrier(worker_count)

    def initialize_worker(_: int) -> None:
        torch.get_num_threads()  # triggers torch's lazy initialization of this thread
        torch.set_num_threads(1)
        barrier.wait()

    list(pool.map(initialize_worker, range(worker_count)))
    torch.set_num_threads(worker_count)
    return pool
