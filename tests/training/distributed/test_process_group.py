import concurrent.futures
import datetime
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from paramreg.training.distributed import process_group

SECONDS = datetime.timedelta(seconds=20)


def test_each_attempt_has_a_name_of_its_own_whatever_earlier_ones_have_left():
    store, names = dist.HashStore(), []
    with pytest.raises(dist.DistStoreError, match="Rank 1 has not joined"):
        process_group.attempt_name(store, 0, 3, datetime.timedelta())
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        for order in ([0, 1, 2], [2, 1, 0], [1, 0, 2]):
            names.append(
                set(threads.map(lambda r: process_group.attempt_name(store, r, 3, SECONDS), order))
            )
    assert [len(agreed) for agreed in names] == [1, 1, 1]
    assert len(set.union(*names)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("failed", [False, True])
def test_a_rank_that_has_failed_calls_no_nccl_collective_at_exit(failed, monkeypatch):
    monkeypatch.delattr("sys.last_value", raising=False)  # pytest sets it when a test fails
    with (
        mock.patch.object(dist, "is_initialized", return_value=True),
        mock.patch.object(dist, "destroy_process_group") as destroy,
        mock.patch.object(dist.distributed_c10d, "_abort_process_group") as abort,
    ):
        process_group.DefaultGroup(None, torch.device("cuda"), has_failed=failed).destroy()
    assert (abort.called, destroy.called) == (failed, not failed)
