"""The posterior over the parameters: error bars, extrapolation and frame selection."""
