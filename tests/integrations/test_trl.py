"""``attach`` under TRL's trainers."""

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def runs():
    pytest.importorskip("trl", minversion="1.0")  # which needs transformers 4.56.2
    from tests.integrations import hugging_face_runs

    return hugging_face_runs


def make_tokenizer():
    import tokenizers
    import transformers

    words = {str(number): number for number in range(128)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="0", eos_token="2"
    )


def texts(tokens):
    return ["".join(f" {token}" for token in row) + " " for row in tokens.tolist()]


def check(runs, make, folder):
    ours, theirs = runs.fit(make(folder)), runs.fit_plainly(make(folder))
    runs.assert_same_run(ours, theirs)
    runs.assert_same_norms(ours, theirs)
    return runs.check_resuming(make, folder)


def test_sft_trainer_with_lora(runs, tmp_path):
    import datasets
    import peft
    import trl

    def make(folder):
        return trl.SFTTrainer(
            runs.make_model(),
            trl.SFTConfig(str(folder), bf16=False, **runs.ARGUMENTS),
            train_dataset=datasets.Dataset.from_dict({"text": texts(runs.TOKENS)}),
            processing_class=make_tokenizer(),
            peft_config=peft.LoraConfig(r=64, lora_dropout=0.1, task_type="CAUSAL_LM"),
        )

    registry = check(runs, make, tmp_path).optimizer.optimizer.registry
    assert all("lora_" in info.name for info in registry.select(trainable=True))


def test_dpo_trainer(runs, tmp_path):
    import datasets
    import trl

    parts = map(texts, runs.TOKENS.split(3, dim=1))
    columns = dict(zip(["prompt", "chosen", "rejected"], parts, strict=True))

    def make(folder):
        return trl.DPOTrainer(
            runs.make_model(),
            ref_model=runs.make_model(),
            args=trl.DPOConfig(str(folder), bf16=False, **runs.ARGUMENTS),
            train_dataset=datasets.Dataset.from_dict(columns),
            processing_class=make_tokenizer(),
        )

    check(runs, make, tmp_path)
