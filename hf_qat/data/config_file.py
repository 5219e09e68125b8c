"""Reads a YAML file of flags. Scalars stay text, so that the flags' own converters give them their types."""

import io
import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from hf_qat.data.readers.encoding import decoded, encoding_of
from hf_qat.errors import QATError, first_line

CONFIG_BYTES = 256 * 1024
CONFIG_NESTING = 16
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_TAG + kind for kind in "str int float bool null timestamp seq map merge value".split()}  # noqa: SIM905
_TAB_OR_QUOTED = re.compile(r"""[\t\u00a0]|(?<![^\s\[{,:])("[^"\n]*"|'[^'\n]*')""")
_PATHS = re.compile(
    r"""(?:dir|file|path|teacher|dataset_name|checkpoint|prompts)["']? *: *"""
    r"""(?:"[^"\n]*"|\[(?:\s*"[^"\n]*"\s*,?)+|(?:\n *- [^\n]*)+)""",
    re.IGNORECASE,
)
_QUOTED_VALUE = re.compile(r"""([:\[,-]\s*)"([^"\n]*)\"""")
_WRITTEN_BY_A_PROGRAM = re.compile(r"\\(\\|/|u[0-9a-fA-F]{4}|x[89A-F][0-9A-F])")


class _Loader(yaml.SafeLoader):
    """Inside mappings, `1e-5` is a number, as it is in JSON and YAML 1.2."""


_Loader.add_implicit_resolver(
    _TAG + "float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def read_config(path: str, encoding: str | None) -> Iterator[tuple[str, str, str | list[str]]]:
    """Yields each key, spelled as a flag is, its file and line, and its value. A mapping becomes JSON."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(CONFIG_BYTES + 1)
    except OSError as error:
        raise QATError(f"The config {path} cannot be read ({error.strerror}): check the path.") from error
    if len(content) > CONFIG_BYTES:
        raise _too_large(path)
    open_file = partial(io.BytesIO, content)
    text = "".join(decoded(open_file, path, encoding_of(open_file, path, encoding)))
    if (root := _compose(_as_strict_yaml(text), path)) is None:
        return
    if not isinstance(root, yaml.MappingNode):
        raise QATError(f"{path} holds no settings: write one `key: value` to a line.")
    seen = set()
    for key, node in root.value:
        name, place = re.sub(r"[\s-]+", "_", _text(key, path).strip().lstrip("-").lower()), _place(path, key)
        if name in seen:
            raise QATError(f"{place} sets {name[:60]} a second time: keep one.")
        seen.add(name)
        if isinstance(node, yaml.SequenceNode):
            yield name, place, [_text(each, path) for each in node.value]
        else:
            yield name, place, [] if node.tag == _TAG + "null" else _text(node, path)


def read_value(text: str, name: str) -> Any:
    """The value of a flag that takes JSON or YAML, within the limits of a config."""
    return None if (root := _compose(text, name)) is None else _value(root, name)


def _as_strict_yaml(text: str) -> str:
    """A config may hold two things that YAML does not: tabs, and Windows paths such as "C:\\new\\a.txt"."""

    def literal(match: re.Match[str]) -> str:
        is_typed = re.match(r"[A-Za-z]:\\(?!\\)", match[2]) or "\\" in _WRITTEN_BY_A_PROGRAM.sub("", match[2])
        return match[1] + json.dumps(match[2], ensure_ascii=False) if is_typed else match[0]

    spaced = _TAB_OR_QUOTED.sub(lambda match: match[1] or ("    " if match[0] == "\t" else " "), text)
    return _PATHS.sub(lambda paths: _QUOTED_VALUE.sub(literal, paths[0]), spaced)


def _compose(text: str, path: str) -> yaml.Node | None:
    """The document's nodes. They are measured with aliases written out, which can make a few lines huge."""
    too_deep = QATError(f"{path} is nested over {CONFIG_NESTING} levels deep: flatten it.")
    try:
        root = yaml.compose(text, _Loader)
    except RecursionError:
        raise too_deep from None
    except yaml.MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise QATError(f"{path} is not valid YAML{line} ({cause}): correct it.") from error
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # the last two for an escape of no character
        raise QATError(f"{path} is not valid YAML ({first_line(error)}): correct it.") from error
    pending, size = [(root, 0)] if root else [], 0
    while pending:
        node, depth = pending.pop()
        if node.tag not in _PLAIN_TAGS:
            raise QATError(f"{_place(path, node)} has the tag {node.tag}: write a plain value.")
        if depth > CONFIG_NESTING:
            raise too_deep
        if (size := size + 1 + len(node.value)) > 2 * CONFIG_BYTES:
            raise _too_large(path)
        if isinstance(node, yaml.MappingNode):
            pending += [(each, depth + 1) for pair in node.value for each in pair]
        elif isinstance(node, yaml.SequenceNode):
            pending += [(each, depth + 1) for each in node.value]
    return root


def _value(node: yaml.Node, path: str) -> Any:
    try:
        return json.loads(json.dumps(_Loader("").construct_document(node), default=str))
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError) as error:  # all are PyYAML's
        raise QATError(f"{_place(path, node)} has a bad value ({first_line(error)}): quote it.") from error


def _text(node: yaml.Node, path: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        return json.dumps(_value(node, path), ensure_ascii=False)
    if node.value.startswith(("\u201c", "\u2018", "\u201e")):
        raise QATError(f"{_place(path, node)} has curly quotation marks: use straight ones, or none.")
    return node.value


def _place(path: str, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"


def _too_large(path: str) -> QATError:
    return QATError(f"{path} holds over {CONFIG_BYTES // 1024} KiB: give --config a file of settings only.")
