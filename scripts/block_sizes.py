"""Accuracy, time and memory for several thresholds N_b, and for the one GMem selects.

All runs on a data set use the same epoch count and sample of the training file.
"""

from measure import (
    create_parser,
    format_errors,
    get_split_paths,
    print_table,
    train_and_evaluate,
    write_subset,
)

import nnff

THRESHOLDS = 256, 1024, 2048, None  # None: derived from the memory budget
ATOM_COUNT = 5_000
EPOCH_COUNT = 3
SINGLE_ELEMENT_FLAGS = ["--channels", "7,5,4,3,3,2,1", "--level", 20, "--hidden", 5]
MULTI_ELEMENT_FLAGS = ["--channels", "6,4,4,3,2,1", "--level", 16, "--hidden", 4]
MODEL_FLAGS = {
    "mlearn-si": SINGLE_ELEMENT_FLAGS,
    "mlearn-mo": SINGLE_ELEMENT_FLAGS,
    "mlearn-li": SINGLE_ELEMENT_FLAGS,
    "aspirin": MULTI_ELEMENT_FLAGS,
    "water": MULTI_ELEMENT_FLAGS,
    "hfo2": MULTI_ELEMENT_FLAGS,
}


def main() -> None:
    arguments = create_parser(__doc__).parse_args()
    directory = arguments.out / "blocks"
    accuracy_rows, cost_rows = [], []
    for dataset, model_flags in MODEL_FLAGS.items():
        train, test = get_split_paths(arguments, dataset)
        train = write_subset(train, ATOM_COUNT, directory / f"{dataset}-train.h5")
        test = write_subset(test, ATOM_COUNT, directory / f"{dataset}-test.h5")
        results = []
        for threshold in THRESHOLDS:
            flags = ["--epochs", EPOCH_COUNT, *model_flags]
            if threshold is not None:
                flags += ["--block-size", threshold]
            run_directory = directory / f"{dataset}-{threshold}"
            results.append(train_and_evaluate(train, test, run_directory, *flags))
        layer_sizes = results[-1]["layer_sizes"]
        plan = nnff.plan_blocks(layer_sizes, results[-1]["settings"]["memory"], 4)
        errors = map(format_errors, results)
        accuracy_rows.append([dataset, sum(layer_sizes), plan.threshold, *errors])
        costs = (f"{r['seconds']:.0f} s, {r['bytes'] / 1e6:.0f} MB" for r in results)
        cost_rows.append([dataset, *costs])
    columns = [f"N_b = {n}" if n else "N_b by memory" for n in THRESHOLDS]
    print_table(["Data", "Parameters", "N_b chosen", *columns], accuracy_rows)
    print_table(["Data", *columns], cost_rows)


if __name__ == "__main__":
    main()
