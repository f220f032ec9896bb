"""A tiny Llama under transformers' ``Trainer``, and checks that several test files share."""

import torch
import transformers
from torch.distributed.tensor import DTensor

import paramreg as pr
from paramreg.integrations.hugging_face import attach

STEPS, HALFWAY = 6, 3
TOKENS = torch.randint(3, 128, (40, 8), generator=torch.Generator().manual_seed(0))
SAMPLES = [{"input_ids": row, "labels": row} for row in TOKENS]
# None of these is a default, and each is large enough to matter.
ARGUMENTS = {
    "max_steps": STEPS,
    "save_steps": HALFWAY,
    "logging_steps": 1,
    "learning_rate": 0.01,
    "adam_beta1": 0.8,
    "adam_beta2": 0.9,
    "adam_epsilon": 1e-4,
    "weight_decay": 0.5,
    "max_grad_norm": 0.3,
    "warmup_steps": 2,
    "lr_scheduler_type": "cosine",
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "use_cpu": True,
    "report_to": "none",
    "disable_tqdm": True,
}
MUON_IN_8_BITS = [
    pr.Policy(tags="weight", exclude={"tags": "head"}, optimizer=pr.Muon(lr=0.02)),
    pr.Policy(set={"state_bits": 8}),
]


def make_model(seed=0, **settings):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128}
    settings = sizes | {"attention_bias": True} | settings
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **settings)
    return transformers.LlamaForCausalLM(config)


def make_trainer(folder, model=None, kind=transformers.Trainer, model_init=None, **arguments):
    arguments = transformers.TrainingArguments(str(folder), **ARGUMENTS | arguments)
    model = make_model() if model is None and model_init is None else model
    return kind(model, arguments, train_dataset=SAMPLES, model_init=model_init)


def fit(trainer, policies=(), checkpoint=None, **keywords):
    attach(trainer, policies, **{"backend": "torch"} | keywords)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return trainer


def fit_plainly(trainer):
    trainer.train()
    return trainer


def whole(tensor):
    return (
        (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor)
        .detach()
        .to("cpu", copy=True)
    )


def weights(model):
    return {unwrapped(name): whole(param) for name, param in model.named_parameters()}


def unwrapped(name):
    return name.replace("._checkpoint_wrapped_module", "")


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if "loss" in entry]


def assert_same_run(ours, theirs):
    assert isinstance(ours.optimizer.optimizer, pr.RegistryOptimizer)
    torch.testing.assert_close(weights(ours.model), weights(theirs.model), rtol=0, atol=1e-5)
    assert logged(ours, "learning_rate") == logged(theirs, "learning_rate")


def assert_same_norms(ours, theirs):
    norms = [torch.tensor(logged(trainer, "grad_norm")) for trainer in (ours, theirs)]
    torch.testing.assert_close(*norms, rtol=1e-4, atol=0, equal_nan=True)


def assert_muon_in_8_bits(optimizer):
    states = [state for state in optimizer.state.values() if "momentum_buffer" in state]
    assert any(state["momentum_buffer"].element_size() == 1 for state in states)


def check_resuming(make, folder, policies=MUON_IN_8_BITS, **keywords):
    """Train with ``make(folder)``, and again from its middle. Return the first trainer."""
    first = make(folder / "first")
    before = weights(first.model)
    fit(first, policies, **keywords)
    after = weights(first.model)
    optimizer = first.optimizer.optimizer
    assert_muon_in_8_bits(optimizer)
    assert optimizer.updates == STEPS
    for name, param in first.model.named_parameters():
        assert before[unwrapped(name)].equal(after[unwrapped(name)]) != param.requires_grad, name

    checkpoint = folder / "first" / f"checkpoint-{HALFWAY}"
    resumed = fit(make(folder / "second"), policies, checkpoint, **keywords)
    torch.testing.assert_close(weights(resumed.model), after, rtol=0, atol=0)
    assert resumed.optimizer.optimizer.updates == STEPS
    assert logged(resumed, "grad_norm") == logged(first, "grad_norm")
    return first
