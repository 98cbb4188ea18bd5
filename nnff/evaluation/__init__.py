"""Errors of a model on labelled frames, and plots of them."""
