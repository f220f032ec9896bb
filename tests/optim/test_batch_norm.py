import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import update_bn

import paramreg as pr
from paramreg import brew
from paramreg.errors import ConfigError

BATCHES = list((torch.arange(360.0).sin() * 3 + 1).view(3, 8, 3, 5))


def snapshot(model):
    return copy.deepcopy(model.state_dict()), [module.training for module in model.modules()]


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.SyncBatchNorm])
@pytest.mark.parametrize("training", [True, False])
def test_averaged_weights_get_torchs_statistics_and_all_is_restored(norm, training):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(3, 4, 2), norm(4), nn.ReLU(), nn.Conv1d(4, 2, 2), norm(2))
    rule = pr.SGD(lr=0.1, modifiers=[pr.modifiers.Average(0.5)])
    optimizer = pr.RegistryOptimizer(model, rule, backend="torch")
    model(BATCHES[0]).pow(3).mean().backward()
    optimizer.step()
    before = snapshot(model.train(training))

    labelled = [(batch, None) for batch in BATCHES]
    with optimizer.averaged(), pr.recomputed_batch_norm(model, labelled):
        oracle = copy.deepcopy(model)
        oracle[1].reset_running_stats()
        update_bn(labelled, oracle)
        for name, value in model.named_buffers():
            if "running" in name:
                torch.testing.assert_close(value, oracle.get_buffer(name))
        assert snapshot(model)[1] == before[1]
    torch.testing.assert_close(snapshot(model), before, rtol=0, atol=0)


def test_functional_norms_are_covered_and_batches_count_by_their_size():
    model = pr.ModelHelper(lambda model, x: brew.batch_norm(model, x, "norm")).build(BATCHES[0])
    batches = [{"x": BATCHES[0]}, {"x": BATCHES[1][:2]}]
    with pr.recomputed_batch_norm(model, batches, lambda batch: model(batch["x"])):
        expected = torch.cat([batch["x"] for batch in batches]).mean((0, 2))
        torch.testing.assert_close(model.state_dict()["norm.running_mean"], expected)


def test_a_frozen_norm_keeps_its_statistics():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.InstanceNorm1d(3, track_running_stats=True))
    model[0].eval()
    with pr.recomputed_batch_norm(model, BATCHES):
        assert not model[0].running_mean.any()
        torch.testing.assert_close(model[1].running_mean, torch.cat(BATCHES).mean((0, 2)))


def test_an_exhausted_loader_is_an_error():
    with pytest.raises(ConfigError, match="at least one batch"):
        pr.recomputed_batch_norm(nn.BatchNorm1d(3), iter([])).__enter__()
