"""Download the mlearn data sets and convert them to extended XYZ.

    python datasets/download.py OUT [--elements Si Mo]

Each element gets OUT/mlearn-<element>/{train,test}.xyz.gz, in eV and Å with ASE's
stress convention, with CREDIT.md and the source's LICENSE.
"""

import argparse
import json
import sys
import tomllib
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import ase.io
import numpy as np
from ase import Atoms, units
from ase.calculators.singlepoint import SinglePointCalculator

from nnff.errors import InputError
from nnff.storage.files import write_atomically

CATALOGUE_PATH = Path(__file__).with_name("catalogue.toml")
MLEARN = tomllib.loads(CATALOGUE_PATH.read_text(encoding="utf-8"))["mlearn"]
DEFAULT_BASE_URL = (
    MLEARN["repository"].replace("github.com", "raw.githubusercontent.com")
    + f"/{MLEARN['commit']}"
)
SOURCE_SPLIT_NAMES = {
    "train": "training",
    "test": "test",
}  # output name: name in the source
KBAR = units.GPa / 10
TIMEOUT_SECONDS = 60

CREDIT_TEMPLATE = """\
# mlearn {element}

Computed and published by the authors of: {citation}.
Please cite that paper.

- Source: {repository}, commit {commit}
- Fetched from: {base_url}
- Licence: {licence}, {repository}/blob/{commit}/LICENSE
- Changes: converted from JSON to extended XYZ. Stress went from kbar, positive under
  compression, to eV/Å³ with ASE's sign and order.

{notes}
"""


def convert_stress(record: dict[str, Any]) -> np.ndarray:
    """Return a record's stress as in ASE: eV/Å³, tension positive, Voigt order.

    The source does not state its order, which varies. Frames under pure shear and
    the symmetry of slabs show which records end in xy yz xz and which in xy xz yz.
    """
    xx, yy, zz, xy, xz, yz = record["outputs"]["virial_stress"]
    element, group = record["element"], record["group"]
    if element == "Li" or (element, group) == ("Si", "Elastic"):
        xz, yz = yz, xz
    return -KBAR * np.array([xx, yy, zz, yz, xz, xy])


def convert_record(record: dict[str, Any]) -> Atoms:
    structure, outputs = record["structure"], record["outputs"]
    atoms = Atoms(
        [site["species"][0]["element"] for site in structure["sites"]],
        positions=[site["xyz"] for site in structure["sites"]],
        cell=structure["lattice"]["matrix"],
        pbc=True,
        info={"config_type": record["group"], "description": record["description"]},
    )
    atoms.calc = SinglePointCalculator(
        atoms,
        energy=outputs["energy"],
        forces=outputs["forces"],
        stress=convert_stress(record),
    )
    return atoms


def fetch_bytes(url: str) -> bytes:
    try:
        with urlopen(url, timeout=TIMEOUT_SECONDS) as response:
            return response.read()
    except (OSError, ValueError, HTTPException) as error:
        raise InputError(
            f"{url}: cannot be fetched ({error}). Check the connection, or give a "
            "copy of the repository with --base-url."
        ) from error


def fetch_frames(url: str) -> list[Atoms]:
    content = fetch_bytes(url)
    try:
        return [convert_record(record) for record in json.loads(content)]
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{url}: truncated or not an mlearn file ({type(error).__name__}: "
            f"{error}). Try again, or give another copy of the repository with "
            "--base-url."
        ) from error


def download_split(
    base_url: str, element: str, split: str, output_directory: Path
) -> None:
    url = f"{base_url}/" + MLEARN["path"].format(
        element=element, split=SOURCE_SPLIT_NAMES[split]
    )
    frames = fetch_frames(url)
    output_path = output_directory / f"{split}.xyz.gz"
    with write_atomically(output_path) as temporary_path:
        ase.io.write(temporary_path, frames, format="extxyz")
    print(f"{output_path}: {len(frames)} frames")
    if len(frames) != (expected_count := MLEARN["frames"][element][split]):
        print(
            f"warning: {url} has {len(frames)} frames, but the catalogue has "
            f"{expected_count}, so errors may not be comparable with published ones.",
            file=sys.stderr,
        )


def write_credit(base_url: str, element: str, output_directory: Path) -> None:
    credit = CREDIT_TEMPLATE.format(element=element, base_url=base_url, **MLEARN)
    with write_atomically(output_directory / "CREDIT.md") as temporary_path:
        temporary_path.write_text(credit, encoding="utf-8")
    try:
        licence = fetch_bytes(f"{base_url}/LICENSE")
    except InputError as error:
        print(f"warning: {error} CREDIT.md links to the licence.", file=sys.stderr)
    else:
        with write_atomically(output_directory / "LICENSE") as temporary_path:
            temporary_path.write_bytes(licence)


def main(argv: list[str] | None = None) -> int:
    """Download every available file; return 1 if any download failed."""
    elements = list(MLEARN["frames"])
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path, help="the output directory")
    parser.add_argument("--elements", nargs="+", choices=elements, default=elements)
    parser.add_argument(
        "--base-url",
        default=DEFAULT_BASE_URL,
        help="the repository's root (default %(default)s)",
    )
    arguments = parser.parse_args(argv)
    base_url = arguments.base_url.rstrip("/")
    exit_status = 0
    for element in arguments.elements:
        output_directory = arguments.out / f"mlearn-{element.lower()}"
        for split in SOURCE_SPLIT_NAMES:
            try:
                download_split(base_url, element, split, output_directory)
                write_credit(base_url, element, output_directory)
            except InputError as error:
                print(f"error: {error}", file=sys.stderr)
                exit_status = 1
    return exit_status


if __name__ == "__main__":
    sys.exit(main())
