"""The command line, timer and evaluation that all peer runners use.

A runner is run by its peer's own Python and imports nothing from nnff. It imports
the peer after the timer starts, because start-up is part of a peer's time.
Converting the data to the peer's format and evaluation are not timed.

Each peer trains in its own loop, but its schedules depend on elapsed time instead of
the step count, so a run ends annealed and on time on any machine. This requires the
peers' internals, so each runner states the version that it supports.
"""

import argparse
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator

CUTOFF = 5.0  # Å, for every peer
SNAPSHOT_FRACTIONS = (0.1, 0.2, 0.35, 0.5, 0.75)  # of the time limit
MAX_ITERATIONS = 10**7  # epochs or steps; the time limit is reached first

Result = dict[str, Any]


class TimeLimitReached(Exception):
    """Exits a peer's training loop from a callback."""


class TrainingTimer:
    """Times one training run from its construction, and stores parameter snapshots."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.start_time = time.perf_counter()
        self.time_limit = arguments.seconds
        self.snapshot_fractions = SNAPSHOT_FRACTIONS if arguments.curve else ()
        self.startup_seconds: float | None = None  # seconds before the first step
        self.step_count = 0
        self.snapshots: list[tuple[float, Any]] = []

    def get_elapsed_seconds(self) -> float:
        return time.perf_counter() - self.start_time

    def get_progress(self) -> float:
        """Return 0 until the first optimizer step, increasing to 1 at the deadline."""
        if self.startup_seconds is None:
            return 0.0
        return min(
            1.0,
            (self.get_elapsed_seconds() - self.startup_seconds)
            / (self.time_limit - self.startup_seconds),
        )

    @contextmanager
    def enforce_time_limit(
        self,
        take_snapshot: Callable[[], Any],
        update_schedule: Callable[[Any], None] | None = None,
    ) -> Iterator[None]:
        """Call `update_schedule` before each optimizer step; exit at the deadline."""
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        snapshot_times = [
            fraction * self.time_limit for fraction in self.snapshot_fractions
        ] + [self.time_limit]

        def handle_step(optimizer: Any, *_: Any) -> None:
            now = self.get_elapsed_seconds()
            if self.startup_seconds is None:
                if now >= self.time_limit:
                    sys.exit(f"Start-up took {now:.0f} s. Give more --seconds.")
                self.startup_seconds = now
            if now >= snapshot_times[0]:
                snapshot_times[:] = [
                    seconds for seconds in snapshot_times if seconds > now
                ]
                self.snapshots.append((now, take_snapshot()))
            if not snapshot_times:
                raise TimeLimitReached
            if update_schedule:
                update_schedule(optimizer)
            self.step_count += 1

        with register_optimizer_step_pre_hook(handle_step), suppress(TimeLimitReached):
            yield

    def evaluate_snapshots(
        self, restore: Callable[[Any], Calculator], test: list[Atoms]
    ) -> Result:
        """Evaluate every snapshot, which `restore` converts to a calculator."""
        curve = [
            [seconds, *compute_rmse(restore(snapshot), test)]
            for seconds, snapshot in self.snapshots
        ]
        return {
            **dict(
                zip(["seconds", "energy_rmse", "force_rmse"], curve[-1], strict=True)
            ),
            "startup_seconds": self.startup_seconds,
            "steps": self.step_count,
            "curve": curve,
        }


def compute_learning_rate(progress: float, switch: float, rates: list[float]) -> float:
    """Cosine-anneal from rates[0] to rates[1] until `switch`, then to rates[2]."""
    phase = np.interp(progress, [0, switch, 1], [0, 1, 2])
    stage = min(int(phase), 1)
    high, low = rates[stage : stage + 2]
    return low + (high - low) * (1 + math.cos(math.pi * (phase - stage))) / 2


def list_elements(frames: list[Atoms]) -> list[str]:
    return sorted({symbol for atoms in frames for symbol in atoms.symbols.species()})


def compute_rmse(calculator: Calculator, frames: list[Atoms]) -> tuple[float, float]:
    """Return the RMSE of energy (eV/atom) and of force components (eV/Å)."""
    energies, forces = [], []
    for labelled in frames:
        atoms = labelled.copy()
        atoms.calc = calculator
        calculator.reset()
        error = float(atoms.get_potential_energy()) - labelled.get_potential_energy()
        energies.append(error / len(atoms))
        forces.append(atoms.get_forces() - labelled.get_forces())
    return (
        math.sqrt(np.mean(np.square(energies))),
        math.sqrt(np.mean(np.square(np.concatenate(forces)))),
    )


def time_inference(calculator: Calculator, atoms: Atoms) -> Result:
    """Time energy and forces through ASE: the best of 7 calls, after 3 to warm up."""
    atoms.calc = calculator
    seconds = []
    for call in range(10):
        atoms.rattle(1e-3, seed=call)  # invalidates ASE's cache
        start = time.perf_counter()
        atoms.get_potential_energy()
        atoms.get_forces()
        seconds.append(time.perf_counter() - start)
    return {"microseconds_per_atom": 1e6 * min(seconds[3:]) / len(atoms)}


class Runner:
    """The command line of one peer. Each command is a function of the arguments."""

    def __init__(self, package: str, description: str) -> None:
        self.package = package
        self.parser = argparse.ArgumentParser(
            description=description, formatter_class=argparse.RawTextHelpFormatter
        )
        self.commands = self.parser.add_subparsers(required=True)

    def add_command(
        self, name: str, function: Callable[..., Result], *path_names: str
    ) -> Any:
        """Add the subcommand `name`, and return its parser."""
        command = self.commands.add_parser(name, help=function.__doc__)
        for path_name in path_names:
            command.add_argument(path_name, type=resolve_path)
        command.add_argument("--threads", type=int, default=1)
        command.set_defaults(function=function)
        return command

    def add_training_command(self, function: Callable[..., Result]) -> None:
        command = self.add_command("train", function, "train", "test")
        command.add_argument("--seconds", type=float, required=True)
        command.add_argument("--out", type=resolve_path, required=True)
        command.add_argument(
            "--curve", action="store_true", help="evaluate intermediate snapshots"
        )
        command.add_argument("--seed", type=int, default=0)

    def run_command(self) -> None:
        """Print the result as JSON, with the peer's own log on standard error."""
        arguments = self.parser.parse_args()
        restart_with_benchmark_environment(arguments.threads)
        if "out" in arguments:
            arguments.out.mkdir(parents=True, exist_ok=True)
            os.chdir(arguments.out)  # peers log to the working directory
        result = {"package": self.package, "version": version(self.package)}
        with redirect_stdout(sys.stderr):
            result |= {"threads": arguments.threads, **arguments.function(arguments)}
        if "out" in arguments:
            Path("result.json").write_text(json.dumps(result, indent=2) + "\n")
        print(json.dumps(result))


def resolve_path(path: str) -> Path:
    return Path(path).resolve()


def restart_with_benchmark_environment(threads: int) -> None:
    """Re-execute if necessary: the C library reads these variables at start-up."""
    required_variables = {
        # Keep freed memory, rather than fault it in again at every step.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(2**34),
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
        "OPENBLAS_NUM_THREADS": str(threads),
    }
    if not required_variables.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | required_variables)
