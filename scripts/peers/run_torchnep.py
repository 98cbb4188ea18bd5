"""Train torchnep 1.0.7 for a set time.

    python run_torchnep.py train TRAIN TEST --seconds 600 --threads 2 --out DIR

The model is the default one at a cutoff of 5 Å, trained in small batches without
virials. Its two stages, forces first and then energies, keep their default loss
weights and starting rates, and each gets half the time.
"""

import os
from argparse import Namespace
from copy import deepcopy
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ase.io
import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator
from ase.calculators.singlepoint import SinglePointCalculator
from harness import (
    CUTOFF,
    MAX_ITERATIONS,
    Result,
    Runner,
    TrainingTimer,
    compute_learning_rate,
    list_elements,
)

BATCH_ATOMS = 250  # four frames of mlearn Si
STAGES = [{"lambda_e": 0.01, "lambda_f": 1.0}, {"lambda_e": 1.0, "lambda_f": 0.05}]
STAGE_TWO_PROGRESS = 0.5
LEARNING_RATES = [1e-2, 1e-3, 1e-5]


def preprocess_frames(
    training: list[Atoms], test: list[Atoms], elements: list[str]
) -> None:
    """Apply the usual preprocessing to both data sets, in place.

    NEP has one energy offset for all elements, so one for each is fitted to the
    training set and subtracted. Molecules get a box, since every cell is periodic.
    """

    def count_elements(atoms: Atoms) -> np.ndarray:
        return np.array([atoms.symbols.count(element) for element in elements])

    offsets = np.linalg.lstsq(
        [count_elements(atoms) / len(atoms) for atoms in training],
        [atoms.get_potential_energy() / len(atoms) for atoms in training],
        rcond=1e-8,
    )[0]
    for atoms in training + test:
        energy = atoms.get_potential_energy() - count_elements(atoms) @ offsets
        forces = atoms.get_forces()
        if not atoms.pbc.any():
            atoms.center(vacuum=CUTOFF)
            atoms.pbc = True
        atoms.info = {}
        atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=forces)


def train_model(arguments: Namespace) -> Result:
    """Train until the time limit, then evaluate."""
    training, test = ase.io.read(arguments.train, ":"), ase.io.read(arguments.test, ":")
    elements = list_elements(training)
    preprocess_frames(training, test, elements)
    ase.io.write("train.xyz", training)
    batch = max(1, round(BATCH_ATOMS * len(training) / sum(map(len, training))))
    settings = {
        "type": f"{len(elements)} {' '.join(elements)}",
        "cutoff": f"{CUTOFF} {CUTOFF}",
        "batch": batch,
        "lambda_v": 0,
    }
    lines = [f"{key} {value}\n" for key, value in settings.items()]
    Path("nep.in").write_text("".join(lines) + f"epoch {MAX_ITERATIONS}\n")
    os.environ["TORCHNEP_PREPROC_WORKERS"] = str(arguments.threads)

    timer = TrainingTimer(arguments)
    import torch
    import torchnep.train as nep
    from torchnep.ase_calculator import NEP

    # As tensors, the loss weights can be changed while the loop holds them.
    loss_weights = {key: torch.tensor(value) for key, value in STAGES[0].items()}
    config = nep.parse_nep_in("nep.in") | loss_weights

    def update_schedule(optimizer: torch.optim.Optimizer) -> None:
        progress = timer.get_progress()
        for key, value in STAGES[progress >= STAGE_TWO_PROGRESS].items():
            loss_weights[key].fill_(value)
        for group in optimizer.param_groups:
            group["lr"] = compute_learning_rate(
                progress, STAGE_TWO_PROGRESS, LEARNING_RATES
            )

    with (
        patch.object(nep, "parse_nep_in", return_value=config),
        # Wrapped only to capture its arguments, the model and the data.
        patch.object(nep, "compute_q_scaler", wraps=nep.compute_q_scaler) as scaler,
        timer.enforce_time_limit(
            lambda: deepcopy(scaler.call_args.args[0].state_dict()), update_schedule
        ),
    ):
        nep.train_nep(
            "nep.in",
            "train.xyz",
            device="cpu",
            restart=False,
            run_seed=arguments.seed,
            checkpoint_interval=MAX_ITERATIONS,
            prediction_interval=0,
        )
    model, store = scaler.call_args.args

    def restore_calculator(state_dict: dict[str, Any]) -> Calculator:
        """Fit the energy offset to the training set, as torchnep does at its end."""
        model.load_state_dict(state_dict)
        nep.recompute_b1_shift(model, store, batch, "loop")
        # The neighbor counts only size GPUMD's buffers, and are not read here.
        model.save_nep_txt("scored.txt", max_NN_radial=1, max_NN_angular=1)
        return NEP("scored.txt")

    settings |= {
        "stages": STAGES,
        "switch": STAGE_TWO_PROGRESS,
        "learning_rates": LEARNING_RATES,
    }
    return {"settings": settings, **timer.evaluate_snapshots(restore_calculator, test)}


if __name__ == "__main__":
    runner = Runner("torchnep", __doc__)
    runner.add_training_command(train_model)
    runner.run_command()
