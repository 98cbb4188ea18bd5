"""Options for reading data: what a file may not state about itself."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from nnff.options import Options, declare_option


def _join_with_commas(value: Any) -> Any:
    is_list = isinstance(value, list | tuple) and all(isinstance(v, str) for v in value)
    return ",".join(value) if is_list else value


CommaSeparated = Annotated[str, BeforeValidator(_join_with_commas)]


class ReadOptions(Options):
    """Keys match in any letter case. The key `none` leaves that label out."""

    energy_key: str | None = declare_option(
        None, "name of the energy label, or none", metavar="KEY"
    )
    forces_key: str | None = declare_option(
        None, "name of the forces label, or none", metavar="KEY"
    )
    stress_key: str | None = declare_option(
        None, "name of the stress label (eV/Å³), or none", metavar="KEY"
    )
    virial_key: str | None = declare_option(
        None, "name of the virial label (eV), or none", metavar="KEY"
    )
    format: str | None = declare_option(
        None, "format of the files, instead of detecting it", metavar="NAME"
    )
    elements: CommaSeparated | None = declare_option(
        None, "elements of types 0, 1, ... in files that name none", metavar="O,H"
    )
    units: CommaSeparated | None = declare_option(
        None, "energy and length in files that state none", metavar="hartree,bohr"
    )
