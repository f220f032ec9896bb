"""Kill a run at random moments until it finishes. Forking spares each attempt the imports.

Usage: python -m tests.training.checkpoints.killing FOLDER RANKS KILLS
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch

from paramreg.training import Shard, checkpoints, events
from tests.training import forking
from tests.training.toys import hard_trainer


def attempt(out, size, seconds=None, victim=0):
    """Resume on ``size`` ranks, and kill one of them that long after training starts.

    Returns the job's status, and the last step that it reported as saved.
    """
    heard, telling = os.pipe()

    def on_event(event):
        if isinstance(event, events.StageStarted | events.Saved):
            os.write(telling, bytes([event.step * isinstance(event, events.Saved)]))

    sharding = {"strategy": "fsdp", "shard": Shard(units=["table", "body.*"])}
    trainer = hard_trainer(out, on_event, checkpoint_every=1, **sharding)
    children = forking.fork_ranks(size, trainer.fit, True)
    os.close(telling)
    with os.fdopen(heard, "rb", buffering=0) as steps:
        steps.read(1)
        if seconds is not None:
            time.sleep(seconds)
            os.kill(children[victim], signal.SIGKILL)
        return forking.wait_for(children), max(steps.read(), default=0)


def main(root, size, least_kills):
    torch.set_num_threads(1)
    hard_trainer(root / "warm-up").fit()
    start = time.perf_counter()
    assert attempt(root / "whole", size) == (0, 12)
    span = (time.perf_counter() - start) / 4
    moments, kills, during_saves = random.Random(0), 0, 0
    for run in range(least_kills + 10):
        out = root / f"killed-{run}"
        patience = 1.0
        while not (out / "result.json").exists():
            seconds = moments.uniform(0, span * patience)
            status, saved = attempt(out, size, seconds, moments.randrange(size))
            assert status in (0, -signal.SIGKILL) or (status == 1 and size > 1)  # 1 is PeerLost
            newest, damaged = checkpoints.newest_sound(out)
            assert not damaged
            assert saved <= (checkpoints.read_progress(newest).step if newest else 0)
            kills += status != 0
            during_saves += any(out.glob("checkpoints/.*.partial"))
            patience *= 1.1
        if kills >= least_kills and during_saves >= 3:
            break
    print(json.dumps({"kills": kills, "during_saves": during_saves}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
