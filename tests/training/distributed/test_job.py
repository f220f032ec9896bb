import socket
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from paramreg.errors import ConfigError
from paramreg.training import ranks
from paramreg.training.distributed import environment
from paramreg.training.distributed import job as job_module
from paramreg.training.distributed.job import Job


def device_of(rank, name, visible, *, launched=True, current=0):
    """The GPU of one of two ranks on a machine, of which ``visible[r]`` lists what rank r sees."""

    def on_rank(rank, call, chosen=None):
        variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "here"}
        accelerator = {
            "current_accelerator": lambda **_: torch.device("cuda"),
            "device_count": lambda: len(visible[rank]),
            "current_device_index": lambda: current,
            "set_device_index": lambda index: None,
        }
        gpus = types.SimpleNamespace(
            get_device_properties=lambda gpu: types.SimpleNamespace(uuid=visible[rank][gpu.index])
        )
        job = {"rank": lambda: rank, "world_size": lambda: 2, "has_process_group": lambda: True}
        with (
            mock.patch.dict("os.environ", {k: str(v) for k, v in variables.items() if launched}),
            mock.patch.multiple(torch.accelerator, **accelerator),
            mock.patch.multiple(environment, **job),
            mock.patch.object(Job, "gather_objects", return_value=chosen),
            mock.patch.object(torch, "get_device_module", return_value=gpus),
            mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"),
        ):
            return call(ranks.choose_device(name.format(rank=rank)))

    chosen = [(socket.gethostname(), visible[r][on_rank(r, lambda gpu: gpu.index)]) for r in (0, 1)]
    return on_rank(rank, lambda gpu: ranks.join(gpu, 1), chosen).index


@pytest.mark.parametrize(
    ("name", "visible", "launched", "expected"),
    [
        ("cuda", ["abc", "abc"], True, [0, 1]),
        ("cuda:{rank}", ["abc", "abc"], True, [0, 1]),
        ("cuda:1", ["abc", "abc"], True, [1, 2]),
        ("cuda", ["a", "b"], True, [0, 0]),
        ("cuda", ["abc", "abc"], False, [0, 1]),  # as under mp.spawn
    ],
)
def test_each_rank_gets_a_gpu_of_its_own(name, visible, launched, expected):
    assert [device_of(rank, name, visible, launched=launched) for rank in (0, 1)] == expected


def test_two_ranks_cannot_share_the_one_gpu():
    with pytest.raises(ConfigError, match="rank 1 needs cuda:1, but it sees 1"):
        device_of(1, "cuda", ["a", "a"])


@pytest.mark.sim
def test_a_tensor_from_the_first_rank_arrives_on_the_receivers_own_device(sim):
    def gather(messages, own, group):
        messages[:] = [first_rank, own]

    sent = {"device": torch.arange(3.0).to(sim.DEVICE), "host": torch.ones(2)}
    first_rank = job_module._dumps(sent)
    job = Job(torch.device("meta"))  # it stands for a second GPU
    job.rank, job.world_size, held = 1, 2, sim.counts["to_device"]
    with (
        mock.patch.object(Job, "current", job),
        mock.patch.object(Job, "cpu_group"),
        mock.patch.object(dist, "all_gather_object", gather),
    ):
        received = ranks.from_first_rank(None)
        assert (received["device"].is_meta, received["host"].is_cpu) == (True, True)
        assert sim.counts["to_device"] == held
        job.device = sim.DEVICE
        assert ranks.from_first_rank(None)["device"].tolist() == [0, 1, 2]
