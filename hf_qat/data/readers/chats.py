"""Makes a chat of a row's messages and of the columns that go with them, such as `system` and `tools`.

A column that lacks the expected form is not taken, and so is accounted for as any other that is left over.
"""

from typing import Any

from hf_qat.data.examples import Chat
from hf_qat.data.readers.cells import Row, as_switch, as_text, structured
from hf_qat.data.readers.leftovers import Leftovers
from hf_qat.data.readers.messages import REASONING, REASONING_NAMES, Message, is_chat, is_reply, read_messages

_SYSTEM = ("system", "system_prompt", "system_message")
_TOOLS = ("tools", "functions")
_ARGUMENTS = "chat_template_kwargs"
CHAT_COLUMNS = frozenset([*_SYSTEM, *REASONING_NAMES, _ARGUMENTS, "enable_thinking", "history", *_TOOLS])


def make_chat(row: Row, context: Any, conversation: Any, leftovers: Leftovers) -> Chat:
    """The assistant's turns in `conversation` and the history are its replies. Those in `context` are not."""
    before, turns = (list(read_messages(each, row.place, leftovers)) for each in (context, conversation))
    columns: dict[str, str] = {}
    _add_reasoning(row, turns, columns, leftovers)
    marked = [(each, False) for each in before] + [(each, True) for each in turns]
    start = next(
        (at for at, (each, _) in enumerate(marked) if each["role"] not in ("system", "developer")), 0
    )
    marked[start:start] = [(each, True) for each in _history(row, columns, leftovers)]
    has_system = bool(marked) and marked[0][0]["role"] == "system"
    if not has_system and (key := row.spare(*_SYSTEM)) and isinstance(row.get(key), str):
        marked.insert(0, ({"role": "system", "content": row.take(key)}, False))
    replies = [index for index, (each, is_learned) in enumerate(marked) if is_learned and is_reply(each)]
    tools, arguments = _tools(row, columns), _template_arguments(row, columns, leftovers)
    return Chat(row.place, [each for each, _ in marked], tools, replies, arguments, columns or None)


def _add_reasoning(row: Row, turns: list[Message], columns: dict[str, str], leftovers: Leftovers) -> None:
    last = next((each for each in reversed(turns) if each["role"] == "assistant"), None)
    if last is None or not (key := row.spare(*REASONING_NAMES)) or not isinstance(text := row.get(key), str):
        return
    is_setting = as_switch(text) is not None
    has_its_own = text.strip() in last["content"] or any(last.get(name) for name in REASONING_NAMES)
    if not is_setting and not has_its_own:
        row.take(key)
        if not leftovers.ignores(REASONING, row.place):
            last[REASONING], columns[REASONING] = text, key


def _history(row: Row, columns: dict[str, str], leftovers: Leftovers) -> list[Message]:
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
    return list(read_messages(turns, row.place, leftovers))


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


def _template_arguments(row: Row, columns: dict[str, str], leftovers: Leftovers) -> dict[str, Any] | None:
    arguments, source = {}, None
    if (key := row.spare("enable_thinking")) and (switch := as_switch(row.get(key))) is not None:
        row.take(key)
        arguments, source = {"enable_thinking": switch}, key
    if (key := row.spare(_ARGUMENTS)) and isinstance(given := structured(row.get(key)), dict):
        row.take(key)
        arguments, source = arguments | leftovers.kept(given, row.place), key
    if not source or not arguments or leftovers.ignores(_ARGUMENTS, row.place):
        return None
    columns[_ARGUMENTS] = source
    return arguments
