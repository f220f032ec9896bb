import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import paramreg as pr
from paramreg.errors import CheckpointError, ConfigError, DataError
from paramreg.experiment import load_experiment
from paramreg.tasks.multilabel import Multilabel
from paramreg.training import Data, Stage, Train
from tests.tasks.multilabel.topics import WORDS, Cut, cut_after, staged

transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    (folder / "vocab.txt").write_text("\n".join(tokens))
    transformers.BertTokenizer.from_pretrained(folder).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 12}
    config = transformers.BertConfig(
        vocab_size=len(tokens), num_hidden_layers=2, num_attention_heads=2, **sizes
    )
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(folder)
    return folder


def built(root, **settings):
    task = Multilabel(**settings)
    data = task.dataset(root / "train.jsonl", "train")
    return task, data, task.build_model(data)


def test_lazy_batches_equal_slices_of_the_corpus_tokenised_at_once(root, bert):
    task, data, _ = built(root, encoder=bert, max_length=7)
    texts = [json.loads(line)["text"] for line in (root / "train.jsonl").read_text().splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    eager = tokenizer(texts, padding=True, truncation=True, max_length=7, return_tensors="pt")
    widths = set()
    for chosen in np.random.default_rng(0).permutation(len(texts)).reshape(-1, 3).tolist():
        ids, mask = task.collate(data.__getitems__(chosen)).tokens
        widths.add(width := int(eager["attention_mask"][chosen].sum(1).max()))
        assert torch.equal(ids, eager["input_ids"][chosen, :width])
        assert torch.equal(mask, eager["attention_mask"][chosen, :width])
    assert widths == {5, 7}


def test_an_embedding_is_the_mean_of_the_pretrained_states_whatever_the_padding(root, bert):
    task, data, model = built(root, encoder=str(bert))
    examples = [data[0], data[0]._replace(text="a " * 500)]  # longer than the model's positions
    ids = transformers.AutoTokenizer.from_pretrained(bert)(examples[0].text, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(bert)(**ids).last_hidden_state[0].mean(0)
    torch.testing.assert_close(task.encode(model.eval(), task.collate(examples))[0], expected)


def test_resume_and_a_moved_run_need_neither_the_encoder_nor_the_data(root, bert, tmp_path):
    source = shutil.copytree(bert, tmp_path / "source")
    task = Multilabel(encoder=source, levels=3, encoder_config={"hidden_dropout_prob": 0.3})
    whole = staged(root, task=task)
    result = whole.fit()
    with pytest.raises(Cut):
        staged(root, tmp_path / "run", task, on_event=cut_after(3)).fit()
    shutil.rmtree(source)
    resumed = staged(root, tmp_path / "run", task)
    assert resumed.fit(resume=True) == result
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)

    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    elsewhere = staged(tmp_path / "no data", task=task)
    trained = elsewhere.load(moved)
    assert trained.model.encoder.config.hidden_dropout_prob == 0.3
    assert trained.evaluate(root / "test.jsonl").items() <= result.items()
    count, batches = trained.encode(root / "test.jsonl")
    assert np.concatenate(list(batches)).shape == (count, 16) == (40, 16)
    shutil.rmtree(moved / "task" / "encoder")
    with pytest.raises(CheckpointError, match="Copy the whole run folder"):
        elsewhere.load(moved)


def test_the_shipped_config_decays_the_layers_and_trains(root, bert, tmp_path):
    config = Path(__file__).parents[3] / "configs" / "debtags_minilm.yaml"
    overrides = [f"task.encoder={bert}", f"data.train={root}/train.jsonl", "stages.0.steps=2"]
    trainer = load_experiment(config, [*overrides, "train.backend=torch"]).trainer()
    trainer.fit()
    registry = trainer.model.registry
    layers = [registry[f"encoder.encoder.layer.{n}.output.dense.weight"] for n in (0, 1)]
    assert [info.optimizer.lr_scale for info in layers] == pytest.approx([0.85**2, 0.85])
    before = transformers.AutoModel.from_pretrained(bert).state_dict()
    after = trainer.model.encoder.state_dict()
    changed = {key.partition(".")[0] for key in before if not torch.equal(before[key], after[key])}
    assert changed == {"encoder"}


def test_a_wrong_encoder_is_named(root, bert, tmp_path):
    with pytest.raises(ConfigError, match=r"task\.encoder: cannot load .*'hashed'"):
        built(root, encoder=tmp_path)
    with pytest.raises(ConfigError, match="Did you mean 'hidden_dropout_prob'"):
        built(root, encoder=bert, encoder_config={"hidden_dropout": 0})
    for name in ("config.json", "model.safetensors"):
        shutil.copy(bert / name, tmp_path)
    with pytest.raises(ConfigError, match="tokenizer"):
        built(root, encoder=tmp_path)


def test_an_added_token_without_an_embedding_is_named(root, bert, tmp_path):
    folder = shutil.copytree(bert, tmp_path / "added")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["brandnew"])
    tokenizer.save_pretrained(folder)
    task, data, _ = built(root, encoder=folder)
    with pytest.raises(DataError, match=r"'brandnew'.*resize_token_embeddings"):
        task.collate([data[0]._replace(text="brandnew")])


def test_a_stage_whose_data_has_new_labels_brings_a_warning(root, bert, tmp_path):
    (tmp_path / "next.jsonl").write_text(json.dumps({"text": WORDS[0], "labels": ["novel"]}))
    trainer = pr.Trainer(
        Multilabel(encoder=bert, validation=0.0),
        data=Data(train=root / "train.jsonl"),
        optimizer=pr.SGD(),
        train=Train(backend="torch"),
        stages=[Stage(steps=1), Stage(steps=1, data=Data(train=tmp_path / "next.jsonl"))],
    )
    with pytest.warns(UserWarning, match="new labels, 'novel'"):
        trainer.fit()
