"""On the same gradients, uneven row shards hold what one process would; and what ranks refuse."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard

import paramreg as pr
from paramreg.errors import ConfigError, RegistryError
from paramreg.optim import share_matrix_work
from paramreg.registry.tensors import full_tensor
from paramreg.rules import muon
from tests import meshes
from tests.formats.cases import FORMATS, draw
from tests.optim.cases import CASES, assert_identical, model_of

RANKS = 3
# Uneven shards; a stack; an empty shard; a vector.
SHAPES = [(31, 141), (7, 20, 33), (2, 5), (10,)]


def row_sharder():
    meshes.muon_in_float64().start()
    return meshes.distributor(meshes.make_mesh((RANKS,)), [Shard(0)])


def everything(optimizer):
    state = optimizer.state_dict()["state"].values()
    tensors = [info.param.detach() for info in optimizer.registry]
    return list(map(full_tensor, tensors + [v for each in state for _, v in sorted(each.items())]))


def trained(rule, dtype, place, shapes=SHAPES, steps=3):
    shapes = [shape for shape in shapes if len(shape) > 1 or not isinstance(rule, pr.Muon)]
    model = model_of(*(place(draw(*shape).to(dtype)) for shape in shapes))
    optimizer = pr.RegistryOptimizer(model, rule, seed=1)
    for step in range(1, steps + 1):
        for param in model:
            param.grad = place(draw(*param.shape, seed=step).to(dtype))
        optimizer.step()
    return optimizer


def check_rules():
    shard = row_sharder()
    rules = [case.rule for name, case in CASES.items() if name != "torch_rule"]
    modifiers = [pr.modifiers.ClipNorm(1.0), pr.modifiers.Cautious(), pr.modifiers.MaxNorm(9.0)]
    rules.append(pr.AdamW(lr=0.1, capacity_ratio=0.8, min_capacity=0, modifiers=modifiers))
    rules.append(pr.SOAP(precondition_frequency=2))
    formats = list(FORMATS.values())
    pairs = [(rule, formats[number % len(formats)]) for number, rule in enumerate(rules)]
    pairs += [(pr.Adafactor(), (torch.float32, {})), (rules[-2], (torch.float32, {}))]
    for rule, (dtype, storage) in pairs:
        rule = rule.replace(**storage)
        sharded, plain = (trained(rule, dtype, place) for place in (shard, torch.clone))
        torch.testing.assert_close(
            everything(sharded), everything(plain), rtol=0, atol=0, msg=f"{rule}: {{}}".format
        )


def check_loading_and_averages(shard):
    rule = pr.AdamW(state_bits=8, master="extra8", modifiers=[pr.modifiers.Average(0.5)])
    plain = trained(rule, torch.bfloat16, torch.clone)
    for bits in 8, 16:
        loaded = [
            trained(rule.replace(state_bits=bits), torch.bfloat16, place, steps=0)
            for place in (shard, torch.clone)
        ]
        for optimizer in loaded:
            for ours, theirs in zip(optimizer.registry, plain.registry, strict=True):
                ours.set_value(theirs.full_value())
            optimizer.load_state_dict(plain.state_dict())
        assert_identical(*map(everything, loaded))
    with loaded[0].averaged(), loaded[1].averaged():
        assert_identical(*([full_tensor(i.full_value()) for i in o.registry] for o in loaded))


def check_each_matrix_has_one_rank(shard):
    counted, iterate = [], muon._newton_schulz
    muon._newton_schulz = lambda stack, *rest: counted.append(len(stack)) or iterate(stack, *rest)
    shapes = 3 * [(16, 8), (7, 5)]
    expected = everything(trained(pr.Muon(), torch.float32, torch.clone, shapes, steps=1))
    counted.clear()
    assert_identical(everything(trained(pr.Muon(), torch.float32, shard, shapes, 1)), expected)
    replica = trained(pr.Muon(), torch.float32, torch.clone, shapes, steps=0)
    share_matrix_work(replica, dist.group.WORLD)
    for info in replica.registry:
        info.param.grad = draw(*info.shape, seed=1)
    replica.step()
    assert_identical(everything(replica), expected)
    assert counted == [1, 1, 1, 1]
    muon._newton_schulz = iterate


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(70, 70), nn.Tanh()) for _ in range(3)))


def check_minimize(mesh):
    from torch.distributed.fsdp import fully_shard

    optimizers, inputs = [], draw(4, 70, seed=dist.get_rank())
    for in_backward in True, False:
        model = network()
        for part in *model, model:
            fully_shard(part, mesh=mesh)
        optimizers.append(optimizer := pr.RegistryOptimizer(model, pr.LAMB(state_bits=8)))
        for _ in range(2):
            loss = model(inputs).square().sum()
            if in_backward:
                optimizer.minimize(loss)
            else:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    assert_identical(*map(everything, optimizers))
    model = network()
    with pytest.raises(ConfigError, match="before their gradients are reduced"):
        pr.RegistryOptimizer(model, pr.SGD()).minimize(model(inputs).sum())


def check_stock_ddp():
    model, inputs = network(), draw(4, 70, seed=dist.get_rank()).bfloat16()
    with torch.no_grad():
        model[1][0].weight += dist.get_rank() / 7  # DDP broadcasts only the half values
    pr.Registry.from_module(model).cast(torch.bfloat16, torch.bfloat16)
    rule = pr.AdamW(master="extra16", state_bits=8)
    optimizer = pr.RegistryOptimizer(model, rule, [pr.Policy(name="0.*", frozen=True)])
    wrapped = nn.parallel.DistributedDataParallel(model)
    wrapped(inputs).sum().backward()
    optimizer.step()
    optimizer.apply([pr.Policy(frozen=False)])
    with pytest.raises(RegistryError, match=r"'0\.0\.weight'.* frozen when Distributed"):
        wrapped(inputs)
    del wrapped
    wrapped = nn.parallel.DistributedDataParallel(model)
    wrapped(inputs).sum().backward()
    optimizer.step()
    for info in optimizer.registry:
        dist.broadcast(first := info.master.clone(), 0)
        assert_identical([info.master], [first])
    assert b"paramreg.registry" not in pickle.dumps(model)
    copy.deepcopy(model)(inputs)


def check_old_fsdp():
    from torch.distributed.fsdp import FullyShardedDataParallel

    for use_orig_params in True, False:
        options = {"use_orig_params": use_orig_params, "device_id": torch.device("cpu")}
        with pytest.raises(ConfigError, match="Use FSDP2"):
            pr.RegistryOptimizer(FullyShardedDataParallel(network(), **options), pr.LAMB())
        optimizer = pr.RegistryOptimizer(model := network(), pr.LAMB())
        FullyShardedDataParallel(model, **options)(draw(4, 70)).sum().backward()
        with pytest.raises(ConfigError, match="Use FSDP2"):
            optimizer.step()


def on_rank():
    shard = row_sharder()
    check_each_matrix_has_one_rank(shard)
    check_loading_and_averages(shard)
    check_minimize(meshes.make_mesh((RANKS,)))
    check_stock_ddp()
    check_old_fsdp()


@pytest.mark.slow
def test_three_ranks():
    meshes.run_ranks((RANKS, on_rank))


@pytest.mark.slow
def test_every_rules_fused_kernels_give_the_bits_of_one_process():
    meshes.run_ranks((RANKS, check_rules))
