"""The flags that choose the chat template and its arguments.

The arguments are written into the template as its defaults. So whatever renders a chat with the model's
tokenizer, here or in a server, renders it as it was trained.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from hf_qat.data.chats.template import TAG, ChatTemplate, TemplateRefusal, arguments_of
from hf_qat.data.tokenizing import added_bos
from hf_qat.errors import QATError, first_line
from hf_qat.flags import flag
from hf_qat.serialization.folder import load_tokenizer
from hf_qat.serialization.source import Source

_TEMPLATE_BYTES = 1 << 20
# Every rendering passes these, so a default for one would never hold.
_ALWAYS_GIVEN = {"tools", "documents"}


@dataclass
class Templating:
    chat_template: str | None = flag(
        "A .jinja file, or a model to take the chat template from. It is saved with the model."
    )
    chat_template_kwargs: str | None = flag(
        'Arguments for the chat template, as JSON: {"enable_thinking": false}. A row\'s own win. '
        "They become the saved template's defaults."
    )

    def templated(self, source: Source, learns: bool = False) -> Source:
        """The source with the chosen template, in its tokenizer and in the files that are saved.

        A model that `learns` is also to be served with the BOS and the end token that it is trained with.
        """
        arguments = _parsed(self.chat_template_kwargs)
        if not (learns or arguments or self.chat_template is not None):
            return source
        tokenizer = source.tokenizer()
        own = templates = _by_name(tokenizer)
        if self.chat_template is not None:
            templates = _chosen(self.chat_template, source, tokenizer)
        if arguments and not templates:
            raise QATError(
                f"{source.name} has no chat template to take --chat_template_kwargs: pass --chat_template."
            )
        if arguments or self.chat_template:
            chosen = self.chat_template
            subject = f"--chat_template {chosen}" if chosen else f"The chat template of {source.name}"
            _require_read(arguments, templates, tokenizer, subject)
            tokenizer.chat_template = _with_defaults(templates, arguments)
            _require_working(tokenizer, subject, must_end=learns and self.chat_template is not None)
        if learns and (bos := _missing_bos(tokenizer)):
            templates = {name: f"{{{{ {bos!r} }}}}{{# BOS #}}\n{text}" for name, text in templates.items()}
        templates = _with_defaults(templates, arguments)
        stop = ChatTemplate(tokenizer).end_token() if templates else tokenizer.eos_token_id
        return replace(source, chat_templates=None if templates == own else templates, stop_token=stop)


def _parsed(text: str | None) -> dict[str, Any]:
    try:
        arguments = json.loads("{}" if text is None else text)
        json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise QATError(
            f"--chat_template_kwargs {str(text)[:60]!r} is not a JSON object: write it as "
            """'{"enable_thinking": false}'."""
        )
    return arguments


def _by_name(tokenizer: PreTrainedTokenizerBase) -> dict[str, str]:
    templates = tokenizer.chat_template or {}
    return {"default": templates} if isinstance(templates, str) else dict(templates)


def _chosen(name: str, source: Source, tokenizer: PreTrainedTokenizerBase) -> dict[str, str]:
    subject = f"--chat_template {name[:200]}"
    advice = "give a .jinja file, or a model that has a chat template"
    try:
        if Path(name).is_file() or name.endswith((".jinja", ".j2")):
            if Path(name).stat().st_size > _TEMPLATE_BYTES:
                raise QATError(f"{subject} holds over {_TEMPLATE_BYTES >> 20} MiB: {advice}.")
            return {"default": Path(name).read_text(encoding="utf-8-sig")}
    except (OSError, ValueError) as error:
        raise QATError(f"{subject} cannot be read ({first_line(error)}): {advice}.") from error
    try:
        donor = load_tokenizer(name, **source.hub_options, trust_remote_code=source.trust_remote_code)
    except QATError as error:
        raise QATError(f"{subject} is neither a file nor a model with a tokenizer: {advice}.") from error
    if not (templates := _by_name(donor)):
        raise QATError(f"{subject} has no chat template: {advice}.")
    known, text = tokenizer.get_vocab(), "".join(templates.values())
    special = [token.content for token in donor.added_tokens_decoder.values() if token.special]
    if lacking := [token for token in special if token not in known and token in text]:
        raise QATError(
            f"{subject} needs the special tokens {lacking[:5]}, which {source.name} lacks: take the template "
            "of a model of its family, or add the tokens and save it after resize_token_embeddings."
        )
    return {re.sub(r"[^\w-]", "_", key): template for key, template in templates.items()}  # they name files


def _require_read(
    arguments: dict[str, Any], templates: dict[str, str], tokenizer: PreTrainedTokenizerBase, subject: str
) -> None:
    try:
        read = {name for template in templates.values() for name in arguments_of(template)}
    except (jinja2.TemplateSyntaxError, RecursionError) as error:
        line = f" on line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise QATError(f"{subject} is not valid Jinja{line} ({first_line(error)}): correct it.") from error
    read -= {*_ALWAYS_GIVEN, *tokenizer.special_tokens_map, "raise_exception", "strftime_now"}
    for name in arguments.keys() - read:
        close = get_close_matches(name, read, n=1)
        raise QATError(
            f"{subject} takes no argument {name[:60]!r}: "
            f"{f'use {close[0]!r} in' if close else 'take it out of'} --chat_template_kwargs."
        )


def _require_working(tokenizer: PreTrainedTokenizerBase, subject: str, must_end: bool) -> None:
    template = ChatTemplate(tokenizer)
    try:
        closing = template.sample()[2]
    except TemplateRefusal as error:
        raise QATError(
            f"{subject} cannot render a question and its answer ({first_line(error.__cause__ or error)}): "
            "correct it, or its --chat_template_kwargs."
        ) from error
    if must_end and template.end_token() is None and (tag := TAG.search(closing)):
        raise QATError(
            f"{subject} ends a reply with {tag[0]}, which is no token of this model, so it could not stop "
            "there: end replies with {{ eos_token }}."
        )


def _with_defaults(templates: dict[str, str], arguments: dict[str, Any]) -> dict[str, str]:
    """Opens each template with a line that sets each argument's default, replacing an earlier run's."""
    for name, value in sorted(arguments.items(), reverse=True):
        opening = f"{{% if {name} is not defined %}}{{% set {name} = "
        earlier = re.compile(rf"^{re.escape(opening)}.* %\}}\{{% endif %\}}\{{# default #\}}\n", re.MULTILINE)
        line = f"{opening}{value!r} %}}{{% endif %}}{{# default #}}\n"
        templates = {key: line + earlier.sub("", text) for key, text in templates.items()}
    return templates


def _missing_bos(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """The BOS that the tokenizer adds, if the template writes none."""
    with suppress(TemplateRefusal):
        opening = ChatTemplate(tokenizer).sample()[0]
        if (bos := added_bos(tokenizer)) is not None:
            is_written = tokenizer(opening, add_special_tokens=False)["input_ids"][:1] == [bos]
            return None if is_written else tokenizer.convert_ids_to_tokens(bos)
    return None
