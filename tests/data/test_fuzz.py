"""A short run of each fuzz target, so that the fuzzer keeps working."""

import runpy
from pathlib import Path

import pytest

FUZZ = runpy.run_path(str(Path(__file__).parents[2] / "scripts/fuzz.py"))


@pytest.mark.parametrize("target", [t for t in FUZZ["TARGETS"] if t != "model"])
def test_mutated_input_is_read_or_refused(target, tmp_path):
    sample = FUZZ["make_sample"](target, tmp_path)
    assert FUZZ["run_fuzzer"](FUZZ["read_data"], sample, seed=0, seconds=0.1) == 0
