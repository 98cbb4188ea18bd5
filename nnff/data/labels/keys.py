"""What the name of a key says about its value."""

import re
from functools import lru_cache
from typing import NamedTuple

_QUANTITY_WORDS = {
    **dict.fromkeys(
        ("energy", "totenergy", "totalenergy", "potentialenergy", "freeenergy"),
        "energy",
    ),
    **dict.fromkeys(("force", "forces"), "forces"),
    **dict.fromkeys(("stress", "stresses"), "stress"),
    **dict.fromkeys(("virial", "virials"), "virial"),
}
# These name a label only in a frame that has none under its usual name.
_ABBREVIATIONS = ("e", "etot", "e_tot", "epot", "e_pot", "pe", "poteng", "toten")
_GRADIENT_WORDS = ("gradient", "gradients", "grad", "grads")
_NEGATION_WORDS = ("neg", "negative", "minus")
# Words that make a name a term, a setting or a statistic instead of a label.
_NON_LABEL_WORD = re.compile(
    r"kinetic|kin|fermi|band|bandgap|homo|lumo|zpe|zero|cohesive|formation|binding"
    r"|atomi[sz]ation|interaction|adsorption|activation|excitation|ioni[sz]ation"
    r"|relative|local|atom|at|pa|per|xc|exchange|correlation|entropy|correction"
    r"|weights?|sigma|std|var|variance|uncertainty|err|error|mae|rmse|diff|change|drift"
    r"|max|min|mean|norm|units?|has|mask|hull|shift|offset|scale|field|density|constants?"
    r"|cut|cutoff|ecut|encut|tol|tolerance|thr|threshold|conv|convergence|converged"
    r"|criterion|smearing|window|wave|surface|barrier|reaction|solvation|mixing"
    r"|dispersion|ewald|derivative|mag|magnetic"
)
_UNIT_SUFFIX = re.compile(
    r"[(\[](?P<bracketed>.+)[)\]]$"
    r"|[_\-. ](?:in[_ ])?(?P<plain>(?-i:au|AU)|a\.u\."
    r"|(?:m?ev|ha|eh|hartrees?|ryd?|rydberg|(?:kcal|kj)(?:permol|mol)?|[gm]pa|k?bar|kb)"
    r"(?:[_/ ](?:per|mol|a|aa|ang|angstrom|bohr|a0|(?-i:au)|nm)\^?3?)*)(?=$|[_\-. ])",
    re.I,
)


class LabelKey(NamedTuple):
    """`REF_free_energy_Ha` is a free energy of the family "ref", in hartree."""

    quantity: str
    family: str = ""  # the words that tell one set of labels from another
    is_free_energy: bool = False
    is_gradient: bool = False  # the negative of the forces
    is_abbreviation: bool = False
    unit: str | None = None


@lru_cache(maxsize=1024)
def parse_label_key(name: str) -> LabelKey | None:
    """Return None for a name that is not that of a label."""
    unit = None
    suffix = _UNIT_SUFFIX.search(name) if len(name) < 100 else None
    # A unit follows the quantity: `dft_hartree_energy` is a term of the energy.
    if suffix and not re.search(
        "energy|force|stress|virial", name[suffix.end() :], re.I
    ):
        unit = suffix["bracketed"] or re.sub(r"[_ ](per[_ ])?", "/", suffix["plain"])
        name = name[: suffix.start()].rstrip("_ ") + name[suffix.end() :]
    name = name.lower()
    if name in _ABBREVIATIONS:
        return LabelKey("energy", name, is_abbreviation=True, unit=unit)

    words = re.split(r"[_\-. ]", name)
    is_gradient = any(word in _GRADIENT_WORDS for word in words)
    quantities = [_QUANTITY_WORDS[word] for word in words if word in _QUANTITY_WORDS]
    if is_gradient and quantities in ([], ["energy"]):
        quantities = ["forces"]
    others = [w for w in words if w not in _QUANTITY_WORDS and w not in _GRADIENT_WORDS]
    has_opposite_sign = is_gradient != any(word in _NEGATION_WORDS for word in others)
    if len(quantities) != 1 or any(map(_NON_LABEL_WORD.fullmatch, others)):
        return None
    if "atomic" in others and quantities != ["forces"]:
        return None
    return LabelKey(
        quantities[0],
        family="_".join(word for word in others if word != "free"),
        is_free_energy="free" in others or "freeenergy" in words,
        is_gradient=has_opposite_sign and quantities == ["forces"],
        is_abbreviation=is_gradient,
        unit=unit,
    )


def could_name_forces(name: str) -> bool:
    """Whether an (atom_count, 3) array of this name may hold the forces."""
    known_vectors = r"pos|momenta|vel|magmom|dipole|spin|mask|disp|coord|std|image|^v$"
    return not re.search(known_vectors, name, re.I)


def could_name_energy(name: str) -> bool:
    """Whether a negative number of this name may be the energy under another name."""
    words = re.split(r"[_\-. ]", name.lower())
    is_energy_like = re.search(
        r"^[eu]0?$|^[eu]0?[_-]|[_-]e$|^ene?r?g?$|energ|^e(dft|scf|ref)$", name, re.I
    )
    return bool(is_energy_like) and not any(map(_NON_LABEL_WORD.fullmatch, words))
