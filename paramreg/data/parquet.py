"""Read Parquet columns into the cells that the same table would have as a CSV file."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from paramreg.data.columns import ITEM_SEPARATOR, Column, Table, find_columns
from paramreg.data.decoding import PathLike, open_bytes
from paramreg.errors import DataError, import_extra

_BUFFER = 2**16  # bytes per column; unbuffered, pyarrow reads a whole row group at once


def is_parquet(path: PathLike) -> bool:
    """Return whether the file starts with Parquet's magic bytes, regardless of its name."""
    with open_bytes(path) as file:
        start = file.read(5)
    return start.startswith(b"PAR1") and start[4:] < b" " and start[4:] not in b"\t\r\n"


def read_parquet(path: PathLike, names: Sequence[str], max_rows: int | None) -> Iterator[Table]:
    """Yield the named columns in chunks of up to ``max_rows`` rows."""
    arrow, parquet = (import_extra(name, "parquet") for name in ("pyarrow", "pyarrow.parquet"))
    try:
        with open_bytes(path) as stream:
            file = parquet.ParquetFile(stream, buffer_size=_BUFFER, pre_buffer=False)
            header = file.schema_arrow.names
            stored = {n: header[at] for n, at in find_columns(str(path), header, names).items()}
            if not file.metadata.num_rows:
                raise DataError(f"{path} has no rows.")
            wanted, done = list(set(stored.values())), 0
            if max_rows is None:
                batches = [file.read(wanted)]
            else:
                batches = file.iter_batches(max_rows, columns=wanted, use_threads=False)
            for batch in batches:
                columns = {name: _column(path, name, batch[key]) for name, key in stored.items()}
                yield Table(path, "", columns, done + 1 + np.arange(len(batch)))
                done += len(batch)
    except arrow.ArrowException as error:
        raise DataError(f"{path} is damaged or cut short ({error}). Fetch it again.") from error


def _column(path: PathLike, name: str, values: Any) -> Column:
    import pyarrow as arrow
    from pyarrow import compute, types

    kind = values.type
    values = values if hasattr(values, "chunks") else arrow.chunked_array([values])
    try:
        if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
            texts = compute.binary_join(values.cast(arrow.list_(arrow.string())), ITEM_SEPARATOR)
        else:
            texts = values.cast(arrow.large_string())
    except (arrow.ArrowNotImplementedError, arrow.ArrowInvalid) as error:
        raise DataError(
            f"{path}, column {name!r}: expected numbers, text or lists of them, got {kind}. "
            "Give each of its parts a column."
        ) from error
    if types.is_floating(kind):
        texts = compute.if_else(compute.equal(texts, "nan"), None, texts)
    encoded = texts.combine_chunks().dictionary_encode(null_encoding="encode")
    numbers = None
    if types.is_floating(kind) or types.is_integer(kind) or types.is_decimal(kind):
        # Convert through text, so that a float32 0.1 equals the 0.1 of a CSV file.
        numbers = encoded.dictionary.cast(arrow.float64()).to_numpy(zero_copy_only=False)
    elif types.is_boolean(kind):
        numbers = encoded.dictionary.cast(kind).cast(arrow.float64()).to_numpy(zero_copy_only=False)
    if numbers is not None and np.isinf(numbers).any():
        numbers = None  # the text parser then reports the infinite cell
    cells = [(cell or "").strip() for cell in encoded.dictionary.to_pylist()]
    return Column(name, cells, encoded.indices.to_numpy(), numbers)
