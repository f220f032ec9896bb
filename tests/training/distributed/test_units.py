import pytest
from torch import nn

from paramreg.errors import ConfigError
from paramreg.training import Shard
from paramreg.training.distributed.units import default_units, find_units
from tests.training.sharded import jobs
from tests.training.toys import toy_trainer


def test_the_default_units_are_the_repeated_blocks():
    def block():
        return nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))

    model = nn.Module()
    model.head, model.large = nn.Linear(2, 2), nn.Linear(4096, 2048, device="meta")
    model.blocks = nn.ModuleList(block() for _ in range(2))
    model.stage1, model.stage2 = (nn.Sequential(block(), block()) for _ in range(2))
    stages = [f"stage{stage}.{number}" for stage in (1, 2) for number in (0, 1)]
    assert default_units(model) == ["large", "blocks.0", "blocks.1", *stages]
    assert list(find_units(model, ["blocks.*", "head"], "")) == ["head", "blocks.0", "blocks.1"]
    helper = jobs.Built(how=jobs.scoped).build_model(None)
    assert default_units(helper) == [f"block{number}" for number in range(4)]


def test_a_unit_that_matches_nothing_is_refused_in_one_process_too():
    with pytest.raises(
        ConfigError, match=r"'Lineer' is not the class.*Did you mean 'Linear'"
    ) as error:
        toy_trainer(train={"strategy": "fsdp", "shard": Shard(units=["Lineer"])}).fit()
    assert error.value.key == "train.shard.units"
