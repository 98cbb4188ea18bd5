"""Regenerate tables 1 to 7 of the BPM paper, as Markdown beside its figures.

    python scripts/xor_tables.py > xor.md

The paper is Wang Ling and Zheng Dazhong, "Training Algorithm for FNN Based on a
Class of Nonlinear Property". Its test is XOR on a 2-3-1 network of logistic units
with biases, trained on full batches with E = ½ Σ error².
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from nnff import BPM

INPUTS = torch.tensor([[0, 0, 1], [0, 1, 1], [1, 0, 1], [1, 1, 1]]).double()  # 1: bias
LABELS = torch.tensor([0, 1, 1, 0]).double()
MAX_STEPS = 2000  # the paper counts a longer run as not converged
TARGETS = [10.0**-digits for digits in range(1, 8)]

# Table 1: the paper's mean steps to each target, then its mean error at that step
# as a fraction of the target.
PAPER_BPM = (
    [79, 90, 105, 128, 164, 225, 293],
    [0.8905, 0.8784, 0.9144, 0.9416, 0.9555, 0.9602, 0.9712],
)
PAPER_PLAIN = ([1052, 1477, 4117, 31238, 278614], [0.9936, 0.9987, 0.9998, 1.0, 1.0])
PAPER_MOMENTUM = ([837, 958, 1855, 9885, 85969], [0.9786, 0.9956, 0.9995, 0.9999, 1.0])

# Tables 2 to 7, all to E < 1e-5: a title, the setting varied, and the paper's rows
# as {value: (mean steps, mean error / 1e-6, unconverged runs of 100)}.
SWEEPS = [
    ("initial momentum p(0)", "p0", {
        0.8: (256, 9.83, 5), 0.85: (214, 9.75, 5), 0.9: (164, 9.55, 4),
        0.92: (159, 9.57, 8), 0.95: (146, 9.32, 14),
    }),
    ("learning rate η", "lr", {
        0.1: (387, 9.70, 7), 0.7: (171, 9.61, 5), 0.8: (164, 9.55, 4),
        0.9: (164, 9.62, 5), 0.99: (151, 9.61, 7),
    }),
    ("heating λ", "heating", {
        0.02: (785, 9.96, 3), 0.04: (192, 9.72, 4), 0.06: (151, 9.49, 6),
        0.08: (151, 9.40, 8),
    }),
    ("initial weights within ±", "initial_range", {
        0.1: (508, 9.37, 1), 0.5: (186, 9.41, 3), 1.2: (161, 9.54, 5),
        2: (182, 9.77, 10),
    }),
    ("logistic slope μ", "slope", {
        0.8: (206, 9.57, 4), 1: (164, 9.55, 4), 1.5: (139, 9.61, 10),
        2: (123, 9.61, 17),
    }),
    ("hidden units", "hidden_size", {
        2: (174, 9.54, 25), 3: (164, 9.55, 4), 4: (156, 9.59, 0), 5: (138, 9.62, 0),
    }),
]  # fmt: skip


class Convergence(NamedTuple):
    """The first step at which each run's E is below each target, or NaN."""

    steps: Tensor  # (targets, runs)
    errors: Tensor  # (targets, runs) E at that step


def compute_xor_errors(parameters: Tensor, slope: float) -> Tensor:
    """Return E of each network; `parameters` is (4 · hidden_size + 1, runs)."""
    hidden_size = len(parameters) // 4
    hidden_weights, output_weights, bias = parameters.split(
        [3 * hidden_size, hidden_size, 1]
    )
    units = torch.sigmoid(slope * INPUTS @ hidden_weights.view(3, -1)).view(
        4, hidden_size, -1
    )
    outputs = torch.sigmoid(slope * ((units * output_weights).sum(dim=1) + bias))
    return (outputs - LABELS[:, None]).square().sum(dim=0) / 2


def train_xor(
    make_optimizer: Callable[[list[Tensor]], Optimizer],
    targets: Sequence[float],
    runs: int,
    max_steps: int = MAX_STEPS,
    hidden_size: int = 3,
    initial_range: float = 1.0,
    slope: float = 1.0,
) -> Convergence:
    """Train `runs` networks at once.

    They share one tensor and one optimizer yet stay independent, because the
    optimizers are elementwise and the loss is a sum over networks.
    """
    parameters = torch.empty(4 * hidden_size + 1, runs, dtype=torch.float64)
    parameters.uniform_(
        -initial_range, initial_range, generator=torch.Generator().manual_seed(0)
    )
    optimizer = make_optimizer([parameters.requires_grad_()])
    pending_targets = torch.tensor(targets, dtype=torch.float64)[:, None].repeat(
        1, runs
    )
    convergence = Convergence(pending_targets * torch.nan, pending_targets * torch.nan)
    for step in range(max_steps + 1):
        errors = compute_xor_errors(parameters, slope)
        has_converged = errors < pending_targets
        if has_converged.any():
            convergence.steps[has_converged] = step
            convergence.errors[has_converged] = errors.detach().expand_as(
                has_converged
            )[has_converged]
            pending_targets[has_converged] = 0
        (parameters.grad,) = torch.autograd.grad(errors.sum(), parameters)
        optimizer.step()
    return convergence


def format_step_cells(steps: Tensor, paper_mean: int) -> list[str]:
    """Return the paper's mean, the mean with its standard error, and the median."""
    step_counts = steps[steps.isfinite()]
    standard_error = step_counts.std() / len(step_counts) ** 0.5
    mean = f"{step_counts.mean():,.0f} ± {standard_error:,.0f}"
    return [f"{paper_mean:,}", mean, f"{step_counts.median():,.0f}"]


def format_failure_rate(steps: Tensor) -> str:
    return f"{steps.isnan().double().mean():.1%}"


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    print(f"### {title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(row)} |")
    print(flush=True)


def print_method_comparison(runs: int, slow_runs: int) -> None:
    """Print table 1. The slower methods get enough steps to reach 1e-5."""
    methods = [
        ("BPM", BPM, PAPER_BPM, runs, MAX_STEPS),
        ("back-propagation", partial(SGD, lr=0.8), PAPER_PLAIN, slow_runs, 400_000),
        ("momentum 0.7", partial(SGD, lr=0.8, momentum=0.7), PAPER_MOMENTUM,
         slow_runs, 120_000),
    ]  # fmt: skip
    header = ["E below", "Mean steps, paper", "Mean steps", "Median steps"]
    header += ["E / target, paper", "E / target", "Not converged"]
    for name, make_optimizer, paper, run_count, max_steps in methods:
        targets = TARGETS[: len(paper[0])]
        convergence = train_xor(make_optimizer, targets, run_count, max_steps)
        rows = [
            [
                f"{target:.0e}".replace("-0", "-"),
                *format_step_cells(steps, paper_steps),
                f"{paper_fraction:.3f}",
                f"{errors.nanmean() / target:.3f}",
                format_failure_rate(steps),
            ]
            for target, steps, errors, paper_steps, paper_fraction in zip(
                targets, *convergence, *paper, strict=True
            )
        ]
        title = f"Table 1: {name} ({run_count:,} runs of {max_steps:,} steps)"
        print_table(title, header, rows)


def print_parameter_sweeps(runs: int) -> None:
    """Print tables 2 to 7, each of which varies one setting of the baseline."""
    header = ["Mean steps, paper", "Mean steps", "Median steps"]
    header += ["E / 1e-6, paper", "E / 1e-6", "Not converged, paper", "Not converged"]
    for number, (title, setting, paper) in enumerate(SWEEPS, start=2):
        rows = []
        for value, (paper_steps, paper_error, paper_failure_count) in paper.items():
            overrides = {setting: value}
            if setting in ("p0", "lr", "heating"):
                steps, errors = train_xor(partial(BPM, **overrides), [1e-5], runs)
            else:
                steps, errors = train_xor(BPM, [1e-5], runs, **overrides)
            row = [f"{value:g}", *format_step_cells(steps, paper_steps)]
            row += [f"{paper_error:.2f}", f"{errors.nanmean() / 1e-6:.2f}"]
            rows.append([*row, f"{paper_failure_count}%", format_failure_rate(steps)])
        caption = f"Table {number}: BPM to E below 1e-5 ({runs:,} runs a row)"
        print_table(caption, [title[0].upper() + title[1:], *header], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=1000, help="runs of BPM per row")
    parser.add_argument(
        "--slow-runs", type=int, default=100, help="runs of the other two methods"
    )
    arguments = parser.parse_args()
    print_method_comparison(arguments.runs, arguments.slow_runs)
    print_parameter_sweeps(arguments.runs)


if __name__ == "__main__":
    main()
