"""From pair vectors to invariant features."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nnff.basis.invariants import Invariants
from nnff.basis.layout import MomentLayout
from nnff.models.guard.interface import PAIR_SUM_COUNT
from nnff.models.moments.radial import RadialModel

FIXED_CHANNEL_COUNT = 1 + PAIR_SUM_COUNT  # the repulsion, then the guard's pair sums


@dataclass(frozen=True, eq=False, kw_only=True)
class Descriptor:
    basis: np.ndarray  # (pair_type_count, knot_count, term_count) splines of B_q(r)
    basis_means: np.ndarray  # (element, element, term) subtracted from Σ_j B_q(r_ij)
    radial: RadialModel
    angular_momenta: np.ndarray  # (channel_count,) of the trained channels
    products: np.ndarray  # (product_count, 6) with the columns of `Product`

    @cached_property
    def trained_layout(self) -> MomentLayout:
        return MomentLayout(self.angular_momenta.astype(np.int64))

    @cached_property
    def layout(self) -> MomentLayout:
        """The trained channels, then scalar channels that are not trained."""
        fixed = np.zeros(FIXED_CHANNEL_COUNT)
        return MomentLayout(np.append(self.angular_momenta, fixed).astype(np.int64))

    @cached_property
    def invariants(self) -> Invariants:
        return Invariants(self.layout, self.products)
