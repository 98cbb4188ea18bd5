"""The description of a model, as data and as text."""

from typing import TYPE_CHECKING, Any

from nnff.cli.evaluation_report import format_error_table

if TYPE_CHECKING:
    from nnff.model import Model


def get_model_summary(model: "Model") -> dict[str, Any]:
    architecture, symbols = model.architecture, model.elements
    shortest_distances = {
        f"{a}-{b}": round(float(architecture.min_pair_distances[i, j]), 3)
        for i, a in enumerate(symbols)
        for j, b in enumerate(symbols)
        if i <= j and f"{a}-{b}" not in model.unseen_pairs
    }
    return {
        "model": model.kind,
        "elements": symbols,
        "cutoff": model.cutoff,
        "weights": len(model.parameters),
        "layer_sizes": architecture.layer_sizes,
        **architecture.get_shape_summary(),
        "reference_energies": dict(
            zip(symbols, architecture.reference_energies.tolist(), strict=True)
        ),
        "shortest_distances": shortest_distances,
        "unseen_pairs": model.unseen_pairs,
        "uncertainty": model.uncertainty is not None,
        **{key: value for key, value in model.record.items() if key != "history"},
    }


def format_model_summary(summary: dict[str, Any]) -> str:
    lines = [
        f"Model       {format_architecture(summary)}",
        f"Elements    {', '.join(summary['elements'])}",
        f"References  {_format_items(summary['reference_energies'], '.4f')} eV",
        f"Closest     {_format_items(summary['shortest_distances'])} Å, "
        "with repulsion below",
        *(f"Unseen      {pair}" for pair in summary["unseen_pairs"]),
        f"Uncertainty {'from the covariance' if summary['uncertainty'] else 'none'}",
        f"Settings    {_format_items(summary.get('settings', {}))}",
    ]
    if "status" in summary:
        lines.append(f"Run         {summary['status']}")
    if "training" in summary:
        lines += ["", format_final_errors(summary)]
    return "\n".join(lines)


def format_architecture(summary: dict[str, Any]) -> str:
    hidden_widths = "-".join(map(str, summary["hidden"]))
    messages = ""
    if "message_cutoff" in summary:
        messages = f"second layer within {summary['message_cutoff']:g} Å, "
    return (
        f"{summary['model']}, cutoff {summary['cutoff']:g} Å, {messages}"
        f"{summary['features']} features, hidden {hidden_widths}, "
        f"{summary['weights']:,} weights"
    )


def format_final_errors(record: dict[str, Any]) -> str:
    rows = {"training": record["training"]}
    if record["absorbed"]:
        rows["validation, while held out"] = record["last_validation"]
        rows["validation, once fitted"] = record["validation"]
    elif record["validation"]["frames"]:
        rows["validation"] = record["validation"]
    return format_error_table(rows)


def _format_items(values: dict[str, Any], format_spec: str = "") -> str:
    return ", ".join(f"{name} {value:{format_spec}}" for name, value in values.items())
