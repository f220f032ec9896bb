"""The compiled loop of ``kernels.headers``, which asks torch to describe each tensor of a list."""

from paramreg.kernels.cpu.primitives import call_c, int64_at, prefetch

_AHEAD = 8
_OBJECT_HEAD = object.__basicsize__


def export_each(arguments: int, count: int) -> None:
    """Fill a row of (address, dtype, layout) for each tensor. Stop at the first that fails."""
    given = int64_at(arguments)
    export, get_item, tensors, none = given[0], given[1], given[2], given[3]
    # A DLTensor, as int64 values: data, device, ndim and dtype, shape, strides, byte offset.
    headers, exported = int64_at(given[4]), int64_at(given[5])
    for i in range(count):
        prefetch(call_c(get_item, tensors, min(i + 2 * _AHEAD, count - 1)))
        upcoming = call_c(get_item, tensors, min(i + _AHEAD, count - 1))
        # The first field should point to the C++ object. If not, the prefetch is harmless.
        if upcoming != none:
            for line in range(0, 256, 64):
                prefetch(int64_at(upcoming + _OBJECT_HEAD)[0] + line)
        tensor = call_c(get_item, tensors, i)
        if tensor == none:
            continue
        if call_c(export, tensor, given[5]) & 0xFFFFFFFF:
            return
        shape, strides, layout = int64_at(exported[3]), int64_at(exported[4]), exported[1]
        for dim in range(exported[2] & 0xFFFFFFFF):
            for number in shape[dim], strides[dim] * (shape[dim] > 1):
                layout = (layout ^ (layout >> 29) ^ number) * 0x2545F4914F6CDD1D + 1
        headers[3 * i] = exported[0] + exported[5]
        headers[3 * i + 1] = exported[2] >> 32
        headers[3 * i + 2] = layout
