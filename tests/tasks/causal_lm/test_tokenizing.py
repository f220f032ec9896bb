"""With a tokenizer that works like Llama's SentencePiece: it adds BOS and a leading space."""

import json
import random
import string
from types import SimpleNamespace

import pytest

from paramreg.data.prompts import Conversation, Exchange, Passage, Prompts
from paramreg.errors import DataError
from paramreg.tasks.causal_lm.task import _Files
from paramreg.tasks.causal_lm.tokenizing import SampleTokenizer

tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

BOS, EOS = 0, 1
MERGES = [("▁", "n"), ("▁n", "o"), ("t", "b")]
PIECES = ["<s>", "</s>", "<unk>", "▁", *string.printable, *map("".join, MERGES)]
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments.x }}{% endfor %}"
WITH_TOOLS = TEMPLATE.replace("</s>", f"{CALLS}</s>").replace("<s>", "<s>{{ tools[0].name }}")


def make(context=64, template=TEMPLATE):
    vocab = {piece: index for index, piece in enumerate(PIECES)}
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, MERGES, unk_token="<unk>"))
    bpe.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    bpe.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    bpe.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    config = SimpleNamespace(get_text_config=lambda: SimpleNamespace(vocab_size=len(PIECES)))
    return SampleTokenizer(_Files(config, tokenizer), context)


def text_of(ids):
    return "".join(PIECES[index] for index in ids if index >= 0)


def targets(rows):
    return "".join(text_of(row.labels[1:]) for row in rows)


def chat(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)]


def read(tokenizer, tmp_path, *records):
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    return Prompts.from_file(tmp_path / "data.jsonl", 100, tokenizer.check)


@pytest.mark.parametrize(
    ("prompt", "completion"), [("wet? ", "no"), ("wet?", " no"), ("foot", "ball"), ("a n", "o")]
)
def test_a_prompt_and_its_completion_are_joined_as_they_are(prompt, completion):
    tokenizer, sample = make(), Exchange(prompt, completion)
    (row,) = tokenizer.rows(sample)
    assert text_of(row.ids) == f"<s> {prompt}{completion}</s>".replace(" ", "▁")
    assert targets([row]) == f"{completion}</s>".replace(" ", "▁")
    assert row.ids[: len(tokenizer.prompt(sample))] == tokenizer.tokenizer(prompt).input_ids


@pytest.mark.filterwarnings("ignore:Some samples")
@pytest.mark.parametrize("start", ["", "<s>"])
@pytest.mark.parametrize("context", [4, 8, 64])
def test_every_row_starts_with_exactly_one_bos(start, context):
    tokenizer, text = make(context), "abcdefghijklm"
    samples = [
        Passage(start + text, True),
        Exchange(start + text, "z"),
        Conversation(chat(text, "z")),
    ]
    for sample in samples:
        rows = [row.ids for row in tokenizer.rows(sample)]
        for ids in [*rows, tokenizer.last_tokens(tokenizer.prompt(sample), context)]:
            assert (ids[0], ids.count(BOS)) == (BOS, 1)
            assert len(ids) <= context
    learnt = [targets(tokenizer.rows(sample)).lstrip("▁") for sample in samples]
    assert learnt == [f"{text}</s>", "z</s>", "z</s>"]


@pytest.mark.filterwarnings("ignore:Some samples")
@pytest.mark.parametrize("letters", ["x", "xyz"])
def test_each_answer_that_fits_is_learnt_once_after_its_question_and_the_system_prompt(letters):
    rng, tokenizer = random.Random(0), make()
    for _ in range(30):
        tokenizer.context = rng.randint(20, 60)
        turns = chat(*("".join(rng.choices(letters, k=len(letters))) for _ in range(12)))
        for answer in turns[1:-1:2]:
            answer["weight"] = rng.choice([0, 1, 1])
        rows = tokenizer.rows(Conversation([{"role": "system", "content": "S"}, *turns]))
        expected = [f"{turn['content']}</s>" for turn in turns[1::2] if turn.get("weight", 1)]
        assert targets(rows) == "".join(expected)
        assert all(text_of(row.ids).startswith("<s>s:S</s>u:") for row in rows)
        assert max(len(row.ids) for row in rows) <= tokenizer.context


def calling(*names):
    calls = [{"function": {"name": name, "arguments": '{"x": 7}'}} for name in names]
    return {"messages": [*chat("q"), {"role": "assistant", "content": None, "tool_calls": calls}]}


def test_tools_and_their_calls_reach_the_template(tmp_path):
    tokenizer = make(template=WITH_TOOLS)
    (sample,) = read(tokenizer, tmp_path, calling("f") | {"tools": [{"name": "F"}]})
    assert text_of(tokenizer.prompt(sample)) == "<s>Fu:q</s>a:"
    assert [text_of(row.ids) for row in tokenizer.rows(sample)] == ["<s>Fu:q</s>a:f7</s>"]
    assert targets(tokenizer.rows(sample)) == "f7</s>"


def test_what_a_template_leaves_out_is_reported_before_training(tmp_path):
    plain = {"messages": chat("q", "a")}
    with pytest.raises(DataError, match=r"line 2: .*leaves out the tool call 'f'"):
        read(make(), tmp_path, plain, calling("f"))
    only_one = TEMPLATE.replace(
        "</s>", CALLS.replace("in m.tool_calls", "in m.tool_calls if c.function.name < 'g'")
    )
    with pytest.raises(DataError, match=r"line 2: .*leaves out the tool call 'g'"):
        read(make(template=only_one), tmp_path, calling("f"), calling("f", "g"))
    with pytest.warns(UserWarning, match="has 'tools', but"):
        read(make(), tmp_path, plain, plain | {"tools": [{"name": "F"}]})


def test_an_instruction_uses_the_template_if_there_is_one(tmp_path):
    for template, start in [(TEMPLATE, "<s>u:q</s>a:"), (None, "<s>▁###▁Instruction:\nq")]:
        tokenizer = make(template=template)
        rows = tokenizer.rows(read(tokenizer, tmp_path, {"instruction": "q", "output": "z"})[0])
        assert text_of(rows[0].ids).startswith(start)
        assert targets(rows) == "z</s>"


def test_an_added_token_without_an_embedding_is_named_if_the_data_has_it(tmp_path):
    def with_added_token():
        tokenizer = make()
        tokenizer.tokenizer.add_tokens(['<"new">'])
        return tokenizer

    assert len(read(with_added_token(), tmp_path, {"text": "a"}, {"text": "b"})) == 2
    with pytest.raises(
        DataError, match=r"""line 2: The token '<"new">'.*resize_token_embeddings"""
    ):
        read(with_added_token(), tmp_path, {"text": "a"}, {"text": 'b <"new">'})
