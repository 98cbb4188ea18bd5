"""The options of `nnff learn`. This module imports neither NumPy nor torch."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from nnff.config import Count, Number, Settings
from nnff.data.options import ReadOptions
from nnff.errors import InputError
from nnff.options import Options, declare_option, format_flag

# The settings of `nnff train` that learning passes on. It chooses the others itself.
MODEL_SETTING_NAMES = (
    *("model", "cutoff", "seed", "device", "memory", "check_data"),
    *("layers", "hidden", "channels", "level", "embedding", "axis"),
)


def _parse_range(value: Any) -> tuple[float, float]:
    if isinstance(value, str):
        value = value.split(":")
    try:
        bounds = list(map(float, value if isinstance(value, Iterable) else [value]))
    except TypeError as error:
        raise ValueError("not numbers") from error
    if len(bounds) not in (1, 2):
        raise ValueError("neither one value nor two")
    return min(bounds), max(bounds)


Temperature = Annotated[Number, Field(ge=0, le=20_000)]
Pressure = Annotated[Number, Field(ge=-50, le=1_000)]


class LearningOptions(Options):
    temperature: Annotated[
        tuple[Temperature, Annotated[Temperature, Field(gt=0)]],
        BeforeValidator(_parse_range),
    ] = declare_option(
        (300.0, 300.0),
        "one temperature or a range, K",
        metavar="LOW:HIGH",
        expected="a number or a range such as 300:1500, above 0 and up to 20000 K",
    )
    pressure: Annotated[tuple[Pressure, Pressure], BeforeValidator(_parse_range)] = (
        declare_option(
            (0.0, 0.0),
            "one pressure or a range, GPa",
            metavar="LOW:HIGH",
            expected="a number or a range such as 0:10, from -50 to 1000 GPa",
        )
    )
    max_labels: Count = declare_option(
        500,
        "limit on the labels of the whole run",
        metavar="N",
        expected="an integer of at least 1",
    )


def create_training_settings(values: Mapping[str, Any]) -> Settings:
    settings = Settings.from_mapping(values)
    allowed = {*MODEL_SETTING_NAMES, *ReadOptions.model_fields}
    if unused := sorted(settings.model_fields_set - allowed):
        raise InputError(
            f"{format_flag(unused[0])} does not apply to active learning. Leave it "
            "out, or run nnff train on labels.xyz afterwards."
        )
    return settings
