"""The order of the components in an atom's vector of moments."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True, eq=False)
class MomentLayout:
    """Channel n is one radial function times the 2l + 1 harmonics of its own l.

    The components of a channel are adjacent, in the order m = -l … l.
    """

    angular_momenta: np.ndarray  # (channel_count,) int64

    @property
    def channel_count(self) -> int:
        return len(self.angular_momenta)

    @cached_property
    def max_l(self) -> int:
        return int(self.angular_momenta.max())

    @cached_property
    def channel_offsets(self) -> np.ndarray:
        """(channel_count + 1,) the first component of each channel."""
        return np.cumsum([0, *(2 * self.angular_momenta + 1)])

    @cached_property
    def component_count(self) -> int:
        return int(self.channel_offsets[-1])

    @cached_property
    def channel_indices(self) -> np.ndarray:
        """(component_count,) the channel of each component."""
        return np.arange(self.channel_count).repeat(np.diff(self.channel_offsets))

    @cached_property
    def harmonic_indices(self) -> np.ndarray:
        """(component_count,) l² + l + m of each component."""
        return np.concatenate(
            [np.arange(l * l, (l + 1) ** 2) for l in self.angular_momenta]
        )
