"""Peak memory under fsdp, from the build to the final weights, against one process.

Each process first trains a tiny model of the same kind. Its peak resident size after that is the
empty run, and is taken off. Linux only.
"""

import contextlib
import gc
import json
import re
import sys
import tempfile
from pathlib import Path

import attrs
import torch
import torch.nn.functional as F
from torch import nn

import paramreg as pr
from paramreg.tasks.causal_lm import CausalLM, Lora
from paramreg.training import Data, Train, launch, ranks

RANKS, STEPS, CONTEXT = 4, 3, 8


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


class Transformer(nn.Module):
    def __init__(self, words, width, layers):
        super().__init__()
        self.words = nn.Embedding(words, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Linear(width, words)

    def forward(self, ids):
        x = self.words(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x.flatten(0, 1))


@attrs.define(kw_only=True)
class NextWord(pr.Task):
    words: int = 4096
    width: int = 768
    layers: int = 20
    context: int = CONTEXT

    def dataset(self, path, split):
        generator = torch.Generator().manual_seed(0)
        samples = 1024 if split == "train" else RANKS
        return torch.randint(self.words, (samples, self.context + 1), generator=generator)

    def build_model(self, train_data):
        return Transformer(self.words, self.width, self.layers)

    def loss(self, model, ids):
        logits, targets = model(ids[:, :-1]), ids[:, 1:].flatten()
        return F.cross_entropy(logits, targets, reduction="sum"), len(targets)


@attrs.define(kw_only=True)
class Clicks(pr.Task):
    """One table holds 80% of the parameters, so it must never be whole either."""

    rows: tuple[int, ...] = (1_800_000, 300_000, 150_000)

    def dataset(self, path, split):
        generator = torch.Generator().manual_seed(0)
        return torch.randint(1 << 30, (1024 if split == "train" else 64, 20), generator=generator)

    def build_model(self, train_data):
        def forward(model, ids):
            bags = [
                pr.brew.embedding_bag(model, ids % rows, None, f"table{n}", rows, 64)
                for n, rows in enumerate(self.rows)
            ]
            return pr.brew.fc(model, torch.cat(bags, dim=1), "head", 1)[:, 0]

        return pr.ModelHelper(forward).build(torch.zeros(1, 1, dtype=torch.int64))

    def loss(self, model, ids):
        return F.mse_loss(model(ids), ids[:, 0] % 2 * 1.0, reduction="sum"), len(ids)


# The tiny task, the large one, the rule and the batch size.
CASES = {
    "transformer": (NextWord(words=64, width=16, layers=2), NextWord(), pr.AdamW(), RANKS),
    "tables": (Clicks(rows=(50, 20)), Clicks(), pr.Adagrad(lr=0.01), 256),
}


# The sizes of a Llama, and whether it gets adapters. causal_lm runs on stock FSDP2.
LLAMA = {
    "vocab_size": 16384,
    "hidden_size": 640,
    "intermediate_size": 1728,
    "num_hidden_layers": 12,
}
LLAMA_CASES = {
    "llama": (False, False),
    "tied llama": (True, False),
    "llama with LoRA": (False, True),
}


def write_llamas(root, tied):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0, "a": 1, "b": 2}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    for name, sizes in (("tiny", dict.fromkeys(LLAMA, 8)), ("full", LLAMA)):
        config = transformers.LlamaConfig(**sizes, num_attention_heads=4, tie_word_embeddings=tied)
        transformers.LlamaForCausalLM(config).save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)
    (root / "texts.jsonl").write_text('{"text": "a b b a b a b"}\n' * 10 * RANKS)


def settings_of(case, root):
    if case in CASES:
        return *CASES[case], Data()
    lora = Lora() if LLAMA_CASES[case][1] else None
    tasks = (CausalLM(model=root / name, context=CONTEXT, lora=lora) for name in ("tiny", "full"))
    return *tasks, pr.AdamW(), RANKS, Data(train=root / "texts.jsonl")


def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def train_and_resume(task, rule, batch_size, data, out):
    """Build, train, save while training, evaluate and write the weights. Then resume for a step."""
    for steps in (STEPS - 1, STEPS):
        train = Train(
            steps=steps,
            batch_size=batch_size,
            checkpoint_every=1,
            keep_checkpoints=1,
            strategy="fsdp",
            device="cpu",
        )
        trainer = pr.Trainer(task, data=data, optimizer=rule, train=train, out=out)
        trainer.fit(resume=True)
        parameters = sum(param.numel() for param in trainer.model.parameters())
        del trainer
        gc.collect()
    return parameters


def on_each_rank(case, root):
    tiny, large, *settings = settings_of(case, root)
    train_and_resume(tiny, *settings, root / "empty")
    empty = peak_bytes()
    parameters = train_and_resume(large, *settings, root / "large")
    peaks = ranks.gather_objects(peak_bytes() - empty)
    if ranks.rank() == 0:
        (root / "peaks.json").write_text(json.dumps([parameters, peaks]))


def measure(case, size):
    with tempfile.TemporaryDirectory() as root, contextlib.chdir(Path(__file__).parents[1]):
        if case in LLAMA_CASES:
            write_llamas(Path(root), tied=LLAMA_CASES[case][0])
        if status := launch(size, [case, root], module="benchmarks.sharding"):
            raise SystemExit(status)
        return json.loads(Path(root, "peaks.json").read_text())


def main():
    for case in (*CASES, *LLAMA_CASES):
        (parameters, (alone,)), (_, peaks) = measure(case, 1), measure(case, RANKS)
        print(
            f"{case}, {parameters / 1e6:.0f} million parameters: "
            f"one process {alone / 1e6:,.0f} MB; "
            f"{RANKS} ranks {', '.join(f'{peak / 1e6:,.0f}' for peak in peaks)} MB; "
            f"highest ratio {max(peaks) / alone:.3f}"
        )


if __name__ == "__main__":
    on_each_rank(sys.argv[1], Path(sys.argv[2]))
