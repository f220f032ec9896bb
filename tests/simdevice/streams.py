"""Streams, events and pinned memory for the simulated device, which expose a missing wait.

Operations run at once, but each stream has a vector clock that says which work it has waited for.
These mistakes, which a GPU punishes only now and then, always show here:

- The host reads a non-blocking copy before waiting. The copy lands only at the wait, and until
  then its destination is filled with NaN.
- The host writes to a pinned buffer that a copy may still be using.
- Two streams use the same device memory, one of them writing, and neither waited for the other.
- Device memory is freed while another stream may still use it, without ``record_stream``.
"""

import collections
import threading
from typing import NamedTuple

import torch

POISON = 0xFF  # NaN in every float format

counts = collections.Counter()
faults = []  # finalizers cannot raise, so the fixture checks this list after each test
_local = threading.local()
_host_clock = collections.Counter()  # the work that the host has waited for
_transfers = []


def fail(message):
    faults.append(message)
    raise RuntimeError(message)


class Stream:
    def __init__(self, device=None, priority=0):
        self.clock, self._outer = collections.Counter(), []

    def tick(self):
        """Enqueue one piece of work, and return its number."""
        self.clock |= _host_clock
        self.clock[self] += 1
        return self.clock[self]

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        self.clock |= event.clock

    def wait_stream(self, stream):
        self.clock |= stream.clock

    def synchronize(self):
        wait_for(self.clock)

    def __enter__(self):
        self._outer.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *_):
        set_stream(self._outer.pop())


class Event:
    def __init__(self, device=None, **options):
        self.clock = collections.Counter()

    def record(self, stream=None):
        self.clock = (stream or current_stream()).clock.copy()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        return self.clock <= _host_clock

    def synchronize(self):
        wait_for(self.clock)


DEFAULT_STREAM = Stream()
_streams = {DEFAULT_STREAM}


def current_stream(device=None):
    return getattr(_local, "stream", DEFAULT_STREAM)


def set_stream(stream):
    _streams.add(stream)
    _local.stream = stream


def synchronize(device=None):
    clock = collections.Counter()
    for stream in _streams:
        clock |= stream.clock
    wait_for(clock)


def wait_for(clock):
    """The host waits for some work, and the copies among that work land."""
    global _host_clock
    counts["waits"] += 1
    _host_clock |= clock
    done = [each for each in _transfers if each.tick <= _host_clock[each.stream]]
    _transfers[:] = [each for each in _transfers if each.tick > _host_clock[each.stream]]
    for transfer in done:
        transfer.check_untouched()
    for transfer in done:
        if transfer.result is not None:
            transfer.host.copy_(transfer.result)


def bytes_of(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


class Transfer(NamedTuple):
    """A copy that uses pinned memory. ``result`` is what a copy to the host will deliver."""

    stream: Stream
    tick: int
    host: torch.Tensor
    expected: torch.Tensor
    result: torch.Tensor | None

    def check_untouched(self):
        if not torch.equal(bytes_of(self.host), self.expected):
            fail("A pinned buffer was written to while a copy was using it.")


def start_transfer(host, result=None):
    stream = current_stream()
    if result is not None:
        poison = torch.full((host.element_size(),), POISON, dtype=torch.uint8).view(host.dtype)
        host.copy_(poison[0])
    _transfers.append(Transfer(stream, stream.clock[stream], host.data, bytes_of(host), result))


class Uses:
    """The latest reads and writes of one device storage, by stream and range of bytes."""

    def __init__(self):
        self.owner, self.recorded, self.latest = current_stream(), set(), {}

    def add(self, tensor, writes):
        stream, size = current_stream(), tensor.element_size()
        start = tensor.storage_offset() * size
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        stop = start + (last + 1) * size
        if len(_streams) > 1:
            for (other, low, high, wrote), tick in self.latest.items():
                if (writes or wrote) and low < stop and start < high and tick > stream.clock[other]:
                    fail("A stream used memory without waiting for another stream that uses it.")
        self.latest[stream, start, stop, writes] = stream.clock[stream]

    def check_freeing(self):
        """The allocator would hand this memory to the next work on the stream that made it."""
        for (stream, *_), tick in self.latest.items():
            waited = max(self.owner.clock[stream], _host_clock[stream])
            if tick > waited and stream not in self.recorded:
                faults.append("Memory was freed while another stream was still using it.")
