"""The ``fsdp`` strategy for a task with a static graph: stock FSDP2 on the model's own modules."""

import collections
import contextlib
import datetime
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from paramreg.formats import HALF_DTYPES
from paramreg.registry import ParamInfo, Registry
from paramreg.training.distributed import collectives
from paramreg.training.distributed.job import Job, PeerLost
from paramreg.training.distributed.units import find_modules
from paramreg.training.sharded import on_cpu
from paramreg.training.sharded.strategy import (
    Sharded,
    allocate_wide_gradient,
    innermost_unit,
    is_sparse_table,
    set_parameters,
    shardable,
)

# How long a rank whose evaluation has failed waits to see whether the others fail too.
FAILURE_TIMEOUT = datetime.timedelta(seconds=10)


def supports(model: nn.Module, units: Sequence[str]) -> bool:
    """Return whether FSDP2 can train this: it needs dense gradients, and units that are called."""
    if any(map(is_sparse_table, Registry.from_module(model))):
        return False
    if any(_skips_modules(name, module) for name, module in model.named_modules()):
        return False
    modules = find_modules(model, units)
    if not _layers_in_blocks(model).isdisjoint(modules):
        return False
    return all(type(unit).forward is not nn.Module.forward for unit in modules)


def _layers_in_blocks(model: nn.Module) -> set[nn.Module]:
    """Return the layers in a Hugging Face model's blocks, which may read their weights directly."""
    classes = {
        name for m in model.modules() for name in getattr(m, "_no_split_modules", None) or ()
    }
    blocks = [module for module in model.modules() if type(module).__name__ in classes]
    return {
        m for block in blocks for m in block.modules() if m is not block and hasattr(m, "weight")
    }


def _skips_modules(name: str, module: nn.Module) -> bool:
    """Recognize the two ways in which Hugging Face models skip modules for some batches."""
    has_experts = name.endswith("experts") and isinstance(module, nn.ModuleList | nn.ModuleDict)
    return has_experts or bool(getattr(module, "layerdrop", 0))


class StaticSharded(Sharded):
    """Applies ``fully_shard`` to each unit, and lets torch's hooks gather, prefetch and reduce.

    FSDP2's root is a module around the task's loss, so the loss may call any part of the model.
    The root holds the parameters that belong to no single unit. FSDP2 trains one dtype for each
    module, so a unit's parameters of another dtype go to the root too, with a root for each dtype.
    An embedding that is tied to the output layer gets a root of its own, so it can be freed early.

    Args:
        units: The names of the modules to shard.
        rows: This rank's rows of each parameter, by name. The dict is emptied.
        trained: The names of the parameters that this stage or a later one trains.
    """

    needs_equal_batches = True

    def __init__(
        self,
        model: nn.Module,
        job: Job,
        mesh: Any,
        units: Sequence[str],
        rows: dict[str, Tensor],
        trained: Collection[str],
    ) -> None:
        super().__init__(model, job, mesh)
        infos = shardable(self.registry)
        self._trained, self._changes = trained, _ModuleChanges()
        self._heap = on_cpu.Heap(job.device, sum(info.param.nbytes for info in infos))
        self._members: dict[Any, list[ParamInfo]] = {}  # by the module that gathers them
        by_unit = collections.defaultdict(list)
        for info in infos:
            by_unit[innermost_unit(list(info.keys), units)].append(info)
        rest = by_unit.pop("", [])
        for name in sorted(by_unit, key=len, reverse=True):  # inner units before outer ones
            rest += self._shard(find_modules(model, [name])[0], by_unit[name], rows)
        self._roots: list[Any] = []
        for info in [info for info in rest if _tied_head(model, info)]:
            rest.remove(info)
            self._shard(self._add_root(), [info], rows)
            with self._changes.recording(model):
                _free_after_head(self._roots[-1], model, info)
        while rest or not self._roots:
            rest = self._shard(self._add_root(), rest, rows)
        self._initialize_fsdp([info.param for info in infos if info.name in trained])
        job.barrier()  # creating the group must not take longer than its short timeout
        self._failure_group = dist.new_group(backend="gloo", timeout=FAILURE_TIMEOUT)

    def _add_root(self) -> nn.Module:
        self._roots.append(_Root(self._roots[-1] if self._roots else self.model))
        return self._roots[-1]

    def _shard(
        self, module: Any, infos: list[ParamInfo], rows: dict[str, Tensor]
    ) -> list[ParamInfo]:
        """Shard those of the parameters that FSDP2 can keep together, and return the others."""
        sizes: collections.Counter[torch.dtype] = collections.Counter()
        for info in infos:
            sizes[info.param.dtype] += info.param.nbytes * (info.name in self._trained)
        dtype = max(sizes, key=sizes.__getitem__, default=None)
        others = [i for i in infos if i.name in self._trained and i.param.dtype != dtype]
        members = self._members[module] = [info for info in infos if info not in others]

        # Sharding meta tensors would need to_empty afterwards, which also wipes the buffers.
        blanks = {info: _blank(info.param, self.device) for info in members}
        set_parameters(module, {id(info.param): blank for info, blank in blanks.items()})
        if isinstance(module, _Root):  # FSDP2 would not look for them inside the sharded units
            module.own.extend(blanks.values())
        before = list(module.parameters())
        with self._changes.recording(module):
            fully_shard(
                module,
                mesh=self.mesh,
                reshard_after_forward=not isinstance(module, _Root),
                mp_policy=MixedPrecisionPolicy(
                    reduce_dtype=torch.float32 if dtype in HALF_DTYPES else None
                ),
                ignored_params=set(before) - set(blanks.values()),
            )
        shards = dict(zip(before, module.parameters(), strict=True))
        self._load_rows({info: shards[blank] for info, blank in blanks.items()}, rows)
        if self.device.type == "cpu":
            on_cpu.use_cpu_collectives(module, self._heap)
            if not on_cpu.PREFETCH:
                module.set_modules_to_backward_prefetch([module])  # which is gathered already
        return others

    def _initialize_fsdp(self, trained: list[Tensor]) -> None:
        """Run FSDP2's lazy initialization, which takes its dtypes from the trainable parameters."""
        with contextlib.ExitStack() as stack, torch.no_grad():
            for param in trained:
                stack.callback(param.requires_grad_, param.requires_grad)
                param.requires_grad_()
            with self._changes.recording(self.model):
                self._roots[-1](lambda: None)
            self._reshard()
        for module, infos in self._members.items():
            if wide := {i.param for i in infos if i.param.grad_dtype != i.param.dtype}:
                _keep_gradients_wide(module, wide)

    def wrap_loss(self, loss: Callable[..., Any]) -> Callable[..., Any]:
        return lambda model, batch: self._roots[-1](functools.partial(loss, model, batch))

    def end_step(self, numbers: list[float]) -> list[list[float]]:
        self._reshard()
        layouts = map(collectives.gradient_layout, self._scalars)
        gathered = self.job.gather_numbers([*numbers, *layouts])
        columns = zip(*(map(int, row[len(numbers) :]) for row in gathered), strict=True)
        collectives.average_gradients(self._scalars, list(columns))
        self._sync_computed()
        return [row[: len(numbers)] for row in gathered]

    @contextlib.contextmanager
    def inference(self) -> Iterator[None]:
        for root in self._roots:
            root.unshard()
        try:
            yield
        except Exception as error:
            if self.job.can_communicate_after(error) and not isinstance(error, PeerLost):
                try:
                    dist.barrier(self._failure_group)
                except RuntimeError:  # the others are waiting for this rank in an all-gather
                    self.job.is_out_of_step = True
            raise
        finally:
            self._reshard()

    def _reshard(self) -> None:
        for module in self._members:
            module.reshard()
        self.registry.refresh()  # a task may have read the registry while it saw full tensors

    def _detach(self) -> None:
        super()._detach()
        self._changes.undo(self.model)
        self._members, self._roots = {}, []


class _Root(nn.Module):
    """Calls a function, so that FSDP2 takes everything that it does for one forward pass."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner, self.own = inner, nn.ParameterList()

    def forward(self, function: Callable[[], Any]) -> Any:
        return self.inner(function) if isinstance(self.inner, _Root) else function()


def _tied_head(model: nn.Module, info: ParamInfo) -> nn.Module | None:
    """Return the linear layer that shares this weight with a plain embedding, if there is one."""
    owners = find_modules(model, [key.rpartition(".")[0] for key in info.keys])
    by_forward: dict[Any, nn.Module] = {type(owner).forward: owner for owner in owners}
    is_tied = len(info.keys) == 2 and by_forward.keys() == {nn.Embedding.forward, nn.Linear.forward}
    return by_forward[nn.Linear.forward] if is_tied else None


def _free_after_head(root: Any, model: nn.Module, info: ParamInfo) -> None:
    """Free a tied weight after the output layer's backward pass, which is the last to read it."""
    head: Any = _tied_head(model, info)
    users = [m for m in model.modules() if any(param is info.param for param in m.parameters())]
    is_first_call = False

    def on_forward(*_: object) -> None:
        nonlocal is_first_call
        # train.recompute replaces a module's forward, and would run it again in backward.
        is_first_call = not any("forward" in vars(module) for module in users)

    @torch.compiler.disable
    def on_head(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        nonlocal is_first_call
        if is_first_call and inputs and inputs[0].grad_fn is not None:
            inputs[0].register_hook(lambda _: root.reshard())
        is_first_call = False  # the first call in forward is the last in backward

    root.register_forward_pre_hook(on_forward)
    head.register_forward_pre_hook(on_head)


def _blank(like: Tensor, device: torch.device) -> nn.Parameter:
    return nn.Parameter(
        torch.empty(like.shape, dtype=like.dtype, device=device), like.requires_grad
    )


def _keep_gradients_wide(module: Any, wide: set[Tensor]) -> None:
    """Allocate each of these shards' float32 gradient just before FSDP2 reduces into it."""

    def allocate(shard: Tensor, full: Tensor) -> None:
        allocate_wide_gradient(shard)

    shards = list(module.parameters())
    module.unshard()  # FSDP2 reuses these parameter objects in every later gather
    for shard, full in zip(shards, module.parameters(), strict=True):
        if shard in wide:
            full.requires_grad_()  # the hook needs this, and FSDP2 resets it at the next gather
            full.register_post_accumulate_grad_hook(functools.partial(allocate, shard))
    module.reshard()


class _ModuleChanges:
    """Records what ``fully_shard`` adds to modules, because torch has no call to undo it."""

    def __init__(self) -> None:
        self._added: list[tuple[dict[Any, Any], set[Any]]] = []  # attributes, and hooks
        self._classes: dict[nn.Module, type] = {}

    @contextlib.contextmanager
    def recording(self, module: nn.Module) -> Iterator[None]:
        dicts = [vars(each) for each in module.modules()]
        dicts += [value for each in dicts for value in each.values() if isinstance(value, dict)]
        keys, cls = [set(each) for each in dicts], type(module)
        yield
        added = ((each, each.keys() - old) for each, old in zip(dicts, keys, strict=True))
        self._added += [(each, new) for each, new in added if new]
        if type(module) is not cls:
            self._classes[module] = cls

    def undo(self, model: nn.Module) -> None:
        for each, keys in self._added:
            for key in keys:
                each.pop(key, None)
        # torch refuses to shard one object twice, so the model gets new objects with the same
        # attributes. The old ones keep working, in case the task has kept a reference.
        twins: dict[nn.Module, Any] = {}
        for module, cls in self._classes.items():
            module.__class__, twins[module] = cls, object.__new__(cls)
            twins[module].__dict__ = vars(module)
        for name, module in list(model.named_modules(remove_duplicate=False)):
            if module in twins:
                model.set_submodule(name, twins[module])
        self._added, self._classes = [], {}
