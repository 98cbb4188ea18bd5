"""The position of a run in its stream of frames."""

from dataclasses import dataclass

from nnff.storage.container import Tree


@dataclass
class TrainingProgress:
    """All random choices derive from these counters, so a resumed run repeats them."""

    epoch: int = 0  # number of completed epochs
    frame_offset: int = 0  # frames processed in the current epoch
    update_count: int = 0
    fractional_epoch: float = 0.0  # processed atoms / atoms per epoch
    completed_fraction: float = 0.0  # 0 to 1, of the epoch or time limit
    previous_seconds: float = 0.0  # spent on this run by earlier commands

    def state_dict(self, elapsed_seconds: float) -> Tree:
        """`elapsed_seconds` is the time spent by the current command."""
        return {
            "epoch": self.epoch,
            "frame_offset": self.frame_offset,
            "update_count": self.update_count,
            "fractional_epoch": self.fractional_epoch,
            "completed_fraction": self.completed_fraction,
            "seconds": self.previous_seconds + elapsed_seconds,
        }

    @classmethod
    def from_state_dict(cls, state: Tree) -> "TrainingProgress":
        return cls(
            epoch=state["epoch"],
            frame_offset=state["frame_offset"],
            update_count=state["update_count"],
            fractional_epoch=state["fractional_epoch"],
            completed_fraction=state["completed_fraction"],
            previous_seconds=state["seconds"],
        )
