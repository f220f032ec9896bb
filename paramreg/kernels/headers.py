"""Reading where many tensors are and how they are laid out, in one compiled loop.

Asking each tensor from Python costs more than updating it when tensors are small. DLPack's C
exchange interface answers the same questions without making a Python object.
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
_EXPORT_ENTRY = 5  # DLPackExchangeAPI.dltensor_from_py_object_no_sync, in words


def read_headers(tensors: list[Any]) -> np.ndarray | None:
    """A row of ``ADDRESS``, ``DTYPE`` and ``LAYOUT`` for each tensor, and of zeros for each None.

    The layout is a 64-bit hash of the device, shape and strides. Returns None if some tensor has
    no plain memory, or if torch lacks the interface.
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
    # This kind of call keeps the interpreter's lock, and raises an error that the export has set.
    read: Any = ctypes.PYFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(kernel.address)
    read.kernel = kernel
    get_item = ctypes.cast(ctypes.pythonapi.PyList_GetItem, ctypes.c_void_p).value
    return read, table[_EXPORT_ENTRY], get_item or 0
