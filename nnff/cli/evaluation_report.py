"""Tables of a model's errors."""

from collections.abc import Mapping
from dataclasses import asdict
from itertools import islice, product
from typing import TYPE_CHECKING, Any

from nnff.cli.formatting import UNITS, format_milli, format_table

if TYPE_CHECKING:
    from nnff.evaluation.evaluate import Evaluation

MAX_CONFIG_TYPE_ROWS = 40  # the JSON has them all


def format_error_table(errors_by_name: Mapping[str, Mapping[str, Any]]) -> str:
    """Return a row for each name, with columns for the labels that any row has."""
    labels = [
        label
        for label in UNITS
        if any(row[f"{label}_rmse"] is not None for row in errors_by_name.values())
    ]
    columns = list(product(labels, ("rmse", "mae")))
    headers = [
        f"{label}\n{metric.upper()}\n{UNITS[label]}" for label, metric in columns
    ]
    rows = [
        [name, errors["frames"]]
        + [format_milli(errors[f"{label}_{metric}"]) for label, metric in columns]
        for name, errors in errors_by_name.items()
    ]
    return format_table(rows, ["", "frames", *headers])


def format_evaluation(evaluation: "Evaluation") -> str:
    rows = {"all": asdict(evaluation)}
    for symbol, errors in evaluation.by_element.items():
        rows[f"element {symbol}"] = asdict(errors)
    for name, errors in islice(evaluation.by_config_type.items(), MAX_CONFIG_TYPE_ROWS):
        rows[f"type {name}"] = asdict(errors)
    lines = [format_error_table(rows)]
    if (omitted_count := len(evaluation.by_config_type) - MAX_CONFIG_TYPE_ROWS) > 0:
        lines.append(f"--json lists {omitted_count} more types.")
    worst_rows = [
        [
            frame.source_location,
            *map(format_milli, (frame.energy_error, frame.force_rmse)),
        ]
        for frame in evaluation.worst_frames
    ]
    headers = ["Worst frames", "energy error\nmeV/atom", "force RMSE\nmeV/Å"]
    lines += ["", format_table(worst_rows, headers), ""]

    calibration = evaluation.calibration
    if calibration is None:
        lines.append("This model has no uncertainty.")
    elif (coverage := calibration.forces_within_two_deviations) is not None:
        lines.append(f"{coverage:.1%} of force errors lie within two deviations.")
        if (coverage := calibration.energies_within_two_deviations) is not None:
            lines.append(f"So do {coverage:.1%} of energy errors.")
        if calibration.rank_correlation is not None:
            lines.append(
                "Frames' deviations and errors have a rank correlation of "
                f"{calibration.rank_correlation:.2f}."
            )
    return "\n".join(lines)
