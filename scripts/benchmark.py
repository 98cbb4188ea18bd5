"""Accuracy and speed of nnff with default settings, beside other packages.

Each peer has a separate environment, given as the path of its Python. Runs are
sequential, so all have the same cores. Peers without a path are skipped.
"""

import json
import statistics
from argparse import Namespace
from pathlib import Path

import ase.io
from ase.build import bulk
from matplotlib.figure import Figure
from measure import (
    NNFF_COMMAND,
    Result,
    create_parser,
    find_time_to_error,
    format_errors,
    get_split_paths,
    print_table,
    run_parts,
    run_timing_task,
    time_command,
    train_and_evaluate,
    train_default_model,
)

PEER_DIRECTORY = Path(__file__).with_name("peers")
COMPOUNDS = "water", "hfo2", "nbmotaw", "lisic"
# A data set, a model and the time limit in seconds.
RUNS = [
    "mlearn-si:mtp:60",
    "mlearn-si:dp:60",
    "mlearn-si:mtp:0",
    *(f"mlearn-{element}:mtp:120" for element in ("si", "cu", "mo", "li")),
    "aspirin:mtp:600",
    "acac:mtp:300",
    *(f"{name}:mtp:300" for name in COMPOUNDS),
]


def measure_accuracy(arguments: Namespace) -> None:
    rows = []
    for run_name in arguments.runs:
        results = [
            train_default_model(arguments, run_name, k)[0]
            for k in range(arguments.seeds)
        ]
        names = "energy_rmse", "force_rmse", "force_mae", "seconds", "bytes", "weights"
        medians = {name: statistics.median(r[name] for r in results) for name in names}
        rows.append(
            [
                *run_name.split(":"),
                format_errors(medians),
                f"{1000 * medians['force_mae']:.1f}",
                f"{medians['weights']:,.0f}",
                f"{medians['seconds']:.0f}",
                f"{medians['bytes'] / 1e9:.2f}",
            ]
        )
    header = ["Data", "Model", "--max-time", "RMSE", "Force MAE", "Parameters"]
    print_table([*header, "Seconds", "GB"], rows)


def run_peer(
    arguments: Namespace, name: str, *peer_arguments: object, threads: int
) -> Result:
    command = [
        getattr(arguments, name),
        PEER_DIRECTORY / f"run_{name}.py",
        *peer_arguments,
    ]
    return json.loads(time_command([*command, "--threads", threads])["output"])


def train_peer(
    arguments: Namespace, name: str, data: str, seconds: int, *extra_flags: str
) -> Result:
    output_directory = arguments.out / "peers" / f"{name}-{data}-{seconds}"
    if not (output_directory / "result.json").exists():
        flags = "--seconds", seconds, "--out", output_directory, *extra_flags
        run_peer(
            arguments,
            name,
            "train",
            *get_split_paths(arguments, data),
            *flags,
            threads=2,
        )
    return json.loads((output_directory / "result.json").read_text())


def measure_filters(arguments: Namespace) -> None:
    train_path, _ = get_split_paths(arguments, "mlearn-si")
    paper_path = arguments.out / "speed/paper.h5"
    results = {
        "nnff `rlekf`": run_timing_task("rlekf", train_path, paper_path, threads=2)
    }
    if arguments.deepmd:
        results["DeePMD-kit LKF"] = run_peer(
            arguments, "deepmd", "lkf", train_path, "--frames", 15, threads=2
        )
    print_table(
        ["Filter", "Seconds a frame"],
        ([k, f"{v['seconds_per_frame']:.3f}"] for k, v in results.items()),
    )


def measure_inference(arguments: Namespace) -> None:
    directory = arguments.out / "speed"
    default_path, paper_path = (
        train_default_model(arguments, RUNS[0])[1],
        directory / "paper.h5",
    )
    if not paper_path.exists():
        measure_filters(arguments)
    structure_paths: dict[int, Path] = {}
    for repeat in 2, 8, 24:
        atoms = bulk("Si", cubic=True) * repeat
        atoms.rattle(0.05)
        ase.io.write(
            structure_paths.setdefault(len(atoms), directory / f"si-{len(atoms)}.xyz"),
            atoms,
        )

    cases = {
        f"default Si model, {n:,} atoms": (c, default_path)
        for n, c in structure_paths.items()
    }
    cases["the paper's deep potential, 4,096 atoms"] = structure_paths[4096], paper_path
    cases["default aspirin model, 21 atoms"] = (
        get_split_paths(arguments, "aspirin")[1],
        train_default_model(arguments, "aspirin:mtp:600")[1],
    )
    times = {
        f"nnff, {name}": run_timing_task("infer", *files, threads=1)
        for name, files in cases.items()
    }
    if arguments.deepmd:
        times["DeePMD-kit, the same size, 4,096 atoms"] = run_peer(
            arguments, "deepmd", "infer", structure_paths[4096], threads=1
        )
    if arguments.calorine:
        nep = arguments.data / "si-nep.txt"
        times["calorine `CPUNEP`, 4,096 atoms"] = run_peer(
            arguments, "calorine", "infer", structure_paths[4096], nep, threads=1
        )
    print_table(
        ["Calculator", "µs/atom", "GB"],
        (
            [
                name,
                f"{result['microseconds_per_atom']:.1f}",
                f"{result['bytes'] / 1e9:.2f}" if "bytes" in result else "",
            ]
            for name, result in times.items()
        ),
    )


def measure_commands(arguments: Namespace) -> None:
    directory, columns = arguments.out / "commands", []
    for run_name in RUNS[0], "lisic:mtp:300":
        model = train_default_model(arguments, run_name)[1]
        data, _ = get_split_paths(arguments, run_name.split(":")[0])
        command_arguments = {
            "--help": [],
            "convert": [data, "-o", directory / "frames.h5"],
            "inspect DATA": [data],
            "inspect MODEL": [model],
            "eval": [model, data],
            "eval --plot": [model, data, "--plot", directory / "parity.png"],
            "export --to torch": [
                model,
                "--to",
                "torch",
                "-o",
                directory / "model.pt2",
            ],
            "export --to lammps": [
                model,
                "--to",
                "lammps",
                "-o",
                directory / "model.pkl",
            ],
        }
        runs = (
            time_command([*NNFF_COMMAND, k.split()[0], *v])
            for k, v in command_arguments.items()
        )
        columns.append([f"{result['seconds']:.1f}" for result in runs])
    print_table(
        ["Seconds for", "mlearn-si", "lisic"],
        zip((f"`nnff {k}`" for k in command_arguments), *columns, strict=True),
    )


def measure_time_to_accuracy(arguments: Namespace) -> None:
    """Train each peer on Si, and find when nnff first reaches its force error."""
    train, test = get_split_paths(arguments, "mlearn-si")
    flags = "--max-time", 60, "--valid", test
    history = train_and_evaluate(train, test, arguments.out / "race", *flags)["history"]
    curves = {"nnff": [(r["seconds"], r["valid_force_rmse"]) for r in history[1:]]}
    rows = []
    for name in "deepmd", "torchnep", "mace":
        if getattr(arguments, name):
            result = train_peer(arguments, name, "mlearn-si", 600, "--curve")
            label = f"{result['package']} {result['version']}"
            curves[label] = [(time, error) for time, _, error in result["curve"]]
            nnff_seconds = find_time_to_error(history, result["force_rmse"])
            comparison = ["never", "-"]
            if nnff_seconds:
                comparison = [
                    f"{nnff_seconds:.1f}",
                    f"{result['seconds'] / nnff_seconds:.0f}",
                ]
            rows.append([label, format_errors(result), *comparison])
    header = ["RMSE after 600 s", "nnff reaches its force error at (s)", "Speedup"]
    print_table(["Package", *header], rows)

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for label, points in curves.items():
        seconds, errors = zip(*points, strict=True)
        axes.semilogx(seconds, [1000 * e for e in errors], ".-", label=label)
    axes.set(xlabel="Time from the start of the command (s)", ylim=(0, None))
    axes.set(ylabel="Test force RMSE (meV/Å)", title="mlearn Si on two cores")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.legend()
    figure.savefig(arguments.out / "race.png", dpi=110)


def measure_compounds(arguments: Namespace) -> None:
    """Give nnff and torchnep the same time on the sets that have no published error."""
    rows = []
    for name in COMPOUNDS if arguments.torchnep else ():
        nnff_result, _ = train_default_model(arguments, f"{name}:mtp:300")
        peer_result = train_peer(arguments, "torchnep", name, 300)
        rows.append([name, format_errors(nnff_result), format_errors(peer_result)])
    print_table(["Data", "nnff", "torchnep"], rows)


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--runs", nargs="+", default=RUNS, metavar="DATA:MODEL:SECONDS")
    parser.add_argument("--seeds", type=int, default=3)
    for package in "deepmd", "torchnep", "mace", "calorine":
        parser.add_argument(f"--{package}", type=Path, metavar="PYTHON")
    parts = {
        "accuracy": measure_accuracy,
        "filters": measure_filters,
        "inference": measure_inference,
        "commands": measure_commands,
        "race": measure_time_to_accuracy,
        "compounds": measure_compounds,
    }
    run_parts(parser, parts)
