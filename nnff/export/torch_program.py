"""A `torch.export` program that runs a model without nnff."""

import json
from warnings import catch_warnings, filterwarnings

import torch
from torch import Tensor

from nnff.graph.atom_graph import AtomGraph
from nnff.model import Model, resolve_model
from nnff.storage.files import PathLike, write_atomically

USAGE = (
    "torch.export.load(path).module()(numbers, centers, neighbors, vectors) gives a "
    "dict of energy (eV), energies (atoms), forces (atoms, 3; eV/Å) and virial (6; eV, "
    "Voigt order, minus stress times volume). numbers (atoms) are atomic numbers. "
    "centers and neighbors (pairs) are int64 and list every ordered pair within the "
    "cutoff. vectors (pairs, 3; float64, Å) run from center to neighbor. An unknown "
    "element gives NaN."
)


class _ExportedPotential(torch.nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        parameters = torch.tensor(model.parameters, dtype=torch.float64)
        self._potential = model.architecture.create_potential(
            parameters, model.guard, backend_name="torch"
        )
        self._atomic_numbers = torch.tensor(model.architecture.atomic_numbers)

    def forward(
        self, numbers: Tensor, centers: Tensor, neighbors: Tensor, vectors: Tensor
    ) -> dict[str, Tensor]:
        matches = numbers[:, None] == self._atomic_numbers
        species = matches.long().argmax(dim=1)
        centers, order = centers.sort()
        element_indices: list[slice | Tensor] = [slice(None)]
        if len(self._atomic_numbers) > 1:
            element_indices = [
                (species == element).nonzero()[:, 0]
                for element in range(len(self._atomic_numbers))
            ]
        graph = AtomGraph(
            center_species=species,
            element_indices=element_indices,
            pair_offsets=torch.searchsorted(
                centers, torch.arange(numbers.shape[0] + 1)
            ),
            neighbor_indices=neighbors[order],
            pair_vectors=vectors[order],
            atom_species=species,
        )
        terms = self._potential.compute_site_terms(graph)
        forces, strain_derivatives = self._potential.backend.scatter_forces(
            graph, terms.pair_gradients
        )
        results = {
            "energy": terms.energies.sum(),
            "energies": terms.energies,
            "forces": forces,
            "virial": -strain_derivatives.sum(dim=0),
        }
        is_known = matches.any(dim=1).all()
        return {
            name: value.where(is_known, torch.nan) for name, value in results.items()
        }


def export_torch(model: Model | PathLike, path: PathLike) -> None:
    """Write a program for any number of atoms. `nnff.json` in it has the cutoff."""
    model = resolve_model(model)
    numbers = torch.tensor(model.architecture.atomic_numbers).repeat(3)
    centers = torch.arange(2 * len(numbers) + 1) % len(numbers)
    vectors = torch.ones(len(centers), 3, dtype=torch.float64)
    atom_count, pair_count = (
        torch.export.Dim(name, min=0) for name in ("atoms", "pairs")
    )
    program = torch.export.export(
        _ExportedPotential(model),
        (numbers, centers, centers.flip(0), vectors),
        dynamic_shapes=({0: atom_count}, *[{0: pair_count}] * 3),
    )
    for node in program.graph.nodes:  # these hold paths on the exporting machine
        node.meta.pop("stack_trace", None)
    metadata = {"cutoff": model.cutoff, "elements": model.elements, "usage": USAGE}
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("wb") as file,
        catch_warnings(),
    ):
        # The layers are views of one vector, which matters only off the CPU.
        filterwarnings("ignore", "No complete tensor found")
        torch.export.save(
            program, file, extra_files={"nnff.json": json.dumps(metadata)}
        )
