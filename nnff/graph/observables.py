"""The quantities that are labelled and predicted."""

from typing import NamedTuple

import numpy as np


class Observables(NamedTuple):
    """One value per energy, force component and stress component of a batch."""

    energies: np.ndarray  # (frame_count,) eV
    forces: np.ndarray  # (atom_count, 3) eV/Å
    stresses: np.ndarray  # (frame_count, 6) eV/Å³
