"""nnff's own HDF5 store, where its frames must be changed rather than used in place."""

from collections.abc import Iterator

from nnff.data.frames import Frame
from nnff.data.readers.interface import FormatReader
from nnff.data.source import Source
from nnff.data.store import FILE_TYPE, Store
from nnff.storage.container import get_file_type

HDF5_MAGIC = b"\x89HDF"


def read_store(source: Source) -> Iterator[Frame]:
    store = Store.open(source.path)
    return (store[index] for index in range(len(store)))


READER = FormatReader(
    "nnff",
    lambda header: (
        header.magic.startswith(HDF5_MAGIC) and get_file_type(header.path) == FILE_TYPE
    ),
    read_store,
)
