"""A model's chat template: rendering with it, and probing what it expects."""

import json
import re
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

import jinja2
import jinja2.meta
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from hf_qat.data.examples import Chat
from hf_qat.data.readers.chats import REASONING_NAMES
from hf_qat.errors import QATError, first_line

Span = tuple[int, int]
"""Where a stretch of a rendered chat starts and ends, in characters."""
TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,40}\]")
"""What a special token or a delimiter looks like: <think>, <|im_end|>, [INST]."""
_GENERATION = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")
_QUESTION, _ANSWER, _RULE = "HF_QAT_QUESTION", "HF_QAT_ANSWER", "HF_QAT_RULE"
_EXCHANGE = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
_TOOL = {"name": "f", "description": "F.", "parameters": {"type": "object", "properties": {}}}


class TemplateRefusal(QATError):
    """The template raised an error for a chat."""


@lru_cache
def arguments_of(template: str) -> frozenset[str]:
    """The variables that a template reads, but for the two that every rendering sets."""
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    names = jinja2.meta.find_undeclared_variables(environment.parse(_GENERATION.sub("", template)))
    return frozenset(names - {"messages", "add_generation_prompt"})


class ChatTemplate:
    """Renders chats. The template's conventions are found by rendering small samples with it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer

    def text(self, chat: Chat) -> str:
        """The template's Jinja source. A tokenizer may have a separate one for chats with tools."""
        return self._tokenizer.get_chat_template(tools=chat.tools)

    def render(self, chat: Chat, prompts: bool = False) -> str:
        """The chat as text. With `prompts`, it ends with the generation prompt for the next reply."""
        try:
            messages, arguments = self._inputs(chat)
            return self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=prompts, tokenize=False, **arguments
            )
        except Exception as error:  # a template can raise anything
            raise TemplateRefusal(
                f"{chat.place} does not suit the chat template ({first_line(error)}): correct that row, "
                "leave out a role or field with --ignore_columns, or pass another --chat_template."
            ) from error

    def generation_spans(self, chat: Chat) -> list[Span] | None:
        """What the template's {% generation %} blocks write. None if it has no such blocks."""
        if not _GENERATION.search(template := self.text(chat)):
            return None
        messages, arguments = self._inputs(chat)
        arguments = {**self._tokenizer.special_tokens_map, **arguments, "chat_template": template}
        return render_jinja_template([messages], return_assistant_tokens_mask=True, **arguments)[1][0]

    def sample(self) -> tuple[str, str, str]:
        """What the template writes before a question, between it and its answer, and after that."""
        text = self.render(Chat("A question with its answer", _EXCHANGE, None, [1]))
        if _QUESTION not in text or _ANSWER not in text:
            raise TemplateRefusal("It leaves out what the user or the assistant says.")
        asked, _, closing = text.rpartition(_ANSWER)
        return text.partition(_QUESTION)[0], asked.rpartition(_QUESTION)[2], closing

    @cached_property
    def closing(self) -> str:
        """What the template writes after the last reply. Empty if it cannot render a plain exchange."""
        with suppress(TemplateRefusal):
            return self.sample()[2]
        return ""

    @cached_property
    def stray_header(self) -> str:
        """The header of one more reply, which a template that ignores `add_generation_prompt` ends with."""
        end = TAG.search(self.closing)
        return self.closing[end.end() :].lstrip() if end and self.closing == self.sample()[1] else ""

    def end_token(self) -> int | None:
        """The token that ends a reply."""
        added = self._tokenizer.added_tokens_decoder
        ids = self._tokenizer(self.closing, add_special_tokens=False)["input_ids"]
        marks = [index for index in ids if index in added and added[index].content.strip()]
        return min(marks, key=lambda index: not added[index].special, default=None)

    def adapted(self, chat: Chat) -> Chat:
        """The chat without repeated reasoning, and with "system" for "developer" if the template needs it."""
        messages = []
        for message in chat.messages:
            reasoning = {name: message[name] for name in REASONING_NAMES if name in message}
            kept = {name: value for name, value in message.items() if name not in reasoning}
            for name, value in reasoning.items():
                if value and value not in map(kept.get, REASONING_NAMES):
                    kept[name] = value
            if message["role"] == "developer" and not self._knows_developer:
                kept["role"] = "system"
            messages.append(kept)
        return chat._replace(messages=messages)

    @cached_property
    def _knows_developer(self) -> bool:
        with suppress(TemplateRefusal):
            return _RULE in self.render(
                Chat("", [{"role": "developer", "content": _RULE}, *_EXCHANGE], None, [])
            )
        return False

    @cached_property
    def _needs_arguments_as_text(self) -> bool:
        return not self._takes_call({}, None) and self._takes_call("{}", None)

    @cached_property
    def _needs_wrapped_tools(self) -> bool:
        return not self._takes_call({}, [_TOOL]) and self._takes_call({}, [_wrapped(_TOOL)])

    def _takes_call(self, arguments: Any, tools: list[dict[str, Any]] | None) -> bool:
        call = {"id": "a" * 9, **_wrapped({"name": "f", "arguments": arguments})}
        messages = [_EXCHANGE[0], {"role": "assistant", "content": "", "tool_calls": [call]}]
        with suppress(Exception):  # a template can raise anything
            return bool(self._tokenizer.apply_chat_template(messages, tools=tools, tokenize=False))
        return False

    def _inputs(self, chat: Chat) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """The messages and the arguments, with reasoning, calls and tools as the template takes them."""
        template, messages = self.text(chat), []
        for message in chat.messages:
            reasoning = next(filter(None, map(message.get, REASONING_NAMES)), None)
            shown = {name: reasoning for name in REASONING_NAMES if reasoning and name in template} | message
            if message.get("tool_calls") and self._needs_arguments_as_text:
                shown["tool_calls"] = list(map(_with_arguments_as_text, message["tool_calls"]))
            messages.append(shown)
        tools = list(map(_wrapped, chat.tools)) if chat.tools and self._needs_wrapped_tools else chat.tools
        given, read = {"tools": tools, **(chat.template_arguments or {})}, arguments_of(template)
        return messages, {
            name: value for name, value in given.items() if value is not None and name in {*read, "tools"}
        }


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    return tool if "function" in tool else {"type": "function", "function": tool}


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": text}}
