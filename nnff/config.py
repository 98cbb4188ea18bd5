"""Every setting of a run, stated once. Flags and config files derive from it."""

import re
import tomllib
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ByteSize, Field, TypeAdapter

from nnff.data.options import ReadOptions
from nnff.errors import InputError
from nnff.options import declare_option, format_flag
from nnff.storage.files import PathLike

# The optimizers that use a setting, for the settings that not all of them use.
OPTIMIZERS_BY_SETTING = {
    "learning_rate": ("bpm", "adam"),
    "memory": ("ekf", "rlekf"),
    "block_size": ("ekf", "rlekf"),
    "energy_weight": ("ekf", "bpm", "adam"),
    "stress_weight": ("ekf", "bpm", "adam"),
}
# A config file with all of these is the record of a run, as `settings.toml` is.
RUN_RECORD_KEYS = {
    "model",
    "optimizer",
    "cutoff",
    "seed",
    "device",
    "precision",
    "valid_fraction",
    "energy_weight",
    "stress_weight",
}


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("a boolean is not a number")
    return value


def _parse_name(value: Any) -> str:
    return str(value).strip().lower()


def _parse_list(value: Any) -> list[Any]:
    if isinstance(value, str):
        return value.split(",")
    return list(value) if isinstance(value, Iterable) else [value]


def _parse_byte_count(value: Any) -> int:
    """As for job schedulers, a bare K, M, G or T is binary, while GB is decimal."""
    match = re.fullmatch(r"([\d.]+(?:e\+?\d\d?)?) *([kmgt]?i?b?)", _parse_name(value))
    if not match:
        raise ValueError("not a number with an optional unit")
    number, unit = match.groups()
    if not unit.endswith("b"):
        unit = f"{unit[0]}ib" if unit else "b"
    return int(TypeAdapter(ByteSize).validate_python(f"{float(number):f}{unit}"))


def _parse_energies(value: Any) -> Any:
    if isinstance(value, str):
        pairs = [tuple(re.split("[=:]", pair)) for pair in value.split(",")]
    elif isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        return value
    energies = {str(symbol).strip().capitalize(): energy for symbol, energy in pairs}
    if len(energies) < len(pairs):
        raise ValueError("an element is given twice")
    return energies


Integer = Annotated[int, BeforeValidator(_reject_boolean)]
Number = Annotated[float, BeforeValidator(_reject_boolean)]
Count = Annotated[Integer, Field(ge=1)]
PositiveNumber = Annotated[Number, Field(gt=0)]
Weight = Annotated[Number, Field(ge=0)]
CASE_INSENSITIVE = BeforeValidator(_parse_name)
COMMA_SEPARATED = BeforeValidator(_parse_list)

ModelName = Annotated[Literal["mtp", "dp"], CASE_INSENSITIVE]
OptimizerName = Annotated[Literal["ekf", "rlekf", "bpm", "adam"], CASE_INSENSITIVE]
Precision = Annotated[Literal["float32", "float64"], CASE_INSENSITIVE]
DeviceName = Annotated[
    str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$"), CASE_INSENSITIVE
]
ByteCount = Annotated[int, BeforeValidator(_parse_byte_count)]
Energies = Annotated[dict[str, Number], BeforeValidator(_parse_energies)]
HiddenWidths = Annotated[
    tuple[Annotated[Count, Field(le=512)], ...],
    Field(min_length=1, max_length=6),
    COMMA_SEPARATED,
]
ChannelCounts = Annotated[
    tuple[Annotated[Count, Field(le=32)], ...],
    Field(min_length=1, max_length=9),
    COMMA_SEPARATED,
]
EmbeddingWidths = Annotated[
    tuple[Annotated[Count, Field(le=128)], ...],
    Field(min_length=1, max_length=4),
    COMMA_SEPARATED,
]


class Settings(ReadOptions):
    """A setting left as None is chosen from the data and the time limit."""

    model: ModelName = declare_option(
        "mtp", "model family", metavar="mtp|dp", expected="one of mtp, dp"
    )
    optimizer: OptimizerName = declare_option(
        "ekf",
        "training method",
        metavar="ekf|rlekf|bpm|adam",
        expected="one of ekf, rlekf, bpm, adam",
    )
    cutoff: Annotated[Number, Field(ge=1, le=12)] | None = declare_option(
        None,
        "radius of an atom's neighborhood",
        metavar="Å",
        expected="a number from 1 to 12",
    )
    epochs: Count | None = declare_option(
        None, "passes over the data", metavar="N", expected="an integer of at least 1"
    )
    max_time: PositiveNumber | None = declare_option(
        None,
        "time limit of the whole command",
        metavar="SECONDS",
        expected="a number above 0",
    )
    seed: Annotated[Integer, Field(ge=0)] = declare_option(
        0,
        "seeds the split, the initial parameters and the frame order",
        metavar="N",
        expected="an integer of at least 0",
    )
    device: DeviceName = declare_option(
        "auto",
        "device to run on",
        metavar="auto|cpu|cuda|cuda:N",
        expected="one of auto, cpu, cuda, cuda:N",
    )
    memory: ByteCount | None = declare_option(
        None,
        "GMem, the memory budget that sets the block threshold",
        metavar="2GiB",
        expected="a size such as 2GiB",
    )
    block_size: Count | None = declare_option(
        None,
        "the block threshold N_b, instead of deriving it from --memory",
        metavar="N",
        expected="an integer of at least 1",
    )
    valid_fraction: Annotated[Number, Field(ge=0, le=0.5)] = declare_option(
        0.08,
        "fraction of frames held out, without --valid",
        metavar="X",
        expected="a number from 0 to 0.5",
    )
    reference_energies: Energies | None = declare_option(
        None,
        "energies of isolated atoms, eV",
        metavar="H=X,O=Y",
        expected="one energy for each element named, such as H=-13.6,O=-432",
    )
    energy_weight: Weight = declare_option(
        1.0, "scales energy errors", metavar="X", expected="a number of at least 0"
    )
    stress_weight: Weight = declare_option(
        1.0, "scales stress errors", metavar="X", expected="a number of at least 0"
    )
    precision: Precision = declare_option(
        "float32",
        "floating-point type of the model and the filter",
        metavar="float32|float64",
        expected="one of float32, float64",
    )
    batch_size: Count | None = declare_option(
        None, "frames per update", metavar="N", expected="an integer of at least 1"
    )
    learning_rate: PositiveNumber | None = declare_option(
        None, "bpm, adam: peak learning rate", metavar="X", expected="a number above 0"
    )
    check_data: bool = declare_option(
        True,
        "refuse labels whose sign, unit or energy zero is contradictory",
        metavar="",
        expected="true or false",
    )
    layers: Annotated[Count, Field(le=2)] | None = declare_option(
        None,
        "mtp: with 2, atoms also receive their neighbors' learned tensors",
        metavar="N",
        expected="1 or 2",
    )
    hidden: HiddenWidths | None = declare_option(
        None,
        "layer widths of each element's network",
        metavar="N,N",
        expected="1 to 6 integers from 1 to 512, such as 8,4",
    )
    channels: ChannelCounts | None = declare_option(
        None,
        "mtp: radial functions for angular momentum 0, 1, …",
        metavar="N,N",
        expected="1 to 9 integers from 1 to 32, such as 8,4",
    )
    level: Annotated[Integer, Field(ge=0, le=26)] | None = declare_option(
        None,
        "mtp: limit on products of 3 or 4 moments",
        metavar="N",
        expected="an integer from 0 to 26",
    )
    embedding: EmbeddingWidths | None = declare_option(
        None,
        "dp: layer widths of the embedding network",
        metavar="N,N",
        expected="1 to 4 integers from 1 to 128, such as 8,16",
    )
    axis: Annotated[Count, Field(le=32)] | None = declare_option(
        None, "dp: M_axis", metavar="N", expected="an integer from 1 to 32"
    )

    @classmethod
    def from_mapping(
        cls,
        values: Mapping[str, Any],
        config: PathLike | None = None,
        *,
        has_validation_set: bool = False,
    ) -> "Settings":
        """Validate the user's `values`, which override those of the `config` file.

        A setting that would have no effect is refused. The record of an earlier run is
        the exception, since it lists settings that its user never gave: there the
        setting is dropped with a warning.
        """
        file_values = {} if config is None else _read_config(config)
        values = {
            k: v
            for k, v in _normalize_keys(values).items()
            if v is not None or k not in cls.model_fields
        }
        recorded_layers = file_values.get("layers", 1)
        is_record = file_values.keys() >= RUN_RECORD_KEYS
        if is_record and values.get("layers", recorded_layers) != recorded_layers:
            for name in "channels", "level", "hidden":  # they suited the other depth
                file_values.pop(name, None)
        merged = file_values | values
        for name, reason in cls(**merged).find_unused(has_validation_set).items():
            if name in values:
                raise InputError(f"{format_flag(name)} {reason}. Leave it out.")
            if not is_record:
                raise InputError(f"{config}: {name} {reason}. Remove it.")
            warnings.warn(f"{config}: {name} {reason}, and is not used.", stacklevel=3)
            del merged[name]
        return cls(**merged)

    def find_unused(self, has_validation_set: bool) -> dict[str, str]:
        """Return the settings that differ from their default to no effect, and why."""
        reasons = {
            name: f"applies to --optimizer {' or '.join(users)}, not {self.optimizer}"
            for name, users in OPTIMIZERS_BY_SETTING.items()
            if self.optimizer not in users
        }
        if self.energy_weight == 0:
            reasons["reference_energies"] = "has no effect with --energy-weight 0"
        if has_validation_set:
            reasons["valid_fraction"] = "applies only without --valid"
        return {
            name: reason
            for name, reason in reasons.items()
            if getattr(self, name) != Settings.model_fields[name].default
        }


def _normalize_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    normalized = {}
    for key, value in values.items():
        name = key.lower().replace("-", "_")
        if name in normalized:
            raise InputError(f"{name} is given twice. Keep one.")
        normalized[name] = value
    return normalized


def _read_config(path: PathLike) -> dict[str, Any]:
    try:
        values = _normalize_keys(tomllib.loads(Path(path).read_text("utf-8-sig")))
        Settings(**values)
    except InputError as error:
        raise InputError(f"{path}: {str(error).removeprefix('--')}") from None
    except OSError as error:
        raise InputError(
            f"{path}: {error.strerror}. Give --config a TOML file."
        ) from None
    except ValueError as error:
        raise InputError(
            f"{path}: not TOML in UTF-8 ({error}). Write lines such as cutoff = 5.0."
        ) from None
    return values
