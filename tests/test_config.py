"""Settings from flags, keywords and config files."""

import numpy as np
import pytest
import tomli_w
import torch

from nnff.config import Settings
from nnff.errors import InputError


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("memory", "2GiB", 2**31),
        ("memory", "2 GB", 2 * 10**9),
        ("memory", "512m", 2**29),
        ("memory", "4Gi", 2**32),
        ("memory", "1.5gib", 3 * 2**29),
        ("memory", 4096, 4096),
        ("memory", "1e6", 10**6),
        ("memory", 2e9, 2 * 10**9),
        ("device", "CUDA:1", "cuda:1"),
        ("device", torch.device("cuda", 1), "cuda:1"),
        ("epochs", np.int64(3), 3),
        ("cutoff", np.float32(4.5), 4.5),
        ("hidden", "8, 4", (8, 4)),
        ("hidden", np.array([8, 4]), (8, 4)),
        ("hidden", 8, (8,)),
        ("elements", ["O", "H"], "O,H"),
        ("reference_energies", "h=-13.6, O: -432", {"H": -13.6, "O": -432}),
    ],
)
def test_value_is_parsed_as_users_write_it(name, value, expected):
    settings = Settings.from_mapping({name: value})

    assert getattr(settings, name) == expected
    assert Settings(**settings.to_dict()).to_dict() == settings.to_dict()
    tomli_w.dumps(settings.to_dict())  # plain types only


def test_flags_override_config_saved_on_windows(tmp_path):
    config = tmp_path / "réglages 1.toml"
    config.write_bytes(
        b'\xef\xbb\xbfMax-Time\t= 30\r\nmodel = "DP"\r\n'
        b"hidden = [8, 4]\r\nseed = 1\r\n\r\n"
    )

    settings = Settings.from_mapping({"seed": "2", "max_time": None}, config)

    assert settings == Settings(max_time=30, model="dp", hidden=(8, 4), seed=2)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"cutof": 5}, "no setting 'cutof'. Did you mean cutoff"),
        ({"cutof": None}, "no setting 'cutof'"),
        ({"cutoff": "nan"}, "--cutoff is 'nan', but must be a number from 1 to 12"),
        ({"epochs": 2.5}, "an integer"),
        ({"epochs": True}, "an integer"),
        ({"max_time": 0}, "above 0"),
        ({"max_time": "inf"}, "above 0"),
        ({"model": "nep"}, "one of mtp, dp"),
        ({"device": "cuda:"}, "cuda:N"),
        ({"memory": "lots"}, "such as 2GiB"),
        ({"memory": "1e99999"}, "such as 2GiB"),
        ({"hidden": []}, "integers"),
        ({"hidden": "8,0"}, "integers from 1 to 512"),
        ({"reference_energies": "H"}, "such as H="),
        ({"reference_energies": "H=1,h=2"}, "one energy for each element"),
        ({"max_time": 1, "Max-Time": 2}, "given twice"),
        ({"learning_rate": 0.1}, "--learning-rate applies to .* bpm or adam, not ekf"),
        ({"optimizer": "adam", "block_size": 9}, "--block-size applies to"),
        ({"energy_weight": 0, "reference_energies": "H=-1"}, "energies has no effect"),
        ({"optimizer": "bpm", "memory": "1G"}, "--memory applies to"),
        ({"optimizer": "rlekf", "energy_weight": 2}, "--energy-weight applies to"),
    ],
)
def test_invalid_setting_is_refused_with_its_name(values, message):
    with pytest.raises(InputError, match=message):
        Settings.from_mapping(values)


def test_valid_fraction_is_refused_with_a_validation_set():
    with pytest.raises(InputError, match="only without --valid"):
        Settings.from_mapping({"valid_fraction": 0.2}, has_validation_set=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cutoff = 50", r"a\.toml: cutoff is 50, but must be"),
        ("learning_rate = 0.1", r"a\.toml: learning_rate applies to"),
        ("cutoff: 5", r"a\.toml: not TOML"),
    ],
)
def test_invalid_config_is_refused_with_its_path(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)

    with pytest.raises(InputError, match=message):
        Settings.from_mapping({}, tmp_path / "a.toml")


def test_record_of_a_run_is_valid_with_another_optimizer(tmp_path):
    record = Settings(cutoff=5, memory=2**31, epochs=3).to_dict()
    (tmp_path / "settings.toml").write_text(tomli_w.dumps(record))

    with pytest.warns(UserWarning, match="memory applies to .* is not used"):
        settings = Settings.from_mapping(
            {"optimizer": "adam"}, tmp_path / "settings.toml"
        )

    assert (settings.memory, settings.epochs) == (None, 3)


def test_given_settings_are_told_from_defaults_and_chosen_values():
    settings = Settings.from_mapping({"model": "mtp", "seed": None})

    chosen = settings.with_values(cutoff=5.0)

    assert chosen.model_fields_set == {"model"}
    assert (chosen.cutoff, settings.cutoff) == (5.0, None)
