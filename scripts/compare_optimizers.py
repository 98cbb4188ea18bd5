"""Test error against time and epochs, for four optimizers on both models.

The test frames are passed as --valid only so that each epoch logs their errors. Every
figure is for the parameters of that epoch, so the test frames select nothing.
"""

from functools import partial
from itertools import product
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter
from measure import (
    Result,
    create_parser,
    find_time_to_error,
    format_errors,
    print_table,
    train_and_evaluate,
    write_subset,
)

MODELS, OPTIMIZERS = ("mtp", "dp"), ("ekf", "rlekf", "bpm", "adam")
# Training atom count (None for all), then the time limits in seconds of the filters
# and of the gradient optimizers.
DATASETS = {
    "mlearn-si": (None, 40, 300),
    "water": (10_000, 25, 25),
    "aspirin": (2_100, 10, 10),
}
PLOTTED_DATASETS = "mlearn-si", "water"
# One model size for all optimizers, independent of the time limit.
MODEL_FLAGS = {
    "mtp": ["--channels", "6,4,4,3,2,1", "--level", 18, "--hidden", 2],
    "dp": ["--embedding", "6,12", "--axis", 4, "--hidden", "16,16"],
}


def train_model(
    data: Path, directory: Path, name: str, model: str, optimizer: str
) -> list[Result]:
    atom_count, filter_seconds, gradient_seconds = DATASETS[name]
    train, test = (data / name / f"{part}.xyz.gz" for part in ("train", "test"))
    if atom_count:
        train = write_subset(train, atom_count, directory / f"{name}-train.h5")
        test = write_subset(test, atom_count // 4, directory / f"{name}-test.h5")
    flags = [
        "--model",
        model,
        "--optimizer",
        optimizer,
        "--valid",
        test,
        *MODEL_FLAGS[model],
    ]
    flags += ["--max-time", filter_seconds if "ekf" in optimizer else gradient_seconds]
    run_directory = directory / f"{name}-{model}-{optimizer}"
    return train_and_evaluate(train, test, run_directory, *flags)["history"]


def format_tick(value: float, _: int, leading_digits: str) -> str:
    """Label only the ticks whose first digit is in `leading_digits`."""
    label = f"{value:g}"
    return label if label[0] in leading_digits else ""


def plot_histories(
    histories: dict[tuple[str, str, str], list[Result]], path: Path
) -> None:
    figure = Figure(figsize=(14, 6.6), layout="constrained")
    panels = figure.subplots(2, 4, sharey="col")
    for column, (name, model) in enumerate(product(PLOTTED_DATASETS, MODELS)):
        for axes, x in zip(panels[:, column], ("seconds", "epoch"), strict=True):
            for optimizer in OPTIMIZERS:
                rows = histories[name, model, optimizer][1:]
                points = [(row[x], 1000 * row["valid_force_rmse"]) for row in rows]
                style = ".-" if len(rows) < 40 else "-"
                axes.loglog(*zip(*points, strict=True), style, label=optimizer, lw=1.2)
            axes.set_xlabel("Time (s)" if x == "seconds" else "Epochs")
            for axis, digits in (axes.xaxis, "125"), (axes.yaxis, "12346"):
                formatter = FuncFormatter(partial(format_tick, leading_digits=digits))
                axis.set_major_formatter(formatter)
                axis.set_minor_formatter(formatter)
        panels[0, column].set_title(f"{name}, {model}")
    panels[1, 0].legend()
    figure.supylabel("Test force RMSE (meV/Å)")
    figure.savefig(path, dpi=85)


def main() -> None:
    arguments = create_parser(__doc__).parse_args()
    directory = arguments.out / "optimizers"
    histories = {
        key: train_model(arguments.data, directory, *key)
        for key in product(DATASETS, MODELS, OPTIMIZERS)
    }
    plot_histories(histories, directory / "optimizers.png")

    rows = []
    for name, model in product(DATASETS, MODELS):
        by_optimizer = {
            optimizer: histories[name, model, optimizer] for optimizer in OPTIMIZERS
        }
        best_baseline = min(
            (by_optimizer[k][-1] for k in ("bpm", "adam")),
            key=lambda row: row["valid_force_rmse"],
        )
        ekf_seconds = find_time_to_error(
            by_optimizer["ekf"], best_baseline["valid_force_rmse"]
        )
        cells = [
            f"{format_errors(h[-1], 'valid_')} ({h[-1]['epoch']:.1f})"
            for h in by_optimizer.values()
        ]
        comparison = (
            f"{ekf_seconds:.1f} s against {best_baseline['seconds']:.0f} s"
            if ekf_seconds
            else "never"
        )
        rows.append(
            [
                name,
                model,
                format_errors(by_optimizer["ekf"][0], "valid_"),
                *cells,
                comparison,
            ]
        )
    print_table(
        ["Data", "Model", "Start", *OPTIMIZERS, "ekf matches the better baseline at"],
        rows,
    )


if __name__ == "__main__":
    main()
