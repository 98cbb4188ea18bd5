"""Device selection and the worker threads."""

import pytest
import torch

from nnff.errors import InputError
from nnff.hardware import choose_device, get_host_memory, map_in_parallel


def set_gpu_count(monkeypatch, gpu_count):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu_count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)


@pytest.mark.parametrize(
    ("name", "gpu_count", "expected"),
    [
        ("auto", 0, "cpu"),
        ("auto", 2, "cuda"),
        ("cpu", 2, "cpu"),
        ("cuda", 2, "cuda"),
        ("cuda:0", 1, "cuda:0"),
        ("cuda:1", 2, "cuda:1"),
    ],
)
def test_choose_device_resolves_name(monkeypatch, name, gpu_count, expected):
    set_gpu_count(monkeypatch, gpu_count)

    assert choose_device(name) == torch.device(expected)


@pytest.mark.parametrize(
    ("name", "gpu_count", "message"),
    [
        ("cuda", 0, "finds no CUDA device"),
        ("cuda:1", 0, "finds no CUDA device"),
        ("cuda:2", 2, "cuda:2: this GPU does not exist; torch finds cuda:0, cuda:1"),
        ("cuda:256", 2, "does not exist"),  # torch.device would wrap it to index 0
        ("cuda:-1", 2, "expected auto, cpu, cuda or cuda:N"),
        ("gpu", 2, "expected auto, cpu, cuda or cuda:N"),
    ],
)
def test_choose_device_rejects_missing_device(monkeypatch, name, gpu_count, message):
    set_gpu_count(monkeypatch, gpu_count)

    with pytest.raises(InputError, match=message):
        choose_device(name)


def test_map_in_parallel_uses_single_threaded_workers():
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        results = map_in_parallel(
            lambda item: (item, torch.get_num_threads()), range(5), torch.device("cpu")
        )

        assert results == [(item, 1) for item in range(5)]
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(original_thread_count)


@pytest.mark.parametrize(
    ("membership", "limit"),
    [
        ("0::/job/step", "job/memory.max"),
        ("4:memory:/docker/abc", "memory/memory.limit_in_bytes"),
    ],
)
def test_get_host_memory_respects_cgroup_limit(tmp_path, membership, limit):
    files = {
        "proc/self/cgroup": membership,
        "sys/fs/cgroup/memory.max": "max",
        f"sys/fs/cgroup/{limit}": "1000000",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")

    assert get_host_memory(tmp_path) == 1_000_000
