import subprocess
import sys

import pytest

from paramreg.errors import ConfigError
from paramreg.training.sharded import building
from tests.training.distributed.test_strategy import ROOT


def test_the_group_size_must_divide_the_ranks():
    assert [building.shards_per_group(6, size) for size in (None, 1, 3, 8)] == [6, 1, 3, 6]
    with pytest.raises(ConfigError, match="4, which does not divide the 6 ranks"):
        building.shards_per_group(6, 4)


def test_a_trainer_in_one_process_imports_no_sharding_code(tmp_path):
    program = f"""
import sys
from tests.training.toys import toy_trainer
toy_trainer(train={{"steps": 1, "strategy": "fsdp"}}, out={str(tmp_path)!r}).fit()
print([name for name in sys.modules if "training.sharded" in name or "distributed.fsdp" in name])
"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, timeout=300)
    assert output.strip() == b"[]"
