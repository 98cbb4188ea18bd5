"""One module per command, named as the command is.

A module's docstring is the command's help. It defines `add_arguments(parser)` and
`run_command(arguments)`, which returns the exit status, or None for 0. All modules are
imported for `nnff --help`, so each imports NumPy, ASE and torch only when it runs.
"""

COMMAND_NAMES = (
    "train",
    "learn",
    "eval",
    "predict",
    "validate",
    "inspect",
    "demo",
    "export",
    "convert",
    "select",
)
