"""The progress bar of a run, for terminals and notebooks."""

from tqdm import tqdm

from nnff.progress import create_bar
from nnff.training.job import Stepped

BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar:30}| {elapsed}{postfix}"


def create_progress_bar(is_visible: bool | None = None) -> tqdm:
    return create_bar(is_visible, total=1, bar_format=BAR_FORMAT)


def update_progress_bar(bar: tqdm, event: Stepped) -> None:
    """Show the fraction of the run or, if it has no limit, of the current epoch."""
    if bar.disable:
        return
    progress, row = event.run.progress, event.history_row
    epoch = progress.epoch if row and not progress.frame_offset else progress.epoch + 1
    bar.set_description_str(f"epoch {epoch}", refresh=False)
    for split in "valid", "train":
        if row and (rmse := row[f"{split}_force_rmse"]) is not None:
            bar.set_postfix_str(f"{split} force RMSE {1000 * rmse:.1f} meV/Å")
            break
    fraction = progress.completed_fraction or progress.fractional_epoch % 1
    bar.update(min(fraction, 1) - bar.n)
