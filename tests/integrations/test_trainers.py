"""Under each trainer, a run that is stopped and resumed equals the plain loop bit for bit."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import paramreg as pr
from tests.integrations import parts
from tests.integrations.parts import HALFWAY, LABELS, STEPS, TOKENS, assert_identical, values

SAMPLES = [
    {"tokens": tokens, "labels": label}
    for tokens, label in zip(TOKENS.flatten(0, 1), LABELS.flatten(), strict=True)
]


def test_accelerate(tmp_path):
    accelerate = pytest.importorskip("accelerate")

    def prepared(seed):
        accelerator, model = accelerate.Accelerator(cpu=True), parts.make_model(seed)
        optimizer = parts.make_optimizer(model, max_grad_norm=0.5)
        return accelerator, accelerator.prepare(model, optimizer, parts.make_scheduler(optimizer))

    accelerator, run = prepared(seed=0)
    assert_identical(values(run[0]), values(parts.make_model(half=None)))
    parts.train(*run, range(HALFWAY))
    accelerator.save_state(tmp_path)

    accelerator, run = prepared(seed=1)
    accelerator.load_state(tmp_path)
    parts.train(*run, range(HALFWAY, STEPS))
    assert_identical(values(run[0]), parts.uninterrupted(max_grad_norm=0.5))


@pytest.mark.parametrize("sparse", [False, True])
def test_hugging_face_trainer(tmp_path, sparse):
    transformers = pytest.importorskip("transformers")

    class Model(nn.Module):
        def __init__(self, seed):
            super().__init__()
            self.net = parts.make_model(seed)

        def forward(self, tokens, labels):
            return {"loss": self.net(tokens, labels, sparse=sparse)}

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, train_dataset=None):
            return torch.utils.data.SequentialSampler(SAMPLES)

    def fit(seed, checkpoint=None):
        model = Model(seed)
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=STEPS,
            save_steps=HALFWAY,
            report_to="none",
            per_device_train_batch_size=4,
            max_grad_norm=0,
            use_cpu=True,
            disable_tqdm=True,
        )
        optimizers = parts.make_optimizer(model, max_grad_norm=0.5), None
        trainer = InOrder(model, arguments, train_dataset=SAMPLES, optimizers=optimizers)
        trainer.train(resume_from_checkpoint=checkpoint)
        return values(model.net)

    expected = parts.uninterrupted(sparse=sparse, max_grad_norm=0.5)
    assert_identical(fit(seed=0), expected)
    assert_identical(fit(seed=1, checkpoint=str(tmp_path / f"checkpoint-{HALFWAY}")), expected)


@pytest.mark.slow
def test_hugging_face_trainer_with_torchs_sparse_gradients(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(nn.Module):
        def __init__(self, sparse):
            super().__init__()
            torch.manual_seed(0)
            self.table, self.head = nn.EmbeddingBag(9, 4, sparse=sparse), nn.Linear(4, 9)

        def forward(self, tokens, labels):
            return {"loss": nn.functional.cross_entropy(self.head(self.table(tokens)), labels)}

    class SparseTrainer(transformers.Trainer):
        def _get_grad_norm(self, model, grad_norm=None):
            return self.optimizer.optimizer.last_step.grad_norm

    def fit(sparse):
        model = Model(sparse)
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=2,
            save_strategy="no",
            max_grad_norm=0,
            use_cpu=True,
            report_to="none",
        )
        optimizer = parts.make_optimizer(model, max_grad_norm=0.1)
        optimizer.update_hyper_parameters({"momentum": 0}, tags="embedding")
        SparseTrainer(model, arguments, train_dataset=SAMPLES, optimizers=(optimizer, None)).train()
        assert optimizer.last_step.grad_norm > 0.1
        return values(model)

    torch.testing.assert_close(fit(sparse=True), fit(sparse=False))


@pytest.mark.filterwarnings("ignore:.*(many workers|dirpath has changed|LeafSpec)")
def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")

    class Module(lightning.LightningModule):
        def __init__(self, seed):
            super().__init__()
            self.net = parts.make_model(seed)

        def train_dataloader(self):
            start = 4 * HALFWAY * self.current_epoch
            return DataLoader(SAMPLES[start : start + 4 * HALFWAY], batch_size=4)

        def training_step(self, batch):
            return self.net(**batch)

        def configure_optimizers(self):
            optimizer = parts.make_optimizer(self)
            return [optimizer], [{"scheduler": parts.make_scheduler(optimizer), "interval": "step"}]

    def fit(seed, epochs, checkpoint=None, **options):
        monitor = lightning.callbacks.LearningRateMonitor(log_momentum=True, log_weight_decay=True)
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            reload_dataloaders_every_n_epochs=1,
            callbacks=[monitor],
            logger=lightning.loggers.CSVLogger(tmp_path),
            log_every_n_steps=1,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        )
        trainer.fit(Module(seed), ckpt_path=checkpoint)
        assert len(monitor.lrs) == 3
        return trainer

    first = fit(seed=0, epochs=1)
    resumed = fit(seed=1, epochs=2, checkpoint=first.checkpoint_callback.best_model_path)
    assert (first.global_step, resumed.global_step) == (HALFWAY, STEPS)
    assert_identical(values(resumed.lightning_module.net), parts.uninterrupted())

    clipped = values(fit(seed=0, epochs=2, gradient_clip_val=0.5).lightning_module.net)
    torch.testing.assert_close(clipped, parts.uninterrupted(max_grad_norm=0.5), rtol=0, atol=5e-3)


@pytest.mark.filterwarnings("ignore:.*(many workers|dirpath has changed|LeafSpec|eval mode)")
def test_lightnings_backbone_finetuning_acts_as_with_torchs_optimizer(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")

    class Module(lightning.LightningModule):
        def __init__(self, make_optimizer):
            super().__init__()
            torch.manual_seed(0)
            self.backbone, self.head, self.make = nn.Linear(3, 3), nn.Linear(3, 1), make_optimizer

        def training_step(self, batch):
            return self.head(self.backbone(batch)).square().mean()

        def configure_optimizers(self):
            return self.make(self)

    def fit(make_optimizer, epochs, checkpoint=None):
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            callbacks=[lightning.callbacks.BackboneFinetuning(1, initial_denom_lr=1)],
            default_root_dir=tmp_path,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(Module(make_optimizer), DataLoader(torch.eye(3)), ckpt_path=checkpoint)
        return trainer

    def ours(model):
        return pr.RegistryOptimizer(model, pr.Adam(lr=0.01), backend="torch")

    theirs = fit(lambda model: torch.optim.Adam(model.head.parameters(), lr=0.01), epochs=3)
    first = fit(ours, epochs=2)
    assert [group["lr"] for group in first.optimizers[0].param_groups] == [0.01, 0.001]
    resumed = fit(ours, 3, first.checkpoint_callback.best_model_path)
    assert [group["lr"] for group in resumed.optimizers[0].param_groups] == [0.01, 0.002]
    torch.testing.assert_close(resumed.model.state_dict(), theirs.model.state_dict())
