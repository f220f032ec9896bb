"""``attach`` in one process. The oracle is the same ``Trainer`` with torch's AdamW."""

import math
import subprocess
import sys

import pytest
import torch

import paramreg as pr
from paramreg.errors import CheckpointError, ConfigError

accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")

from paramreg.integrations.hugging_face import attach  # noqa: E402
from tests.integrations import hugging_face_runs as runs  # noqa: E402
from tests.integrations.hugging_face_runs import (  # noqa: E402
    HALFWAY,
    STEPS,
    assert_same_norms,
    assert_same_run,
    fit,
    fit_plainly,
    logged,
    make_model,
    make_trainer,
    weights,
)


@pytest.fixture(autouse=True)
def _no_garbage_collection(monkeypatch):
    """The Trainer's collection before each run would take longer than the run."""
    monkeypatch.setattr(accelerate.utils.memory, "clear_device_cache", lambda **_: None)


def test_without_policies_the_run_is_the_trainers_own(tmp_path):
    theirs = fit_plainly(make_trainer(tmp_path))
    ours = fit(make_trainer(tmp_path), backend="auto")
    assert_same_run(ours, theirs)
    assert_same_norms(ours, theirs)
    assert min(logged(ours, "grad_norm")) > ours.args.max_grad_norm == 0.3


@pytest.mark.parametrize(
    "arguments",
    [
        {"max_grad_norm": 0, "weight_decay": 0},
        {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 0.004}},
    ],
    ids=["unclipped", "min_lr"],
)
def test_other_arguments_with_tied_and_frozen_weights(tmp_path, arguments):
    def make():
        model = make_model(tie_word_embeddings=True)
        model.model.norm.requires_grad_(False)
        return make_trainer(tmp_path, model, save_strategy="no", **arguments)

    assert_same_run(fit(make()), fit_plainly(make()))


def test_a_final_rate_refers_to_the_trainers_rate_and_not_to_another_rules(tmp_path):
    schedule = {"lr_scheduler_type": "polynomial", "lr_scheduler_kwargs": {"lr_end": 0.004}}
    trainer = make_trainer(tmp_path, save_strategy="no", **schedule)
    fit(trainer, [pr.Policy(tags="head", optimizer=pr.SGD(lr=0.5))])
    rates = [group["lr"] for group in trainer.optimizer.param_groups]
    assert rates == pytest.approx([0.004, 0.004, 0.2])


def test_a_subclass_chooses_which_parameters_decay(tmp_path):
    class DecaysBiases(transformers.Trainer):
        def get_decay_parameter_names(self, model):
            return [name for name, _ in model.named_parameters() if "bias" in name]

    def make():
        return make_trainer(tmp_path, kind=DecaysBiases, save_strategy="no")

    assert_same_run(fit(make()), fit_plainly(make()))


def test_policies_and_keywords_refine_the_trainers_settings(tmp_path):
    trainer = make_trainer(tmp_path)
    attach(trainer, [pr.Policy(name="nothing", frozen=True)])
    with pytest.raises(ConfigError, match=r"policies\[0\].* matches no parameter"):
        trainer.train()

    policies = (pr.Policy(name=name, set={"lr": 0.5}) for name in ["*.norm.weight"])
    attach(trainer, policies, default=pr.Lion(lr=0.1, weight_decay=0.2))
    with (
        pytest.warns(UserWarning, match=r"learning_rate=0\.01 has no effect"),
        pytest.warns(UserWarning, match=r"weight_decay=0\.5 has no effect"),
    ):
        registry = trainer.create_optimizer().registry
    assert registry["model.norm.weight"].optimizer == pr.Lion(lr=0.5, weight_decay=0)
    assert registry["lm_head.weight"].optimizer == pr.Lion(lr=0.1, weight_decay=0.2)

    clipped = fit(make_trainer(tmp_path, max_grad_norm=0), max_grad_norm=0.3)
    assert_same_run(clipped, fit_plainly(make_trainer(tmp_path)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_muon_with_8_bit_state_resumes_exactly(tmp_path, dtype):
    master = pr.Policy(set={"master": "extra8" if dtype.itemsize == 2 else "float32"})
    policies = [*runs.MUON_IN_8_BITS, master]
    runs.check_resuming(
        lambda folder: make_trainer(folder, make_model().to(dtype)), tmp_path, policies
    )


@pytest.mark.parametrize("weight_decay", [0, 0.5])
def test_a_run_that_began_without_attach_resumes_with_it(tmp_path, weight_decay):
    theirs = fit_plainly(make_trainer(tmp_path, weight_decay=weight_decay))
    trainer = make_trainer(tmp_path, make_model(seed=1), weight_decay=weight_decay)
    # This makes more groups than were saved. Without decay and policies there are fewer.
    policies = [pr.Policy(name="*.norm.*", set={"min_capacity": 1})] if weight_decay else []
    assert_same_run(fit(trainer, policies, tmp_path / f"checkpoint-{HALFWAY}"), theirs)

    with pytest.raises(CheckpointError, match="momentum_buffer"):
        fit(make_trainer(tmp_path), runs.MUON_IN_8_BITS, tmp_path / f"checkpoint-{HALFWAY}")
    trainer = make_trainer(tmp_path)
    trainer.model.lm_head.requires_grad_(False)
    with pytest.raises(CheckpointError, match="made without attach"):
        fit(trainer, checkpoint=tmp_path / f"checkpoint-{HALFWAY}")


def test_each_model_from_model_init_gets_an_optimizer_for_the_current_arguments(tmp_path):
    def make():
        return make_trainer(tmp_path, model_init=lambda: make_model(), save_strategy="no")

    ours, theirs = fit(make()), make()
    for trainer in (ours, theirs):
        trainer.args.learning_rate = 0.003
        trainer.train()
    assert_same_run(ours, theirs)


def test_auto_find_batch_size(tmp_path):
    class SmallMemory(transformers.Trainer):
        def training_step(self, model, inputs, *args):
            loss = super().training_step(model, inputs, *args)
            if len(inputs["labels"]) > 2:
                raise RuntimeError("CUDA out of memory.")
            return loss

    def make():
        arguments = {"auto_find_batch_size": True, "per_device_train_batch_size": 3}
        return make_trainer(tmp_path, kind=SmallMemory, save_strategy="no", **arguments)

    assert_same_run(fit(make()), fit_plainly(make()))


def multiplying_gradients(factors):
    """Return a Trainer class that multiplies the head's gradient at some steps."""

    class Planting(transformers.Trainer):
        def training_step(self, model, *args):
            loss = super().training_step(model, *args)
            model.lm_head.weight.grad *= factors.get(self.state.global_step, 1)
            return loss

    return Planting


def test_grad_scaler_unscales_before_our_clipping_and_its_skips_are_counted(tmp_path):
    def make():
        # Accelerate does not notice the skips of torch's fused AdamW.
        kind = multiplying_gradients({2: math.inf})
        trainer = make_trainer(tmp_path, kind=kind, optim="adamw_torch")
        # What fp16=True sets up on a GPU. Accelerate makes no scaler on a CPU.
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
        trainer.accelerator.native_amp = True
        trainer.accelerator.autocast_handler = accelerate.AutocastKwargs(enabled=False)
        return trainer

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(accelerate.Accelerator, "mixed_precision", "fp16")
        ours, theirs = fit(make()), fit_plainly(make())
    assert_same_run(ours, theirs)
    assert ours.accelerator.scaler.get_scale() == 2**15
    assert logged(ours, "skipped_steps") == [0, 0, 1, 1, 1, 1]
    assert logged(ours, "grad_norm")[3:] == pytest.approx(logged(theirs, "grad_norm")[3:], rel=1e-4)


def test_a_skipped_step_is_logged_holds_the_scheduler_and_is_resumed(tmp_path):
    kind = multiplying_gradients({1: math.nan, 4: math.inf})
    first = fit(make_trainer(tmp_path, kind=kind))
    assert logged(first, "skipped_steps") == [0, 1, 1, 1, 2, 2]
    assert first.lr_scheduler.last_epoch == first.optimizer.optimizer.updates == STEPS - 2

    resumed = fit(make_trainer(tmp_path, kind=kind), (), tmp_path / f"checkpoint-{HALFWAY}")
    assert logged(resumed, "skipped_steps") == logged(first, "skipped_steps")
    torch.testing.assert_close(weights(resumed.model), weights(first.model), rtol=0, atol=0)


def test_the_log_has_the_largest_update_ratio_and_prodigys_d(tmp_path):
    class Watching(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            self.before = weights(model)

        def on_optimizer_step(self, *args, model, optimizer, **kwargs):
            pairs = zip(self.before.values(), weights(model).values(), strict=True)
            ratios.append(max(((new - old).norm() / new.norm()).item() for old, new in pairs))
            distances.append(optimizer.state[model.lm_head.weight]["d"].item())

    ratios, distances = [], []
    model = make_model(attention_bias=False)  # a bias that starts at zero would have a ratio of 1
    arguments = {"max_grad_norm": 0, "learning_rate": 1.0, "weight_decay": 0}  # as Prodigy's own
    trainer = make_trainer(tmp_path, model, save_strategy="no", **arguments)
    trainer.train_dataset = runs.SAMPLES[:4]  # d grows while the gradients agree
    trainer.add_callback(Watching)
    fit(trainer, default=pr.Prodigy(d0=1e-3))
    assert logged(trainer, "max_update_ratio") == pytest.approx(ratios, rel=1e-4)
    assert logged(trainer, "prodigy_d") == distances
    assert distances[-1] > distances[0] and min(logged(trainer, "grad_norm")) > 0


def test_a_spike_is_skipped(tmp_path):
    arguments = {"max_steps": 14, "save_strategy": "no", "gradient_accumulation_steps": 1}
    trainer = make_trainer(tmp_path, kind=multiplying_gradients({12: 100}), **arguments)
    fit(trainer, skip_spikes=6, statistics=False)
    assert logged(trainer, "skipped_steps") == [0] * 12 + [1, 1]
    assert "max_update_ratio" not in trainer.state.log_history[0]


@pytest.mark.sim
def test_offloaded_state_stays_on_the_host_and_resumes(tmp_path, sim, monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "sim")
    policies = [*runs.MUON_IN_8_BITS, pr.Policy(set={"offload": True})]

    def make(folder):
        model = make_model(attn_implementation="eager")
        return make_trainer(folder, model, use_cpu=False, dataloader_pin_memory=False)

    trainer = runs.check_resuming(make, tmp_path, policies)
    assert trainer.model.device.type == "sim"
    optimizer = trainer.optimizer.optimizer
    assert all(value.is_cpu for state in optimizer.state.values() for value in state.values())
    sim.reset()
    trainer.accelerator.prepare(optimizer)
    assert sim.counts["to_device"] == 0


def test_sparse_gradients_need_no_subclass(tmp_path):
    def run(sparse):
        trainer = make_trainer(tmp_path, save_strategy="no")
        trainer.model.model.embed_tokens.sparse = sparse
        return fit(trainer, [pr.Policy(tags="embedding", optimizer=pr.SGD(lr=0.1))])

    ours, dense = run(sparse=True), run(sparse=False)
    assert_same_run(ours, dense)
    assert_same_norms(ours, dense)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"is_deepspeed_enabled": True}, "DeepSpeed.*Use FSDP2"),
        ({"is_fsdp_enabled": True}, "FSDP1.*Use FSDP2"),
        ({"optimizer_cls_and_kwargs": (torch.optim.SGD, {})}, "ignore.*optimizer_cls_and_kwargs"),
    ],
)
def test_trainers_that_cannot_work_are_refused(tmp_path, attributes, message):
    trainer = make_trainer(tmp_path)
    vars(trainer).update(attributes)
    with pytest.raises(ConfigError, match=message):
        attach(trainer)


def test_a_refused_call_leaves_the_trainer_as_it_was(tmp_path):
    trainer = make_trainer(tmp_path, max_steps=1)
    for keywords, message in [
        ({"skip_spike": 6}, "no keyword 'skip_spike'"),
        ({"max_grad_norm": -1}, "max_grad_norm must be"),
        ({"loss_scale": "dynamic"}, "fp16=True"),
        ({"policies": [{"set": {"lr": 1}}]}, r"policies\[0\] must be a Policy"),
        ({"default": torch.optim.SGD}, "default must be a rule"),
    ]:
        with pytest.raises(ConfigError, match=message):
            attach(trainer, **keywords)
    with pytest.raises(ConfigError, match=r"needs a transformers\.Trainer, got Llama"):
        attach(trainer.model)
    with pytest.raises(ConfigError, match="optim='adafactor'"):
        attach(make_trainer(tmp_path, optim="adafactor"))

    trainer.train()
    assert type(trainer.optimizer.optimizer) is torch.optim.AdamW
    with pytest.raises(ConfigError, match=r"before train\(\)"):
        attach(trainer)
    trainer.optimizer = trainer.lr_scheduler = None
    assert fit(trainer).optimizer.optimizer.updates == 1


def test_another_optimizer_is_not_silently_replaced_or_left_unclipped(tmp_path):
    class OwnOptimizer(transformers.Trainer):
        def create_optimizer(self, *args):
            return super().create_optimizer(*args)

    trainer = make_trainer(tmp_path, kind=OwnOptimizer)
    with pytest.warns(UserWarning, match=r"replaces OwnOptimizer\.create_optimizer"):
        attach(trainer)
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters())
    with pytest.raises(ConfigError, match="SGD after attach"):
        trainer.train()


@pytest.mark.slow
def test_paramreg_does_not_import_transformers():
    code = "import sys, paramreg.integrations; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
