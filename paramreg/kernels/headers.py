"""Reading the addresses, dtypes and strides of many tensors in one compiled loop.

For small tensors, reading these attributes from Python costs more than the update itself. DLPack's
C exchange interface gives the same answers without creating Python objects.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

ADDRESS, DTYPE, LAYOUT = range(3)
_DLPACK_MAJOR_VERSION = 1
_EXPORT_ENTRY = 5  # the index of DLPackExchangeAPI.dltensor_from_py_object_no_sync


def read_headers(tensors: list[Any]) -> np.ndarray | None:
    """Return the ``ADDRESS``, ``DTYPE`` and ``LAYOUT`` of each tensor, or zeros for a None.

    The layout is a 64-bit hash of the device, shape and strides. Returns None if some tensor has
    no memory of its own, or if torch lacks the interface.
    """
    reader = _reader()
    if reader is None:
        return None
    read, *functions = reader
    headers, spare = np.zeros((len(tensors), 3), np.int64), np.zeros(6, np.int64)
    addresses = [id(tensors), id(None), headers.ctypes.data, spare.ctypes.data]
    arguments = np.array([*functions, *addresses], np.int64)
    try:
        read(arguments.ctypes.data, len(tensors))
    except (RuntimeError, BufferError, TypeError, ValueError):  # a sparse or wrapped tensor
        return None
    return headers


@functools.cache
def _reader() -> tuple[Callable[[int, int], None], int, int] | None:
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if capsule is None or sys.implementation.name != "cpython" or sys.byteorder != "little":
        return None
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    table = (ctypes.c_int64 * (_EXPORT_ENTRY + 1)).from_address(address)
    if table[0] & 0xFFFFFFFF != _DLPACK_MAJOR_VERSION or not table[_EXPORT_ENTRY]:
        return None
    from paramreg.kernels.cpu import compiler, export  # numba loads slowly

    kernel = compiler.compile_function(export.export_each)
    # PYFUNCTYPE holds the GIL during the call, and raises any exception that the export has set.
    read: Any = ctypes.PYFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(kernel.address)
    read.kernel = kernel
    get_item = ctypes.cast(ctypes.pythonapi.PyList_GetItem, ctypes.c_void_p).value
    return read, table[_EXPORT_ENTRY], get_item or 0
