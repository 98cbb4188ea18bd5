"""The text of `nnff inspect DATA`."""

from dataclasses import astuple

from nnff.cli.formatting import escape_text, format_table
from nnff.data.summary import DISTANCE_CUTOFF, Finding, Summary

MAX_SHOWN_ITEMS = 10
_QUANTITY_TITLES = {
    "atoms": "atoms",
    "volume": "volume (Å³/atom)",
    "energy": "energy (eV/atom)",
    "force_rms": "force RMS (eV/Å)",
    "stress": "largest stress (eV/Å³)",
}


def format_dataset_summary(summary: Summary) -> str:
    lines = [
        f"{summary.frames:,} frames ({summary.periodic_frames:,} periodic), "
        f"{summary.atoms:,} atoms",
        f"Atoms by element: {_format_counts(summary.atoms_by_element)}",
        f"Frames by label: {_format_counts(summary.coverage)}",
    ]
    if summary.config_types:
        counts = _format_counts(summary.config_types, MAX_SHOWN_ITEMS)
        lines.append(f"Frames by config_type: {counts}")
    lines += summary.notes

    rows = [
        [_QUANTITY_TITLES[name], *(f"{value:.5g}" for value in astuple(distribution))]
        for name, distribution in summary.spreads.items()
    ]
    table = format_table(rows, ["Spread over frames", "min", "median", "max", "std"])
    lines += ["", *table.splitlines()]
    lines += ["", f"Shortest distances (within {DISTANCE_CUTOFF:g} Å)"]
    lines += [
        f"  {elements:6}{pair.distance:7.3f} Å  {pair.source_location}"
        for elements, pair in summary.shortest_distances.items()
    ] or ["  none"]
    lines += _list_findings("Duplicates", summary.duplicate_frames, summary.duplicates)
    lines += _list_findings("Suspect frames", summary.suspect_frames, summary.suspects)
    return "\n".join(map(escape_text, lines))


def _format_counts(counts: dict[str, int], max_items: int | None = None) -> str:
    shown = [f"{name} {count:,}" for name, count in counts.items()][:max_items]
    hidden_count = len(counts) - len(shown)
    return ", ".join(shown) + (f" and {hidden_count:,} more" if hidden_count else "")


def _list_findings(title: str, count: int, findings: list[Finding]) -> list[str]:
    lines = ["", f"{title}: {count or 'none'}"]
    for finding in findings[:MAX_SHOWN_ITEMS]:
        lines.append(f"  {finding.source_location}: {finding.reason}")
    if count > MAX_SHOWN_ITEMS:
        lines.append(f"  and {count - MAX_SHOWN_ITEMS:,} more")
    return lines
