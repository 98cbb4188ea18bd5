"""The switching function of the guards."""

from torch import Tensor


def compute_smoothstep_and_derivative(t: Tensor) -> tuple[Tensor, Tensor]:
    """The step rises from 0 at t = 0 to 1 at t = 1, with two continuous derivatives."""
    t = t.clamp(0, 1)
    return t**3 * (10 + t * (6 * t - 15)), 30 * (t * (1 - t)).square()
