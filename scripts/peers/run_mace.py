"""Train mace-torch 0.3.17 for a set time.

    python run_mace.py train TRAIN TEST --seconds 600 --threads 2 --out DIR

The model is a small one that suits a CPU, in float32, with averaged weights. As in
MACE's stage two, the last quarter of the time weighs energies more at a lower rate.
"""

from argparse import Namespace
from copy import deepcopy
from typing import Any
from unittest.mock import patch

import ase.io
from ase.calculators.calculator import Calculator
from harness import (
    CUTOFF,
    MAX_ITERATIONS,
    Result,
    Runner,
    TrainingTimer,
    compute_learning_rate,
)

SETTINGS = {
    "hidden_irreps": "32x0e+32x1o",
    "r_max": CUTOFF,
    "batch_size": 2,
    "default_dtype": "float32",
    "E0s": "average",
    "ema_decay": 0.99,
    "forces_weight": 100.0,
}
ENERGY_WEIGHTS = [1.0, 1000.0]
STAGE_TWO_PROGRESS = 0.75
LEARNING_RATES = [1e-2, 1e-3, 1e-5]


def train_model(arguments: Namespace) -> Result:
    """Train until the time limit, then evaluate."""
    training = ase.io.read(arguments.train, ":")
    for atoms in training:
        atoms.info = {"REF_energy": atoms.get_potential_energy()}
        atoms.arrays["REF_forces"] = atoms.get_forces()
        atoms.calc = None
    ase.io.write("train.xyz", training)
    # MACE requires a validation file. Its result is unused, so no frame is held out.
    ase.io.write("valid.xyz", training[:2])
    flags = SETTINGS | {
        "name": "mace",
        "train_file": "train.xyz",
        "valid_file": "valid.xyz",
        "device": "cpu",
        "seed": arguments.seed,
        "max_num_epochs": MAX_ITERATIONS,
        "eval_interval": MAX_ITERATIONS,
        "plot": False,
    }

    timer = TrainingTimer(arguments)
    from mace import tools
    from mace.cli.run_train import run

    def update_schedule(optimizer: Any) -> None:
        progress = timer.get_progress()
        loss = loop.call_args.kwargs["loss_fn"]
        loss.energy_weight.fill_(ENERGY_WEIGHTS[progress >= STAGE_TWO_PROGRESS])
        for group in optimizer.param_groups:
            group["lr"] = compute_learning_rate(
                progress, STAGE_TWO_PROGRESS, LEARNING_RATES
            )

    def take_snapshot() -> dict[str, Any]:
        with loop.call_args.kwargs["ema"].average_parameters():
            return deepcopy(loop.call_args.kwargs["model"].state_dict())

    command_line = ["--ema", *(f"--{key}={value}" for key, value in flags.items())]
    with (
        # Wrapped only to capture its arguments.
        patch.object(tools, "train", wraps=tools.train) as loop,
        timer.enforce_time_limit(take_snapshot, update_schedule),
    ):
        run(tools.build_default_arg_parser().parse_args(command_line))

    def restore_calculator(state_dict: dict[str, Any]) -> Calculator:
        from mace.calculators import MACECalculator

        model = loop.call_args.kwargs["model"]
        model.load_state_dict(state_dict)
        return MACECalculator(models=model, default_dtype=SETTINGS["default_dtype"])

    schedule = {"energy_weights": ENERGY_WEIGHTS, "switch": STAGE_TWO_PROGRESS}
    return {
        "settings": {**SETTINGS, **schedule, "learning_rates": LEARNING_RATES},
        **timer.evaluate_snapshots(
            restore_calculator, ase.io.read(arguments.test, ":")
        ),
    }


if __name__ == "__main__":
    runner = Runner("mace-torch", __doc__)
    runner.add_training_command(train_model)
    runner.run_command()
