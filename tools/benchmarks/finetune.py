"""Fine-tuning real models: memory beside Hugging Face's Trainer, and whether exports load."""

import json
import re
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

from benchmarks.resident import in_child, paramreg

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
STEPS, BATCH, WORDS, TEST_ROWS, RATE = 48, 1, 24, 8, 5e-5
NARROW = [
    "precision={params: bfloat16, grads: bfloat16}",
    "optimizer.master=extra8",
    "optimizer.state_bits=8",
    "train.update_in_backward=true",
]
FAST = ["precision.params=float32"]  # not every CPU multiplies bfloat16
IMPORTS = ["transformers:Trainer", "transformers:LlamaForCausalLM", "paramreg:Trainer", "numba"]


def write_data(folder):
    """The starts of paragraphs of Python's language reference, as prompts and completions."""
    paragraphs = re.split(r"\n\n+", "\n\n".join(topics[name] for name in sorted(topics)))
    prose = [p.split() for p in dict.fromkeys(paragraphs) if p[:1].isalpha() and '"' not in p]
    rows = [
        json.dumps({"prompt": " ".join(words[:4]), "completion": " " + " ".join(words[4:WORDS])})
        for words in prose
        if len(words) >= WORDS
    ]
    (folder / "train.jsonl").write_text("\n".join(rows[: STEPS * BATCH]))
    (folder / "test.jsonl").write_text("\n".join(rows[-TEST_ROWS:]))


def tokenized(path, tokenizer):
    rows = []
    for row in map(json.loads, path.read_text().splitlines()):
        ids = [*tokenizer(row["prompt"] + row["completion"]).input_ids, tokenizer.eos_token_id]
        given = len(tokenizer(row["prompt"]).input_ids)
        rows.append({"input_ids": ids, "labels": [-100] * given + ids[given:]})
    return rows


@torch.no_grad()
def test_loss(model, tokenizer, folder):
    """By transformers alone."""
    total = count = 0
    for row in tokenized(folder / "test.jsonl", tokenizer):
        scored = sum(label >= 0 for label in row["labels"])
        total += model.eval()(**{k: torch.tensor([v]) for k, v in row.items()}).loss.item() * scored
        count += scored
    return total / count


def ours(folder, name, model, *overrides):
    run = Path(folder, name)
    data = [f"data.train={folder}/train.jsonl", f"data.test={folder}/test.jsonl"]
    loop = [f"train.batch_size={BATCH}", "train.shuffle=false", "train.max_grad_norm=null"]
    settings = [f"task.model={model}", "train.device=cpu", *data, *loop, *overrides]
    paramreg("train", "finetune", *settings, "--out", run)
    return json.loads((run / "result.json").read_text())["loss"]


def theirs(folder):
    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *arguments):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    folder, tokenizer = Path(folder), transformers.AutoTokenizer.from_pretrained(SMOL)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    before = test_loss(model, tokenizer, folder)
    arguments = transformers.TrainingArguments(
        folder / "theirs",
        per_device_train_batch_size=BATCH,
        num_train_epochs=1,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_strategy="no",
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    rows = tokenized(folder / "train.jsonl", tokenizer)
    InOrder(model, arguments, transformers.DataCollatorForSeq2Seq(tokenizer), rows).train()
    return before, test_loss(model, tokenizer, folder)


def memory(folder):
    full = ["task.lora=null", f"optimizer.lr={RATE}", *NARROW]
    ours(folder, "warm", SMOL, *full, "train.epochs=null", "train.steps=1")  # compiles the kernels
    (before, their_loss), *their_bytes = in_child(theirs, folder, imports=IMPORTS)
    our_loss, *our_bytes = in_child(ours, folder, "narrow", SMOL, *full, imports=IMPORTS)
    their_peak, our_peak = (peak - imports for imports, peak in (their_bytes, our_bytes))
    print(
        f"peak memory net of imports: {our_peak / 1e6:,.0f} MB beside {their_peak / 1e6:,.0f} MB, "
        f"{our_peak / their_peak:.3f}x\n"
        f"test loss, from {before:.4f}: {our_loss:.4f} beside {their_loss:.4f}",
        flush=True,
    )


def export(folder, model, is_lora):
    import peft

    name = f"{Path(model).name}-{'lora' if is_lora else 'full'}"
    full = ["task.lora=null", f"optimizer.lr={RATE}", "optimizer.state_bits=8"]
    loss = ours(
        folder, name, model, "train.epochs=null", "train.steps=4", *FAST, *([] if is_lora else full)
    )
    checkpoint = max((folder / name / "checkpoints").glob("step-*"))
    size = sum(file.stat().st_size for file in checkpoint.rglob("*"))
    forms = {"model": (transformers.AutoModelForCausalLM, ["--merge"])}
    forms |= {"adapter": (peft.AutoPeftModelForCausalLM, [])} if is_lora else {}
    for form, (auto, flags) in forms.items():
        out = folder / f"{name}-{form}"
        paramreg("export", folder / name, "--out", out, *flags)
        loaded = auto.from_pretrained(out, dtype="auto")
        found = test_loss(loaded, transformers.AutoTokenizer.from_pretrained(out), folder)
        print(
            f"{name}: loss {loss:.4f}, and {found:.4f} from the exported {form} in {loaded.dtype}; "
            f"a checkpoint has {size / 1e6:.1f} MB",
            flush=True,
        )


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_data(folder)
        memory(folder)
        for model in (GPT2, SMOL):
            for is_lora in (True, False):
                export(folder, model, is_lora)
