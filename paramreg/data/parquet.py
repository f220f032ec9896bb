"""Read Parquet columns into the cells that the same table would have as a CSV file."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from paramreg.data.categories import standard_notation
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
    from pyarrow import types

    kind = values.type
    chunks = getattr(values, "chunks", [values])
    try:
        if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
            texts = arrow.concat_arrays(list(map(_join_items, chunks)))
        else:
            texts = arrow.concat_arrays(list(map(_as_text, chunks)))
    except (arrow.ArrowNotImplementedError, arrow.ArrowInvalid) as error:
        raise DataError(
            f"{path}, column {name!r}: expected numbers, text or lists of them, got {kind}. "
            "Give each of its parts a column."
        ) from error
    encoded = texts.dictionary_encode(null_encoding="encode")
    numbers = None
    if types.is_floating(kind) or types.is_integer(kind) or types.is_decimal(kind):
        # Convert through text, so that a float32 0.1 equals the 0.1 of a CSV file.
        numbers = encoded.dictionary.cast(arrow.float64()).to_numpy(zero_copy_only=False)
    elif types.is_boolean(kind):
        numbers = encoded.dictionary.cast(kind).cast(arrow.float64()).to_numpy(zero_copy_only=False)
    if numbers is not None and np.isinf(numbers).any():
        numbers = None  # the text parser then reports the infinite cell
    cells = [(cell or "").strip() for cell in encoded.dictionary.to_pylist()]
    if types.is_floating(kind):  # pyarrow writes the id 10000000001.0 as 1.0000000001e+10
        cells = [standard_notation(cell) if "e" in cell else cell for cell in cells]
    return Column(name, cells, encoded.indices.to_numpy(), numbers)


def _as_text(values: Any) -> Any:
    """Convert an array to strings. NaN becomes null, and the unit of a time makes no difference."""
    import pyarrow as arrow
    from pyarrow import compute, types

    texts = values.cast(arrow.large_string())
    if types.is_floating(values.type):
        return compute.if_else(compute.equal(texts, "nan"), None, texts)
    if types.is_timestamp(values.type) or types.is_time(values.type):
        return compute.replace_substring_regex(texts, r"(\.\d*[1-9])0*|\.0+", r"\1")
    return texts


def _join_items(lists: Any) -> Any:
    """Join the items of each list into one string, leaving out the nulls."""
    import pyarrow as arrow
    from pyarrow import compute

    items, lengths = _as_text(lists.flatten()), compute.list_value_length(lists).fill_null(0)
    is_kept = items.is_valid().to_numpy(zero_copy_only=False)
    offsets = np.r_[0, is_kept.cumsum()][np.r_[0, lengths.to_numpy().cumsum()]]
    kept = arrow.LargeListArray.from_arrays(offsets.astype(np.int64), items.drop_null())
    return compute.binary_join(kept, arrow.scalar(ITEM_SEPARATOR, arrow.large_string()))
