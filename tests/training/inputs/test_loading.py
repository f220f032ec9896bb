import collections
import dataclasses

import attrs
import torch

from paramreg.training.inputs.loading import to_device

Pair = collections.namedtuple("Pair", "left right")


@attrs.frozen
class Record:
    values: object


@dataclasses.dataclass(frozen=True)
class Outer:
    inner: Record


def test_every_tensor_of_a_batch_moves_and_its_containers_keep_their_types():
    x = torch.ones(2)
    batch = collections.UserDict(pair=Pair([x, "text"], 3), outer=Outer(Record((x,))))
    moved = to_device(batch, torch.device("meta"))
    assert type(moved) is collections.UserDict
    assert moved["pair"].left[0].is_meta
    assert moved["outer"].inner.values[0].is_meta
    assert (moved["pair"].left[1], moved["pair"].right) == ("text", 3)
    assert batch["pair"].left[0] is batch["outer"].inner.values[0] is x
