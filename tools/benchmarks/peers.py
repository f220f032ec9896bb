"""Other libraries' optimizers, without their dependencies. Those not installed go in a folder."""

import importlib
import importlib.util
import subprocess
import sys
import types
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / ".venv-peers"
ORACLES = Path(__file__).resolve().parents[1] / "oracles.txt"
_BENCHMARK_ONLY = (
    *("fbgemm-gpu-cpu==1.8.0", "bitsandbytes==0.50.2", "torchao==0.18.0", "deepspeed==0.19.9"),
    *("ninja", "py-cpuinfo", "hjson", "msgpack", "einops"),  # DeepSpeed imports these, and pydantic
)
MISSING = "not installed; run tools/bench.py --install-peers"


def install() -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
    subprocess.run([*pip, "--target", FOLDER, "-r", ORACLES, *_BENCHMARK_ONLY], check=True)


def optimizer_class(path: str) -> type | None:
    """The class at ``package.module:Class``, or None if that package is not installed."""
    module, name = path.split(":")
    package_name = module.partition(".")[0]
    # Only if need be: other libraries would find the folder's packages too.
    if importlib.util.find_spec(package_name) is None and str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
    spec = importlib.util.find_spec(package_name)
    if spec is None or spec.origin is None:
        return None
    if spec.name == "timm":  # under another name, since importing timm itself needs torchvision
        folder = module.split(".")[1]
        package = sys.modules.setdefault(f"timm_{folder}", types.ModuleType(f"timm_{folder}"))
        package.__path__ = [str(Path(spec.origin).with_name(folder))]
        module = module.replace(".", "_", 1)
    return getattr(importlib.import_module(module), name)


def timm_lamb() -> type | None:
    return optimizer_class("timm.optim.lamb:Lamb")


def fbgemm() -> types.ModuleType | None:
    if not (FOLDER / "fbgemm_gpu").is_dir():
        return None
    sys.path.append(str(FOLDER))
    return importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")
