"""Train and time DeePMD-kit 3.2.0, with its PyTorch backend.

    python run_deepmd.py train TRAIN TEST --seconds 600 --threads 2 --out DIR
    python run_deepmd.py lkf TRAIN --frames 20 --threads 2
    python run_deepmd.py infer STRUCTURE.xyz --threads 1

`train` uses Adam on the network of DeePMD-kit's examples. `lkf` and `infer` use the
smaller one of the RLEKF paper. All are se_e2_a in float32, with the lowest
neighbor limit that the data allows.
"""

import os
import time
from argparse import Namespace
from collections import defaultdict
from contextlib import chdir, suppress
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ase.io
import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator
from harness import (
    CUTOFF,
    MAX_ITERATIONS,
    Result,
    Runner,
    TimeLimitReached,
    TrainingTimer,
    list_elements,
    time_inference,
)
from vesin import ase_neighbor_list

EXAMPLE_SIZE = ([25, 50, 100], [240, 240, 240])  # embedding, fitting
PAPER_SIZE = ([25, 25, 25], [50, 50, 50])
LEARNING_RATES = {"start_lr": 5e-3, "stop_lr": 3e-5}
LOSS = {
    "start_pref_e": 0.02,
    "limit_pref_e": 1,
    "start_pref_f": 1000,
    "limit_pref_f": 1,
}
WARM_UP_FRAME_COUNT = 2  # frames of LKF that are not timed

Config = dict[str, Any]


def count_max_neighbors(frames: list[Atoms], elements: list[str]) -> list[int]:
    """Return the maximum index of neighbors of each element, over all atoms."""
    max_counts = dict.fromkeys(elements, 1)
    for atoms in frames:
        i, j = ase_neighbor_list("ij", atoms, CUTOFF)
        symbols = np.array(atoms.get_chemical_symbols())[j]
        for element in elements:
            counts = np.bincount(i[symbols == element].astype(int), minlength=1)
            max_counts[element] = max(max_counts[element], int(counts.max()))
    return list(max_counts.values())


def make_model_config(
    frames: list[Atoms], size: tuple[list[int], ...], seed: int = 0
) -> Config:
    """Return the `model` section of an input file."""
    elements = list_elements(frames)
    embedding, fitting = size
    common_settings = {"precision": "float32", "seed": seed}
    return {
        "type_map": elements,
        "descriptor": {
            "type": "se_e2_a",
            "rcut": CUTOFF,
            "rcut_smth": 0.5,
            "sel": count_max_neighbors(frames, elements),
            "neuron": embedding,
            "axis_neuron": 16,
            "type_one_side": True,
            **common_settings,
        },
        "fitting_net": {"neuron": fitting, **common_settings},
    }


def write_systems(frames: list[Atoms]) -> list[str]:
    """Write DeePMD-kit's data directories, one for each sequence of elements."""
    elements = list_elements(frames)
    systems = defaultdict(list)
    for atoms in frames:
        systems[tuple(atoms.symbols), bool(atoms.pbc.any())].append(atoms)
    for index, ((symbols, periodic), group) in enumerate(systems.items()):
        directory = Path(f"systems/{index}")
        (directory / "set.000").mkdir(parents=True)
        np.savetxt(directory / "type.raw", list(map(elements.index, symbols)), fmt="%d")
        np.savetxt(directory / "type_map.raw", elements, fmt="%s")
        if not periodic:
            (directory / "nopbc").touch()
        for name, values in {
            "coord": [atoms.positions.ravel() for atoms in group],
            "box": [atoms.cell.array.ravel() for atoms in group],
            "energy": [atoms.get_potential_energy() for atoms in group],
            "force": [atoms.get_forces().ravel() for atoms in group],
        }.items():
            np.save(directory / "set.000" / name, values)
    return [f"systems/{index}" for index in range(len(systems))]


def complete_config(settings: Config, systems: list[str], seed: int = 0) -> Config:
    """Return a complete input file: `settings` and DeePMD-kit's defaults.

    This is the first use of DeePMD-kit, which reads its thread counts on import.
    """
    os.environ["DP_INTRA_OP_PARALLELISM_THREADS"] = os.environ["OMP_NUM_THREADS"]
    os.environ.update(
        DP_INTER_OP_PARALLELISM_THREADS="1", NUM_WORKERS="0", DEVICE="cpu"
    )
    from deepmd.utils.argcheck import normalize

    training = {
        "training_data": {"systems": systems, "batch_size": 1},
        "numb_steps": MAX_ITERATIONS,
        "save_freq": MAX_ITERATIONS,
        "disp_training": False,
        "seed": seed,
    }
    defaults = {
        "learning_rate": LEARNING_RATES,
        "loss": LOSS,
        "optimizer": {"type": "Adam"},
    }
    return normalize(deepcopy({**defaults, **settings, "training": training}))


def make_trainer(config: Config) -> Any:
    from deepmd.pt.entrypoints.main import get_trainer

    return get_trainer(config)


def make_calculator(state_dict: dict[str, Any]) -> Calculator:
    import torch
    from deepmd.calculator import DP

    torch.save({"model": state_dict}, "model.pt")
    return DP("model.pt")


def train_model(arguments: Namespace) -> Result:
    """Train with Adam until the time limit, then evaluate."""
    frames = ase.io.read(arguments.train, ":")
    model = make_model_config(frames, EXAMPLE_SIZE, arguments.seed)
    settings = {"model": model, "learning_rate": LEARNING_RATES, "loss": LOSS}
    with TemporaryDirectory() as working_directory, chdir(working_directory):
        systems = write_systems(frames)
        timer = TrainingTimer(arguments)
        trainer = make_trainer(complete_config(settings, systems, arguments.seed))
        # The usual exponential decay, which the loss weights follow too.
        start, stop = LEARNING_RATES.values()
        trainer.lr_schedule.value = lambda _: (
            start * (stop / start) ** timer.get_progress()
        )
        with timer.enforce_time_limit(lambda: deepcopy(trainer.wrapper.state_dict())):
            trainer.run()
    scores = timer.evaluate_snapshots(make_calculator, ase.io.read(arguments.test, ":"))
    return {"settings": settings | {"batch_size": 1}, **scores}


def time_lkf(arguments: Namespace) -> Result:
    """Time the reference RLEKF on frames drawn at random, one at a time."""
    frames = ase.io.read(arguments.train, ":")
    optimizer = {"type": "LKF", "kf_blocksize": arguments.block_size}
    settings = {"model": make_model_config(frames, PAPER_SIZE), "optimizer": optimizer}
    start_times = []
    with TemporaryDirectory() as working_directory, chdir(working_directory):
        trainer = make_trainer(complete_config(settings, write_systems(frames)))
        next_frame = trainer.get_data

        def load_timed_frame(*args: Any, **kwargs: Any) -> Any:
            start_times.append(time.perf_counter())
            if len(start_times) > WARM_UP_FRAME_COUNT + arguments.frames:
                raise TimeLimitReached
            return next_frame(*args, **kwargs)

        trainer.get_data = load_timed_frame
        with suppress(TimeLimitReached):
            trainer.run()
    return {
        "seconds_per_frame": (start_times[-1] - start_times[WARM_UP_FRAME_COUNT])
        / arguments.frames,
        "weights": sum(layer.numel() for layer in trainer.wrapper.parameters()),
        "settings": settings,
    }


def time_calculator(arguments: Namespace) -> Result:
    """Time energy and forces of the paper's network, untrained and uncompressed."""
    atoms = ase.io.read(arguments.structure)
    settings = {"model": make_model_config([atoms], PAPER_SIZE)}
    description = complete_config(settings, [])["model"]
    from deepmd.pt.model.model import get_model
    from deepmd.pt.train.wrapper import ModelWrapper

    wrapper = ModelWrapper(get_model(description), model_params=description)
    with TemporaryDirectory() as working_directory, chdir(working_directory):
        calculator = make_calculator(wrapper.state_dict())
    return {**time_inference(calculator, atoms), "settings": settings}


if __name__ == "__main__":
    runner = Runner("deepmd-kit", __doc__)
    runner.add_training_command(train_model)
    command = runner.add_command("lkf", time_lkf, "train")
    command.add_argument("--frames", type=int, default=20)
    command.add_argument("--block-size", type=int, default=5120)
    runner.add_command("infer", time_calculator, "structure")
    runner.run_command()
