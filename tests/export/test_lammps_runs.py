"""Run the real LAMMPS. Each test starts it once, because a start takes seconds."""

import json
import re

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from numpy.testing import assert_allclose

import nnff
from tests.export.lammps_harness import (
    PAIR_COMMANDS,
    create_calculator,
    get_lammps_program,
    make_lammps_alloy,
    run_program,
    write_data,
    write_inputs,
)
from tests.export.lammps_scenarios import SCENARIOS
from tests.samples import SMALL_SETTINGS, label_with_emt

pytestmark = pytest.mark.filterwarnings("ignore::nnff.ExtrapolationWarning")

# `clear` keeps variables, so these are deleted between scenarios.
VARIABLE_NAMES = "steps", "elements", "dump_every", "halt_score", "nnff_precision"
# Runs each input in a new instance of the library, and prints the error of each.
PYTHON_DRIVER = """
import contextlib, io, json, sys
import lammps, lammps.mliap
from lammps.mliap.mliap_unified_lj import MLIAPUnifiedLJ

messages = {}
for name, commands in json.loads(sys.argv[1]).items():
    instance = lammps.lammps(cmdargs=["-screen", "none"])
    if not messages:
        lammps.mliap.activate_mliappy(instance)
        lammps.mliap.load_unified(MLIAPUnifiedLJ(["Cu", "Au"]))
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        try:
            instance.commands_string(commands)
            messages[name] = None
        except Exception as error:
            messages[name] = stderr.getvalue() + str(error)
    instance.close()
with open("messages.json", "w") as file:
    json.dump(messages, file)
"""


@pytest.mark.parametrize("rank_count", [1, 2, 4])
def test_scenarios_match_ase(rank_count, tmp_path, subtests):
    lmp, generators, script = get_lammps_program(), {}, ""
    for name, scenario in SCENARIOS.items():
        (tmp_path / name).mkdir()
        generators[name] = scenario(tmp_path / name)
        script += f"shell cd {name}\nlog log.lammps\n{next(generators[name])}\n"
        script += "".join(f"variable {key} delete\n" for key in VARIABLE_NAMES)
        script += "clear\nshell cd ..\n"
    (tmp_path / "all.in").write_text(script)

    process = run_program(tmp_path, [lmp, "-in", "all.in"], rank_count)

    assert process.returncode == 0, process.stdout[-3000:]
    assert f"on {rank_count} procs" in process.stdout
    for name, generator in generators.items():
        with subtests.test(name):
            next(generator, None)


def test_neb_converges_to_a_path_that_ase_confirms(tmp_path):
    """A vacancy hop in three replicas, the middle one on two ranks."""
    initial = bulk("Cu", a=3.6, cubic=True) * 2
    vacancy_position = initial.pop(1).position
    initial.rattle(0.02, seed=0)
    frames = []
    for seed, fraction in enumerate(np.linspace(0, 0.6, 16)):
        frame = initial.copy()
        frame.positions[0] += fraction * (vacancy_position - frame.positions[0])
        frame.rattle(0.05, seed=seed)
        frames.append(label_with_emt(frame))
    model = nnff.train(frames, epochs=2, **SMALL_SETTINGS["mtp"])
    (tmp_path / "final.txt").write_text(
        f"1\n1 {' '.join(map(str, vacancy_position))}\n"
    )
    script = (
        write_inputs(tmp_path, initial, model)
        + PAIR_COMMANDS.replace("Au", "Cu")
        + (
            "variable replica world 0 1 2\nfix 1 all neb 1.0\nmin_style fire\n"
            "timestep 0.02\nneb 0 0.02 10 200 10 final final.txt\n"
            "write_dump all custom ${replica}.dump id element x y z modify sort id &\n"
            "    element Cu Au format float %.15g\n"
            'print "$(pe)" file ${replica}.txt\n'
        )
    )
    (tmp_path / "neb.in").write_text(script)
    command = [get_lammps_program(), "-partition", "1", "2", "1", "-in", "neb.in"]

    process = run_program(tmp_path, command, rank_count=4)

    assert process.returncode == 0, process.stdout[-3000:]
    images = [
        ase.io.read(tmp_path / f"{k}.dump", -1, "lammps-dump-text") for k in range(3)
    ]
    for image in images:
        image.calc = create_calculator(model)
    expected = [image.get_potential_energy() for image in images]
    actual = [np.loadtxt(tmp_path / f"{k}.txt") for k in range(3)]
    assert_allclose(actual, expected, atol=1e-8)
    assert expected[1] > max(expected[0], expected[2]) + 0.1
    for image in images:  # two minima and the saddle point
        assert np.abs(image.get_forces()).max() < 0.02


def test_wrong_setups_are_refused(tmp_path, subtests):
    """This also runs nnff in LAMMPS as a library, where errors are recoverable."""
    write_data(tmp_path, make_lammps_alloy(elements=("Cu", "Ag")), masses=True)
    (tmp_path / "structure.data").rename(tmp_path / "silver.data")
    write_data(tmp_path, make_lammps_alloy())
    (tmp_path / "structure.data").rename(tmp_path / "unlabelled.data")
    write_data(
        tmp_path,
        make_lammps_alloy(),
        specorder=["Cu", "Au"],
        masses=True,
        atom_style="full",
    )
    (tmp_path / "structure.data").rename(tmp_path / "full.data")
    setup = write_inputs(tmp_path, make_lammps_alloy())
    script = (tmp_path / "model.pkl.in").read_text().replace("index 1000", "index 0")
    bonded = (
        "units metal\natom_style full\nread_data full.data extra/bond/types 1 "
        f"extra/bond/per/atom 1 extra/special/per/atom 2\n{PAIR_COMMANDS}"
        "bond_style zero\nbond_coeff *\ncreate_bonds single/bond 1 1 2\n"
    )
    flux = (
        "compute ke all ke/atom\ncompute pe all pe/atom\n"
        "compute stress all stress/atom NULL virial\n"
        "compute flux all heat/flux ke pe stress\nfix 1 all ave/time 2 1 2 c_flux[1]\n"
    )
    overlay = (
        "pair_style hybrid/overlay mliap unified model.pkl 0\n"
        "pair_coeff * * mliap Cu Au\n"
    )
    flux_fix = "fix nnff_virial all store/state 0 x y z x y z x y z\n"
    mixed = (
        "pair_style hybrid/overlay mliap unified EXISTS 0 mliap unified model.pkl 0\n"
        "pair_coeff * * mliap 1 Cu Au\npair_coeff * * mliap 2 Cu Au\n"
    )
    centroid = flux.replace("stress/atom", "centroid/stress/atom")
    valid = setup + PAIR_COMMANDS
    cases = {  # commands, and the expected message or None
        "valid": (valid, None),
        "isotope": (valid + "mass 1 65\n", None),
        "alchemical": (valid.replace("Cu Au", "Cu Cu"), None),
        "molecule IDs": (valid + "fix ids all property/atom mol ghost yes\n", None),
        "bonds kept": (bonded + "special_bonds lj/coul 1 1 1\n", None),
        "bonds omitted": (bonded, "special_bonds removes"),
        "units": (valid.replace("metal", "real"), "Use units metal, not real"),
        "script units": (script.replace("metal", "real"), "Use units metal, not real"),
        "element order": (valid.replace("Cu Au", "Au Cu"), "type 1 Au, but its mass"),
        "unknown element": (script.replace("structure.", "silver."), "is Ag, but"),
        "no elements": (
            script.replace("structure.", "unlabelled."),
            "no label or mass",
        ),
        "newton": ("newton off\n" + valid, "requires newton pair on"),
        "heat flux": (
            valid + flux,
            "heat/flux with stress/atom is wrong",
        ),
        "heat flux removed": (
            valid + flux + "write_data unused.data\nunfix 1\nuncompute flux\n",
            None,
        ),
        "centroid": (valid + centroid, "does not support compute centroid"),
        "other mliap": (valid.replace("model.pkl", "EXISTS") + flux, None),
        "mixed mliap": (setup + mixed, "is not an nnff model"),
        "hybrid flux": (setup + overlay + flux_fix, "would omit the heat flux"),
        "columns": (valid + flux_fix.replace("virial", "score"), "number of columns"),
        "no IDs": (
            "units metal\natom_modify id no\nlattice fcc 3.6\n"
            "region box block 0 2 0 2 0 2\ncreate_box 2 box\ncreate_atoms 1 box\n"
            f"mass * 63.5\n{PAIR_COMMANDS}{flux_fix}",
            "Atom IDs are missing",
        ),
        "precision": (valid + "variable nnff_precision index half\n", "is 'half'"),
    }
    inputs = {name: commands + "run 2\n" for name, (commands, _) in cases.items()}
    command = [get_lammps_program("python"), "-c", PYTHON_DRIVER, json.dumps(inputs)]

    process = run_program(tmp_path, command)

    assert process.returncode == 0, process.stdout[-3000:]
    messages = json.loads((tmp_path / "messages.json").read_text())
    for name, (_, expected) in cases.items():
        with subtests.test(name):
            if expected is None:
                assert messages[name] is None
            else:
                assert expected in messages[name]


def test_error_on_one_rank_stops_all_ranks_without_a_traceback(tmp_path):
    positions = [(2, 2, 2), (30, 30, 30), (30, 30, 30)]
    write_inputs(tmp_path, Atoms("CuAuAu", positions, cell=[40] * 3, pbc=True))

    process = run_program(tmp_path, [get_lammps_program(), "-in", "model.pkl.in"], 2)

    assert process.returncode != 0
    assert "Traceback" not in process.stdout
    message = "energy of atom [23] is not finite"
    assert re.search(message, process.stdout)
    assert re.search(message, (tmp_path / "log.lammps").read_text())
