"""State that ``torch.distributed.checkpoint`` saved on one mesh loads on any other."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)

import paramreg as pr
from paramreg.registry.tensors import full_tensor
from tests import meshes
from tests.optim.test_meshes import LARGE, SMALL, Centered, distributors, make, train

SHAPES = [*LARGE, (70, 64), *SMALL[:2], (9, 8), (8, 6, 4)]
POLICIES = [
    pr.Policy(name="3", optimizer=pr.SOAP(state_bits=16)),
    pr.Policy(name="4", optimizer=pr.Adafactor()),
    pr.Policy(name="5", optimizer=pr.Muon(normalize=True)),
    pr.Policy(name="6", optimizer=pr.TorchRule(torch.optim.NAdam)),
    pr.Policy(name="7", optimizer=Centered()),
]


def make_on(place):
    rule = pr.AdamW(lr=0.1, state_bits=8, master="extra8")
    return make(rule, place, SHAPES, torch.bfloat16, policies=POLICIES)


def state_of(optimizer, model, **options):
    weights, state = get_state_dict(model, optimizer, options=StateDictOptions(**options))
    return {"weights": weights, "state": state}


def loaded(place, folder):
    optimizer, model = make_on(place)
    both = state_of(optimizer, model)
    dcp.load(both, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=both["weights"], optim_state_dict=both["state"]
    )
    return optimizer, model


def values(optimizer):
    return [full_tensor(info.full_value()) for info in optimizer.registry]


def check_resumed(pair, place, folder, exactly):
    """The next step uses all of the state. Tensor 2 has 8 bits on some meshes and 16 on others."""
    ours, theirs = values(train(*pair, place, [3])), torch.load(f"{folder}.pt")
    for number, (value, expected) in enumerate(zip(ours, theirs, strict=True)):
        tolerance = 0 if exactly or number in (0, 1, 3, 6) else 0.02 if number == 2 else 1e-4
        torch.testing.assert_close(
            value, expected, rtol=0, atol=tolerance, msg=f"{number}: {{}}".format
        )


def save(place, folder):
    pair = make_on(place)
    train(*pair, place, range(3))
    dcp.save(state_of(*pair), checkpoint_id=folder)
    full = state_of(*pair, full_state_dict=True)
    resumed = make_on(place)
    set_state_dict(
        *resumed[::-1],
        model_state_dict=full["weights"],
        optim_state_dict=full["state"],
        options=StateDictOptions(full_state_dict=True),
    )
    expected = values(train(*pair, place, [3]))
    if not torch.distributed.get_rank():
        torch.save(expected, f"{folder}.pt")
    torch.distributed.barrier()
    for each in resumed, loaded(place, folder):
        check_resumed(each, place, folder, exactly=True)


def placer(mesh_shape, name):
    places = distributors(mesh_shape, [name or "rows"])
    return places[0] if name else torch.clone


def save_on(mesh_shape, name, folder):
    save(placer(mesh_shape, name), folder)


def load_on(mesh_shape, name, *folders):
    place = placer(mesh_shape, name)
    for folder in folders:
        check_resumed(loaded(place, folder), place, folder, exactly=False)


@pytest.mark.slow
def test_state_moves_between_meshes_and_one_process(tmp_path):
    folders = [str(tmp_path / name) for name in ("mesh", "alone")]
    meshes.run_ranks(
        (4, save_on, (2, 2), "last_two", folders[0]),
        (1, save_on, (1,), None, folders[1]),
        (3, load_on, (3,), "columns", *folders),
        (4, load_on, (2, 2), "fsdp_over_column_wise", folders[0]),
        (1, load_on, (1,), None, folders[0]),
    )
