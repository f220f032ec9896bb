#!/usr/bin/env python3
"""Time paramreg and its peers in turn, in one run, and print the ratios. Use a quiet machine."""

import argparse
import importlib

import torch
from benchmarks import peers
from llvmlite.binding import get_host_cpu_name

ANY_DEVICE = ("dense", "rules", "memory", "sparse", "training_step")
CPU_ONLY = (
    *("formats", "footprint", "startup", "text", "streams"),
    *("ranks", "sharding", "sharded_step", "finetune", "data_files"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = ANY_DEVICE + CPU_ONLY
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(known)}")
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--install-peers", action="store_true", help="fetch the other libraries")
    arguments = parser.parse_args()
    device = arguments.device
    available = known if device.type == "cpu" else ANY_DEVICE
    for part in set(arguments.parts) - set(available):
        parser.error(f"{part!r} is not one of {', '.join(available)}")
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    if arguments.install_peers:
        peers.install()

    hardware = f"{get_host_cpu_name()} with {torch.backends.cpu.get_cpu_capability()}"
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    print(f"torch {torch.__version__}, {hardware}, {torch.get_num_threads()} threads")
    for part in arguments.parts or available:
        print(f"\n== {part}", flush=True)
        run = importlib.import_module(f"benchmarks.{part}").main
        run(*([device] if part in ANY_DEVICE else []))


if __name__ == "__main__":
    main()
