"""Map the atom types of a LAMMPS data file to chemical elements."""

from typing import Any, NamedTuple

from ase.data import atomic_masses, atomic_numbers
from ase.io.formats import open_with_compression

from nnff.errors import InputError
from nnff.export.lammps_start import hide_input_error_tracebacks

MASS_TOLERANCE = 0.1  # u; accepts 28 for Si, and separates Ar from Ca and Co from Ni


class AtomType(NamedTuple):
    """The entries of a data file for one atom type."""

    symbol: str | None = None  # from the type label, or from a comment on the mass
    mass: float | None = None


def assign_types(
    lammps_pointer: Any, data_path: str, user_elements: str, model_elements: str
) -> None:
    """Define the LAMMPS variable `types` as each type's element; set missing masses.

    Exported scripts name this function, and pass its arguments by position.
    """
    hide_input_error_tracebacks()
    try:
        from lammps import lammps
    except ModuleNotFoundError:
        raise InputError(
            "LAMMPS has started the Python of another environment, which it found on "
            "PATH. Put the directory of lmp first on PATH."
        ) from None

    instance = lammps(ptr=lammps_pointer)
    check_units(instance.extract_global("units"))
    data_path = data_path.strip("'\"")  # `read_data` needs a name with spaces quoted
    atom_types = read_atom_types(data_path, instance.extract_global("ntypes"))
    elements = match_elements(
        atom_types,
        None if user_elements == "auto" else user_elements.replace(",", " ").split(),
        model_elements.split(),
        data_path,
    )
    for index, element in enumerate(elements):
        if atom_types[index].mass is None:
            mass = atomic_masses[atomic_numbers[element]]
            instance.command(f"mass {index + 1} {mass}")
    instance.command(f"variable types string '{' '.join(elements)}'")


def check_units(units: str) -> None:
    if units != "metal":
        raise InputError(f"The model is in eV and Å. Use units metal, not {units}.")


def read_atom_types(path: str, type_count: int) -> list[AtomType]:
    """Read the type labels and masses of a data file that LAMMPS has accepted."""
    sections: dict[str, list[str]] = {"Atom Type Labels": [], "Masses": []}
    with open_with_compression(path) as file:
        next(file)  # the title
        for line in file:
            heading = line.partition("#")[0].strip()
            if heading in sections:
                rows = (row for row in file if row.partition("#")[0].strip())
                sections[heading] = [next(rows) for _ in range(type_count)]
            elif heading == "Atoms" and sections["Masses"]:
                break
    labels = dict(row.split()[:2] for row in sections["Atom Type Labels"])
    mass_rows = {}  # by type number or label
    for row in sections["Masses"]:
        fields, _, comment = row.partition("#")
        key, mass = fields.split()
        mass_rows[key] = comment.strip(), float(mass)

    def create_atom_type(number: str) -> AtomType:
        label = labels.get(number, "")
        comment, mass = mass_rows.get(number) or mass_rows.get(label) or ("", None)
        symbols = (name for name in (label, comment) if name in atomic_numbers)
        return AtomType(next(symbols, None), mass)

    return [create_atom_type(str(number)) for number in range(1, type_count + 1)]


def match_elements(
    atom_types: list[AtomType],
    user_elements: list[str] | None,
    model_elements: list[str],
    data_path: str,
) -> list[str]:
    """Return each type's element, from `user_elements` or else from the data file.

    The order of `model_elements` is never used.
    """
    example = " ".join(model_elements)
    remedy = f'Name each type in order, as in -var elements "{example}".'
    if not user_elements and len(model_elements) == 1 and atom_types == [AtomType()]:
        user_elements = model_elements
    if user_elements is not None and len(user_elements) != len(atom_types):
        raise InputError(
            f"{data_path}: has {len(atom_types)} atom types, but -var elements names "
            f"{len(user_elements)}. {remedy}"
        )
    masses = [atom_type.mass for atom_type in atom_types]
    elements_by_mass = identify_elements_by_mass(masses, model_elements)
    elements = []
    for index, atom_type in enumerate(atom_types):
        location = f"{data_path}, atom type {index + 1}"
        file_element = atom_type.symbol or elements_by_mass[index]
        element = user_elements[index] if user_elements else file_element
        if element is None:
            raise InputError(
                f"{location}: no label or mass identifies its element. {remedy}"
            )
        if element not in model_elements:
            raise InputError(
                f"{location}: is {element}, but the model has only "
                f"{', '.join(model_elements)}. Use a model trained on that element."
            )
        is_explicit = atom_type.symbol or file_element in model_elements
        if is_explicit and element != file_element:
            raise InputError(
                f"{location}: is {file_element} in the file, but {element} in -var "
                "elements. Correct one of them."
            )
        elements.append(element)
    return elements


def identify_elements_by_mass(
    masses: list[float | None], model_elements: list[str]
) -> list[str | None]:
    """Return the only element of each mass, preferring `model_elements`, or None."""

    def identify_element(mass: float | None) -> str | None:
        # Equal masses are more often placeholders than one element twice.
        if not mass or masses.count(mass) > 1:
            return None
        matches = [
            symbol
            for symbol, number in atomic_numbers.items()
            if number and abs(atomic_masses[number] - mass) < MASS_TOLERANCE
        ]
        matches = [symbol for symbol in matches if symbol in model_elements] or matches
        return matches[0] if len(matches) == 1 else None

    return [identify_element(mass) for mass in masses]
