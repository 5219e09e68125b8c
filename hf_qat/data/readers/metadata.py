"""Tells ids and metadata, which a fine-tune can do without, from text, which it would lose."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from hf_qat.data.readers.cells import is_blank

# A name is judged by its last word, so `prompt_id` is an id and `source_text` is text.
_CONTAINERS = re.compile(r"meta|metadata|info|annotation|attribute|provenance|stat|statistic|usage")
_LABELS = re.compile(
    r"id|uid|uuid|guid|idx|index|key|no|number|hash|md|sha|checksum|url|uri|link|path|file|filename|"
    r"source|src|origin|dataset|subset|split|set|corpus|dump|shard|batch|version|license|licence|copyright|"
    r"date|time|timestamp|datetime|created|updated|modified|published|at|on|by|year|"
    r"category|categories|subcategory|class|type|kind|tag|keyword|topic|subject|domain|genre|task|intent|"
    r"skill|level|difficulty|quality|score|rating|count|length|status|priority|sentiment|format|style|tone|"
    r"lang|language|locale|country|region|city|location|name|title|author|annotator|reviewer|owner|agent|"
    r"username|email|publisher|company|organization|department|team|group|project|product|channel|section|"
    r"model|generator|label|role|reason"
)
# Under these names even a number or a single word is meant to be learned.
_CONTENTS = re.compile(
    r"(\w+_)?(text|answer|response|reply|completion|output|solution|truth|call|kwarg)|content|prompt|"
    r"instruction|question|query|problem|input|context|passage|document|system(_prompt|_message)?|history|"
    r"tools|a|target|result|chosen|rejected|rationale|explanation|hint|translation|"
    r"(choice|option)(_[a-z])?|gold|expected"
)
_MEASURES = {"n", "num", "len", "max", "min", "is", "has", "score"}
_MEDIA = re.compile(r"(image|audio|video)s?")
_NAME_WORD = re.compile(r"[A-Z]{2,}s?(?![a-z])|[A-Z]?[a-z]+|[A-Z]")
# Chinese, Japanese and Thai have no spaces, and about two characters to a word.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]{1,2}|[^\s\u0e00-\u0eff\u3040-\u9fff]+")
_DATE = re.compile(
    r"(?:[\W\d]|\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}"
    r"|[ap]m|utc|gmt|[tz])++",
    re.IGNORECASE,
)
_LABEL_WORDS, _SENTENCE_WORDS, _JUDGED_CHARACTERS = 20, 6, 500


def is_metadata(name: str, value: Any) -> bool:
    """Whether a column, or a message's field, holds nothing to learn: an id, a date, a number, a label."""
    return next(texts_in(name, value), None) is None


def is_media(name: str, value: Any) -> bool:
    return not is_blank(value) and (isinstance(value, bytes) or _MEDIA.fullmatch(name.lower()) is not None)


def is_named_as_metadata(name: str) -> bool:
    return _kind(name) in (_CONTAINERS, _LABELS)


def texts_in(name: str, value: Any) -> Iterator[str]:
    """The parts of a value that are not metadata, however deep they lie."""
    kind = _kind(name)
    if kind is _CONTAINERS and not (isinstance(value, str) and value[:1] not in "{["):
        return
    if isinstance(value, dict):
        for key, each in value.items():
            yield from texts_in(key if _kind(key) or not kind else name, each)
    elif isinstance(value, list):
        for each in value:
            yield from texts_in(name, each)
    elif is_blank(value) or isinstance(value, bool):
        return
    elif kind is _CONTENTS or (isinstance(value, str) and _is_prose(value, is_label=kind is not None)):
        yield str(value)


@lru_cache(maxsize=1024)
def _kind(name: str) -> re.Pattern[str] | None:
    words = [word.lower() for word in _NAME_WORD.findall(name)] or [""]
    if len(words) > 1 and words[0] in _MEASURES:
        return _LABELS
    if words == ["answer", "key"]:
        return _CONTENTS
    for kind, part in (_CONTAINERS, words[-1]), (_LABELS, words[-1]), (_CONTENTS, "_".join(words)):
        if kind.fullmatch(part) or kind.fullmatch(part.removesuffix("s")):
            return kind
    return None


def _is_prose(text: str, is_label: bool) -> bool:
    """Whether a value is text to learn: two words or more, or a sentence if its name suggests a label."""
    start = text[:_JUDGED_CHARACTERS]
    words = len(_WORD.findall(start))
    if words < 2 or _DATE.fullmatch(start):
        return False
    is_sentence = words >= _SENTENCE_WORDS and text.rstrip().endswith(tuple(".?!\u3002\uff1f\uff01"))
    return not is_label or is_sentence or words > _LABEL_WORDS
