"""Feed mutated files to a reader. Anything but success or InputError is a failure.

    python scripts/fuzz.py extxyz --seconds 600
    python scripts/fuzz.py model run/model.h5

Each case follows from the seed and its number, and failing inputs are kept.
"""

import argparse
import faulthandler
import random
import re
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

import nnff
from nnff.data.options import ReadOptions
from nnff.data.reading import read_frames
from nnff.data.writing import write_frames
from nnff.errors import InputError

SAMPLE_DIRECTORY = Path(__file__).parents[1] / "tests/data/samples"
TEXT_SAMPLES = {
    "extxyz": "sample.xyz",
    "vasp-out": "OUTCAR",
    "vasp-xml": "vasprun.xml",
    "espresso-out": "espresso.out",
    "cp2k": "cp2k-energy.log",
    "cp2k-md": "cp2k",
    "castep": "sample.castep",
    "gaussian-out": "gaussian.log",
    "lammps-dump": "sample.dump",
    "mlip": "sample.cfg",
    "n2p2": "input.data",
    "pwmat": "MOVEMENT",
    "aenet": "aenet.xsf",
    "fitsnap": "fitsnap.json",
}
TARGETS = [*TEXT_SAMPLES, "npz", "deepmd-raw", "deepmd-npy", "store", "model"]
WORDS = b"""nan -inf 1e999 1e-320 1e300 -1 0 3.5 999999999999 1000000 T X Xx " = : [ ]
    \\ \x00 \xff \xc2\xb2 \xd9\xa3 1,5 1_0 ****** end END_CFG VEC1""".split()
WORDS += [b"", b"\n", b"9" * 5000]
BINARY_MUTATIONS = {"byte": 4, "fill": 2, "delete": 1, "truncate": 1}  # by weight
TEXT_MUTATIONS = {"byte": 1, "delete": 1, "truncate": 1, "word": 4, "line": 2}
TIMEOUT = 30  # s for one case, after which it counts as a hang


def copy_input(path: Path, directory: Path) -> Path:
    copy = shutil.copytree if path.is_dir() else shutil.copyfile
    return Path(copy(path, directory / path.name))


def make_sample(target: str, directory: Path) -> Path:
    """Write a small valid input in `directory`."""
    if target in TEXT_SAMPLES:
        return copy_input(SAMPLE_DIRECTORY / TEXT_SAMPLES[target], directory)
    if target == "store":
        write_frames(
            read_frames(make_sample("extxyz", directory)), directory / "sample.h5"
        )
        return directory / "sample.h5"
    coord, force = np.random.default_rng(0).normal(size=(2, 3, 2, 3))
    energy = np.array([-3.5, -3.0, -2.5])
    if target == "npz":
        arrays = {"coords": coord, "energies": energy, "forces": force}
        np.savez(directory / "sample.npz", nuclear_charges=[8, 1], **arrays)
        return directory / "sample.npz"
    system = directory / "system"
    (system / "set.000" if target == "deepmd-npy" else system).mkdir(parents=True)
    (system / "type.raw").write_text("0\n1\n")
    (system / "type_map.raw").write_text("O\nH\n")
    box = np.tile(4 * np.eye(3), (3, 1, 1))
    arrays = dict(coord=coord, force=force, energy=energy, box=box, virial=box)
    for name, array in arrays.items():
        if target == "deepmd-npy":
            np.save(system / "set.000" / name, array.reshape(3, -1))
        else:
            np.savetxt(system / f"{name}.raw", array.reshape(3, -1))
    return system


def mutate_bytes(data: bytes, rng: random.Random) -> bytes:
    """Make one change: to a byte, a word, a line, or the length."""
    offset = rng.randrange(len(data) + 1)
    is_binary = b"\0" in data
    weights = BINARY_MUTATIONS if is_binary else TEXT_MUTATIONS
    match rng.choices(list(weights), list(weights.values()))[0]:
        case "byte":
            # Most of an HDF5 file is padding, and its structure is near the start.
            offset = rng.choice([offset, offset % 4096])
            return data[:offset] + rng.randbytes(1) + data[offset + 1 :]
        case "fill":
            run = rng.choice([b"\0", b"\xff"]) * rng.choice([2, 8, 64])
            return data[:offset] + run + data[offset + len(run) :]
        case "delete":
            return data[:offset] + data[offset + rng.randrange(1, 40) :]
        case "truncate":
            return data[:offset]
        case "word":
            parts = re.split(rb'([\s=:"]+)', data)
            parts[rng.randrange(0, len(parts), 2)] = rng.choice(
                rng.choice([WORDS, parts])
            )
            return b"".join(parts)
    lines = data.splitlines(keepends=True) or [b""]
    line = rng.randrange(len(lines))
    lines[line : line + 1] = rng.choices(lines, k=rng.randrange(3))
    return b"".join(lines)


def read_data(path: Path) -> None:
    units = None if "xyz" in path.name else "eV,angstrom"
    if (path / "md.log").exists():  # CP2K's log, with its trajectory beside it
        path = path / "md.log"
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        dataset = read_frames(path, ReadOptions(elements="O,H", units=units))
    for frame in dataset:
        labels = frame.get_labels().values()
        assert all(np.isfinite(v).all() for v in (frame.positions, frame.cell, *labels))
        assert frame.positions.shape == (len(frame.numbers), 3)


def run_fuzzer(
    read: Callable[[Path], object], sample: Path, seed: int, seconds: float
) -> int:
    """Return the number of failures. `sample` is changed for one case at a time."""
    read(sample)
    files = sorted(p for p in sample.rglob("*") if p.is_file()) or [sample]
    outcomes = {"read": 0, "refused": 0, "failed": 0}
    deadline = time.process_time() + seconds  # a busy machine must not mean fewer cases
    while time.process_time() < deadline and outcomes["failed"] < 10:
        case = sum(outcomes.values())
        rng = random.Random(f"{seed}/{case}")
        file = rng.choice(files)
        original = data = file.read_bytes()
        for _ in range(rng.choice([1, 1, 2, 5])):
            data = mutate_bytes(data, rng)
        file.unlink()  # HDF5 knows an open file by its inode
        file.write_bytes(data)
        faulthandler.dump_traceback_later(TIMEOUT, exit=True, file=sys.__stderr__)
        try:
            read(sample)
            outcomes["read"] += 1
        except InputError:
            outcomes["refused"] += 1
        except Exception:
            outcomes["failed"] += 1
            saved_path = Path(tempfile.mkdtemp(prefix="nnff-fuzz-"), file.name)
            saved_path.write_bytes(data)
            print(f"Case {case} fails; its input is {saved_path}", file=sys.stderr)
            traceback.print_exc(limit=-3)
        finally:
            faulthandler.cancel_dump_traceback_later()
        file.unlink()
        file.write_bytes(original)
    print(", ".join(f"{count:,} {name}" for name, count in outcomes.items()))
    return outcomes["failed"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument(
        "file", nargs="?", type=Path, help="a valid input to start from"
    )
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.target == "model" and args.file is None:
        parser.error("the target model needs a model file")

    faulthandler.enable()
    # A crash or a hang skips the clean-up, and so leaves its input in the directory.
    with tempfile.TemporaryDirectory(prefix="nnff-fuzz-") as directory:
        print(f"Mutating in {directory}", file=sys.stderr)
        if args.file is None:
            sample = make_sample(args.target, Path(directory))
        else:
            sample = copy_input(args.file, Path(directory))
        read = nnff.load if args.target == "model" else read_data
        return int(run_fuzzer(read, sample, args.seed, args.seconds) > 0)


if __name__ == "__main__":
    sys.exit(main())
