import gzip
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import paramreg as pr
from paramreg.data import decoding
from paramreg.data.prompts import Conversation, Exchange, Passage, Prompts
from paramreg.errors import CheckpointError, ConfigError, DataError
from paramreg.experiment import load_experiment
from paramreg.tasks.causal_lm import CausalLM, Lora, exporting
from paramreg.training import launch
from tests.cli.commands import paramreg, refusal
from tests.tasks.multilabel.topics import Cut, cut_after

peft = pytest.importorskip("peft")
tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

CONFIG = Path(__file__).parents[2] / "configs" / "finetune.yaml"
WORDS = ["<end>", "<unknown>", "user", "assistant", "system", *"abcdefgh"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
NARROW = ["optimizer.master=extra8", "optimizer.state_bits=8", "train.update_in_backward=true"]
NARROW += ["precision={params: bfloat16, grads: bfloat16}", "train.max_grad_norm=null"]
PAIRS = [("a b", " c"), ("b", " d e"), ("c a h", " f"), ("d d", " g h a")]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A bfloat16 Llama with a chat template; without one, a GPT-2 and a Llama with a tied head."""
    folder = tmp_path_factory.mktemp("models")
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unknown>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    sizes = {"vocab_size": len(WORDS), "hidden_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "max_position_embeddings": 32, "initializer_range": 0.2}
    sizes |= {"bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained(folder / "gpt2")
    tokenizer.save_pretrained(folder / "gpt2")
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=16, **sizes))
    llama.generation_config.eos_token_id = [0, 1]
    llama.bfloat16().save_pretrained(folder / "llama")
    sizes |= {"intermediate_size": 16, "tie_word_embeddings": True}
    tied = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    tied.save_pretrained(folder / "tied")
    tokenizer.save_pretrained(folder / "tied")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder / "llama")
    return folder


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture
def settings(models, tmp_path):
    pairs = write_lines(
        tmp_path / "pairs.jsonl", [{"prompt": p, "completion": c} for p, c in PAIRS]
    )

    def overrides(name, *more):
        data = [f"data.train={pairs}", f"data.test={pairs}", f"task.model={models / name}"]
        short = ["train.epochs=null", "train.steps=4", "train.backend=torch", "train.device=cpu"]
        task = ["task.context=16", "task.max_new_tokens=5", "optimizer.lr.start=0.03"]
        return [*data, *short, *task, *more]

    return overrides


def loss_by_transformers(model, tokenizer):
    total = count = 0
    for prompt, completion in PAIRS:
        ids = tokenizer(f"{prompt}{completion} <end>", return_tensors="pt").input_ids
        labels, given = ids.clone(), len(prompt.split())
        labels[:, :given] = -100
        total += model.eval()(input_ids=ids, labels=labels).loss.item() * (ids.shape[1] - given)
        count += ids.shape[1] - given
    return total / count


@pytest.mark.parametrize(
    ("name", "more", "flags"),
    [
        ("gpt2", ["task.lora=null"], []),
        ("gpt2", ["task.lora=null", "precision.params=bfloat16"], []),
        ("gpt2", [], []),
        ("gpt2", ["precision.params=bfloat16"], []),
        ("llama", ["task.lora=null", "optimizer={type: lamb, lr: 0.05}"], ["--merge"]),
        ("llama", ["task.lora=null", *NARROW], []),
        ("llama", ["task.lora=null", "precision.params=float32"], []),
        ("llama", ["task.lora.targets=all-linear"], ["--merge"]),
        ("llama", ["task.lora.targets=[v_proj, up_proj]", "task.lora.alpha=3"], []),
        ("tied", ["task.lora.targets=[lm_head]"], ["--merge"]),
        ("tied", ["task.lora.targets=[embed_tokens, v_proj]"], ["--merge"]),
        ("tied", ["task.lora.targets=[lm_head]"], []),
    ],
)
def test_transformers_and_peft_load_the_export_and_get_the_runs_loss(
    models, settings, tmp_path, name, more, flags
):
    run, out = tmp_path / "run", tmp_path / "out"
    assert paramreg("train", CONFIG, *settings(name, *more), "--out", run).status == 0
    assert paramreg("export", run, "--out", out, *flags) == (0, "", f"Wrote {out}\n")
    is_adapter = "task.lora=null" not in more and not flags
    assert (out / "adapter_config.json").exists() == is_adapter
    auto = peft.AutoPeftModelForCausalLM if is_adapter else transformers.AutoModelForCausalLM
    tuned = auto.from_pretrained(out, dtype="auto")
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    before = transformers.AutoModelForCausalLM.from_pretrained(models / name)
    loss = json.loads((run / "result.json").read_text())["loss"]
    is_half = name == "llama" or "precision.params=bfloat16" in more
    is_half &= "precision.params=float32" not in more
    assert loss_by_transformers(tuned, tokenizer) == pytest.approx(
        loss, abs=1e-2 if is_half else 1e-5
    )
    assert loss < loss_by_transformers(before, tokenizer) - 0.1
    assert tuned.generation_config.eos_token_id == before.generation_config.eos_token_id
    if not is_adapter:
        dtypes = {value.dtype for value in load_file(out / "model.safetensors").values()}
        assert dtypes == {tuned.dtype} == {torch.bfloat16 if is_half else torch.float32}


@pytest.mark.slow
def test_two_ranks_get_the_weights_of_one_under_each_strategy(settings, tmp_path, monkeypatch):
    common = ["precision.params=float32", "train.batch_size=3", "optimizer={type: sgd, lr: 0.1}"]
    muon = "policies=[{tags: weight, trainable: true, optimizer: {type: muon, lr: 0.01}}]"
    runs = {
        "lora": settings("llama", *common, muon),
        "full": settings("llama", *common, "task.lora=null", "train.recompute=LlamaDecoderLayer"),
    }
    commands = [
        [
            "train",
            str(CONFIG),
            *overrides,
            f"train.strategy={how}",
            f"--out={tmp_path / how / name}",
        ]
        for name, overrides in runs.items()
        for how in ("ddp", "fsdp")
    ]
    monkeypatch.chdir(CONFIG.parents[1])
    assert launch(2, [json.dumps(commands)], module="tests.tasks.commands_job") == 0
    for name, overrides in runs.items():
        assert paramreg("train", CONFIG, *overrides, "--out", tmp_path / name).status == 0
        alone = load_file(tmp_path / name / "weights.safetensors")
        for how in ("ddp", "fsdp"):
            shared = load_file(tmp_path / how / name / "weights.safetensors")
            # Muon iterates in bfloat16 on some CPUs.
            torch.testing.assert_close(shared, alone, rtol=0, atol=1e-3 if name == "lora" else 1e-5)
        assert (
            paramreg("export", tmp_path / "fsdp" / name, "--out", tmp_path / f"{name}-out").status
            == 0
        )


def test_an_adapter_is_not_exported_without_the_base_values_that_were_trained(settings, tmp_path):
    released = "policies=[{tags: norm, frozen: false}]"
    paramreg("train", CONFIG, *settings("gpt2", released), "--out", tmp_path / "run")
    assert "Add --merge" in refusal("export", tmp_path / "run", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("flags", [["--merge"], []])
def test_an_export_that_computes_something_else_is_not_kept(settings, tmp_path, monkeypatch, flags):
    run = tmp_path / "run"
    paramreg("train", CONFIG, *settings("tied", "task.lora.targets=[lm_head]"), "--out", run)
    save = peft.PeftModel.save_pretrained

    def save_with_another_scale(model, folder, **options):
        model.peft_config["default"].lora_alpha *= 2
        save(model, folder, **options)

    monkeypatch.setattr(exporting, "_untie_adapted_embeddings", lambda model: None)
    monkeypatch.setattr(peft.PeftModel, "save_pretrained", save_with_another_scale)
    status, _, message = paramreg("export", run, "--out", tmp_path / "out", *flags)
    assert status != 0
    assert "logits differ from the run's" in message
    assert not (tmp_path / "out").exists()


def test_predict_is_greedy_whatever_the_model_was_published_with(models, tmp_path):
    (tmp_path / "prompts.txt").write_text("a b a\nc c\n")
    task = CausalLM(model=models / "gpt2", max_new_tokens=6, lora=Lora())
    data, model = task.dataset(tmp_path / "prompts.txt", "predict"), task.build_model(None).eval()
    expected = []
    for ids in ([5, 6, 5], [7, 7]):
        new = []
        while len(new) < 6 and new[-1:] != [0]:
            new.append(int(model(torch.tensor([ids + new])).logits[0, -1].argmax()))
        expected.append({"completion": " ".join(WORDS[i] for i in new if i)})
    model.generation_config.update(repetition_penalty=50.0, no_repeat_ngram_size=1, num_beams=2)
    assert task.predict(model, task.collate([data[0], data[1]])) == expected
    assert model.generation_config.repetition_penalty == 50.0


def test_a_task_that_has_loaded_a_run_starts_a_new_one_from_the_pretrained_weights(
    settings, tmp_path
):
    trainer = load_experiment(CONFIG, settings("tied", "train.steps=1")).trainer(
        out=tmp_path / "first"
    )
    first = trainer.fit()
    trainer.load(tmp_path / "first")
    trainer.out = tmp_path / "second"
    assert trainer.fit() == first


def test_a_restored_model_is_tied_and_draws_no_random_weights(models, tmp_path):
    task = CausalLM(model=models / "tied")
    original = task.build_model(None)
    task.save(tmp_path)
    task.restore(tmp_path)
    before = torch.get_rng_state()
    model = task.build_model(None)
    assert torch.equal(torch.get_rng_state(), before)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.load_state_dict(original.state_dict())
    ids = torch.arange(8)[None]
    assert torch.equal(model(ids).logits, original(ids).logits)


@pytest.mark.parametrize(
    "more", [[], ["precision.loss_scale=dynamic"], ["precision.params=float32"]]
)
def test_a_float16_model_without_a_loss_scale_brings_a_warning(models, settings, tmp_path, more):
    half = shutil.copytree(models / "tied", tmp_path / "half")
    transformers.AutoModelForCausalLM.from_pretrained(half).half().save_pretrained(half)
    overrides = settings("tied", f"task.model={half}", "train.steps=1", *more)
    status, out, err = paramreg("train", CONFIG, *overrides, "--out", tmp_path / "run")
    assert status == 0
    assert ("Set precision.loss_scale to dynamic" in out + err) == (not more)


def test_a_task_that_has_been_through_a_change_of_data_still_loads_its_model(settings, tmp_path):
    other = write_lines(tmp_path / "other.jsonl", [{"text": "a b c"}])
    stages = f"stages=[{{steps: 1}}, {{steps: 1, data: {{train: {other}}}}}]"
    overrides = settings("tied", "train.steps=null", stages)
    trainer = load_experiment(CONFIG, overrides).trainer(out=None)
    assert trainer.fit() == trainer.fit()


def test_a_quantized_model_is_refused(models, tmp_path):
    folder = shutil.copytree(models / "llama", tmp_path / "gptq")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match="is quantized"):
        CausalLM(model=folder).build_model(None)


def test_resume_is_exact_and_predict_continues_prompts_without_the_source(
    models, settings, tmp_path
):
    def trainer(out, **more):
        long = ["train.steps=40", "train.checkpoint_every=30", "task.lora.dropout=0.01"]
        own = [f"task.model={source}", "task.lora.targets=all-linear"]
        experiment = load_experiment(CONFIG, settings("gpt2", *long, *own))
        return experiment.trainer(out=tmp_path / out, **more)

    source = shutil.copytree(models / "gpt2", tmp_path / "source")
    whole = trainer("whole").fit()
    with pytest.raises(Cut):
        trainer("run", on_event=cut_after(30)).fit()
    stopped = trainer("run")
    shutil.rmtree(source)
    assert stopped.fit(resume=True) == whole
    (tmp_path / "prompts.txt").write_text("".join(f"{prompt}\n" for prompt, _ in PAIRS))
    trained, expected = stopped.load(tmp_path / "run"), []
    tokenizer = transformers.AutoTokenizer.from_pretrained(models / "gpt2")
    for prompt, _ in PAIRS:  # one at a time, so without padding
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        output = trained.model.generate(input_ids=ids, max_new_tokens=5, pad_token_id=0)
        expected.append(tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True))
    assert expected[:2] == ["c", "d e"]
    for prompts in ("prompts.txt", "pairs.jsonl"):
        assert [r["completion"] for r in trained.predict(tmp_path / prompts)] == expected


def shown(task, sample):
    """Each row, with the words that count in the loss in capitals."""
    batch = task.collate([sample])
    return [
        " ".join(
            WORDS[i].upper() if at and label >= 0 else WORDS[i] for at, (i, label) in enumerate(row)
        )
        for row in map(zip, batch.ids.tolist(), batch.labels.tolist())
    ]


@pytest.fixture
def task(models, tmp_path):
    def opened(context=16, name="llama"):
        task = CausalLM(model=models / name, context=context)
        task.dataset(write_lines(tmp_path / "a.jsonl", [{"text": "a"}]), "train")
        return task

    return opened


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


def test_only_answers_count(task):
    assert shown(task(), Passage("a b", ends=True)) == ["a B <END>"]
    assert shown(task(), Exchange("a b", " c")) == shown(task(), Exchange("a b", "c"))
    assert shown(task(), Exchange("a b", " c")) == ["a b C <END>"]
    assert shown(task(), Exchange("", "c")) == ["<end> C <END>"]
    assert shown(task(), Conversation(chat("a", "b", "c", "d e", "f"))) == [
        "user a <end> assistant B <END> user c <end> assistant D E <END>"
    ]


def test_a_template_that_rewrites_earlier_turns_gives_each_answer_a_row(task):
    task = task()
    last_turn = "in messages[-1 if add_generation_prompt else -2:]"
    task._files.tokenizer.chat_template = TEMPLATE.replace("in messages", last_turn)
    assert shown(task, Conversation(chat("a", "b", "c", "d"))) == [
        "user a <end> assistant B <END>",
        "user c <end> assistant D <END>",
    ]


def test_a_long_text_loses_nothing_and_a_long_prompt_loses_its_start(task):
    assert shown(task(4), Passage("a b c d e f", ends=True)) == ["a B C D", "d E F <END>"]
    with pytest.warns(UserWarning, match="more than task.context"):
        assert shown(task(4), Exchange("a b c d e", " f")) == ["d e F <END>"]
        assert shown(task(4), Exchange("a b c", " d e f g")) == ["b c D E"]


@pytest.mark.parametrize("name", ["book.txt", "book.jsonl"])
def test_passages_cover_a_text_in_any_encoding(tmp_path, monkeypatch, name):
    monkeypatch.setattr(decoding, "_CHUNK", 100)
    text = "Él dijo que sí.\n" * 20 + "palabra " * 40 + "北" * 90
    content = json.dumps({"Text": text}) if "json" in name else text.replace("\n", "\r\n")
    (tmp_path / name).write_bytes(gzip.compress(content.encode("utf-16")))
    passages = list(Prompts.from_file(tmp_path / name, 40))
    assert "".join(passage.text for passage in passages) == text
    assert all(20 < len(passage.text) <= 40 for passage in passages[:-1])
    assert [passage.ends for passage in passages[-2:]] == [False, "json" in name]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "a"}, "line 2: there is nothing to learn"),
        ({"prompt": "a", "completion": None}, "line 2: there is nothing to learn"),
        ({"prompt": "a", "completion": 3}, "line 2: 'completion' must be a string"),
        ({"text": "\ud800"}, "line 2: .*surrogate"),
        ({"messages": "a"}, "line 2: 'messages' must be a list"),
        ({"messages": []}, "line 2: 'messages' must be a list"),
        ({"messages": [{"role": "gpt", "content": "a"}]}, "line 2: a message has the role 'gpt'"),
        ({"messages": chat("a")}, "line 2: no message is an answer"),
        ({"messages": chat("a", "b")}, "no chat template"),
    ],
)
def test_bad_records_are_refused_before_training(task, tmp_path, record, message):
    path = tmp_path / "bad.jsonl"
    path.write_text(f"\n{json.dumps(record)}\n")
    with pytest.raises(DataError, match=message):
        task(name="gpt2").dataset(path, "train")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.context=33", "at most 32 tokens"),
        ("task.lora.targets=[c_attn, q_proj]", "no layer 'q_proj'.*'c_fc'"),
        ("task.lora.rank=0", "rank takes an integer"),
        ("stages=[{steps: 1}, {steps: 1, task: {lora: null}}]", "must hold for the whole run"),
    ],
)
def test_bad_settings_are_named(settings, override, message):
    unset = ["train.steps=null"] * override.startswith("stages")
    with pytest.raises(ConfigError, match=message):
        load_experiment(CONFIG, settings("gpt2", override, *unset)).trainer().fit()


def test_an_encoder_is_refused(models, tmp_path):
    folder = shutil.copytree(models / "gpt2", tmp_path / "bert")
    transformers.BertConfig().save_pretrained(folder)
    with pytest.raises(ConfigError, match="not a causal language model"):
        CausalLM(model=folder).build_model(None)


def test_load_weights_takes_an_adapter_folder(models, tmp_path):
    def adapted(**options):
        base = transformers.AutoModelForCausalLM.from_pretrained(models / "llama")
        config = peft.LoraConfig(target_modules=["q_proj", "embed_tokens"], **options)
        return peft.get_peft_model(base, config)

    saved, loaded = (adapted(use_dora=True, modules_to_save=["norm"]) for _ in range(2))
    for param in saved.parameters():
        if param.requires_grad:
            param.detach().normal_()
    saved.save_pretrained(tmp_path, save_embedding_layers=False)
    pr.load_weights(loaded, tmp_path)
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)
    with pytest.raises(CheckpointError, match="Add the adapter first"):
        pr.load_weights(transformers.AutoModel.from_pretrained(models / "gpt2"), tmp_path)
    with pytest.raises(CheckpointError, match="has shape"):
        pr.load_weights(adapted(use_dora=True, modules_to_save=["norm"], r=2), tmp_path)


def test_lora_freezes_all_but_its_adapters(models):
    registry = pr.Registry.from_module(
        CausalLM(model=models / "gpt2", lora=Lora()).build_model(None)
    )
    assert [info.shape for info in registry.select(trainable=True)] == [(8, 16), (48, 8)]
