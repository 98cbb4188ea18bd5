"""Atomic numbers from symbols, from names such as Fe1, and from numbered types."""

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from ase.data import atomic_numbers

from nnff.errors import InputError

MAX_TYPE_COUNT = 10_000
# Isotopes have the potential energy surface of their element.
_ATOMIC_NUMBERS = atomic_numbers | {"D": 1, "T": 1}


def parse_elements_option(text: str) -> list[int]:
    symbols = text.replace(",", " ").split()
    numbers = [_ATOMIC_NUMBERS.get(symbol.capitalize(), 0) for symbol in symbols]
    if not numbers or not all(numbers):
        invalid_symbol = symbols[numbers.index(0)] if numbers else ""
        raise InputError(
            f"--elements {text}: {invalid_symbol!r} is not an element. Give symbols in "
            "the order of the file's types, as in --elements O,H."
        )
    return numbers


def find_atomic_number(name: str) -> int:
    """Return the element of a name such as Fe, Fe1 or O_w, and 0 for any other name."""
    match = re.match(r"[A-Z][a-z]?(?![A-Za-z])", name)
    return _ATOMIC_NUMBERS.get(match[0], 0) if match else 0


def parse_symbols(symbols: Sequence[str], source_location: str) -> np.ndarray:
    """Return the atomic numbers of symbols or names in any letter case."""
    numbers = list(map(_find_atomic_number_in_any_case, symbols))
    if 0 in numbers:
        raise InputError(
            f"{source_location}: {symbols[numbers.index(0)][:40]!r} is not an element "
            "symbol. Correct it, or remove dummy atoms."
        )
    return np.array(numbers, dtype=np.int64)


@lru_cache(maxsize=1024)
def _find_atomic_number_in_any_case(name: str) -> int:
    return find_atomic_number(name.capitalize())


def map_types_to_elements(
    types: np.ndarray,
    elements: str | None,
    source_location: str,
    *,
    type_names: Sequence[str] = (),
    first_type: int = 0,
) -> np.ndarray:
    """Return atomic numbers by the file's `type_names`, or else by `elements`."""
    is_valid = (
        (types >= first_type) & (types < MAX_TYPE_COUNT) & (types == types.round())
    )
    type_sequence = f"{first_type}, {first_type + 1}, ..."
    if not is_valid.all():
        raise InputError(
            f"{source_location}: found the atom type {types[~is_valid][0]:g}; expected "
            f"{type_sequence} Correct the types."
        )
    indices = types.astype(np.int64) - first_type
    type_count = int(indices.max(initial=0)) + 1
    table = np.array([find_atomic_number(name) for name in type_names], dtype=np.int64)
    if len(table) >= type_count and table[indices].all():
        return table[indices]
    if elements is None:
        problem = "the file names no elements"
        if type_names:
            problem = (
                f"its type names ({' '.join(type_names)[:60]}) are not all elements"
            )
        raise InputError(
            f"{source_location}: {problem}. List those of types {type_sequence} with "
            "--elements, as in --elements O,H."
        )
    table = np.array(parse_elements_option(elements))
    if len(table) < type_count:
        raise InputError(
            f"{source_location}: there are atoms of type "
            f"{type_count - 1 + first_type}, but --elements {elements} ends at type "
            f"{len(table) - 1 + first_type}. List an element for every type from "
            f"{first_type}."
        )
    return table[indices]
