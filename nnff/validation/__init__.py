"""Safety checks and physical properties of a potential, through any ASE calculator."""
