"""With a model fitted to EMT copper, each example reproduces the result of EMT."""

import re
import runpy
from pathlib import Path

import ase.io
import pytest
from ase import units
from ase.eos import calculate_eos
from pytest import approx

from tests.samples import make_copper

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(copper_model_path, tmp_path, monkeypatch, capsys):
    def run_script(name, atoms, *flags):
        monkeypatch.chdir(tmp_path)
        ase.io.write("start.xyz", atoms)
        argv = [name, str(copper_model_path), "start.xyz", *flags]
        monkeypatch.setattr("sys.argv", argv)
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run_script


def parse_value(output, name):
    return float(re.search(rf"^{name}.*: +(\S+)", output, re.MULTILINE)[1])


def test_relax_finds_emt_volume_and_energy(run_example):
    volume, energy, _ = calculate_eos(make_copper()).fit()
    start = make_copper(12.2, cubic=True)
    start.rattle(0.05)
    output = run_example("relax.py", start)
    assert parse_value(output, "Volume") == approx(volume, rel=0.005)
    assert parse_value(output, "Energy") == approx(energy, abs=0.003)
    assert ase.io.read("relaxed.xyz").get_volume() / 4 == approx(volume, rel=0.005)


def test_npt_reaches_target_temperature_and_pressure(run_example):
    flags = "--temperature 100 --pressure 5 --timestep 5 --steps 800"
    output = run_example("npt.py", make_copper(cubic=True) * 2, *flags.split())
    assert parse_value(output, "Temperature") == approx(100, rel=0.15)
    # Heat adds about 0.6 GPa at 100 K to the pressure of the static lattice.
    static_pressure = (
        -make_copper(parse_value(output, "Volume")).get_stress()[0] / units.GPa
    )
    assert static_pressure == approx(4.4, abs=0.6)


def test_active_learning_lowers_the_error_on_hot_copper(capsys):
    runpy.run_path(str(EXAMPLES / "active_learning.py"))

    start, *_, end = map(float, re.findall(r"([\d.]+) meV", capsys.readouterr().out))
    assert end < 0.3 * start
