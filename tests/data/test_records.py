import json
import math

import pytest

from paramreg.data.records import Conversation, Exchange, parse_record, trained_turns
from paramreg.data.text_formats import BadLine

SYSTEM, USER, ANSWER = CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Add these.\n\n1, 2"},
    {"role": "assistant", "content": "3"},
]
TOOLS = [{"type": "function", "function": {"name": "add"}}]
CALL = {"name": "add", "arguments": {"a": 1}}


def parse(record, needs_answer=True):
    return parse_record(json.dumps(record), needs_answer)


def sharegpt(**turns):
    return [{"from": role, "value": text} for role, text in turns.items()]


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": sharegpt(system="Be brief.", human=USER["content"], gpt="3")},
        {"conversations": sharegpt(human=USER["content"], gpt="3"), "system": "Be brief."},
        {"conversations": CHAT, "tools": ""},
        {"instruction": "Add these.", "input": "1, 2", "output": "3", "system": "Be brief."},
        {"instruction": USER["content"], "input": math.nan, "output": "3", "system": "Be brief."},
        {"prompt": [SYSTEM, USER], "completion": [ANSWER]},
        {"prompt": [SYSTEM, USER], "completion": "3"},
        {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]},
        {"messages": [m | {"tool_calls": None, "weight": None} for m in CHAT], "tools": None},
    ],
)
def test_every_form_gives_the_same_conversation(record):
    assert parse(record)[:2] == (CHAT, None)


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "content": None, "tool_calls": [{"function": CALL}]},
        {"role": "assistant", "tool_calls": [{"function": CALL | {"arguments": '{"a": 1}'}}]},
        {"role": "assistant", "content": None, "function_call": CALL},
        {"from": "function_call", "value": json.dumps(CALL)},
    ],
)
@pytest.mark.parametrize("tools", [TOOLS, json.dumps(TOOLS)])
def test_tool_calls_get_the_form_that_templates_take(message, tools):
    calls = [{"type": "function", "function": CALL}]
    expected = [USER, {"role": "assistant", "content": "", "tool_calls": calls}]
    assert parse({"messages": [USER, message], "tools": tools}) == Conversation(expected, TOOLS)


def test_answers_in_a_prompt_and_those_of_weight_0_are_not_trained():
    record = {"prompt": [USER, ANSWER, USER], "completion": [ANSWER, USER, ANSWER | {"weight": 0}]}
    assert trained_turns(parse(record).messages) == [3]
    assert len(parse(record, needs_answer=False).messages) == 3


def test_an_instruction_has_a_plain_form_for_models_without_a_template():
    sample = parse({"instruction": "c", "input": "d", "output": "e", "history": [["a", "b"]]})
    assert [message["content"] for message in sample.messages] == ["a", "b", "c\n\nd", "e"]
    assert sample.as_text == Exchange(
        "### Instruction:\na\n\n### Response:\nb\n\n### Instruction:\nc\n\nd\n\n### Response:\n",
        "e",
    )


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ({"weight": 0}, "no message is an answer"),
        ({"weight": 0.5}, "weight must be 0 or 1"),
        ({"weight": "0"}, "no message is an answer"),
        ({"Weight": False}, "no message is an answer"),
        ({"content": None}, "neither 'content' nor 'tool_calls'"),
        ({"content": [{"type": "image_url", "image_url": "a"}]}, "list of text parts"),
        ({"tool_calls": [{"id": 1}]}, "must name a function"),
        ({"tool_calls": [{"name": "f", "arguments": "{a"}]}, "expected JSON for the 'arguments'"),
    ],
)
def test_what_cannot_be_learnt_as_written_is_refused(answer, message):
    with pytest.raises(BadLine, match=message):
        parse({"messages": [USER, ANSWER | answer]})
