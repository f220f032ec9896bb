"""The host's part of an offloaded step beside DeepSpeed's, and on a GPU the overlap of its copies.

The host's part begins with bfloat16 gradients in host memory, and ends with new bfloat16 weights in
host memory. Copies to and from the device are left out on both sides.
"""

import contextlib
import math
import os
from collections.abc import Callable
from unittest import mock

import torch

import paramreg as pr
from benchmarks import peers
from benchmarks.cpu_as_device import cpu_as_device
from benchmarks.dense import SETS, Step, parameters
from benchmarks.timing import median_ms, report
from paramreg.optim.offload.streaming import StreamingLauncher

_FORMATS = {
    "float32 master, 32 bits": ({}, None),
    "extra16, 16 bits": ({"master": "extra16", "state_bits": 16}, 2.0),
    "extra8, 8 bits": ({"master": "extra8", "state_bits": 8}, 1.2),
}


def offloaded(device: torch.device, storage: dict) -> Step:
    """Return a step whose gradients are on the host, where ``optimizer.backward`` leaves them."""
    params = parameters(SETS["large"], device, torch.bfloat16)
    optimizer = pr.RegistryOptimizer(params, pr.AdamW(offload=True, **storage))
    optimizer.backward(sum(param.sum() for param in params) * 0)
    offloading = optimizer._stepper.offloading
    gradients = [offloading.host_gradient(entry) for entry in optimizer._entries]

    def step() -> None:
        for gradient in gradients:
            gradient.is_pending = True
        optimizer.step()

    step()  # this fills the buffers with real weights
    return step


def without(step: Step, *methods: str) -> Step:
    """Return the step with some of the streaming launcher's methods left out."""

    def run() -> None:
        with mock.patch.multiple(StreamingLauncher, **dict.fromkeys(methods, lambda *_: None)):
            step()

    return run


def deepspeed() -> Step | None:
    """Return ZeRO-Offload's work on the host: a cast, its Adam on one flat tensor, and a cast."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    adam: Callable | None = peers.optimizer_class("deepspeed.ops.adam:DeepSpeedCPUAdam")
    if adam is None:
        return None
    os.environ["PATH"] += os.pathsep + str(peers.FOLDER / "bin")  # it compiles with ninja
    (master,) = parameters([(sum(map(math.prod, SETS["large"])),)], torch.device("cpu"))
    weights, grads, optimizer = master.detach().bfloat16(), master.grad.bfloat16(), adam([master])

    @torch.no_grad()
    def step() -> None:
        master.grad.copy_(grads)
        optimizer.step()
        weights.copy_(master)

    return step


def main(device: torch.device) -> None:
    on_cpu = device.type == "cpu"
    peer = deepspeed() if on_cpu else None
    if on_cpu and peer is None:
        print(f"DeepSpeed: {peers.MISSING}")
    with cpu_as_device() if on_cpu else contextlib.nullcontext():
        for name, (storage, target) in _FORMATS.items():
            step = offloaded(device, storage)
            host_part = without(step, "_fetch", "_send")
            if peer is not None:
                times = median_ms([peer, host_part], device)
                report(f"{name} / DeepSpeedCPUAdam", *times, target=target)
            else:
                times = median_ms([host_part, without(step, "_compute"), step], device)
                print(
                    f"{name:<26}" + "kernels {:.1f}, copies {:.1f}, both {:.1f} ms".format(*times)
                )
