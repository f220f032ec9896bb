"""Running the CPU's kernels on dense weights that lie on a device."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch
from torch import Tensor

from paramreg.kernels.backends import MakeLauncher
from paramreg.kernels.kernel import GRAD, Kernel
from paramreg.kernels.launcher import Launcher, Operands, StepInputs
from paramreg.kernels.stages import Stages
from paramreg.kernels.storage import PARAM_PLACE
from paramreg.optim.offload.chunks import Piece, buffer_levels, split_into_chunks
from paramreg.optim.offload.staging import BUFFERS, PinnedBuffer, Staging


class _Chunk(NamedTuple):
    """Pieces that travel together, with a CPU launcher that is bound to their pinned copies."""

    pieces: list[Piece]
    members: np.ndarray
    buffer: PinnedBuffer
    launcher: Launcher
    device_weights: list[Tensor]
    pinned_weights: list[Tensor]
    pinned_grads: list[Tensor]


class StreamingLauncher(Launcher):
    """Updates dense tensors a chunk at a time, while other chunks travel in both directions.

    The gradients are contiguous host tensors, unless ``streams_gradients`` is set. Then they lie on
    the device, and travel with the weights.
    """

    def __init__(
        self,
        stages: Stages,
        operands: Sequence[Operands],
        grad_dtype: torch.dtype,
        *,
        make_launcher: MakeLauncher,
        staging: Staging,
        streams_gradients: bool,
    ) -> None:
        super().__init__(stages, operands, grad_dtype)
        self._make_launcher, self._staging = make_launcher, staging
        self.streams_gradients = streams_gradients
        grad_itemsize = grad_dtype.itemsize * streams_gradients
        self._pieces = split_into_chunks(stages, operands, grad_itemsize, staging.chunk_bytes)
        staging.reserve(max(pieces[-1].end for pieces in self._pieces))
        self._bind()

    def _bind(self) -> None:
        self._buffers = self._staging.buffers
        self._chunks = [
            self._chunk(pieces, self._buffers[number % BUFFERS])
            for number, pieces in enumerate(self._pieces)
        ]

    def _chunk(self, pieces: list[Piece], buffer: PinnedBuffer) -> _Chunk:
        levels = buffer_levels(self.stages)
        operands, on_device, weights, grads = [], [], [], []
        for piece in pieces:
            whole = self.operands[piece.member]
            on_device.append(part := piece.of(whole.param, whole))
            weights.append(
                buffer.view(piece.weight_offset, piece.elements, part.dtype).view(part.shape)
            )
            operands.append(piece.operands(whole, weights[-1], levels))
            if self.streams_gradients:
                grad = buffer.view(piece.grad_offset, piece.elements, self.grad_dtype)
                grads.append(grad.view(part.shape))
        launcher = self._make_launcher(self.stages, operands, self.grad_dtype)
        members = np.array([piece.member for piece in pieces])
        return _Chunk(pieces, members, buffer, launcher, on_device, weights, grads)

    def take_gradients(self, grads: Sequence[Any]) -> None:
        # A gradient is cut into pieces by reshaping it, which must not copy it for each piece.
        pairs = zip(grads, self.operands, strict=True)
        super().take_gradients(
            [g.contiguous() if g is not None and o.param.is_contiguous() else g for g, o in pairs]
        )
        if self._buffers is not self._staging.buffers:
            self._bind()

    def run(self, kernel: Kernel, inputs: StepInputs) -> None:
        self.run_in_turn([kernel], inputs)

    def run_in_turn(self, kernels: Sequence[Kernel], inputs: StepInputs) -> None:
        working = self.working_on(inputs)
        for total in (total for kernel in kernels for total in kernel.totals):
            inputs.totals.numpy()[working, total.position] = -math.inf if total.op == "max" else 0
        read = {buffer.place for kernel in kernels for buffer in kernel.buffers}
        writes_weights = any(b.place == PARAM_PLACE for kernel in kernels for b in kernel.stores)
        chunks = [chunk for chunk in self._chunks if working[chunk.members].any()]
        try:
            fetched = None
            for chunk, following in zip(chunks, [*chunks[1:], None], strict=False):
                if fetched is not chunk:
                    self._fetch(chunk, working, read)
                # Where chunks without gradients are left out, neighbors may share a buffer.
                if following is not None and following.buffer is not chunk.buffer:
                    self._fetch(fetched := following, working, read)
                chunk.buffer.wait()
                self._compute(chunk, working, kernels, inputs)
                if writes_weights:
                    self._send(chunk, working)
        finally:
            self._staging.finish_sending()

    def _fetch(self, chunk: _Chunk, working: np.ndarray, places: set[int]) -> None:
        chunk.buffer.wait()
        with self._staging.filling(chunk.buffer):
            for i in np.flatnonzero(working[chunk.members]):
                if PARAM_PLACE in places:
                    chunk.pinned_weights[i].copy_(chunk.device_weights[i], non_blocking=True)
                if GRAD.place in places and self.streams_gradients:
                    chunk.pinned_grads[i].copy_(self._grad_of(chunk.pieces[i]), non_blocking=True)

    def _send(self, chunk: _Chunk, working: np.ndarray) -> None:
        with self._staging.sending(chunk.buffer):
            for i in np.flatnonzero(working[chunk.members]):
                chunk.device_weights[i].copy_(chunk.pinned_weights[i], non_blocking=True)

    def _grad_of(self, piece: Piece) -> Tensor:
        return piece.of(self.grads[piece.member], self.operands[piece.member])

    def _compute(
        self, chunk: _Chunk, working: np.ndarray, kernels: Sequence[Kernel], inputs: StepInputs
    ) -> None:
        members, works = chunk.members, working[chunk.members]
        grads: list[Any] = [None] * len(members)
        for i in np.flatnonzero(works):
            streamed = self.streams_gradients
            grads[i] = chunk.pinned_grads[i] if streamed else self._grad_of(chunk.pieces[i])
        totals = inputs.totals.numpy()
        own = attrs.evolve(
            inputs,
            scalar_rows=inputs.scalar_rows[members],
            tensor_ints={name: values[members] for name, values in inputs.tensor_ints.items()},
            totals=torch.from_numpy(totals[members]),
            temporaries={p: [each[i] for i in members] for p, each in inputs.temporaries.items()},
            chosen=None,
        )
        chunk.launcher.take_gradients(grads)
        try:
            chunk.launcher.run_in_turn(kernels, own)
        finally:
            chunk.launcher.release_gradients()
        for total in (total for kernel in kernels for total in kernel.totals):
            combine: Any = np.maximum if total.op == "max" else np.add
            found = own.totals.numpy()[works, total.position]
            with np.errstate(all="ignore"):
                combine.at(totals[:, total.position], members[works], found)
