"""Loading the user's reference calculator from `MODULE:NAME` or `FILE.py:NAME`."""

import pkgutil
import runpy
import sys
from collections.abc import Callable
from pathlib import Path

from ase.calculators.calculator import BaseCalculator

from nnff.errors import InputError, translate_exceptions

Reference = str | BaseCalculator | Callable[[], BaseCalculator]


def resolve_reference(reference: Reference) -> BaseCalculator:
    """Return the calculator that `reference` is, names, or returns when called."""
    remedy = (
        "Give MODULE:NAME or FILE.py:NAME, where NAME() returns an ASE calculator, "
        "such as ase.calculators.emt:EMT."
    )
    with translate_exceptions(f"Cannot load the calculator {reference}", remedy):
        target = _import_object(reference) if isinstance(reference, str) else reference
        calculator = target() if callable(target) else target
    if not hasattr(calculator, "get_potential_energy"):
        raise InputError(
            f"{reference} gives a {type(calculator).__name__}, not a calculator. "
            f"{remedy}"
        )
    return calculator


def _import_object(specification: str) -> BaseCalculator | Callable[[], BaseCalculator]:
    source, _, name = specification.rpartition(":")
    is_file = source.endswith(".py")
    directory = str(Path(source).resolve().parent if is_file else Path.cwd())
    sys.path.append(directory)
    try:
        if is_file:
            return runpy.run_path(source)[name]
        return pkgutil.resolve_name(specification)
    finally:
        sys.path.remove(directory)
