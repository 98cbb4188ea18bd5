"""Fitting a potential: planning, the training loop, trainers and finalization."""
