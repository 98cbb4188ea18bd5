"""Time nnff's readers beside ASE's, on files whose steps are repeated to a given size.

    python scripts/benchmark_readers.py train.xyz.gz OUTCAR vasprun.xml

nnff also reads ten times that size, which shows whether time and memory are linear.
"""

import argparse
import re
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Sized
from pathlib import Path

import ase.io

from nnff.data.readers.detection import detect_reader
from nnff.data.readers.text import open_text
from nnff.data.reading import read_frames

# The part of a file that is repeated: all of its steps.
STEP_PATTERNS = {
    "extxyz": r"(?s).+",
    "vasp-out": r"(?s)-{9}-* Iteration .*LOOP\+[^\n]*\n",
    "vasp-xml": r"(?s)<calculation>.*</calculation>\n",
}


def write_repeated(text: str, format_name: str, byte_count: float, path: Path) -> float:
    """Write a file of about `byte_count` bytes, and return its size in MB."""
    steps = re.search(STEP_PATTERNS[format_name], text)
    with path.open("w") as file:
        file.write(text[: steps.start()])
        file.writelines([steps[0]] * max(1, round(byte_count / len(steps[0]))))
        file.write(text[steps.end() :])
    return path.stat().st_size / 1e6


def time_reader(read: Callable[[], Sized], repeat_count: int) -> tuple[float, int]:
    """Return the minimum time in seconds, and the frame count."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        frame_count = len(read())
        durations.append(time.perf_counter() - start_time)
    return min(durations), frame_count


def measure_peak_megabytes(path: Path) -> float:
    tracemalloc.start()
    read_frames(path)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak_bytes / 1e6


def benchmark_file(original: Path, path: Path, arguments: argparse.Namespace) -> str:
    format_name = detect_reader(original).name
    with open_text(original) as file:
        text = file.read()
    size = write_repeated(text, format_name, arguments.megabytes * 1e6, path)
    nnff_time, frame_count = time_reader(lambda: read_frames(path), arguments.repeats)
    ase_time, ase_frame_count = time_reader(
        lambda: ase.io.read(path, ":", format_name), arguments.repeats
    )
    assert frame_count == ase_frame_count
    peaks = [measure_peak_megabytes(path)] if arguments.memory else []
    large_size = write_repeated(text, format_name, 10 * size * 1e6, path)
    large_time, _ = time_reader(lambda: read_frames(path), 1)
    peaks += [measure_peak_megabytes(path)] if arguments.memory else []
    return (
        f"{original}: {size:.1f} MB, {frame_count} frames: nnff {size / nnff_time:.1f} "
        f"MB/s, ASE {size / ase_time:.1f} MB/s ({ase_time / nnff_time:.1f}x); "
        f"{large_size:.0f} MB: nnff {large_size / large_time:.1f} MB/s"
        + "".join(f"; peak {peak:.1f} MB" for peak in peaks)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--megabytes", type=float, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory", action="store_true", help="also trace allocations")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="nnff-") as directory:
        for original in arguments.paths:
            print(benchmark_file(original, Path(directory, "data"), arguments))


if __name__ == "__main__":
    main()
