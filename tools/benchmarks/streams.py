"""A streamed run on two ranks: each sample is seen once, and memory does not grow with the data."""

import json
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor, nn

import paramreg as pr
from paramreg.training import Data, Train, ranks

SIZES = (20_000, 200_000)
LINE_BYTES = 1000


@attrs.frozen
class Lines(torch.utils.data.IterableDataset):
    path: Path

    def __iter__(self) -> Iterator[str]:
        with self.path.open() as file:
            yield from file


@attrs.define
class Numbers(pr.Task):
    visits: Tensor = attrs.Factory(lambda: torch.zeros(max(SIZES), dtype=torch.int8))

    def dataset(self, path: Any, split: str) -> Any:
        return Lines(path)

    def collate(self, samples: list[str]) -> Tensor:
        return torch.tensor([int(line) for line in samples])

    def build_model(self, train_data: object) -> nn.Module:
        return nn.Linear(1, 1)

    def loss(self, model: nn.Module, batch: Tensor) -> tuple[Tensor, int]:
        self.visits.index_add_(0, batch, torch.ones_like(batch, dtype=torch.int8))
        return model(batch[:, None].sin()).square().sum(), len(batch)


def job(folder: Path) -> None:
    """Train on each file in turn. The peak after the second includes the first."""
    for size in SIZES:
        task, train = Numbers(), Train(epochs=1, batch_size=500, device="cpu", backend="torch")
        data, out = Data(train=folder / f"{size}.txt"), folder / f"run-{size}"
        pr.Trainer(task, data=data, optimizer=pr.SGD(), train=train, out=out).fit()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        visits, peaks = zip(*ranks.gather_objects((task.visits, peak)), strict=True)
        if ranks.rank() == 0:
            once = int((sum(visits)[:size] == 1).sum())
            (folder / f"{size}.json").write_text(json.dumps([once, max(peaks)]))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for size in SIZES:
            with (folder / f"{size}.txt").open("w") as file:
                file.writelines(f"{number:<{LINE_BYTES - 1}}\n" for number in range(size))
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        module = ["--nproc-per-node=2", "-m", "benchmarks.streams", name]
        subprocess.run([*torchrun, *module], cwd=Path(__file__).parents[1], check=True)
        for size in SIZES:
            once, peak = json.loads((folder / f"{size}.json").read_text())
            print(
                f"{size * LINE_BYTES / 1e6:.0f} MB: {once:,} of {size:,} samples seen exactly "
                f"once, peak of a rank {peak:.1f} MiB"
            )


if __name__ == "__main__":
    job(Path(sys.argv[1]))
