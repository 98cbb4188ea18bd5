"""One running LAMMPS instance, through its C library interface."""

import ctypes
import math
from ctypes import CFUNCTYPE, PYFUNCTYPE, c_char_p, c_int, c_void_p, py_object
from typing import Any, NamedTuple, TypeVar

import numpy as np

from nnff.errors import InputError
from nnff.export.lammps_pair import kernels

# Constants of LAMMPS's library.h.
STYLE_ATOM, TYPE_VECTOR, TYPE_ARRAY, SIZE_COLS, ERROR_WARNING = 1, 1, 2, 5, 0

Value = TypeVar("Value")
CreateCapsule = PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)
# (instance, list_index, row_index, int *atom_index, int *count, int **neighbors)
GetNeighborRow = CFUNCTYPE(None, c_void_p, c_int, c_int, c_void_p, c_void_p, c_void_p)


class NeighborList(NamedTuple):
    """Rows of LAMMPS's full list. They include the skin, and omit excluded pairs."""

    center_indices: np.ndarray  # (center_count,) among the rank's atoms
    row_lengths: np.ndarray  # (center_count,)
    row_addresses: np.ndarray  # (center_count,) of C int arrays that LAMMPS owns

    def select_rows(self, rows: slice) -> "NeighborList":
        return NeighborList(*(array[rows] for array in self))


class LammpsLibrary:
    """Arrays are views of LAMMPS's memory, valid during one force evaluation."""

    def __init__(self, lammps_address: int) -> None:
        from lammps import lammps  # installed only in the Python of LAMMPS

        self._address = lammps_address
        create_capsule = CreateCapsule(("PyCapsule_New", ctypes.pythonapi))
        self.instance = lammps(ptr=create_capsule(lammps_address, None, None))
        self._get_neighbor_row = GetNeighborRow(
            ("lammps_neighlist_element_neighbors", self.instance.lib)
        )
        self.is_root = self.instance.extract_setting("world_rank") == 0
        self.rank_count: int = self.instance.extract_setting("world_size")
        is_parallel = self.rank_count > 1
        self._communicator = self.instance.get_mpi_comm() if is_parallel else None
        if is_parallel and self._communicator is None:
            raise InputError(
                "A run on several MPI ranks needs mpi4py. Install it in the Python of "
                "LAMMPS."
            )

    def get_atom_array(self, name: str, *shape: int) -> np.ndarray:
        """Return the first `shape[0]` rows of the per-atom property `name`."""
        return _view_as_array(self.instance.extract_atom(name), shape)

    def get_atom_ids(self, atom_count: int) -> np.ndarray:
        return self.get_atom_array("id", atom_count).astype(np.int64)

    def get_fix_array(self, fix_id: str, *shape: int) -> np.ndarray:
        """Return the first `shape[0]` rows of the per-atom data of a fix."""
        data_type = TYPE_VECTOR if len(shape) == 1 else TYPE_ARRAY
        pointer = self.instance.extract_fix(fix_id, STYLE_ATOM, data_type)
        return _view_as_array(pointer, shape)

    def get_fix_column_count(self, fix_id: str) -> int:
        return self.instance.extract_fix(fix_id, STYLE_ATOM, SIZE_COLS) or 1

    def read_neighbor_list(self, list_index: int, center_count: int) -> NeighborList:
        neighbor_list = NeighborList(
            center_indices=np.empty(center_count, np.int32),
            row_lengths=np.empty(center_count, np.int32),
            row_addresses=np.empty(center_count, np.intp),
        )
        kernels.read_neighbor_rows(
            self._get_neighbor_row, self._address, list_index, *neighbor_list
        )
        return neighbor_list

    def write_to_log(self, message: str) -> None:
        """Write a warning to the screen and the log file, once for all ranks."""
        if self.is_root:
            self.instance.error(ERROR_WARNING, f"nnff: {message}")

    def all_reduce_sum(self, local_values: np.ndarray) -> np.ndarray:
        if self._communicator is None:
            return local_values
        totals = np.empty_like(local_values)
        self._communicator.Allreduce(local_values, totals)
        return totals

    def all_to_all(
        self, rows: np.ndarray, send_counts: np.ndarray, receive_counts: np.ndarray
    ) -> np.ndarray:
        """Send consecutive `rows` to the ranks, and return the rows from each."""
        if self._communicator is None:
            return rows
        received = np.empty((receive_counts.sum(), *rows.shape[1:]), rows.dtype)
        row_size = math.prod(rows.shape[1:])
        self._communicator.Alltoallv(
            [rows.ravel(), send_counts * row_size],
            [received.ravel(), receive_counts * row_size],
        )
        return received

    def all_gather(self, local_values: list[Value]) -> list[Value]:
        """Concatenate the lists of all ranks. This is cheap when all are empty."""
        if self._communicator is None:
            return local_values
        if not self.all_reduce_sum(np.array([len(local_values)]))[0]:
            return []
        lists = self._communicator.allgather(local_values)
        return [value for values in lists for value in values]


def _view_as_array(pointer: Any, shape: tuple[int, ...]) -> np.ndarray:
    """LAMMPS stores a matrix contiguously, behind an array of row pointers."""
    if not shape[0]:  # the pointer may be null
        return np.empty(shape)
    return np.ctypeslib.as_array(pointer[0] if len(shape) == 2 else pointer, shape)
