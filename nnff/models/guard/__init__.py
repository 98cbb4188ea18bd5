"""Extrapolation guards: they score each atom, and keep its energy physical."""

from nnff.models.guard.interface import WARNING_SCORE, ExtrapolationGuard

__all__ = ["WARNING_SCORE", "ExtrapolationGuard"]
