"""The object that `pair_style mliap unified` calls. ML-IAP fixes its public names."""

from typing import Any

from nnff.errors import InputError
from nnff.export.lammps_pair.cpp_binding import PairBinding, create_binding
from nnff.export.lammps_pair.force_driver import ForceDriver
from nnff.model import Model


class PairStyle:
    ndescriptors = nparams = 1  # unused, but ML-IAP allocates arrays of these sizes

    def __init__(self, model: Model) -> None:
        self.model = model
        self.element_types = model.elements
        self._binding: PairBinding | None = None
        self._driver: ForceDriver | None = None

    @property
    def rcutfac(self) -> float:
        """Half of ML-IAP's cutoff. LAMMPS reads it once per `pair_style` command."""
        self._binding = create_binding(self.model.cutoff)
        self._driver = None
        return self._binding.marker_cutoff / 2

    def compute_descriptors(self, data: Any) -> None:
        """Do nothing: `compute_forces`, which is called next, computes everything."""

    def compute_gradients(self, data: Any) -> None:
        """Do nothing: `compute_forces`, which is called next, computes everything."""

    def compute_forces(self, data: Any) -> None:
        if self._binding is None or not self._binding.pair_address:
            raise InputError(
                "nnff runs only under the plain pair_style mliap of a LAMMPS that is "
                "built as a shared library, such as conda-forge's. The KOKKOS variant "
                "mliap/kk is not supported: run without -sf kk."
            )
        if self._driver is None:
            self._driver = ForceDriver(self.model, self._binding)
        self._driver.compute_forces(data)
