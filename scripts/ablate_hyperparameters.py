"""The effect of each hyperparameter, compared with the scatter over seeds.

    python scripts/ablate_hyperparameters.py DATA --datasets mlearn-si aspirin \\
        --workers 8 --max-time 480

Each hyperparameter is set to its neutral value if it has one, and is otherwise halved
and doubled. Models are evaluated on frames held out of the training file; test files
are never read. Results are appended to OUT/ablation.jsonl as they finish. A repeated
command runs only what is missing, and `--max-time 0` prints only the summary.
"""

import json
import math
import multiprocessing
import statistics
import sys
import time
import warnings
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from measure import Result, create_parser, get_split_paths, print_table

import nnff
from nnff.config import Settings
from nnff.data.frames import Frame
from nnff.data.reading import read_frames
from nnff.training.hyperparameters import Hyperparameters
from nnff.training.job import Job

HOLDOUT_FRACTION = 0.2
SIGNIFICANCE_THRESHOLD = 2.0  # in standard errors
METRICS = "energy_rmse", "force_rmse", "stress_rmse", "coverage"
# A fixed budget keeps the blocks independent of the other workers' GPU memory.
BASE_SETTINGS = {"memory": "8GiB"}
# The groups that default training does not use, and the settings that exercise them.
SCENARIO_SETTINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "dp": {"model": "dp"},
    "rlekf": {"optimizer": "rlekf", "epochs": 1},
    "gradient": {"optimizer": "adam", "memory": None},
    "fine_tuning": {},  # trains on half of the frames, then fine-tunes on the others
}
# These affect only `max_time`, `nnff select` and the default of `learning_rate`.
UNTESTED_PATTERNS = "time.*", "selection.*", "*_learning_rate"
UNBOUNDED = 1e9
NEUTRAL_VALUES = {
    "statistics.max_repeat_count": 1,
    "ekf.initial_window_atoms": 0.0,
    "ekf.max_prior_weight": 1.0,
    "noise.max_energy_emphasis": 1.0,
    "noise.min_atoms_per_frame": 1,
    "noise.max_variance_ratio": UNBOUNDED,
    "noise.outlier_thresholds": [UNBOUNDED] * 3,
    "noise.noise_ratios": [1, 1, 1],
    "update.loss_tolerance": 0.0,
    "update.max_step_trials": 1,
    "update.energy_refit_weight": 0.0,
    "update.energy_refit_max_loss_ratio": UNBOUNDED,
    "evaluation.max_error_ratio": UNBOUNDED,
    "mtp.uniform_density_start": 1.0,
    "mtp.radial_std_growth": 1.0,
    "mtp.radial_std_max_growth_steps": 32,
    "mtp.radial_hard_term_limit": UNBOUNDED,
    "mtp.feature_relevance_decay": 1.0,
    "mtp.hidden_bias_scale": 0.0,
    "gradient.warmup_update_count": 1,
    "gradient.max_norm_ratio": UNBOUNDED,
}


@dataclass(frozen=True)
class Trial:
    """One training run. `settings` and `overrides` are JSON, so trials are hashable."""

    dataset: str
    max_frames: int | None
    settings: str
    scenario: str
    overrides: str  # "{}" for a baseline
    seed: int


def scale_value(value: Any, factor: float) -> Any:
    """Scale a value, or its distance from 1 if it is a fraction or ratio near 1."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return max(min(value, 1), round(value * factor))
    if isinstance(value, float):
        is_near_one = 0.5 < value < 2 and value != 1
        scaled = 1 + factor * (value - 1) if is_near_one else factor * value
        return float(f"{scaled:.10g}")
    if isinstance(value, list | tuple):
        return [scale_value(item, factor) for item in value]
    return value


def iterate_variants(patterns: list[str]) -> Iterator[dict[str, Any]]:
    """Yield the overrides to test, for each hyperparameter that matches a pattern."""
    for name, default in Hyperparameters().to_dict().items():
        if any(fnmatch(name, pattern) for pattern in UNTESTED_PATTERNS):
            continue
        if not any(fnmatch(name, pattern) for pattern in patterns):
            continue
        if name in NEUTRAL_VALUES:
            values = [NEUTRAL_VALUES[name]]
        else:
            values = [scale_value(default, factor) for factor in (0.5, 2)]
        yield from ({name: value} for value in values if value != default)


def get_scenario(overrides: dict[str, Any]) -> str:
    groups = (name.split(".")[0] for name in overrides)
    return next((group for group in groups if group in SCENARIO_SETTINGS), "default")


def plan_trials(arguments: Namespace) -> list[Trial]:
    """Return the trials of each scenario in turn, its baselines first."""
    variants = arguments.variants or list(iterate_variants(arguments.only))
    trials = []
    for scenario in arguments.scenarios:
        cases = [
            (overrides, seed)
            for seed in range(arguments.variant_seeds)
            for overrides in variants
            if get_scenario(overrides) == scenario
        ]
        if cases:
            seed_count = max(arguments.seeds, arguments.variant_seeds)
            cases = [({}, seed) for seed in range(seed_count)] + cases
        trials += [
            Trial(
                dataset=dataset,
                max_frames=arguments.max_frames,
                settings=json.dumps(arguments.settings, sort_keys=True),
                scenario=scenario,
                overrides=json.dumps(overrides, sort_keys=True),
                seed=seed,
            )
            for overrides, seed in cases
            for dataset in arguments.datasets
        ]
    return list(dict.fromkeys(trials))


@cache
def split_frames(path: Path, max_frames: int | None) -> tuple[list[Frame], list[Frame]]:
    """Return the training and held-out frames, which are the same for every trial."""
    dataset = read_frames(path)
    indices = np.random.default_rng(0).permutation(len(dataset))[:max_frames]
    frames = [dataset[index] for index in indices]
    holdout_count = math.ceil(HOLDOUT_FRACTION * len(frames))
    return frames[holdout_count:], frames[:holdout_count]


def train_model(trial: Trial, frames: list[Frame], device: str) -> nnff.Model:
    values = BASE_SETTINGS | json.loads(trial.settings)
    values |= SCENARIO_SETTINGS[trial.scenario] | {"seed": trial.seed, "device": device}
    settings = Settings.from_mapping(values)
    hyperparameters = Hyperparameters().override_values(json.loads(trial.overrides))
    stages = (
        [frames[::2], frames[1::2]] if trial.scenario == "fine_tuning" else [frames]
    )
    model = None
    for stage_frames in stages:
        job = Job(stage_frames, settings, init=model, hyperparameters=hyperparameters)
        finished = job.run_to_completion()
        if finished.failure:
            raise RuntimeError(finished.failure)
        model = finished.evaluation.model
    assert model is not None
    return model


def run_trial(trial: Trial, data_directory: Path, device: str) -> Result:
    """Train and evaluate. A variant may be invalid, so an exception is a result."""
    start_time = time.monotonic()
    training_frames, holdout_frames = split_frames(
        data_directory / trial.dataset / "train.xyz.gz", trial.max_frames
    )
    try:
        model = train_model(trial, training_frames, device)
        metrics = asdict(nnff.evaluate(model, holdout_frames, device=device))
    except Exception as error:
        return {"trial": asdict(trial), "error": repr(error)}
    calibration = metrics["calibration"] or {}
    metrics["coverage"] = calibration.get("forces_within_two_deviations")
    return {
        "trial": asdict(trial),
        **{name: metrics[name] for name in METRICS},
        "epochs": model.record["history"][-1]["epoch"],
        "parameter_count": len(model.parameters),
        "seconds": time.monotonic() - start_time,
    }


def initialize_worker(thread_count: int) -> None:
    torch.set_num_threads(thread_count)
    warnings.simplefilter("ignore")


def run_trials(trials: list[Trial], arguments: Namespace, results_path: Path) -> None:
    """Append each result to `results_path`; terminate the workers at the time limit."""
    deadline = time.monotonic() + arguments.max_time
    thread_count = max(1, torch.get_num_threads() // arguments.workers)
    function = partial(
        run_trial, data_directory=arguments.data, device=arguments.device
    )
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    with context.Pool(arguments.workers, initialize_worker, [thread_count]) as pool:
        results = pool.imap_unordered(function, trials)
        for count in range(1, len(trials) + 1):
            try:
                result = results.next(timeout=max(0, deadline - time.monotonic()))
            except multiprocessing.TimeoutError:
                return
            with results_path.open("a") as file:
                file.write(json.dumps(result) + "\n")
            print(f"{count} of {len(trials)} trials", end="\r", file=sys.stderr)


def read_results(path: Path) -> dict[Trial, Result]:
    """Return the latest result of each trial."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {Trial(**result["trial"]): result for result in map(json.loads, lines)}


def compare_metric(
    name: str, variant: dict[int, Result], baseline: dict[int, Result]
) -> tuple[float, float] | None:
    """Return the mean log ratio to the baseline of equal seed, and its standard error.

    The standard error is that of a change that acts like a different seed.
    """
    baseline_logs = {
        seed: math.log(result[name])
        for seed, result in baseline.items()
        if result.get(name)
    }
    log_ratios = [
        math.log(result[name]) - baseline_logs[seed]
        for seed, result in variant.items()
        if result.get(name) and seed in baseline_logs
    ]
    if not log_ratios or len(baseline_logs) < 2:
        return None
    seed_std = statistics.stdev(baseline_logs.values())
    return statistics.mean(log_ratios), seed_std * math.sqrt(2 / len(log_ratios))


def format_variant(variant: dict[int, Result], baseline: dict[int, Result]) -> str:
    if errors := [result["error"] for result in variant.values() if "error" in result]:
        return f"**failed**: {errors[0][:60]}"
    cells = []
    for name in (*METRICS, "epochs"):
        comparison = compare_metric(name, variant, baseline)
        if comparison is None:
            cells.append("-")
            continue
        change, standard_error = comparison
        cell = f"{100 * math.expm1(change):+.1f}" if change else "0"
        is_significant = abs(change) > SIGNIFICANCE_THRESHOLD * standard_error
        cells.append(f"**{cell}**" if is_significant else cell)
    return " / ".join(cells)


def format_baseline(name: str, baseline: dict[int, Result]) -> str:
    values = [result[name] for result in baseline.values() if result.get(name)]
    if len(values) < 2:
        return "-"
    mean = statistics.mean(values)
    return f"{mean:.4g} ± {statistics.stdev(values) / mean:.1%}"


def print_summary(results: dict[Trial, Result], datasets: list[str]) -> None:
    by_seed: dict[tuple[str, str, str], dict[int, Result]] = defaultdict(dict)
    for trial, result in results.items():
        by_seed[trial.scenario, trial.overrides, trial.dataset][trial.seed] = result
    columns = *METRICS, "epochs", "seconds"
    print("Baselines: mean ± standard deviation over seeds, in eV and Å.\n")
    print_table(
        ["Scenario", "Data", "Seeds", *columns],
        (
            [scenario, dataset, len(runs), *(format_baseline(c, runs) for c in columns)]
            for (scenario, overrides, dataset), runs in by_seed.items()
            if overrides == "{}"
        ),
    )
    defaults = Hyperparameters().to_dict()
    rows = []
    for scenario, overrides in dict.fromkeys(key[:2] for key in by_seed):
        changes = json.loads(overrides).items()
        if label := "; ".join(f"{k}: {defaults[k]} → {v}" for k, v in changes):
            cells = (
                format_variant(
                    by_seed[scenario, overrides, name], by_seed[scenario, "{}", name]
                )
                for name in datasets
            )
            rows.append([label, *cells])
    print(
        f"Change in % of {' / '.join(METRICS)} / epochs. Bold exceeds "
        f"{SIGNIFICANCE_THRESHOLD:g} standard errors, as some cells will by chance. "
        "0 is an identical value: these data may not exercise that hyperparameter.\n"
    )
    print_table(["Variant", *datasets], rows)


def parse_arguments() -> Namespace:
    parser = create_parser(__doc__)
    add = parser.add_argument
    add("--datasets", nargs="+", default=["mlearn-si"], metavar="NAME")
    add("--only", nargs="+", default=["*"], metavar="PATTERN", help="such as 'noise.*'")
    add(
        "--variants",
        nargs="+",
        type=json.loads,
        metavar="JSON",
        help="test these overrides instead, such as '{\"ekf.window_fraction\": 0.4}'",
    )
    add("--scenarios", nargs="+", choices=SCENARIO_SETTINGS, default=SCENARIO_SETTINGS)
    add("--settings", type=json.loads, default={}, help="of nnff.train, as JSON")
    add("--max-frames", type=int, help="use a sample of each training file")
    add("--seeds", type=int, default=5, help="runs of each baseline")
    add("--variant-seeds", type=int, default=1, help="runs of each variant")
    add("--workers", type=int, default=1, help="concurrent processes")
    add("--max-time", type=float, default=24 * 3600, help="seconds for all trials")
    add("--device", default="auto")
    arguments = parser.parse_args()
    if arguments.seeds < 2:
        parser.error(f"--seeds is {arguments.seeds}; the scatter requires at least 2.")
    for dataset in arguments.datasets:
        if not (path := get_split_paths(arguments, dataset)[0]).is_file():
            parser.error(f"--datasets {dataset}: {path} does not exist.")
    names = {name for overrides in arguments.variants or [] for name in overrides}
    if unknown_names := names - Hyperparameters().to_dict().keys():
        parser.error(f"--variants has unknown names: {sorted(unknown_names)}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    results_path = arguments.out / "ablation.jsonl"
    trials = plan_trials(arguments)
    results = read_results(results_path)
    # Failed trials are repeated, since a worker may have run out of GPU memory.
    pending = [t for t in trials if t not in results or "error" in results[t]]
    if pending and arguments.max_time > 0:
        run_trials(pending, arguments, results_path)
        results = read_results(results_path)
    results = {trial: results[trial] for trial in trials if trial in results}
    print_summary(results, arguments.datasets)
    print(f"{len(results)} of {len(trials)} trials are finished.")


if __name__ == "__main__":
    main()
