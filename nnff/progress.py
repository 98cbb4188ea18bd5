"""Progress bars on standard error."""

import sys
from typing import Any

from tqdm import tqdm


def create_bar(is_visible: bool | None = None, **options: Any) -> tqdm:
    """By default it is visible in a terminal or a notebook, and not in a log file."""
    if is_visible is None:
        is_visible = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(leave=False, disable=not is_visible, **options)
