"""Brings chats, whether `messages` or ShareGPT, into the form that chat templates take."""

import re
from collections.abc import Iterator
from typing import Any

from hf_qat.data.examples import Chat
from hf_qat.data.readers.cells import cell, is_blank, parsed
from hf_qat.errors import QATError

_ROLES = {
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], "tool"),
    "system": "system",
    "developer": "developer",
}
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']""")


def is_chat(value: Any) -> bool:
    if isinstance(value, str):
        return _CHAT_AS_TEXT.match(value) is not None
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and any(key.strip().lower() in ("role", "from") for key in first)


def make_chat(place: str, row: dict[str, Any], context: Any, conversation: Any) -> Chat:
    """The assistant's turns in `conversation` are its replies. Those in the `context` before it are not."""
    before, turns = list(_messages(context, place)), list(_messages(conversation, place))
    system = cell(row, "system", place)
    if isinstance(system, str) and system.strip() and (before + turns)[0]["role"] != "system":
        before.insert(0, {"role": "system", "content": system})
    replies = [
        index
        for index, message in enumerate(turns, len(before))
        if message["role"] == "assistant"
        and message.get("weight") != 0
        and (message["content"].strip() or message.get("tool_calls"))
    ]
    tools = [parsed(tool, place) for tool in _listed(cell(row, "tools", place), "tools", place)]
    return Chat(place, before + turns, tools or None, replies)


def _messages(turns: Any, place: str) -> Iterator[dict[str, Any]]:
    for turn in _listed(turns, "messages", place):
        if not isinstance(turn, dict):
            raise QATError(f"{place} has a message that is not an object: give each a role and a content.")
        message = {key.strip().lower(): value for key, value in turn.items() if value is not None}
        speaker = str(message.pop("role", None) or message.pop("from", None)).strip().lower()
        if speaker not in _ROLES:
            raise QATError(f"{place} has the role {speaker[:40]!r}: use system, user, assistant or tool.")
        content = message.pop("content", message.pop("value", None))
        calls = message.pop("tool_calls", message.pop("function_call", None))
        if speaker == "function_call":
            content, calls = "", content
        if calls := parsed(calls, place):
            listed = calls if isinstance(calls, list) else [calls]
            message["tool_calls"] = [_tool_call(call, place) for call in listed]
        elif content is None and not any(key in ("content", "value") for key in turn):
            raise QATError(f"{place} has a message with no content: give each a role and a content.")
        yield {"role": _ROLES[speaker], "content": _text(content, place), **message}


def _listed(value: Any, what: str, place: str) -> list[Any]:
    value = parsed(value, place)
    if not is_blank(value) and not isinstance(value, list):
        raise QATError(f"{place} has {what} that are not a list: write them in square brackets.")
    return value if isinstance(value, list) else []


def _text(content: Any, place: str) -> str:
    parts = content if isinstance(content, list) else ["" if content is None else content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise QATError(f"{place} has a message whose content is not text: correct or remove that row.")
    return "".join(map(str, texts))


def _tool_call(call: Any, place: str) -> dict[str, Any]:
    """OpenAI's files hold the arguments as JSON text, where templates expect an object."""
    wrapped = call if isinstance(call, dict) and "function" in call else {"function": call}
    if not isinstance(function := wrapped["function"], dict):
        raise QATError(f"{place} has a tool call that is not an object: give it a name and arguments.")
    arguments = parsed(function.get("arguments"), place) or {}
    return {"type": "function", **wrapped, "function": {**function, "arguments": arguments}}
