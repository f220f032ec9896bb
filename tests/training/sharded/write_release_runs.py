"""Write ``release_runs/``: a tiny Llama, and fine-tuning runs of it under fsdp on two ranks.

The committed files were written by release e4a91e5, by running this file with that release on
``PYTHONPATH``. Do not write them again with newer code.
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import torch

import paramreg as pr
from paramreg.tasks.causal_lm import CausalLM, Lora
from paramreg.training import Data, Train, launch

FOLDER = Path(__file__).with_name("release_runs")
WORDS = ["<end>", "<unknown>", *"abcdefghi"]
PAIRS = ["a b| c", "b| d e", "c a h| f", "d d| g h a", "e| e", "f g a b c| i a", "h i| b"]


def finetune(name, out, folder=FOLDER, task=CausalLM, train=(), **sections):
    """Four steps, with batches of 5 and 2 samples. ``name`` is "full" or "lora"."""
    settings = {"batch_size": 5, "accumulation": 2, "eval_batch_size": 2, "max_grad_norm": 1.0}
    settings |= {"strategy": "fsdp", "backend": "torch", "device": "cpu", "checkpoint_every": 2}
    settings |= {"steps": None if "stages" in sections else 4, **dict(train)}
    sections.setdefault("optimizer", pr.AdamW(lr=0.02, eps=1e-3))
    return pr.Trainer(
        task(model=folder / "model", context=16, lora=Lora(rank=2) if name == "lora" else None),
        data=Data(train=folder / "pairs.jsonl", test=folder / "pairs.jsonl"),
        train=Train(**settings),
        out=out,
        **sections,
    )


def write_model(folder, **sizes):
    import tokenizers
    import transformers

    vocabulary = {word: number for number, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unknown>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.save_pretrained(folder / "model")
    config = {"vocab_size": len(WORDS), "hidden_size": 8, "intermediate_size": 6}
    config |= {"num_hidden_layers": 3, "num_attention_heads": 2, "max_position_embeddings": 32}
    config |= {"initializer_range": 0.2, "tie_word_embeddings": True, "eos_token_id": 0, **sizes}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config))
    model.save_pretrained(folder / "model")
    pairs = (dict(zip(("prompt", "completion"), p.split("|"), strict=True)) for p in PAIRS)
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))


if __name__ == "__main__" and sys.argv[1:]:  # on each rank
    with contextlib.chdir(FOLDER):
        for name in ("full", "lora"):
            finetune(name, name, Path()).fit()
elif __name__ == "__main__":
    write_model(FOLDER)
    with contextlib.chdir(FOLDER.parent):
        assert launch(2, ["rank"], module=Path(__file__).stem) == 0
    for run in (FOLDER / "full", FOLDER / "lora"):  # keep step 2 and the final weights
        shutil.rmtree(run / "checkpoints" / "step-00000004")
        for path in run.iterdir():
            if path.name not in ("checkpoints", "weights.safetensors"):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
