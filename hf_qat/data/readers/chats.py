"""Reads a row's chat, whether OpenAI's or ShareGPT's, into the form that chat templates take.

Columns such as `system` and `tools` go with the messages. One that lacks the expected form is not taken, and
so is reported like any other unused column.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from hf_qat.data.examples import Chat
from hf_qat.data.readers.cells import Row, as_switch, as_text, is_blank, parsed, structured
from hf_qat.data.readers.metadata import is_media, is_metadata
from hf_qat.data.readers.unused import UnusedFields
from hf_qat.errors import QATError

Message = dict[str, Any]
REASONING = "reasoning_content"
REASONING_NAMES = (REASONING, "reasoning", "thinking")
_ROLES = {
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], "tool"),
    "system": "system",
    "developer": "developer",
}
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']""")
_MESSAGE_KEYS = [
    re.compile(rf"""["']({names})["']\s*:""") for names in ("role|from", "content|value|tool_calls")
]
# Other trainers' ways to say whether a reply is learned, each with the value that says no.
_NOT_LEARNED = {"masked": True} | dict.fromkeys(
    ["weight", "loss", "loss_weight", "loss_mask", "train", "training", "trainable", "label"], False
)
_UNCLEAR_MASKS = ("mask", "train_detail", "training_detail")
_SYSTEM = ("system", "system_prompt", "system_message")
_TOOLS = ("tools", "functions")
_ARGUMENTS = "chat_template_kwargs"
CHAT_COLUMNS = frozenset([*_SYSTEM, *REASONING_NAMES, _ARGUMENTS, "enable_thinking", "history", *_TOOLS])


def is_chat(value: Any) -> bool:
    if isinstance(value, str):
        return _CHAT_AS_TEXT.match(value) is not None
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and any(key.strip().lower() in ("role", "from") for key in first)


def is_turns(value: Any) -> bool:
    """A stricter `is_chat`, for a prompt or reply, which may be JSON: [{"from": "Oslo", "to": "Rome"}]."""
    return is_chat(value) and (not isinstance(value, str) or all(key.search(value) for key in _MESSAGE_KEYS))


def is_reply(message: Message) -> bool:
    has_more = any(message.get(name) for name in ("tool_calls", *REASONING_NAMES))
    is_weighed = message["role"] == "assistant" and message.get("weight") != 0
    return is_weighed and (has_more or not is_blank(message["content"]))


def read_messages(turns: Any, place: str, unused: UnusedFields) -> Iterator[Message]:
    for turn in parsed(turns, place):
        if not isinstance(turn, dict):
            raise QATError(f"{place} has a message that is not an object: give each a role and a content.")
        fields = {key.strip().lower(): value for key, value in turn.items() if value is not None}
        speaker = str(_pop(fields, "role", "from")).strip().lower()
        role = _ROLES.get(speaker, speaker)
        if role not in ("user", "assistant") and unused.ignores_role(role, place):
            continue
        if speaker not in _ROLES:
            raise QATError(f"{place} has the role {speaker[:40]!r}: use system, user, assistant or tool.")
        content, calls = _pop(fields, "content", "value"), _pop(fields, "tool_calls", "function_call")
        if speaker == "function_call" and not calls:
            content, calls = "", content
        if calls := parsed(calls, place):
            listed = calls if isinstance(calls, list) else [calls]
            fields["tool_calls"] = [_tool_call(call, place, unused) for call in listed]
        elif content is None and not {"content", "value", *REASONING_NAMES} & {*turn}:
            raise QATError(f"{place} has a message with no content: give each a role and a content.")
        if role == "tool" and _is_record(content):
            content = json.dumps(content, ensure_ascii=False, default=str)
        text = "".join(_text_parts(content, fields, place, unused))
        fields = unused.kept(fields, place)
        if role == "assistant":
            _weigh(fields, place, unused)
        yield {"role": role, "content": text, **fields}


def _weigh(fields: Message, place: str, unused: UnusedFields) -> None:
    """Turns any mark that a reply is not to be learned into a `weight` of 0."""
    if unclear := [name for name in _UNCLEAR_MASKS if not is_blank(fields.get(name))]:
        unused.lose(unclear, "a reply with the loss mask", place, ', or mark replies with "weight": 0')
    marks = [name for name in _NOT_LEARNED if name in fields and as_switch(fields[name]) is not None]
    if [name for name in marks if as_switch(fields.pop(name)) == _NOT_LEARNED[name]]:
        fields["weight"] = 0


def _is_record(content: Any) -> bool:
    """Whether it is an object, or a list of them, that is no part of a message: a tool's result."""
    first = content[0] if isinstance(content, list) and content else content
    return isinstance(first, dict) and "type" not in first and "text" not in first


def _pop(fields: Message, *names: str) -> Any:
    """Takes out the first of these fields that has a value. Any other stays, and is checked as unused."""
    present = [name for name in names if name in fields]
    filled = [name for name in present if not is_blank(fields[name])]
    return fields.pop((filled or present)[0]) if present else None


def _text_parts(content: Any, fields: Message, place: str, unused: UnusedFields) -> Iterator[str]:
    """Yields the texts in a message's content. Parts of reasoning go into its `fields` instead."""
    for part in content if isinstance(content, list) else ["" if content is None else content]:
        rest = dict(part) if isinstance(part, dict) else {"text": part}
        kind = str(rest.pop("type", "content"))
        if kind not in ("text", "content") and unused.ignores(kind, place):
            continue
        text = None if _is_record(part) else as_text(_pop(rest, "text", kind, "content", "value"))
        if text is not None and kind in REASONING_NAMES:
            fields[REASONING] = f"{fields.get(REASONING, '')}{text}"
            rest.pop("signature", None)
        elif text is not None and (kind.endswith("text") or kind == "content"):
            yield text
        elif kind in ("text", "content"):
            raise QATError(f"{place} has a message whose content is not text: write it as a string.")
        else:
            unused.lose([kind], "a message with a part of the type", place)
            continue
        rest = unused.kept(rest, place)
        if lost := [
            name for name, each in rest.items() if is_media(name, each) or not is_metadata(name, each)
        ]:
            unused.lose(lost, "a message with a part that holds", place)


def _tool_call(call: Any, place: str, unused: UnusedFields) -> dict[str, Any]:
    """Normalizes a tool call. OpenAI's files hold its arguments as JSON text; templates take an object."""
    wrapped = dict(call) if isinstance(call, dict) and "function" in call else {"function": call}
    if not isinstance(function := wrapped.pop("function"), dict):
        raise QATError(f"{place} has a tool call that is not an object: give it a name and arguments.")
    arguments = parsed(function.get("arguments"), place) or {}
    function = {
        key: each for key, each in function.items() if key == "name" or not unused.ignores(key, place)
    }
    # Templates need a call's id and type, which a column of the same name must not take with it.
    others = {
        key: each for key, each in wrapped.items() if key in ("id", "type") or not unused.ignores(key, place)
    }
    return {"type": "function", **others, "function": {**function, "arguments": arguments}}


def make_chat(row: Row, context: Any, conversation: Any, unused: UnusedFields) -> Chat:
    """Makes a row's chat. Replies in `conversation` and the history are learned, but not in `context`."""
    before, turns = (list(read_messages(each, row.place, unused)) for each in (context, conversation))
    columns: dict[str, str] = {}
    _add_reasoning(row, turns, columns, unused)
    marked = [(each, False) for each in before] + [(each, True) for each in turns]
    start = next(
        (at for at, (each, _) in enumerate(marked) if each["role"] not in ("system", "developer")), 0
    )
    marked[start:start] = [(each, True) for each in _history(row, columns, unused)]
    has_system = bool(marked) and marked[0][0]["role"] == "system"
    if not has_system and (key := row.spare(*_SYSTEM)) and isinstance(row.get(key), str):
        marked.insert(0, ({"role": "system", "content": row.take(key)}, False))
    replies = [index for index, (each, is_learned) in enumerate(marked) if is_learned and is_reply(each)]
    tools, arguments = _tools(row, columns), _template_arguments(row, columns, unused)
    return Chat(row.place, [each for each, _ in marked], tools, replies, arguments, columns or None)


def _add_reasoning(row: Row, turns: list[Message], columns: dict[str, str], unused: UnusedFields) -> None:
    last = next((each for each in reversed(turns) if each["role"] == "assistant"), None)
    if last is None or not (key := row.spare(*REASONING_NAMES)) or not isinstance(text := row.get(key), str):
        return
    is_setting = as_switch(text) is not None
    has_its_own = text.strip() in last["content"] or any(last.get(name) for name in REASONING_NAMES)
    if not is_setting and not has_its_own:
        row.take(key)
        if not unused.ignores(REASONING, row.place):
            last[REASONING], columns[REASONING] = text, key


def _history(row: Row, columns: dict[str, str], unused: UnusedFields) -> list[Message]:
    """Earlier turns: messages, or pairs of a prompt and its reply."""
    if not (key := row.spare("history")) or not isinstance(turns := structured(row.get(key)), list):
        return []
    if not is_chat(turns):
        if not all(
            isinstance(pair, list) and len(pair) == 2 and None not in map(as_text, pair) for pair in turns
        ):
            return []
        roles = ("user", "assistant")
        turns = [
            {"role": role, "content": each} for pair in turns for role, each in zip(roles, pair, strict=True)
        ]
    row.take(key)
    if turns:
        columns["history"] = key
    return list(read_messages(turns, row.place, unused))


def _tools(row: Row, columns: dict[str, str]) -> list[dict[str, Any]] | None:
    if not (key := row.spare(*_TOOLS)):
        return None
    listed = structured(row.get(key))
    tools = [structured(tool) for tool in (listed if isinstance(listed, list) else [listed])]
    if not tools or not all(isinstance(tool, dict) for tool in tools):
        return None
    row.take(key)
    columns["tools"] = key
    return tools


def _template_arguments(row: Row, columns: dict[str, str], unused: UnusedFields) -> dict[str, Any] | None:
    arguments, source = {}, None
    if (key := row.spare("enable_thinking")) and (switch := as_switch(row.get(key))) is not None:
        row.take(key)
        arguments, source = {"enable_thinking": switch}, key
    if (key := row.spare(_ARGUMENTS)) and isinstance(given := structured(row.get(key)), dict):
        row.take(key)
        arguments, source = arguments | unused.kept(given, row.place), key
    if not source or not arguments or unused.ignores(_ARGUMENTS, row.place):
        return None
    columns[_ARGUMENTS] = source
    return arguments
