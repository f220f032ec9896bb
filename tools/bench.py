#!/usr/bin/env python3
"""Time paramreg and its peers in turn, in one run, and print the ratios. Use a quiet machine."""

import argparse
import importlib
from pathlib import Path

import torch
from benchmarks import against, peers
from llvmlite.binding import get_host_cpu_name

ANY_DEVICE = ("dense", "rules", "memory", "sparse", "training_step", "offload")
CPU_ONLY = (
    *("formats", "footprint", "startup", "text", "streams"),
    *("ranks", "sharding", "sharded_step", "finetune", "data_files", "gpu_instructions"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = ANY_DEVICE + CPU_ONLY
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(known)}")
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--install-peers", action="store_true", help="fetch the other libraries")
    parser.add_argument(
        "--against",
        type=Path,
        metavar="PATH",
        help=f"compare with another checkout, in the parts {', '.join(against.PARTS)}",
    )
    arguments = parser.parse_args()
    device, other = arguments.device, arguments.against
    available = known if device.type == "cpu" else ANY_DEVICE
    if other:
        available = tuple(against.PARTS)
        if not (other / "paramreg" / "__init__.py").is_file():
            parser.error(f"{other} is not a checkout of paramreg")
        if device.type != "cpu":
            parser.error("--against runs only on the CPU")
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
    if other:
        against.main(other, arguments.parts or list(available))
        return
    for part in arguments.parts or available:
        print(f"\n== {part}", flush=True)
        run = importlib.import_module(f"benchmarks.{part}").main
        run(*([device] if part in ANY_DEVICE else []))


if __name__ == "__main__":
    main()
