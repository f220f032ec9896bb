"""The settings that define a run, and the values that they imply for each stage."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch import nn

from paramreg.data.samplers import StepSampler
from paramreg.errors import ConfigError, DataError
from paramreg.optim import RegistryOptimizer, optimizer_for
from paramreg.optim.optimizer import require_parameters
from paramreg.registry import MuP, ParamInfo, Policy, Registry
from paramreg.registry.deciding import decide
from paramreg.registry.decisions import Decision
from paramreg.registry.policies import AnyPolicy
from paramreg.rules import Rule
from paramreg.rules.base import common, wants_offload
from paramreg.schedules import Real, in_stage, is_open_ended
from paramreg.training.distributed.job import Job
from paramreg.training.inputs.loading import OrderedBatches
from paramreg.training.inputs.streams import StreamSampler, is_stream
from paramreg.training.settings import Data, Precision, Stage, Train, WarmStart
from paramreg.training.task import Dataset, Task, with_settings


def _section(kind: type, **field: Any) -> Any:
    def check(recipe: object, attribute: Any, value: Any) -> None:
        for item in value if isinstance(value, tuple) else [value]:
            if not isinstance(item, kind):
                raise ConfigError(
                    f"{attribute.name} takes paramreg.training.{kind.__name__} objects, "
                    f"got {item!r}.",
                    key=attribute.name,
                )

    return attrs.field(validator=check, **field)


@attrs.define(eq=False)
class Recipe:
    """The sections of a config."""

    task: Task = _section(Task)
    data: Data = _section(Data, factory=Data, kw_only=True)
    optimizer: Rule | None = attrs.field(default=None, kw_only=True)
    policies: tuple[AnyPolicy, ...] = attrs.field(default=(), converter=tuple, kw_only=True)
    precision: Precision = _section(Precision, factory=Precision, kw_only=True)
    train: Train = _section(Train, factory=Train, kw_only=True)
    stages: tuple[Stage, ...] = _section(Stage, default=(), converter=tuple, kw_only=True)
    warm_start: tuple[WarmStart, ...] = _section(
        WarmStart, default=(), converter=tuple, kw_only=True
    )
    seed: int = attrs.field(default=0, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if type(self.seed) is not int or not 0 <= self.seed < 2**63:
            raise ConfigError(
                f"seed must be an integer from 0 to 2**63 - 1, got {self.seed!r}.", key="seed"
            )
        length = "steps" if self.train.steps else "epochs" if self.train.epochs else None
        steps = [stage.steps for stage in self.stages]
        is_total = all(steps) and sum(filter(None, steps)) == self.train.steps
        if self.stages and length and not is_total:
            raise ConfigError(
                f"train.{length} is set, but each of the stages has its own length. Set it to "
                f"null, and change those instead, as in stages.0.{length}.",
                key=f"train.{length}",
            )
        if not self.stages and not length:
            raise ConfigError(
                "The run needs a length: set train.steps or train.epochs.", key="train.steps"
            )
        if self.train.update_in_backward and self.precision.loss_scale is not None:
            raise ConfigError(
                "train.update_in_backward cannot be used with precision.loss_scale, which needs "
                "all gradients before the first update. Use bfloat16, which needs no loss scale.",
                key="train.update_in_backward",
            )
        for index, stage in enumerate(self.stages):
            try:
                if stage.task:
                    with_settings(self.task, stage.task)
            except ConfigError as error:
                section = f"stages[{index}].task"
                key = f"{section}.{error.key}" if error.key else section
                raise ConfigError(f"{section}: {error}", key=key) from None
        for before, later in itertools.pairwise(stages_of(self)):
            has_init = any(isinstance(p, Policy) and p.init is not None for p in later.own.policies)
            if has_init and not later.changes_model(before):
                raise ConfigError(
                    f"stages[{later.index}].policies has an init, but that stage creates no "
                    "parameters, and an init never overwrites trained ones. Remove it.",
                    key=f"stages[{later.index}].policies",
                )


def stages_of(recipe: Recipe) -> list["StageRecipe"]:
    """Return the stages of a run. A run that declares none has one."""
    stages = recipe.stages or [Stage(steps=recipe.train.steps, epochs=recipe.train.epochs)]
    return [StageRecipe(recipe, index, stage) for index, stage in enumerate(stages)]


@attrs.frozen(eq=False)
class StageRecipe:
    """One stage, with the run's settings filled in.

    Attributes:
        bases: The model for each ``MuP`` whose base is given as task settings, by its label.
    """

    recipe: Recipe
    index: int
    own: Stage
    bases: dict[str, nn.Module] = attrs.field(factory=dict, init=False)

    @property
    def policies(self) -> dict[str, AnyPolicy]:
        """The run's policies and then the stage's own, by their keys in a config."""
        shared = {f"policies[{i}]": policy for i, policy in enumerate(self.recipe.policies)}
        own = {f"stages[{self.index}].policies[{i}]": p for i, p in enumerate(self.own.policies)}
        return shared | own

    def with_bases(self, bases: Mapping[str, nn.Module]) -> dict[str, AnyPolicy]:
        """Return the policies, with these models in place of the settings that build them.

        A ``MuP`` whose base has not been built is left out. Checking a later stage does not need
        it, and nor does loading a checkpoint, which holds the scaled rules.
        """
        policies: dict[str, AnyPolicy] = {}
        for label, policy in self.policies.items():
            if not (isinstance(policy, MuP) and isinstance(policy.base, Mapping)):
                policies[label] = policy
            elif label in bases:
                policies[label] = attrs.evolve(policy, base=bases[label])
        return policies

    @property
    def task_settings(self) -> dict[str, Any]:
        """This stage's values of the task fields that any stage changes."""
        task = self.recipe.task
        changed = {key for stage in self.recipe.stages for key in stage.task}
        fields = attrs.fields(type(task)) if changed else ()  # type: ignore[arg-type]
        defaults = {f.alias: getattr(task, f.name) for f in fields if f.alias in changed}
        return defaults | dict(self.own.task)

    def task(self, earlier: Task) -> Task:
        """Return a copy of ``earlier`` with this stage's settings and the same fitted state."""
        settings = self.task_settings
        return with_settings(earlier, settings) if settings else earlier

    @property
    def data(self) -> Data:
        """The run's files, with those that this stage names in their place."""
        own = attrs.asdict(self.own.data or Data(), recurse=False)
        return attrs.evolve(self.recipe.data, **{key: files for key, files in own.items() if files})

    def changes_model(self, before: "StageRecipe") -> bool:
        """Whether this stage calls ``Task.grow``, since its task or its training data is new."""
        return self.task_settings != before.task_settings or self.data.train != before.data.train

    @property
    def batch_size(self) -> int:
        return self.own.batch_size or self.recipe.train.batch_size

    def batches(
        self, task: Task, data: Dataset, device: torch.device, job: Job | None = None
    ) -> OrderedBatches:
        """Return the data in batches, in order, for evaluation and inference.

        With a ``job``, ``Batches.map`` divides the batches among its ranks.
        """
        train = self.recipe.train
        return OrderedBatches(
            task=task,
            data=data,
            batch_size=train.eval_batch_size or max(1, self.batch_size // train.accumulation),
            device=device,
            seed=self.recipe.seed,
            workers=train.workers,
            job=job,
        )

    def sampler(self, samples: int) -> StepSampler:
        train = self.recipe.train
        if not samples:
            raise DataError("The training stream holds no samples.", key="data.train")
        key = (self.recipe.seed, self.index) if train.shuffle else None
        sampler = StepSampler(
            size=samples, batch_size=self.batch_size, key=key, drop_last=train.drop_last
        )
        if not sampler.steps_per_epoch:
            raise ConfigError(
                f"train.drop_last leaves no batch: the training data has {samples} samples and "
                f"the batch size is {self.batch_size}.",
                key="train.drop_last",
            )
        return sampler

    def stream_sampler(self) -> StreamSampler:
        train = self.recipe.train
        return StreamSampler(
            batch_size=self.batch_size,
            buffer=train.shuffle_buffer if train.shuffle else None,
            key=(self.recipe.seed, self.index),
            drop_last=train.drop_last,
        )

    def data_order(self, data: Dataset) -> dict[str, Any]:
        """Return the settings that decide the order of the samples."""
        train = self.recipe.train
        order = {"seed": self.recipe.seed, "batch_size": self.batch_size}
        order |= {"shuffle": train.shuffle, "drop_last": train.drop_last}
        if is_stream(data):
            return order | {"shuffle_buffer": train.shuffle_buffer}
        return order | {"training samples": len(data)}

    def steps(self, samples: Callable[[], int]) -> int:
        """The stage's length. ``samples`` is called only if it is given in epochs."""
        return self.own.steps or (self.own.epochs or 0) * self.sampler(samples()).steps_per_epoch

    def decisions(self, registry: Registry, start: int, steps: int) -> dict[ParamInfo, Decision]:
        """Return each parameter's rule, with schedules spanning ``steps`` from update ``start``."""

        def of_stage(value: Real) -> Real:
            return in_stage(value, start, steps)

        def of_run(value: Real) -> Real:
            return of_stage(value) if is_open_ended(value) else value

        default = self.recipe.optimizer and self.recipe.optimizer.map_reals(of_run)
        if self.own.optimizer is not None:
            default = self.own.optimizer.map_reals(of_stage)
        policies = {
            label: policy.map_reals(of_stage if label.startswith("stages") else of_run)
            for label, policy in self.with_bases(self.bases).items()
        }
        return decide(
            registry,
            default,
            policies.values(),
            labels=list(policies),
            fit_declared=lambda rule: rule.map_reals(of_run),
        )

    def check_policies(self, registry: Registry) -> None:
        """Raise any error that applying the stage's policies would, without applying them."""
        self.decisions(registry, 0, 1)

    def master_formats(self, registry: Registry) -> dict[ParamInfo, str]:
        """The ``master`` of each parameter's rule, for ``Registry.cast``."""
        decided = self.decisions(registry, 0, 1).items()
        return {info: common(each.rule, "master") for info, each in decided if each.rule}

    def offloaded(self, registry: Registry) -> list[ParamInfo]:
        """Return the parameters whose rules have ``offload`` set."""
        decided = self.decisions(registry, 0, 1).items()
        return [info for info, each in decided if wants_offload(each.rule)]

    def make_optimizer(
        self, registry: Registry, start: int, steps: int, *, backend: str | None = None
    ) -> RegistryOptimizer:
        """Make the optimizer for a stage of ``steps`` steps, which begins at update ``start``."""
        require_parameters(registry)
        return optimizer_for(
            registry,
            self.decisions(registry, start, steps),
            max_grad_norm=self.recipe.train.max_grad_norm,
            loss_scale=self.recipe.precision.loss_scale,
            statistics=True,
            skip_spikes=self.recipe.train.skip_spikes,
            backend=backend or self.recipe.train.backend,
            seed=self.recipe.seed,
        )
