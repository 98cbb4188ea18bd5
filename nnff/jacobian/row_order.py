"""The order of a Jacobian's rows.

All force components come first. Then each frame has its own rows: its energy and,
with `include_stress`, its six stress components.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from nnff.graph.observables import Observables


class JacobianRows(NamedTuple):
    row_slice: slice  # among all rows
    values: Tensor  # (row_count, parameter_count)


def count_frame_rows(include_stress: bool) -> int:
    return 7 if include_stress else 1


def flatten_observables(observables: Observables, include_stress: bool) -> np.ndarray:
    frame_values = observables.energies[:, None]
    if include_stress:
        frame_values = np.hstack([frame_values, observables.stresses])
    return np.concatenate([observables.forces.ravel(), frame_values.ravel()])
