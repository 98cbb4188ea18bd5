"""The key=value pairs on the second line of an extended XYZ frame."""

import json
import re
from functools import lru_cache
from typing import Any

import numpy as np

from nnff.data.checks import make_frame_error
from nnff.data.labels.keys import parse_label_key
from nnff.data.readers.text import replace_fortran_exponents
from nnff.data.units import find_unit_factor

_QUOTED = r'"(?:[^"\\]++|\\.)*+"'
_PAIR = re.compile(
    rf"""
    ({_QUOTED}|[^\s=]++)
    (?:\s*+(=)
        (?:(?=\s++[^\s="']++\s*+=)  # no value, but the next key
        |\s*+({_QUOTED}|'[^']*+'|\{{[^{{}}]*+\}}|\[(?:[^\[\]]++|\[[^\[\]]*+\])*+\]|\S*+))
    )?
    """,
    re.VERBOSE,
)
_INTEGERS = re.compile(r"[\s,]*+(?:[-+]?\d{1,18}(?:[\s,]++|\Z))++", re.ASCII)
_BOOLEANS = {
    **dict.fromkeys(("T", "True", "true", "TRUE", ".true.", ".TRUE."), True),
    **dict.fromkeys(("F", "False", "false", "FALSE", ".false.", ".FALSE."), False),
}
_TEXT_KEYS = ("properties", "config_type", "uid", "pbc")  # 007 is not the number 7


def parse_comment(line: str, source_location: str) -> dict[str, Any]:
    """Return the values by key, typed as ASE types them. An empty value is no value."""
    if "=" not in line:
        return {"comment": line.strip()} if line.strip() else {}
    info: dict[str, Any] = {}
    texts: dict[str, str] = {}
    previous_key = ""
    for key_text, equals_sign, text in _PAIR.findall(line):
        try:
            key, value = _parse_pair(key_text, text)
        except (ValueError, RecursionError) as error:
            problem = f"{key_text[:40]} is not JSON ({error})"
            raise make_frame_error(source_location, problem) from None
        if value is not None:
            if texts.setdefault(key, text) != text and parse_label_key(key):
                problem = f"{key} has two different values"
                raise make_frame_error(source_location, problem)
            info[key] = value
        elif not equals_sign:
            label = parse_label_key(previous_key)
            if label and find_unit_factor(key, label.quantity):  # energy=-7.5 Ha
                info[f"{previous_key}_unit"] = key
            elif key[:1].isalpha():
                info.setdefault(key, True)
        previous_key = key
    return info


@lru_cache(maxsize=256)  # most pairs recur in every frame, so callers must copy arrays
def _parse_pair(key_text: str, text: str) -> tuple[str, Any]:
    key, text = _remove_quotes(key_text), _remove_quotes(text)
    if text.startswith("_JSON "):
        return key, _parse_json(text.removeprefix("_JSON "))
    if not text or key.lower() in _TEXT_KEYS:
        return key, text or None
    return key, _parse_value(text)


def _remove_quotes(text: str) -> str:
    if len(text) < 2 or text[0] + text[-1] not in ('""', "''", "{}"):
        return text
    return re.sub(r"\\(.)", r"\1", text[1:-1]) if "\\" in text else text[1:-1]


def _parse_value(text: str) -> Any:
    items = text.replace("[", " ").replace("]", " ") if text[0] == "[" else text
    words = replace_fortran_exponents(items).replace(",", " ").split()
    if not words:
        return text
    values: list[Any]
    if words[0] in _BOOLEANS and all(word in _BOOLEANS for word in words):
        values = [_BOOLEANS[word] for word in words]
    elif "_" in items or not items.isascii():  # Python would read 1_0 as a number
        return text
    else:
        try:
            values = list(map(int if _INTEGERS.fullmatch(items) else float, words))
        except ValueError:
            return text
    return values[0] if len(values) == 1 else np.array(values)


def _parse_json(text: str) -> Any:
    value = json.loads(text)
    if isinstance(value, list):
        try:
            array = np.array(value)
        except ValueError:  # rows of unequal length
            return value
        return array if array.dtype.kind in "biuf" else value
    return value
