"""The wait for the first step, and how set-up grows with the number of parameters."""

import gc
import os
import subprocess
import sys
import tempfile
import time

import paramreg as pr

_FIRST_STEP = """
import time, torch
model = torch.nn.Linear(1024, 1024)
model(torch.ones(1024)).sum().backward()
start = time.perf_counter()
import paramreg as pr
pr.RegistryOptimizer(model, pr.AdamW(), max_grad_norm=1.0).step()
print(time.perf_counter() - start)
"""


def first_step_seconds(kernel_cache: str) -> float:
    env = os.environ | {"NUMBA_CACHE_DIR": kernel_cache}
    return float(subprocess.check_output([sys.executable, "-c", _FIRST_STEP], env=env))


def set_up_seconds(count: int) -> float:
    gc.collect()
    start = time.perf_counter()
    model = pr.ModelHelper()
    for i in range(count):
        with model.scope(f"layer{i // 2}"):
            model.create_param(f"p{i % 2}", (4, 4), tags="bias" if i % 2 else "weight")
    pr.RegistryOptimizer(model, pr.AdamW(), [pr.Policy(tags="bias", set={"weight_decay": 0})])
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        for state, limit in ("cold", 5), ("warm", 1.5):
            seconds = first_step_seconds(cache)
            print(f"import to first step, {state} kernel cache: {seconds:.2f} s  target {limit} s")
    few, many = (min(set_up_seconds(count) for _ in range(3)) for count in (2000, 20000))
    print(f"set-up of 2,000 and 20,000 parameters: {few:.2f} and {many:.2f} s, {many / few:.1f}x")
