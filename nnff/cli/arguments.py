"""Flags that several commands share."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace, _ActionsContainer
from collections.abc import Iterable
from typing import Any

from nnff.config import Settings
from nnff.data.options import ReadOptions
from nnff.options import format_flag


def add_setting_flags(parser: _ActionsContainer, names: Iterable[str]) -> None:
    """Values stay text, and None unless given; `Settings` validates them."""
    for name in names:
        field = Settings.model_fields[name]
        default = "" if field.default is None else f" (default: {field.default})"
        options: dict[str, Any] = {"metavar": Settings.get_metadata(name)["metavar"]}
        if field.annotation is bool:
            options = {"action": BooleanOptionalAction}
        parser.add_argument(
            format_flag(name), help=f"{field.description}{default}", **options
        )


def add_read_options(parser: ArgumentParser) -> None:
    add_setting_flags(
        parser.add_argument_group("reading data"), ReadOptions.model_fields
    )


def get_read_options(arguments: Namespace) -> dict[str, Any]:
    """Return the read options that were given, as keywords."""
    values = {name: getattr(arguments, name) for name in ReadOptions.model_fields}
    return {name: value for name, value in values.items() if value is not None}


def add_device_flag(parser: ArgumentParser) -> None:
    """Add `--device`, whose value `choose_device` validates."""
    add_setting_flags(parser, ["device"])
    parser.set_defaults(device="auto")


def add_json_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def add_overwrite_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace an existing file that this command did not write",
    )
