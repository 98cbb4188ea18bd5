"""Constant lookup tables, uploaded to a device once."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor


class DeviceTables:
    """Floating-point tables get `dtype`, and integer tables `index_dtype`."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        index_dtype: torch.dtype = torch.int64,
    ) -> None:
        self._device, self._dtype, self._index_dtype = device, dtype, index_dtype
        self._tables: dict[tuple[Hashable, ...], list[Tensor]] = {}

    def get(
        self, build_tables: Callable[..., Sequence[np.ndarray]], *arguments: Hashable
    ) -> list[Tensor]:
        """Return `build_tables(*arguments)`, which only the first call evaluates."""
        key = (build_tables, *arguments)
        if key not in self._tables:
            self._tables[key] = [
                self._upload_table(t) for t in build_tables(*arguments)
            ]
        return self._tables[key]

    def _upload_table(self, table: np.ndarray) -> Tensor:
        if table.dtype.kind == "f":
            table, dtype = table.copy(order="C"), self._dtype
        else:
            table, dtype = table.astype(np.int64, order="C"), self._index_dtype
        return torch.tensor(table, dtype=dtype, device=self._device)
