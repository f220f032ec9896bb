"""Running a rule's torch code on full matrices, each on one rank where ranks can share the work."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paramreg import communication, shards
from paramreg.errors import ConfigError, TrainingError
from paramreg.kernels import convert
from paramreg.kernels.random_numbers import generator_seed
from paramreg.kernels.stages import MatrixStage
from paramreg.optim.launch_group import LaunchGroup
from paramreg.optim.matrix_exchange import Loads, Route, gather, scatter
from paramreg.optim.matrix_state import matrix_keys, mesh_axes

Stacks = dict[int, list[Tensor]]  # by member, each operand as (matrices, rows, columns)


# The stages that have used `state.generator`. The others may get several parameters in one stack.
_drawing_stages: set[MatrixStage] = set()


class _State(SimpleNamespace):
    """What a stage's function sees as ``state``. Its generator is made only if it is used."""

    __slots__ = ("_generator",)
    _generator: Callable[[], torch.Generator]

    def __getattr__(self, name: str) -> torch.Generator:
        if name != "generator":
            raise AttributeError(
                f"A matrix stage has no state.{name}. It has generator, {', '.join(vars(self))}."
            )
        return self._generator()


class MatrixWork:
    """The matrix stages of one launch group in one step.

    A stage with state of its own runs on the rank that owns that state. It works on copies, which
    ``commit`` stores. Other stages are assigned anew in each step, to the ranks that hold shards of
    the matrix, or else to the ``replicas``.

    Attributes:
        ranks: How many ranks share the work.
    """

    def __init__(self, group: LaunchGroup, replicas: dist.ProcessGroup | None) -> None:
        self._group, self._states, self._loads = group, dict[int, _State](), Loads()
        shares = replicas is not None and replicas.size() > 1 and not group.key.shard_groups
        self._replicas = (replicas,) if replicas is not None and shares else ()
        self.ranks = math.prod(each.size() for each in group.key.shard_groups + self._replicas)

    def run(self, stage: MatrixStage, members: Sequence[int]) -> None:
        """Write the stage's result over these members' first operands."""
        group = self._group
        members = [index for index in members if group.operands[index].full_size]
        routes = self._routes(members)
        parts = [[group.inputs.temporaries[b.place][i] for i in members] for b in stage.operands]
        targets: list[Any] = parts[0]
        if (device := group.key.offloaded_from) is not None:
            parts = [[part.to(device) for part in each] for each in parts]  # type: ignore[union-attr]
        wholes: list[list[Any]] = [gather(routes, each) for each in parts]  # type: ignore[arg-type]
        stacks = {
            index: [
                each[n].reshape(-1, *group.resolved(index).layout.matrix_view[1:])
                for each in wholes
            ]
            for n, index in enumerate(members)
            if wholes[0][n] is not None
        }
        results = self._apply_or_fail_together(stage, stacks, routes)
        shaped = [
            results[index].reshape(route.shape) if index in results else None
            for index, route in zip(members, routes, strict=True)
        ]
        scatter(routes, shaped, parts[0])  # type: ignore[arg-type]
        for target, part in zip(targets, parts[0], strict=True) if device is not None else ():
            target.copy_(part)

    def _routes(self, members: list[int]) -> list[Route]:
        if self._group.program.has_matrix_state:
            return [self._route_to_owner(index) for index in members]
        routes = [self._unassigned_route(index) for index in members]
        costs = [
            math.prod(route.shape) * min(self._group.resolved(index).layout.view[1:])
            for index, route in zip(members, routes, strict=True)
        ]
        for n in sorted(range(len(routes)), key=costs.__getitem__, reverse=True):
            routes[n] = routes[n]._replace(owner=self._loads.assign(routes[n].groups, costs[n]))
        return routes

    def _route_to_owner(self, index: int) -> Route:
        param, owner = self._group.params[index], self._group.entries[index].matrix_owner
        if owner is None:
            return Route((), (), tuple(param.shape), ())
        splits = mesh_axes(param)[1] or (None,)
        return Route(owner.groups, splits, tuple(param.shape), owner.position)

    def _unassigned_route(self, index: int) -> Route:
        """Matrices of a stack that is sharded across them, as experts are, stay where they are."""
        param, layout = self._group.params[index], self._group.resolved(index).layout
        if not self._group.key.shard_groups:
            return Route(self._replicas, (None,) * len(self._replicas), layout.shape, ())
        stack_dims = len(layout.stack_shape or ())
        shape = shards.local_region(param).shape[:stack_dims] + layout.shape[stack_dims:]
        axes = [(g, s) for g, s in zip(*mesh_axes(param), strict=True) if s and s.dim >= stack_dims]
        return Route(tuple(g for g, _ in axes), tuple(s for _, s in axes), shape, ())

    def _apply_or_fail_together(
        self, stage: MatrixStage, stacks: Stacks, routes: list[Route]
    ) -> dict[int, Tensor]:
        """If the function raises on one rank, raise on all, or they would wait for its result."""
        key = self._group.key
        peers = dict.fromkeys([*key.shard_groups, *(g for route in routes for g in route.groups)])
        if not (peers and self._group.rules[0].matrix_stages_can_fail):
            return self._apply(stage, stacks)
        failed = torch.ones((), device=key.device)
        try:
            results = self._apply(stage, stacks)
            failed.zero_()
        finally:
            for group in peers:
                communication.all_reduce(failed, group, dist.ReduceOp.MAX)
        if failed:
            raise TrainingError(
                f"A matrix stage of {type(self._group.rules[0]).__name__} failed on another rank, "
                "whose error says why. No parameter was updated."
            )
        return results

    def _apply(self, stage: MatrixStage, stacks: Stacks) -> dict[int, Tensor]:
        """Call the function. Members with equal settings and shapes share a call where they can."""
        group, alike, results = self._group, dict[Any, list[int]](), dict[int, Tensor]()
        for index, (first, *_) in stacks.items():
            key = group.inputs.scalar_rows[index], group.params[index].shape, first.shape
            if len(first):
                alike.setdefault(index if group.program.has_matrix_state else key, []).append(index)
            else:  # this rank holds none of the stack's matrices
                results[index] = first
        for members in alike.values():
            if group.program.has_matrix_state:
                results[members[0]] = self._call(stage, members[0], 0, stacks[members[0]])
                continue
            is_one_matrix = len(members) == len(stacks[members[0]][0]) == 1
            if not is_one_matrix and stage not in _drawing_stages:
                by_operand = zip(*(stacks[index] for index in members), strict=True)
                result = self._call(stage, members[0], 0, [torch.cat(each) for each in by_operand])
                results |= zip(members, result.chunk(len(members)), strict=True)
            # If that call was the first to draw, it is repeated. It could change only its copies.
            if is_one_matrix or stage in _drawing_stages:
                results |= {i: self._call_for_each_matrix(stage, i, stacks[i]) for i in members}
        return results

    def _call_for_each_matrix(self, stage: MatrixStage, index: int, stacks: list[Tensor]) -> Tensor:
        """Give each matrix a generator of its own, so that it does not matter which rank has it."""
        layout, numbers = self._group.resolved(index).layout, list(range(len(stacks[0])))
        if layout.stack_shape and self._group.key.shard_groups:
            region, dims = shards.local_region(self._group.params[index]), len(layout.stack_shape)
            numbers = layout.sharding.flat_indices(region, range(dims)).tolist()
        matrices = zip(numbers, *(stack.split(1) for stack in stacks), strict=True)
        results = [self._call(stage, index, number, each) for number, *each in matrices]
        return torch.cat(results) if len(results) > 1 else results[0]

    def _call(self, stage: MatrixStage, index: int, matrix: int, operands: list[Tensor]) -> Tensor:
        group, state, device = self._group, self._state(index), operands[0].device

        @functools.cache
        def generator() -> torch.Generator:
            _drawing_stages.add(stage)
            stages = [each for each in group.stages.stages if isinstance(each, MatrixStage)]
            key, step = group.mask_keys[index].tolist(), int(group.steps[index])
            seed = generator_seed(key, step, stages.index(stage), matrix)
            return torch.Generator(device).manual_seed(seed)

        state._generator = generator
        with _moved_to(group.key.offloaded_from, state):
            result = stage.function(group.rules[group.rule_index[index]], state, *operands)
        self._check(index, stage, result, operands[0])
        return result.detach().to(operands[0].dtype)

    def _state(self, index: int) -> _State:
        """Return what the function sees as ``state``: copies, in the dtype of the arithmetic."""
        if index not in self._states:
            group = self._group
            state, resolved = group.entries[index].state, group.resolved(index)
            dtype = group.program.storage.compute_dtype
            own = {
                key: state[key].to(dtype, copy=True)
                if key in resolved.layout.tensors
                else _copied(state[key])
                for key in matrix_keys(resolved, state)
            }
            facts = {"step": int(group.steps[index]) + 1, "shape": group.params[index].shape}
            self._states[index] = _State(**facts | own)
        return self._states[index]

    def _check(self, index: int, stage: MatrixStage, result: Any, operand: Tensor) -> None:
        rule, layout, _ = self._group.resolved(index)
        state = vars(self._states[index])
        expected = {"its result": (result, tuple(operand.shape))} | {
            f"state.{f.key}": (state.get(f.key), f.shape) for f in layout.fields if f.per is None
        }
        for what, (value, shape) in expected.items():
            if not (isinstance(value, Tensor) and value.shape == shape):
                found = tuple(value.shape) if isinstance(value, Tensor) else value
                raise ConfigError(
                    f"{type(rule).__name__}, on {self._group.operands[index].name!r}: "
                    f"{getattr(stage.function, '__name__', stage.function)} must leave {what} as a "
                    f"tensor of shape {shape}, not {found}."
                )

    def commit(self) -> None:
        """Store the stages' new state. It is copied into the existing tensors where it fits."""
        group = self._group
        for index, new in self._states.items():
            state, resolved = group.entries[index].state, group.resolved(index)
            fields = {field.key: field for field in resolved.layout.fields}
            for key in matrix_keys(resolved, vars(new)):
                value = getattr(new, key)
                if key in fields and not fields[key].format.is_lossless:
                    first, second = group.mask_keys[index].tolist()
                    seed = int(group.steps[index]), first, second ^ list(fields).index(key)
                    convert.round_stochastically(
                        state[key], value.to(state[key].device).float(), seed
                    )
                elif key in fields or _alike(state.get(key), value):
                    state[key].copy_(value)
                else:
                    state[key] = value


@contextlib.contextmanager
def _moved_to(device: torch.device | None, state: SimpleNamespace) -> Iterator[SimpleNamespace]:
    """Bring offloaded state to its parameter's device for one call. With None, nothing moves."""

    def move(place: torch.device | str, min_dims: int) -> None:
        for key, value in list(vars(state).items()) if device is not None else ():
            if isinstance(value, Tensor) and value.ndim >= min_dims:
                setattr(state, key, value.to(place))

    # torch's optimizers keep their step counts, which have no dimensions, on the CPU.
    move(device or "cpu", min_dims=min(1, len(state.shape)))
    yield state
    move("cpu", min_dims=0)


def _alike(a: Any, b: Any) -> bool:
    are_dense = all(isinstance(x, Tensor) and x.layout is torch.strided for x in (a, b))
    return are_dense and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)
