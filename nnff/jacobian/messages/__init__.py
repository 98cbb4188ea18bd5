"""The Jacobian of a model with a second layer."""
