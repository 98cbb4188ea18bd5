"""Parity plots and learning curves."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from nnff.errors import InputError
from nnff.evaluation.metrics import BatchPrediction
from nnff.storage.files import PathLike, write_atomically

MAX_POINT_COUNT = 6_000  # of one quantity and series in a parity plot
OUTLIER_COUNT = 50  # the largest errors, which sampling always keeps
PLOT_SUFFIXES = ".png", ".pdf", ".svg", ".jpg"
UNITS = {"energy": "eV/atom", "force": "eV/Å", "stress": "eV/Å³"}


@dataclass
class _Series:
    """A bounded random sample of points, and the RMSE of all of them."""

    # (point_count, 3) label, prediction, and the random key that sampling sorts by
    points: np.ndarray = field(default_factory=lambda: np.empty((0, 3)))
    square_sum: float = 0.0
    label_count: int = 0

    def add_points(self, points: np.ndarray) -> None:
        self.square_sum += np.square(points[:, 0] - points[:, 1]).sum()
        self.label_count += len(points)
        self.points = np.vstack([self.points, points])
        if len(self.points) > MAX_POINT_COUNT:
            labels, predictions, keys = self.points.T.copy()
            by_error = abs(labels - predictions).argpartition(-OUTLIER_COUNT)
            keys[by_error[-OUTLIER_COUNT:]] = -1
            kept = keys.argpartition(MAX_POINT_COUNT)[:MAX_POINT_COUNT]
            self.points = self.points[kept]


class ParityPlot:
    """Predictions against labels, with a panel for each labelled quantity."""

    def __init__(self) -> None:
        self._series: dict[str, dict[str, _Series]] = {
            quantity: defaultdict(_Series) for quantity in UNITS
        }
        self._rng = np.random.default_rng(0)

    def add_prediction(self, series_name: str, prediction: BatchPrediction) -> None:
        atom_counts = prediction.batch.structures.atom_counts
        for quantity, labels, values in zip(
            UNITS, prediction.batch.labels, prediction.observables, strict=True
        ):
            if quantity == "energy":
                labels, values = labels / atom_counts, values / atom_counts
            keys = self._rng.random(labels.size)
            points = np.column_stack([labels.ravel(), values.ravel(), keys])
            points = points[~np.isnan(points[:, 0])]
            if len(points):
                self._series[quantity][series_name].add_points(points)

    def draw(self, path: PathLike) -> None:
        quantities = [quantity for quantity in UNITS if self._series[quantity]]
        with create_figure(path, len(quantities)) as panels:
            for quantity, axes in zip(quantities, panels, strict=False):
                self._draw_panel(axes, quantity)

    def _draw_panel(self, axes: Any, quantity: str) -> None:
        unit = UNITS[quantity]
        for name, series in self._series[quantity].items():
            rmse = 1000 * np.sqrt(series.square_sum / series.label_count)
            axes.plot(
                *series.points.T[:2],
                ".",
                markersize=4 if len(series.points) < 1000 else 2,
                alpha=0.7,
                label=f"{name} RMSE {rmse:.3g} m{unit}".strip(),
            )
        origin = series.points[0, 0]
        axes.axline((origin, origin), slope=1, color="gray", linewidth=0.7, zorder=0)
        axes.set_xlabel(f"{quantity.capitalize()} label ({unit})")
        axes.set_ylabel(f"Predicted ({unit})")
        axes.locator_params(nbins=5)
        draw_legend(axes, markerscale=2)


def draw_learning_curve(history: Sequence[Mapping[str, Any]], path: PathLike) -> None:
    """Draw the training and validation RMSE of each row of `history` against time."""
    quantities = [
        quantity
        for quantity in UNITS
        if history[-1][f"train_{quantity}_rmse"] is not None
    ]
    with create_figure(path, len(quantities)) as panels:
        for quantity, axes in zip(quantities, panels, strict=False):
            all_values = []
            for prefix, label in ("train", "training"), ("valid", "validation"):
                key = f"{prefix}_{quantity}_rmse"
                rows = [row for row in history if row[key] is not None]
                values = [1000 * row[key] for row in rows]
                if rows:
                    seconds = [row["seconds"] for row in rows]
                    axes.plot(seconds, values, ".-", label=label)
                all_values += values
            axes.set_xlabel("Time (s)")
            axes.set_ylabel(f"{quantity.capitalize()} RMSE (m{UNITS[quantity]})")
            if 0 < 10 * min(all_values) < max(all_values):
                axes.set_yscale("log")
            draw_legend(axes)


def draw_legend(axes: Any, **options: Any) -> None:
    """Draw the legend above `axes`, where it covers no data."""
    axes.legend(
        loc="lower left",
        bbox_to_anchor=(0, 1),
        borderaxespad=0.2,
        frameon=False,
        fontsize=9,
        **options,
    )


def check_plot_path(path: PathLike) -> None:
    if Path(path).suffix.lower() not in PLOT_SUFFIXES:
        raise InputError(
            f"{path}: a plot's name must end in one of {', '.join(PLOT_SUFFIXES)}."
        )


@contextmanager
def create_figure(
    path: PathLike, panel_count: int, max_column_count: int = 3
) -> Iterator[list[Any]]:
    """Yield the axes of at least one panel, then write the figure to `path`."""
    from matplotlib.figure import Figure  # takes half a second to import

    check_plot_path(path)
    panel_count = max(panel_count, 1)
    column_count = min(panel_count, max_column_count)
    row_count = -(-panel_count // column_count)
    figure = Figure(figsize=(4.4 * column_count, 4.2 * row_count), layout="constrained")
    yield [
        figure.add_subplot(row_count, column_count, index + 1)
        for index in range(panel_count)
    ]
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=110)
