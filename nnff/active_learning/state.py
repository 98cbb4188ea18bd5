"""What `nnff learn` must remember besides its labels, in order to resume."""

from dataclasses import dataclass, field
from typing import Any

from nnff.active_learning.history import Round
from nnff.active_learning.settings import LearningOptions
from nnff.config import Settings
from nnff.data.options import ReadOptions


@dataclass
class RunState:
    """The content of `learning.json`."""

    structure_digest: str
    options: dict[str, Any] = field(default_factory=dict)  # those that the user gave
    settings: dict[str, Any] = field(default_factory=dict)
    reference: str = ""  # from `Labeller.description`
    history_start: int = 0  # the first row for the current temperatures and pressures
    history: list[list[Any]] = field(default_factory=list)  # rows of `Round`
    round_index: int = 0  # of the batch that is being labelled, or selected next
    # The number of labels before that batch, or None until it has been selected.
    batch_offset: int | None = None
    stopped_walker_count: int = 0
    geometries: dict[str, list[Any]] = field(default_factory=dict)  # by walker
    is_converged: bool = False
    validation_count: int = 0
    # Of a finished run: its label count, `is_converged` and `failures`.
    outcome: list[Any] | None = None

    def get_history(self) -> list[Round]:
        return [Round(*row) for row in self.history]

    def merge_options(self, options: LearningOptions, settings: Settings) -> None:
        """Adopt the values that a command gives, and keep those that it leaves out."""
        previous = LearningOptions(**self.options)
        self.options |= options.model_dump(exclude_unset=True)
        self.settings |= settings.model_dump(
            exclude_unset=True, exclude={"device", *ReadOptions.model_fields}
        )
        merged = LearningOptions(**self.options)
        if (merged.temperature, merged.pressure) != (
            previous.temperature,
            previous.pressure,
        ):
            self.history_start = len(self.history)
            self.outcome, self.validation_count, self.is_converged = None, 0, False
