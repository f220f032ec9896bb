"""The buffers of one parameter, and the symbolic reads and writes of the formats that it uses."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from paramreg.formats import MasterFormat
from paramreg.formats.int32 import Int32
from paramreg.kernels.kernel import GRAD, Buffer
from paramreg.kernels.layout import StateField, compute_dtype
from paramreg.rules.expression import Expr, Per

PARAM, MASTER = " param", " master"  # no state can have these keys
PARAM_PLACE = GRAD.place + 1


class Storage:
    """Connects a parameter's formats to the buffers of its kernels.

    Args:
        dtype: The parameter's dtype.
        master: The format of its master, or None if it is not half precision.
        fields: Its state.
        non_negative: The fields that are not expected to hold negative values.
        extra: The key and the level of each further int32 buffer, as in ``ShardedView.buffers``.

    Attributes:
        compute_dtype: The dtype of the arithmetic.
        buffers: The buffer for ``PARAM``, for ``MASTER`` and for each key in ``optimizer.state``.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        master: MasterFormat | None,
        fields: Sequence[StateField],
        non_negative: Collection[StateField] = (),
        extra: Sequence[tuple[str, Per]] = (),
    ) -> None:
        self._dtype, self._master, self._non_negative = dtype.to_real(), master, non_negative
        self.compute_dtype = compute_dtype(self._dtype)
        self.buffers: dict[str, Buffer] = {}
        dtypes = master.kernel_dtypes(self._dtype) if master else [self._dtype]
        for key, each in zip((PARAM, MASTER), dtypes, strict=False):
            self._add(key, Per.ELEMENT, each)
        self._value_buffers = list(self.buffers.values())
        for field in fields:
            if field.per is not None:
                for part in field.format.parts:
                    self._add(field.key + part.suffix, part.per or field.per, part.kernel_dtype)
        for key, per in extra:
            self._add(key, per, torch.int32)

    def _add(self, key: str, per: Per, dtype: torch.dtype | None) -> None:
        place = PARAM_PLACE + len(self.buffers)
        self.buffers[key] = Buffer(place, per, dtype or self.compute_dtype)

    def read_value(self) -> Expr:
        """Return the parameter's value in full precision."""
        stored = [buffer.load() for buffer in self._value_buffers]
        return self._master.decode(stored, self._dtype) if self._master else stored[0]

    def write_value(self, value: Expr, noise: Int32) -> dict[Buffer, Expr]:
        stored = self._master.encode(value, noise, self._dtype) if self._master else [value]
        return dict(zip(self._value_buffers, stored, strict=True))

    def value_as_stored(self, value: Expr, noise: Int32) -> Expr:
        """Return what ``read_value`` will give after ``write_value``."""
        return self._master.rounded(value, noise, self._dtype) if self._master else value

    def read_state(self, field: StateField) -> Expr:
        stored = [self.buffers[key].load() for key in field.keys]
        return field.format.decode(stored, field in self._non_negative)

    def write_state(self, field: StateField, value: Expr, noise: Int32) -> dict[Buffer, Expr]:
        stored = field.format.encode(value, noise, self.compute_dtype, field in self._non_negative)
        return {self.buffers[key]: part for key, part in zip(field.keys, stored, strict=True)}

    def as_buffers(self, tensors: Mapping[str, Tensor | None]) -> dict[int, Tensor]:
        """Key the tensors by ``Buffer.place``. Buffers of integers get a view of the raw bits."""
        found = ((self.buffers[key], t) for key, t in tensors.items() if t is not None)
        return {b.place: t.view(b.dtype) if b.holds_ints and b.dtype else t for b, t in found}
