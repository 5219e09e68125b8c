"""Brings messages, whether OpenAI's or ShareGPT's, into the form that chat templates take."""

import json
import re
from collections.abc import Iterator
from typing import Any

from hf_qat.data.readers.cells import as_switch, as_text, is_blank, parsed
from hf_qat.data.readers.leftovers import Leftovers
from hf_qat.data.readers.metadata import is_media, is_metadata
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


def is_chat(value: Any) -> bool:
    if isinstance(value, str):
        return _CHAT_AS_TEXT.match(value) is not None
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and any(key.strip().lower() in ("role", "from") for key in first)


def is_turns(value: Any) -> bool:
    """Stricter, for a prompt or a reply, which may itself be a list: [{"from": "Oslo", "to": "Rome"}]."""
    return is_chat(value) and (not isinstance(value, str) or all(key.search(value) for key in _MESSAGE_KEYS))


def is_reply(message: Message) -> bool:
    has_more = any(message.get(name) for name in ("tool_calls", *REASONING_NAMES))
    is_weighed = message["role"] == "assistant" and message.get("weight") != 0
    return is_weighed and (has_more or not is_blank(message["content"]))


def read_messages(turns: Any, place: str, leftovers: Leftovers) -> Iterator[Message]:
    for turn in parsed(turns, place):
        if not isinstance(turn, dict):
            raise QATError(f"{place} has a message that is not an object: give each a role and a content.")
        fields = {key.strip().lower(): value for key, value in turn.items() if value is not None}
        speaker = str(_pop(fields, "role", "from")).strip().lower()
        role = _ROLES.get(speaker, speaker)
        if role not in ("user", "assistant") and leftovers.ignores_role(role, place):
            continue
        if speaker not in _ROLES:
            raise QATError(f"{place} has the role {speaker[:40]!r}: use system, user, assistant or tool.")
        content, calls = _pop(fields, "content", "value"), _pop(fields, "tool_calls", "function_call")
        if speaker == "function_call" and not calls:
            content, calls = "", content
        if calls := parsed(calls, place):
            listed = calls if isinstance(calls, list) else [calls]
            fields["tool_calls"] = [_tool_call(call, place, leftovers) for call in listed]
        elif content is None and not {"content", "value", *REASONING_NAMES} & {*turn}:
            raise QATError(f"{place} has a message with no content: give each a role and a content.")
        if role == "tool" and _is_record(content):
            content = json.dumps(content, ensure_ascii=False, default=str)
        text = "".join(_text_parts(content, fields, place, leftovers))
        fields = leftovers.kept(fields, place)
        if role == "assistant":
            _weigh(fields, place, leftovers)
        yield {"role": role, "content": text, **fields}


def _weigh(fields: Message, place: str, leftovers: Leftovers) -> None:
    """Any mark that the reply is not to be learned becomes a weight of 0."""
    if unclear := [name for name in _UNCLEAR_MASKS if not is_blank(fields.get(name))]:
        leftovers.lose(unclear, "a reply with the loss mask", place, ', or mark replies with "weight": 0')
    marks = [name for name in _NOT_LEARNED if name in fields and as_switch(fields[name]) is not None]
    if [name for name in marks if as_switch(fields.pop(name)) == _NOT_LEARNED[name]]:
        fields["weight"] = 0


def _is_record(content: Any) -> bool:
    """Whether it is an object, or a list of them, that is no part of a message: a tool's result."""
    first = content[0] if isinstance(content, list) and content else content
    return isinstance(first, dict) and "type" not in first and "text" not in first


def _pop(fields: Message, *names: str) -> Any:
    """The first of these that has a value. A second one stays, to be accounted for as any other field."""
    present = [name for name in names if name in fields]
    filled = [name for name in present if not is_blank(fields[name])]
    return fields.pop((filled or present)[0]) if present else None


def _text_parts(content: Any, fields: Message, place: str, leftovers: Leftovers) -> Iterator[str]:
    """Parts of reasoning go into the message's `fields`."""
    for part in content if isinstance(content, list) else ["" if content is None else content]:
        rest = dict(part) if isinstance(part, dict) else {"text": part}
        kind = str(rest.pop("type", "content"))
        if kind not in ("text", "content") and leftovers.ignores(kind, place):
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
            leftovers.lose([kind], "a message with a part of the type", place)
            continue
        rest = leftovers.kept(rest, place)
        if lost := [
            name for name, each in rest.items() if is_media(name, each) or not is_metadata(name, each)
        ]:
            leftovers.lose(lost, "a message with a part that holds", place)


def _tool_call(call: Any, place: str, leftovers: Leftovers) -> dict[str, Any]:
    """OpenAI's files hold the arguments as JSON text, where templates expect an object."""
    wrapped = dict(call) if isinstance(call, dict) and "function" in call else {"function": call}
    if not isinstance(function := wrapped.pop("function"), dict):
        raise QATError(f"{place} has a tool call that is not an object: give it a name and arguments.")
    arguments = parsed(function.get("arguments"), place) or {}
    function = {
        key: each for key, each in function.items() if key == "name" or not leftovers.ignores(key, place)
    }
    # Templates need a call's id and type, which a column of the same name must not take with it.
    others = {
        key: each
        for key, each in wrapped.items()
        if key in ("id", "type") or not leftovers.ignores(key, place)
    }
    return {"type": "function", **others, "function": {**function, "arguments": arguments}}
