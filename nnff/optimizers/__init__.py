"""Optimizers. Their inputs are parameters, residuals and Jacobian rows: no physics."""
