"""Learning from a reference calculator: `nnff.learn` and `nnff.OnTheFlyCalculator`."""
