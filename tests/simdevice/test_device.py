"""The simulated device catches the mistakes that it is there to catch."""

import pytest
import torch

pytestmark = pytest.mark.sim


def test_it_refuses_to_mix_with_the_cpu(sim):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="sim") + torch.ones(2)


def test_it_counts_bytes_and_waits(sim):
    before = sim.counts["held"]
    values = torch.ones(100).to("sim", non_blocking=True)
    total = (values * 2).sum()
    assert (sim.counts["to_device"], sim.counts["waits"]) == (400, 0)
    assert sim.counts["peak"] - before >= 800 > sim.counts["held"] - before
    assert (total.item(), sim.counts["waits"]) == (200, 1)
    assert (values.tolist()[0], sim.counts["to_host"], sim.counts["waits"]) == (1, 400, 2)


def test_it_has_its_own_random_state(sim):
    host, device = torch.get_rng_state(), torch.sim.get_rng_state()
    first = torch.rand(4, device="sim")
    assert torch.equal(torch.get_rng_state(), host)
    torch.sim.set_rng_state(device)
    assert torch.equal(torch.rand(4, device="sim"), first)


def test_a_copy_to_the_host_lands_when_it_is_waited_for(sim):
    pinned = torch.zeros(3, pin_memory=True)
    pinned.copy_(torch.ones(3, device="sim"), non_blocking=True)
    copied = torch.accelerator.current_stream().record_event()
    assert pinned.isnan().all() and not copied.query()
    copied.synchronize()
    assert pinned.tolist() == [1, 1, 1]


def test_a_buffer_that_is_reused_too_early_is_a_fault(sim):
    pinned = torch.zeros(3, pin_memory=True)
    pinned.to("sim", non_blocking=True)
    pinned += 1
    with pytest.raises(RuntimeError, match="pinned buffer was written"):
        torch.accelerator.synchronize()
    sim.faults.clear()


def test_a_stream_must_wait_for_the_one_that_writes(sim):
    values, side = torch.ones(3, device="sim"), torch.Stream("sim")
    with side, pytest.raises(RuntimeError, match="without waiting"):
        values.sum()
    sim.faults.clear()
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        assert values.sum().item() == 3


@pytest.mark.parametrize("is_recorded", [False, True])
def test_memory_that_another_stream_uses_may_not_be_freed(sim, is_recorded):
    values, side = torch.ones(3, device="sim"), torch.Stream("sim")
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        values.sum()
    if is_recorded:
        values.record_stream(side)
    del values
    assert len(sim.faults) == (not is_recorded)
    sim.faults.clear()
