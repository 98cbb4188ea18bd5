"""Bind to LAMMPS's exported C++ symbols, where its C interface is insufficient.

ML-IAP copies each pair within its cutoff out of the neighbor list, and LAMMPS 22 Jul
2025 allocates atom_count × pair_count integers for the copy. nnff therefore gives
ML-IAP a negligible cutoff, so that it copies nothing, and reads the list itself.

LAMMPS takes the range of the list, of ghost atoms and of its analysis commands from
the virtual method `PairMLIAP::init_one`. That method is wrapped here to return the
model's cutoff. The negligible cutoff is different for each model, and identifies it:
other ML-IAP potentials in the process are not affected. `ComputeHeatFlux::init` is
wrapped too, because the C interface cannot report the style of a compute.

This assumes the Itanium C++ ABI (Linux and macOS), and one fact of layout: the first
field of every LAMMPS class is the pointer to its `LAMMPS` instance.
"""

import ctypes
import mmap
import os
from collections import defaultdict
from ctypes import CFUNCTYPE, c_double, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any

from nnff.errors import InputError

# Mangled class names, and the mangled names and parameters of their methods.
PAIR_CLASS, HEAT_FLUX_CLASS = "9LAMMPS_NS9PairMLIAP", "9LAMMPS_NS15ComputeHeatFlux"
INIT_ONE_SYMBOL = f"_ZN{PAIR_CLASS}8init_oneEii"
V_TALLY_SYMBOL = f"_ZN{PAIR_CLASS}7v_tallyEiiPdS1_"
HEAT_FLUX_INIT_SYMBOL = f"_ZN{HEAT_FLUX_CLASS}4initEv"
MAX_VTABLE_SIZE = 128  # entries; `Pair` has about 50 virtual methods
POINTER_SIZE = ctypes.sizeof(c_void_p)
# Å. A power of two, so that its multiples survive LAMMPS's square and square root.
MARKER_CUTOFF_UNIT = 2.0**-100

# double init_one(int type_i, int type_j)
InitOne = CFUNCTYPE(c_double, c_void_p, c_int, c_int)
# void init()
ComputeInit = CFUNCTYPE(None, c_void_p)
# void v_tally(int i, int j, double *gradient, double *pair_vector)
VTally = CFUNCTYPE(None, c_void_p, c_int, c_int, c_void_p, c_void_p)


@dataclass(eq=False)
class PairBinding:
    """The link between one model and the `PairMLIAP` object that runs it."""

    model_cutoff: float  # Å, reported to LAMMPS
    marker_cutoff: float  # Å, given to ML-IAP
    pair_address: int = 0  # of the `PairMLIAP`; 0 until LAMMPS initializes it
    lammps_address: int = 0
    needs_setup: bool = False  # set whenever LAMMPS initializes, as before each run
    has_heat_flux_compute: bool = False  # at the last initialization


_bindings: dict[float, PairBinding] = {}  # by marker cutoff
# By LAMMPS address, the cutoffs of the mliap styles initialized since the last model
# was loaded. These are the sub-styles of one `pair_style` command.
_initialized_cutoffs: defaultdict[int, set[float]] = defaultdict(set)


def create_binding(model_cutoff: float) -> PairBinding:
    """Return a new binding. It stays unbound in a process without `PairMLIAP`."""
    _initialized_cutoffs.clear()
    marker_cutoff = (len(_bindings) + 1) * MARKER_CUTOFF_UNIT
    _bindings[marker_cutoff] = PairBinding(model_cutoff, marker_cutoff)
    if hasattr(ctypes.CDLL(None), INIT_ONE_SYMBOL):
        _wrap_init_one()
        _wrap_heat_flux_init()
    return _bindings[marker_cutoff]


def get_sub_style_index(binding: PairBinding) -> int:
    """Return the position of a just-initialized model among a hybrid's mliap styles."""
    cutoffs = _initialized_cutoffs[binding.lammps_address]
    if not cutoffs <= _bindings.keys():
        raise InputError(
            "A hybrid pair_style cannot combine an nnff model with an mliap sub-style "
            "that is not an nnff model. Remove one of them."
        )
    return sorted(cutoffs).index(binding.marker_cutoff)


@cache
def get_virial_tally_function() -> Any:
    """Return `PairMLIAP::v_tally`, which adds to the global and per-atom virials."""
    return VTally((V_TALLY_SYMBOL, ctypes.CDLL(None)))


@cache  # runs once, and keeps the returned callback alive
def _wrap_init_one() -> Any:
    original = InitOne((INIT_ONE_SYMBOL, ctypes.CDLL(None)))

    @InitOne
    def init_one(pair_address: int, type_i: int, type_j: int) -> float:
        cutoff = original(pair_address, type_i, type_j)
        lammps_address = _get_lammps_address(pair_address)
        _initialized_cutoffs[lammps_address].add(cutoff)
        if (binding := _bindings.get(cutoff)) is None:
            return cutoff
        binding.pair_address = pair_address
        binding.lammps_address = lammps_address
        binding.needs_setup, binding.has_heat_flux_compute = True, False
        return binding.model_cutoff

    _replace_virtual_method(PAIR_CLASS, original, init_one)
    return init_one


@cache  # runs once, and keeps the returned callback alive
def _wrap_heat_flux_init() -> Any:
    original = ComputeInit((HEAT_FLUX_INIT_SYMBOL, ctypes.CDLL(None)))

    @ComputeInit
    def init_compute(compute_address: int) -> None:  # runs after `init_one`
        for binding in _bindings.values():
            if binding.lammps_address == _get_lammps_address(compute_address):
                binding.has_heat_flux_compute = True
        original(compute_address)

    _replace_virtual_method(HEAT_FLUX_CLASS, original, init_compute)
    return init_compute


def _get_lammps_address(object_address: int) -> int:
    """Read the first field of a LAMMPS object, which follows its vtable pointer."""
    return c_size_t.from_address(object_address + POINTER_SIZE).value


def _replace_virtual_method(class_name: str, original: Any, replacement: Any) -> None:
    """Find the vtable entry by its value, so that no index depends on the version."""
    process = ctypes.CDLL(None, use_errno=True)
    vtable = (c_void_p * MAX_VTABLE_SIZE).in_dll(process, f"_ZTVN{class_name}E")
    index = vtable[:].index(ctypes.cast(original, c_void_p).value)
    entry_address = ctypes.addressof(vtable) + index * POINTER_SIZE
    page = c_void_p(entry_address - entry_address % mmap.PAGESIZE)
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    if process.mprotect(page, c_size_t(mmap.PAGESIZE), protection):
        raise OSError(f"mprotect failed: {os.strerror(ctypes.get_errno())}")
    vtable[index] = ctypes.cast(replacement, c_void_p).value
