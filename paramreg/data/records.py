"""Parse one fine-tuning record, in the forms that public data sets and other trainers use."""

import json
import math
from typing import Any, NamedTuple, TypeAlias

from paramreg.data.text_formats import BadLine, read_keys

Message: TypeAlias = dict[str, Any]

_KEYS = (
    *("messages", "prompt", "completion", "text", "conversations"),
    *("instruction", "input", "output", "history", "system", "tools"),
)
_FORMS = (
    'Each record needs "text", "messages" or "conversations", or "prompt" and "completion", or '
    '"instruction" and "output".'
)
_MESSAGE = '{"role": "user", "content": "..."}'
_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model", "function_call"], "assistant"),
    "observation": "tool",
}
_TEXT_PARTS = ("text", "input_text", "output_text")


class Passage(NamedTuple):
    """A text, or a part of a long one. ``ends`` is true if a record's text ends here."""

    text: str
    ends: bool


class Exchange(NamedTuple):
    """A prompt and its completion, which are joined as they are."""

    prompt: str
    completion: str


class Conversation(NamedTuple):
    """Messages and tool definitions, in the form that chat templates take.

    ``as_text`` is what a model without a chat template is trained on instead, if there is one.
    """

    messages: list[Message]
    tools: list[Any] | None = None
    as_text: Exchange | None = None


Sample: TypeAlias = Passage | Exchange | Conversation


def trained_turns(messages: list[Message]) -> list[int]:
    """Return the indices of the assistant messages that count in the loss."""
    return [
        turn
        for turn, message in enumerate(messages)
        if turn and message["role"] == "assistant" and message.get("weight", 1)
    ]


def parse_record(line: str, needs_answer: bool) -> Sample:
    """Parse a JSON object. Prompts for ``predict`` need no answer."""
    record = _without_nulls(read_keys(line, _KEYS))
    if "messages" in record:
        return _conversation(record, _messages(record, "messages"), needs_answer)
    if "prompt" in record and ("completion" in record or not needs_answer):
        return _prompt_and_completion(record, needs_answer)
    if "text" in record:
        return Passage(_string(record, "text"), ends=True)
    if "conversations" in record:
        return _conversation(record, _messages(record, "conversations"), needs_answer)
    if "instruction" in record and ("output" in record or not needs_answer):
        return _instruction(record, needs_answer)
    raise BadLine(f"there is nothing to {'learn' if needs_answer else 'continue'}. {_FORMS}")


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    """Drop the null or NaN that a data frame writes for a key which only other records have."""
    return {
        key: value
        for key, value in values.items()
        if not (value is None or (isinstance(value, float) and math.isnan(value)))
    }


def _string(record: dict[str, Any], key: str) -> str:
    value = record.get(key, "")
    if not isinstance(value, str):
        raise BadLine(f"{key!r} must be a string, got {json.dumps(value):.40}. {_FORMS}")
    return value


def _prompt_and_completion(record: dict[str, Any], needs_answer: bool) -> Sample:
    if not any(isinstance(record.get(key), list) for key in ("prompt", "completion")):
        return Exchange(_string(record, "prompt"), _string(record, "completion"))

    def as_messages(key: str, role: str) -> list[Message]:
        if isinstance(record[key], str):
            return [{"role": role, "content": record[key]}]
        return _messages(record, key)

    messages = [
        message | {"weight": 0} if message["role"] == "assistant" else message
        for message in as_messages("prompt", "user")
    ]
    if needs_answer:
        messages += as_messages("completion", "assistant")
    return _conversation(record, messages, needs_answer)


def _instruction(record: dict[str, Any], needs_answer: bool) -> Conversation:
    """Parse the Alpaca format. Its optional ``history`` holds earlier [question, answer] pairs."""
    question = "\n\n".join(filter(None, [_string(record, "instruction"), _string(record, "input")]))
    history = record.get("history") or []
    if not (isinstance(history, list) and all(map(_is_pair_of_strings, history))):
        raise BadLine(f"'history' must be a list of pairs of strings, got {history!r:.40}.")
    answer, system = _string(record, "output"), _string(record, "system")
    messages = [
        {"role": role, "content": content}
        for pair in [*history, [question, answer]]
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    blocks = [f"### Instruction:\n{q}\n\n### Response:\n{a}" for q, a in [*history, (question, "")]]
    as_text = Exchange("\n\n".join(filter(None, [system, *blocks])), answer)
    return _conversation(record, messages, needs_answer)._replace(as_text=as_text)


def _is_pair_of_strings(value: Any) -> bool:
    return isinstance(value, list) and list(map(type, value)) == [str, str]


def _conversation(
    record: dict[str, Any], messages: list[Message], needs_answer: bool
) -> Conversation:
    if record.get("system") and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": _text(record["system"])}, *messages]
    if needs_answer and not trained_turns(messages):
        raise BadLine(
            "no message is an answer with the role 'assistant' and a weight other than 0, so "
            "nothing is learnt."
        )
    tools = _decoded(record.get("tools") or [], "'tools'")
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise BadLine(f"'tools' must be a list of objects, got {json.dumps(tools):.40}.")
    return Conversation(messages, tools or None)


def _messages(record: dict[str, Any], key: str) -> list[Message]:
    values = record[key]
    if not (isinstance(values, list) and values):
        raise _not_messages(key, values)
    return [_message(value, key) for value in values]


def _not_messages(key: str, value: Any) -> BadLine:
    return BadLine(f"{key!r} must be a list of {_MESSAGE}, got {json.dumps(value):.60}.")


def _message(value: Any, key: str) -> Message:
    """Convert a message of OpenAI's or ShareGPT's form. Keys that we do not know are kept."""
    if not isinstance(value, dict):
        raise _not_messages(key, value)
    message = _without_nulls({name.strip().lower(): item for name, item in value.items()})
    is_sharegpt = key == "conversations" or "role" not in message
    role = str(message.pop("role", None) or message.pop("from", None)).strip().lower()
    content = message.pop("content" if "content" in message else "value", None)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if is_sharegpt:
        if role == "function_call":
            content, calls = None, content
        role = _SHAREGPT_ROLES.get(role, role)
    role = "tool" if role == "function" else role
    if content is None and not calls:
        raise BadLine(f"a message has neither 'content' nor 'tool_calls': {json.dumps(value):.60}.")
    if message.get("weight") in ("0", "1"):
        message["weight"] = int(message["weight"])
    if role not in _ROLES:
        raise BadLine(f"a message has the role {role!r}. Use {', '.join(_ROLES)}.")
    if message.get("weight", 1) not in (0, 1):
        raise BadLine(
            f"a message's weight must be 0 or 1, got {json.dumps(message['weight']):.40}."
        )
    if calls:
        calls = _decoded(calls, "a tool call")
        message["tool_calls"] = list(map(_tool_call, calls if isinstance(calls, list) else [calls]))
    return {"role": role, "content": "" if content is None else _text(content), **message}


def _text(content: Any) -> str:
    """Return the text of a string, or of a list of text parts."""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        is_text = isinstance(part, dict) and part.get("type", "text") in _TEXT_PARTS
        texts.append(part.get("text") if is_text else part)
        if not isinstance(texts[-1], str):
            raise BadLine(
                "a message's content must be a string or a list of text parts, got "
                f"{json.dumps(part):.60}."
            )
    return "".join(texts)


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadLine(f"a tool call must name a function, got {json.dumps(call):.60}.")
    # OpenAI's format has the arguments as a JSON string, which a template would encode again.
    arguments = _decoded(function.get("arguments") or {}, "the 'arguments' of a tool call")
    outer = {} if function is call else call
    return {"type": "function", **outer, "function": function | {"arguments": arguments}}


def _decoded(value: Any, what: str) -> Any:
    """Decode a value that may be given either as JSON or as a string of JSON."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadLine(f"expected JSON for {what}, got {value!r:.60}.") from None
