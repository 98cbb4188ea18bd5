"""Reading models, covariances and checkpoints of every format version.

A migration turns the tree of one version into that of the next, so the rest of nnff
sees only the current layout. It works on stored keys alone and imports no class, since
classes change and old files do not.
"""

from collections.abc import Callable

from nnff.storage.container import (
    FORMAT_VERSION,
    Tree,
    compute_checksum,
    read_versioned_tree,
    translate_read_errors,
)
from nnff.storage.files import PathLike


def read_container(path: PathLike, file_type: str) -> Tree:
    """Return the tree of the file at `path`, migrated to `FORMAT_VERSION`."""
    tree, stored_version = read_versioned_tree(path, file_type)
    with translate_read_errors(path, file_type):
        for version in range(stored_version, FORMAT_VERSION):
            tree = MIGRATIONS[version][file_type](tree)
    return tree


def _rename_keys(tree: Tree, **new_keys: str) -> Tree:
    """An absent part, which is stored as None, stays None."""
    return tree and {new_keys.get(key, key): value for key, value in tree.items()}


def _migrate_model_from_1(tree: Tree) -> Tree:
    return {
        "architecture": _migrate_architecture_from_1(
            tree["architecture"], tree["kind"]
        ),
        "weights": tree["weights"],
        "prior": tree["prior"],
        "guard": _rename_keys(
            tree["guard"],
            novelty="max_scores",
            lowest="min_energies",
            highest="max_energies",
        ),
        "uncertainty": _rename_keys(
            tree["uncertainty"]
            and tree["uncertainty"]
            | {
                "force_weights": None,
                "force_step": 0.0,
                "typical_force_std": 0.0,
                "energy_std_threshold": None,
                "force_sample_indices": None,
            },
            draws="posterior_samples",
            force_gain="force_scale",
            energy_gain="energy_scale",
        ),
        "record": tree["record"],
    }


def _migrate_architecture_from_1(tree: Tree, family_name: str) -> Tree:
    descriptor = tree["descriptor"]
    return {
        "family": family_name,
        "atomic_numbers": tree["numbers"],
        "cutoff": descriptor["cutoff"],
        "min_pair_distances": tree["closest"],
        "reference_energies": tree["references"],
        "energy_scale": tree["energy_scale"],
        "feature_means": tree["feature_means"],
        "feature_stds": tree["feature_scales"],
        "repulsion": tree["repulsion"],
        "descriptor": {
            "basis": descriptor["basis"],
            "basis_means": descriptor["basis_means"],
            "angular_momenta": descriptor["ranks"],
            "products": descriptor["products"],
        },
        "radial": _rename_keys(
            descriptor["radial"], channels="channel_count", terms="term_count"
        )
        | ({"is_additive": False} if "mixing" in descriptor["radial"] else {}),
        "network": _rename_keys(
            tree["network"],
            features="feature_count",
            hidden="hidden_widths",
            linear="has_linear_unit",
        ),
        "short_range": {
            "clamp_start": 0.95,
            "clamp_end": 0.72,
            "repulsion_start": 0.92,
            "repulsion_end": 0.68,
            "unseen_bond_fraction": 0.9,
            "max_cutoff_fraction": 0.7,
        },
    }


def _migrate_trainer_from_1(tree: Tree) -> Tree:
    """Each optimizer's state has some of these keys."""
    if "filter" in tree:
        tree = tree | {"filter": _migrate_filter_from_1(tree["filter"])}
    return _rename_keys(
        tree,
        count="frame_multiplicity",
        noise="noise_variances",
        scaled="scaled_parameters",
        usual_norm="mean_gradient_norm",
    )


def _migrate_filter_from_1(tree: Tree) -> Tree:
    return {
        "block_sizes": tree["sizes"],
        "pending_decay": tree["owed"],
        "buffered_row_count": tree["held"],
        "blocks": {
            index: _rename_keys(
                block,
                square="packed_information",
                diagonal="information_diagonal",
                fresh="is_factorized",
            )
            for index, block in tree["blocks"].items()
        },
    }


def _migrate_covariance_from_1(tree: Tree) -> Tree:
    trainer = _migrate_trainer_from_1(tree["trainer"])
    return tree | {"trainer": trainer | {"frames": None}}


# A resumed run continues with these, where the defaults now differ.
_HYPERPARAMETERS_OF_1 = {
    "update.max_loss_ratio": 3.0,
    "update.max_nonlinearity": 1e30,
    "update.max_correction_count": 0,
}


def _migrate_checkpoint_from_1(tree: Tree) -> Tree:
    initial_model, run = tree["start"], tree["run"]
    # Only a trained model has a guard, so this one was given as `--init`.
    has_init = initial_model["guard"] is not None
    record = initial_model["record"] | {"hyperparameters": _HYPERPARAMETERS_OF_1}
    return {
        "given_settings": tree["given"],
        "resolved_settings": tree["chosen"],
        "data_digests": tree["digests"],
        "init_checksum": compute_checksum(initial_model["weights"])
        if has_init
        else None,
        "initial_model": _migrate_model_from_1(initial_model) | {"record": record},
        "block_sizes": tree["block_sizes"],
        "is_fine_tuning": tree["tuning"],
        "earlier_frames": None,
        "split": None,  # planning reproduces the random split of version 1
        "world_size": tree["ranks"],
        "run": {
            "progress": _rename_keys(
                run["position"],
                offset="frame_offset",
                updates="update_count",
                seen="fractional_epoch",
                progress="completed_fraction",
            ),
            "parameters": run["weights"],
            "trainer": _migrate_trainer_from_1(run["trainer"]),
            "history": run["history"],
            "best_model": _migrate_model_from_1(run["best"]),
            "best_score": run["best_score"],
        },
    }


# By the version that a migration starts from, then by file type.
MIGRATIONS: dict[int, dict[str, Callable[[Tree], Tree]]] = {
    1: {
        "model": _migrate_model_from_1,
        "covariance": _migrate_covariance_from_1,
        "checkpoint": _migrate_checkpoint_from_1,
    },
}
